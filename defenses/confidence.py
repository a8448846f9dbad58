"""The simplest detector: a threshold on the model's own confidence."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar

from torch import Tensor, nn

from defenses.base import Model, State, Train
from defenses.detector import Detecting, fit_threshold, held_out_rows, require_rate


@dataclass(frozen=True)
class Confidence:
    """Refuses an input where the two largest logits are close.

    By the measure of Tramèr (ICML 2022) this is a true gain on a robust model, so any other detector has to beat it.

    Args:
        rate: The share of clean training images to refuse, which sets the threshold.
    """

    rate: float = 0.05

    version: ClassVar = 1
    needs: ClassVar = {"train"}
    rejects: ClassVar = True

    def __post_init__(self) -> None:
        """Checks the user's `rate`: the share of clean images that this detector of unsure predictions refuses."""
        require_rate(self.rate)

    def fit(self, model: Model, train: Train) -> State:
        """Fits the detector's threshold on the gap between the top two logits, for `wrap` to refuse unsure inputs by.

        It refuses the share `rate` of an evenly spaced sample of the training images (`held_out_rows`). The score,
        `closeness`, is minus that gap.
        """
        return {"threshold": fit_threshold(model, closeness, train, held_out_rows(train), self.rate)}

    def wrap(self, model: Model, state: State) -> nn.Module:
        """The model with an extra output, which refuses inputs whose top two logits are too close."""
        return Detecting(model, closeness, state["threshold"])


def closeness(model: Callable[[Tensor], Tensor], images: Tensor) -> tuple[Tensor, Tensor]:
    """The logits, and a score by which a detector refuses unsure predictions: the second logit minus the top one.

    It is 0 at a tie, and lower the more confident the model is.
    """
    logits = model(images)
    top_two = logits.topk(2).values
    return logits, top_two.diff()[:, 0]
