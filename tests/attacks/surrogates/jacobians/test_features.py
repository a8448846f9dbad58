import pytest
import torch
import torch.nn.functional as F

from attacks.audit.adaptive import Ascent, FeatureSteps, Inner
from defenses.antiadv import AntiAdv
from defenses.ttc import Ttc
from tests import models
from tests.attacks.audit.outcome import COUNT, outcome_of
from tests.helpers import robust
from tests.plugins import Stateless


class Turned(Stateless):
    """Constant steps that end on the mirror image, and shrink the gradient until it underflows."""

    def apply(self, model, images):
        features = model.features(images)
        goal = features.detach().flip(1).roll(-12, 1)
        for _ in range(40):
            features = features / 30 + (goal - features.detach() / 30)
        layer = models.linear()[1]
        return F.linear(features, layer.weight.flip(1).roll(-12, 1), layer.bias)


def test_steps_on_the_features_are_measured_where_their_gradient_has_vanished():
    network = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(36, 10))  # its own head is no guide
    closed_form = robust()[:COUNT].sum()
    assert not outcome_of(Ascent(), Turned(), network).applied
    measured = outcome_of(FeatureSteps(), Turned(), network)
    assert measured.applied
    assert measured.robust == closed_form
    assert outcome_of(Inner(), Turned(), network).robust > closed_form + 5


@pytest.mark.parametrize("defense", [AntiAdv(), Ttc()])
def test_finite_differences_do_not_apply_without_such_steps(defense):
    assert not outcome_of(FeatureSteps(), defense, models.convolutional()).applied
