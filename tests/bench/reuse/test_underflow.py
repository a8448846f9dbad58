import pytest
import torch

import bench
from bench.models import boundary
from tests import models
from tests.helpers import attacked
from tests.plugins import Stateless

pytestmark = pytest.mark.usefixtures("no_forecast")
IMAGES, LABELS = models.toy_data(40)
IMAGES[30:, 0, 5, 5] = 1


class LogProbabilities(Stateless):
    """They underflow, if at all, on the last ten images, which no probe sees."""

    def __init__(self, scale):
        self.scale = scale

    def apply(self, model, images):
        return (model(images) * torch.where(images[:, 0, 5, 5:] == 1, self.scale, 1)).softmax(1).log()


@pytest.mark.parametrize("scale", [1, 1000])
def test_stored_results_are_computed_afresh_only_where_underflow_spoilt_them(scale, monkeypatch):
    def clean():
        options = {"attacks": "none", "timing": False, "out": "results"}
        return bench.evaluate(models.linear(), IMAGES, LABELS, defenses=[LogProbabilities(scale)], **options).clean

    with monkeypatch.context() as as_released:
        as_released.setattr(boundary.Boundary, "forward", lambda self, images: self.inner(images))
        as_released.setattr("bench.models.defended.remedies_for_defense", lambda *_: boundary.Remedies())
        plain, earlier = clean()
    assert (earlier < plain) == (scale > 1)
    before = attacked()
    assert clean().tolist() == [plain, plain]
    after = attacked()
    assert (after != before) == (scale > 1)
    assert (clean().tolist(), attacked()) == ([plain, plain], after)
