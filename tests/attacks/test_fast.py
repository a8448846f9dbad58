import torch

from attacks.base import Context, Threat
from attacks.fast import Fast
from attacks.target import Target
from tests.attacks.toy import attack_digits


def test_fast_is_blind_to_the_scale_of_the_logits():
    # Powers of two, so that rounding is the same as well.
    assert torch.equal(attack_digits(Fast(), 2.0**-10)[0], attack_digits(Fast(), 2.0**10)[0])


def needles(images):
    """Class 1 wins only where three given pixels are all at their highest, and no gradient leads there."""
    found = (images.flatten(1)[:, :3] > 0.59).all(1).float()
    return torch.stack([torch.full_like(found, 0.5), found], 1)


def test_fast_says_when_its_limit_ends_a_search_that_is_still_finding():
    images, labels = torch.full((400, 1, 2, 2), 0.5), torch.zeros(400, dtype=torch.long)
    left = {}
    for caution in (0.1, 3):
        context = Context(Threat("Linf", 0.1), 0, 2)
        points = Fast(caution).run(Target([needles], 500), images, labels, context)
        left[caution] = int((needles(points).argmax(1) == 0).sum()), context.findings
    assert left[0.1][0] > 100
    assert left[0.1][1] == {"still_finding": True}
    assert left[3][0] < 100
