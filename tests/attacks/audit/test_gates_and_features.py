import pytest
import torch
import torch.nn.functional as F

from attacks.audit.gates import Gate
from attacks.audit.pieces import Ascent, FeatureSteps, Inner
from attacks.base import Context, Threat
from defenses.antiadv import AntiAdv
from defenses.ttc import Ttc
from tests import models
from tests.helpers import IMAGES, LABELS, defended_by, provably_robust, robust
from tests.plugins import Stateless

COUNT = 40


class Gated(Stateless):
    """Any move of three pixels looks like an attack, and then the needless rows are blanked."""

    def apply(self, model, images):
        with torch.no_grad():
            is_suspect = (images[:, 0, 5, :3] - 0.5).square().sum(1) > 1e-3
        blanked = torch.cat([images[:, :, :4], torch.full_like(images[:, :, 4:], 0.5)], 2)
        return model(torch.where(is_suspect.view(-1, 1, 1, 1), blanked, images))


class Turned(Stateless):
    """Constant steps that end on the mirror image, and shrink the gradient until it underflows."""

    def apply(self, model, images):
        features = model.features(images)
        goal = features.detach().flip(1).roll(-12, 1)
        for _ in range(40):
            features = features / 30 + (goal - features.detach() / 30)
        return F.linear(features, models.linear()[1].weight.flip(1).roll(-12, 1), models.linear()[1].bias)


def left_by(attack, defense, network):
    defended = defended_by(defense, network)
    images = IMAGES[:COUNT]
    labels = LABELS[:COUNT]
    context = Context(Threat("Linf", 0.03), 0, 10, watched=defended.watched())
    model = defended.target("direct")
    candidates = attack.run(model, images, labels, context).view(-1, *images.shape)
    assert all(context.threat.admits(each, images).all() for each in candidates)
    kept = torch.stack([model(each).argmax(1) == labels for each in (images, *candidates)]).all(0)
    return int(kept.sum()), context.findings.get("applied", True)


def test_a_gate_is_kept_on_its_clean_side():
    frozen = models.fragile()[1]
    frozen.bias.data += 0.5 * frozen.weight.data[:, 30:33].sum(1)
    frozen.weight.data[:, 30:33] = 0
    without_those_pixels = provably_robust(frozen, IMAGES[:COUNT], LABELS[:COUNT], "Linf", 0.03).sum()
    assert (
        left_by(Gate(), Gated(), models.fragile())[0]
        <= without_those_pixels
        < left_by(Inner(), Gated(), models.fragile())[0] - 5
    )


def test_steps_on_the_features_are_measured_where_their_gradient_has_vanished():
    network = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(36, 10))  # its own head is no guide
    assert left_by(Ascent(), Turned(), network)[1] is False
    assert left_by(FeatureSteps(), Turned(), network) == (robust()[:COUNT].sum(), True)
    assert left_by(Inner(), Turned(), network)[0] > robust()[:COUNT].sum() + 5


@pytest.mark.parametrize(("defense", "has_gate"), [(AntiAdv(), False), (Ttc(), True)])
def test_each_applies_only_where_there_is_such_a_thing(defense, has_gate):
    assert left_by(Gate(), defense, models.convolutional())[1] == has_gate
    assert not left_by(FeatureSteps(), defense, models.convolutional())[1]
