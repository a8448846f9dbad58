"""A threshold on the model's own margin: what any other detector has to beat (Tramèr, ICML 2022)."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar

from torch import Tensor, nn

from defenses.base import Model, State, Train
from defenses.detector import Detecting, fit_threshold, held_out, require_rate


@dataclass(frozen=True)
class Confidence:
    """Refuses an input where the two largest logits are close."""

    rate: float = 0.05

    version: ClassVar = 1
    needs: ClassVar = {"train"}
    rejects: ClassVar = True

    def __post_init__(self) -> None:
        require_rate(self.rate)

    def fit(self, model: Model, train: Train) -> State:
        return {"threshold": fit_threshold(model, closeness, train, held_out(train), self.rate)}

    def wrap(self, model: Model, state: State) -> nn.Module:
        return Detecting(model, closeness, state["threshold"])


def closeness(model: Callable[[Tensor], Tensor], images: Tensor) -> tuple[Tensor, Tensor]:
    logits = model(images)
    return logits, logits.topk(2).values.diff()[:, 0]
