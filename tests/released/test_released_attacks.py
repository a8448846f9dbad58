"""The adapters for released names in `attacks` behave as those names did."""

from dataclasses import replace

import torch
from attacks.heats import Runs, Track

from attacks.audit.ascent import Climber
from attacks.base import Context, Threat
from attacks.search import LADDER, TOP, Rung, Search
from attacks.target import Target
from tests import models
from tests.helpers import IMAGES, LABELS, robust

THREAT = Threat("Linf", 0.03)


def test_the_search_keeps_its_released_names():
    assert [rung.scouts for rung in LADDER] == [32, 12, 12, 6, 0]
    assert LADDER[1] == Rung(steps=10, first_step=1.0, restart=False, scouts=12, starts=1, cuts=())
    assert replace(LADDER[TOP], scouts=1).cost == 6 * 10 + 3 * 10 + 2 * 16 + 14
    model = Target([models.linear()], 100)
    assert Search(model, IMAGES[:2], LABELS[:2], Context(THREAT, 0, 10)).rungs.shape == (2, 9)
    zeros = torch.zeros(2, dtype=torch.long)
    runs = Track(model, IMAGES, LABELS, THREAT).finish(Runs.starting(zeros, zeros, zeros, IMAGES[[0, 0]]))
    assert len(runs.leaders(count=1).rows) == 1


def test_a_climber_takes_a_plain_target_around_a_route():
    linear = models.linear()
    route = Target([lambda images: torch.cat([-linear(images[:, :, :1].expand_as(images)), linear(images)], 1)], 100)
    climber, images, labels = Climber(route, THREAT, 10, False), IMAGES[robust()][:4], LABELS[robust()][:4]
    outputs = route(images)
    assert torch.equal(torch.cat([climber.scores(outputs), climber.logits(outputs)], 1), outputs)
    assert not climber.run(images, images, labels, 3, lambda scores: scores[:, 0])[2].any()
