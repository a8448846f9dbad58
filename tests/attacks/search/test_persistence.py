from functools import partial
from unittest import mock

import pytest
import torch

from attacks.base import Context, Threat
from attacks.fast import Fast
from attacks.search import persistence
from attacks.search.persistence import persist
from attacks.search.schedule import Search
from attacks.target import Target
from tests import models
from tests.helpers import IMAGES

THREAT = Threat("Linf", 0.1)
# The passes of AutoAttack's first stage, and of the other three.
EACH_IMAGE = 203
EACH_SURVIVOR = 9563


def grey(count, side=2):
    return torch.full((count, 1, side, side), 0.5), torch.zeros(count, dtype=torch.long)


def needles(images, pixels):
    """Class 1 wins only where some given pixels are all at their highest, and no gradient leads there."""
    found = (images.flatten(1)[:, :pixels] > 0.59).all(1).float()
    return torch.stack([torch.full_like(found, 0.5), found], 1)


def attack_needles(pixels, caution, **kind):
    """The images left, the passes, and the findings."""
    sizes = []
    context = Context(THREAT, 0, 2)
    (images, labels) = grey(200, side=3)

    def counted(images):
        sizes.append(len(images) * (2 if images.requires_grad else 1))
        return needles(images, pixels)

    points = Fast(caution).run(Target([counted], 500, **kind), images, labels, context)
    return int((needles(points, pixels).argmax(1) == 0).sum()), sum(sizes), context.findings


def test_it_goes_on_while_it_finds_and_flags_only_at_its_ceiling(monkeypatch):
    monkeypatch.setattr("attacks.fast.MIN_REALISED", 0)
    stopped, stopped_passes, stopped_findings = attack_needles(4, 0.3, misleading=True)
    left, passes, findings = attack_needles(4, 0.3)
    assert findings == {"still_finding": True}
    assert stopped_findings == {"still_finding": True}
    assert left < stopped
    # A tenth of the default caution has a tenth of the ceiling.
    assert 2 * stopped_passes < passes <= 0.1 * (200 * EACH_IMAGE + stopped * EACH_SURVIVOR) / 2


def unsure_search(model, images, labels, classes):
    context = Context(THREAT, 0, classes)
    search = Search(Target([model], 500), images, labels, context)
    search.run()
    assert not search.done.any()
    search.still_finding = True
    return search, context


@pytest.fixture
def _no_square(monkeypatch):
    monkeypatch.setattr(persistence, "_query_closest", lambda *_: None)


@pytest.mark.usefixtures("_no_square")
def test_a_round_that_finds_nothing_ends_it_without_a_flag():
    search, context = unsure_search(partial(needles, pixels=25), *grey(20, side=5), classes=2)
    persist(search, context)
    assert not search.still_finding
    assert search.caution == 6
    assert int(search.done.sum()) == 0


@pytest.mark.usefixtures("_no_square")
def test_a_round_takes_further_targets():
    def last_class_is_steepest(images):
        lean = (images[:, 0, :, ::2] - images[:, 0, :, 1::2]).mean((1, 2))
        return -torch.arange(12.0) + 70 * lean[:, None] * torch.eye(12)[11]

    search, context = unsure_search(last_class_is_steepest, *grey(4, side=10), classes=12)
    persist(search, context)
    assert last_class_is_steepest(search.closest).argmax(1).tolist() == [11] * 4
    assert not search.still_finding


def test_a_round_gives_square_the_images_nearest_to_falling():
    def staircase(images):
        """Most pixels must rise. Scores show the way, and gradients don't. A darker image is out of reach."""
        height = images.detach().flatten(1).mean(1)
        return torch.stack([torch.full_like(height, 0.56), height], 1)

    images, labels = grey(16, side=8)
    images[:-1] -= 0.2
    search, context = unsure_search(staircase, images, labels, classes=2)
    persist(search, context)
    assert search.done.nonzero().tolist() == [[15]]


def test_gradients_that_predict_nothing_get_few_steps_and_true_ones_all():
    def passes(transform):
        sizes = []
        linear = models.linear()
        target = Target([lambda images: sizes.append(len(images)) or linear(transform(images))], 500, misleading=True)
        Fast().run(target, IMAGES[:40], linear(IMAGES[:40]).argmax(1), Context(Threat("Linf", 0.005), 0, 10))
        return sum(sizes)

    def astray(images):
        return images.detach() + images.flip(-1) - images.flip(-1).detach()

    with mock.patch("attacks.fast.MIN_REALISED", -100):
        at_full_length = passes(astray), passes(lambda images: images)
    assert passes(astray) < at_full_length[0] / 2
    assert passes(lambda images: images) > 0.8 * at_full_length[1]
