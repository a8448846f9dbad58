from dataclasses import dataclass
from typing import ClassVar

from torch import Tensor, nn

from defenses.base import Model, State, Train, require_positive


@dataclass(frozen=True)
class LogitScale:
    """A control that multiplies the logits. It changes no decision, so any gain shown for it is an illusion."""

    scale: float = 1000.0

    version: ClassVar = 1
    needs: ClassVar = frozenset[str]()

    def __post_init__(self) -> None:
        require_positive(scale=self.scale)

    def fit(self, model: Model, train: Train) -> State:
        return {}

    def wrap(self, model: Model, state: State) -> nn.Module:
        return _Scaled(model, self.scale)


class _Scaled(nn.Module):
    def __init__(self, model: Model, scale: float) -> None:
        super().__init__()
        self.model = model
        self.scale = scale

    def forward(self, images: Tensor) -> Tensor:
        return self.scale * self.model(images)
