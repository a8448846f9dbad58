import pytest
import torch
from scipy import stats

from attacks.base import Context, Threat
from attacks.resend import Resend
from attacks.target import Target
from attacks.threats.criterion import ACCEPTED_MISTAKE
from bench.evaluation.judge import Judge
from tests import models, plugins
from tests.helpers import defended_by

IMAGES, LABELS = models.toy_data(600, 2)
SIGMA = 0.06
EPS = 0.015


@pytest.mark.parametrize("tries", [1, 10])
def test_a_linear_model_under_gaussian_noise_keeps_the_closed_forms_share(tries):
    network = models.linear(2)
    threat = Threat("Linf", EPS)
    rows = torch.arange(600)
    defended = defended_by(plugins.Noise(SIGMA), network, IMAGES, LABELS, tries=tries)
    judge = Judge.of(defended)
    weight = network[1].weight.diff(dim=0)
    lead = network(IMAGES).diff()[:, 0] * (2 * LABELS - 1)

    def agrees(count, lead):
        chances = stats.norm.cdf(lead / (SIGMA * weight.norm())) ** tries
        return abs(count - chances.sum()) < 3 * (chances * (1 - chances)).sum() ** 0.5

    rows = rows[judge.predict(IMAGES, LABELS, rows) == LABELS]
    images = IMAGES[rows]
    labels = LABELS[rows]
    points = Resend().run(defended.target("averaged"), images, labels, Context(threat, 0, 2, (images,)))
    kept = int((judge.assess(points, images, labels, threat, rows).predictions == labels).sum())
    assert agrees(len(rows), lead)
    assert agrees(kept, lead - EPS * weight.abs().sum())
    assert not agrees(kept, lead)


def test_a_refusal_is_a_loss_when_clean_and_no_loss_under_attack():
    right, wrong, refused = torch.eye(3)
    cases = [(right, right, refused), (right, refused, refused), (right, right, wrong), (refused, refused, wrong)]
    draws = [torch.stack(each) for each in zip(*cases, strict=True)]
    labels = torch.zeros(4, dtype=torch.long)

    def predictions(every_draw, attacked):
        judge = Judge(Target([], 1, criterion=ACCEPTED_MISTAKE), 3, every_draw=every_draw)
        return judge.tally(draws, labels, attacked)[0].tolist()

    assert predictions(every_draw=False, attacked=False) == [0, -2, 0, -2]
    assert predictions(every_draw=False, attacked=True) == [0, 0, 0, 0]
    assert predictions(every_draw=True, attacked=False) == [0, -2, 1, 1]
    assert predictions(every_draw=True, attacked=True) == [0, 0, 1, 1]
