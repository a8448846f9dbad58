import pytest
import torch

from attacks.audit.rays import RayS
from attacks.base import Context, Threat
from attacks.target import Target
from tests import models
from tests.attacks.toy import behind, plain
from tests.helpers import IMAGES, LABELS, robust


def test_rays_needs_only_labels_and_never_breaks_a_robust_image():
    model = models.linear()
    threat = Threat("Linf", 0.03)
    labels_only = Target([lambda images: torch.eye(10)[model(images).argmax(1)]], 200)
    points = RayS().run(labels_only, IMAGES, LABELS, Context(threat, 0, 10))
    resisted = (model(points).argmax(1) == LABELS).numpy()
    assert threat.admits(points, IMAGES).all()
    assert resisted[robust()].all()
    assert resisted[~robust()].mean() < 0.5


@pytest.mark.parametrize(("randomized", "findings"), [(False, {}), (True, {"applied": False})])
def test_rays_does_not_apply_to_a_random_defence(randomized, findings):
    model, context = behind(plain, randomized)
    points = RayS(queries=5).run(model, IMAGES[:4], LABELS[:4], context)
    assert context.findings == findings
    assert torch.equal(points, IMAGES[:4]) == randomized
