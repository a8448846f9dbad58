"""A change that no hash and no probe image shows is seen in the stored predictions."""

from pathlib import Path

import pytest

from tests import helpers
from tests.helpers import cli, run

pytestmark = pytest.mark.usefixtures("no_forecast")

RARE_BRANCH = """
import os
import torch
from tests import models

class Flipping(torch.nn.Sequential):
    def forward(self, images):
        logits = super().forward(images)
        chosen = models.toy_data(1200)[0][int(os.environ["FLIPPED_IMAGE"])]
        is_chosen = (images - chosen).flatten(1).abs().amax(1, keepdim=True) < 1e-6
        return torch.where(is_chosen, -logits, logits)

class Rare:
    def fit(self, model, train):
        return {}

    def wrap(self, model, state):
        return Flipping(model)
"""


@pytest.fixture
def flags(toy):
    Path("rare.py").write_text(RARE_BRANCH)
    return [*toy, "--n", 60, "--defenses", "rare.py:Rare", "--attacks", "none", "--no-timing", "--no-tracking"]


def test_a_row_that_no_longer_gives_its_stored_predictions_is_computed_afresh(flags, monkeypatch):
    for image in (40, 50, 40):
        monkeypatch.setenv("FLIPPED_IMAGE", str(image))
        run(*flags)
        assert not helpers.verdicts("clean", "Rare")[image]
        assert helpers.verdicts("clean", "Rare")[90 - image]


def test_a_row_that_still_gives_them_is_reused(flags, monkeypatch):
    monkeypatch.setenv("FLIPPED_IMAGE", "40")
    run(*flags)
    monkeypatch.setenv("FLIPPED_IMAGE", "50")
    assert "Rare afresh" in cli("run", *flags).err
    stored = helpers.attacked()
    assert "afresh" not in cli("run", *flags).err
    assert helpers.attacked() == stored
