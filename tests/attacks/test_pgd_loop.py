import pytest
import torch

from attacks.base import Context, Threat
from attacks.pgd import Pgd
from attacks.pgd_loop import PgdRuns
from attacks.target import Target
from attacks.threats.norms import NORMS
from tests import models


def grey(count):
    return torch.full((count, 1, 2, 2), 0.5)


@pytest.mark.parametrize("norm", NORMS)
def test_steps_stay_in_the_ball_and_leave_the_start_unchanged(norm):
    threat = Threat(norm, 0.1)
    images = grey(3)
    runs = PgdRuns(images, start=images)
    for size in runs.while_active([2.0, 2.0]):
        runs.step(threat, torch.ones_like(images), size, noise=0.1)
    assert threat.admits(runs.points, images).all()
    assert (runs.points > images).any()
    assert torch.equal(images, grey(3))


@pytest.mark.parametrize("kept", [[True, False, True], [0, 2]])
def test_a_dropped_run_leaves_every_tensor(kept):
    runs = PgdRuns(grey(3), grey(3))
    runs.streak = torch.tensor([5, 6, 7])
    runs.keep(torch.tensor(kept))
    assert runs.rows.tolist() == [0, 2]
    assert runs.streak.tolist() == [5, 7]
    assert len(runs.velocity) == 2


def test_the_loop_ends_when_no_run_is_left():
    runs = PgdRuns(grey(3), grey(3))
    steps = []
    for step in runs.while_active(range(10)):
        steps.append(step)
        runs.keep(runs.rows > step)
        runs.step(Threat("L2", 0.1), torch.ones_like(runs.points), 1.0)
    assert steps == [0, 1, 2]


@pytest.mark.parametrize("norm", NORMS)
def test_pgd_stops_once_every_image_is_broken(norm):
    model = models.linear()
    images, _ = models.toy_data(4)
    wrong_labels = model(images).argmin(1)
    calls = []
    model.register_forward_pre_hook(lambda *_: calls.append(1))
    points = Pgd().run(Target([model], 100), images, wrong_labels, Context(Threat(norm, 0.01), 0, 10))
    assert points.shape == images.shape
    assert len(calls) == 1
