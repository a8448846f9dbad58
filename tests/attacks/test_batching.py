import torch

from attacks.library import ApgdCe
from tests.attacks.toy import attack_digits


def test_the_number_of_threads_changes_no_bit():
    on_one_thread, _, _ = attack_digits(ApgdCe(steps=30), replicas=1, n=48)
    on_three_threads, _, _ = attack_digits(ApgdCe(steps=30), replicas=3, n=48)
    assert torch.equal(on_one_thread, on_three_threads)
