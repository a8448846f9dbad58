import torch

from tests.attacks.toy import watching
from tests.helpers import IMAGES


def test_peeking_gives_the_base_inputs_without_a_pass_of_the_network():
    watched = watching(lambda images: images.flip(-1).roll(1, 2), IMAGES)
    _, base_inputs = watched.look(IMAGES)
    watched.peek(IMAGES[:2])  # the first call counts the inputs, which takes a pass
    passes_before = watched.base.passes.forward
    assert torch.equal(watched.peek(IMAGES), base_inputs)
    assert watched.base.passes.forward == passes_before
