import torch

from attacks.library import ApgdCe
from tests.attacks.toy import attack_digits


def test_the_number_of_threads_changes_no_bit():
    assert torch.equal(
        attack_digits(ApgdCe(steps=30), replicas=1, n=48)[0], attack_digits(ApgdCe(steps=30), replicas=3, n=48)[0]
    )
