"""A control that masks gradients and changes no prediction."""

from dataclasses import dataclass
from typing import ClassVar

from torch import Tensor, nn

from defenses.base import Model, State, Train, require_positive


@dataclass(frozen=True)
class LogitScale:
    """A control that multiplies the logits. It changes no decision, so any gain shown for it is an illusion.

    Large logits saturate the softmax, so that the gradient of the cross-entropy rounds to zero and weak attacks fail.

    Args:
        scale: The factor on the logits.
    """

    scale: float = 1000.0

    version: ClassVar = 1
    needs: ClassVar = frozenset[str]()

    def __post_init__(self) -> None:
        """Checks the user's factor on the logits. Only a positive one leaves every prediction as it is."""
        require_positive(scale=self.scale)

    def fit(self, model: Model, train: Train) -> State:
        """Scaling the logits needs no training, so there are no tensors to pass to `wrap`."""
        return {}

    def wrap(self, model: Model, state: State) -> nn.Module:
        """The model with its logits multiplied by `scale`: a sham defence, which shows if attacks fall for masking."""
        return _Scaled(model, self.scale)


class _Scaled(nn.Module):
    """The model with its logits multiplied by `scale`."""

    def __init__(self, model: Model, scale: float) -> None:
        """Wraps the model in a sham defence that multiplies its logits by `scale`, and so only masks gradients."""
        super().__init__()
        self.model = model
        self.scale = scale

    def forward(self, images: Tensor) -> Tensor:
        """The logits times `scale`. No prediction changes, but the softmax saturates, which masks the gradient."""
        return self.scale * self.model(images)
