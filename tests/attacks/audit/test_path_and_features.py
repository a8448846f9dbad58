"""The two attacks that Croce et al. needed: BPDA over a purifier's path, and feature matching."""

import pytest
import torch

from attacks.audit.adaptive import WayBack
from attacks.audit.feature_matching import FeatureMatching
from attacks.base import Context, Threat
from attacks.surrogates.diagnostics import purification_path
from defenses.antiadv import AntiAdv
from defenses.base import NewHead
from defenses.soap import Soap
from tests import helpers

THREAT = Threat("Linf", 0.03)


def test_a_purifiers_path_leaves_out_its_mirrored_crops():
    watched = helpers.defended_by(Soap(step_size=0.002)).watched()
    path = purification_path(watched, helpers.IMAGES, THREAT)
    # SOAP hands the model each point and then its crop, 21 times, and at last the purified image.
    assert path.tolist() == [0, 8, 16, 26, 34, 42]


def test_a_purifier_with_no_other_inputs_keeps_plain_bpda():
    assert purification_path(helpers.defended_by(AntiAdv(alpha=0.002)).watched(), helpers.IMAGES, THREAT) is None


@pytest.mark.parametrize(("defense", "is_learned"), [(Soap(), False), (AntiAdv(alpha=0.002), True)])
def test_no_jacobian_is_learned_through_a_long_purifier(defense, is_learned):
    watched = helpers.defended_by(defense).watched()
    surrogate = WayBack().build_surrogate(watched, helpers.IMAGES, Context(THREAT, 0, 10, watched=watched))
    assert (surrogate is not None) == is_learned


class Head(torch.nn.Module):
    def __init__(self, head, is_linear):
        super().__init__()
        self.head = head
        self.is_linear = is_linear

    def forward(self, features):
        logits = self.head(features)
        return 2 * logits if self.is_linear else logits.detach().softmax(1)


class WithHead:
    def __init__(self, is_linear):
        self.is_linear = is_linear

    def fit(self, model, train):
        return {}

    def wrap(self, model, state):
        return NewHead(model, Head(model.head, self.is_linear))


@pytest.mark.parametrize("is_linear", [False, True])
def test_feature_matching_breaks_a_head_with_no_gradient_and_spares_a_linear_one(is_linear):
    defended = helpers.defended_by(WithHead(is_linear))
    target = defended.target("direct")
    is_right = target(helpers.IMAGES).argmax(1) == helpers.LABELS
    images, labels = helpers.IMAGES[is_right], helpers.LABELS[is_right]
    context = Context(THREAT, 0, 10, watched=defended.watched())
    points = FeatureMatching().run(target, images, labels, context)
    is_broken = (target(points).argmax(1) != labels).numpy()
    assert THREAT.admits(points, images).all()
    assert context.findings.get("applied", True) != is_linear
    assert is_broken.any() != is_linear
    assert not (is_broken & helpers.robust()[is_right.numpy()]).any()
