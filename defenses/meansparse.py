"""MeanSparse: snaps the features near their channel's mean to that mean."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from defenses.base import Model, Shape, State, Train, require_positive

ACTIVATIONS = {"relu", "relu6", "leaky_relu", "prelu", "elu", "gelu", "silu", "mish", "softplus", "hardswish"}


@dataclass(frozen=True)
class MeanSparse:
    """Before each activation, a value within t standard deviations of its channel's training mean becomes that mean.

    This is MeanSparse (Amini et al. 2024). Activations are found as they are called, so functions count as layers do.

    Args:
        t: The threshold, in standard deviations. The authors use 0.15 to 0.25.
        images: The most training images that the means and deviations are measured on.
    """

    t: float = 0.2
    images: int = 5000

    version: ClassVar = 1
    needs: ClassVar = {"train"}

    def __post_init__(self) -> None:
        """Refuses a threshold or a number of images that isn't positive."""
        require_positive(t=self.t, images=self.images)

    def unsuited(self, model: Model, shape: Shape) -> str | None:
        """Why MeanSparse can't change a model in which no activation can be seen."""
        device = next(iter(model.layers[""].parameters()), torch.zeros(0)).device
        return None if _moments(model, torch.zeros(1, *shape, device=device)) else "it finds no activation in the model"

    def fit(self, model: Model, train: Train, batch_size: int = 50) -> State:
        """Measures the mean and the deviation of each channel before each activation, in the undefended model."""
        count = min(self.images, len(train.labels))
        rows = torch.linspace(0, len(train.labels) - 1, count).long()  # evenly spread, as the set may be sorted
        totals: dict[int, Tensor] = {}
        for batch in train.progress(rows.split(batch_size), "batches"):
            for index, moments in enumerate(_moments(model, train.images_at(batch))):
                totals[index] = totals.get(index, 0) + moments * len(batch) / count
        state = {}
        for index, (mean, mean_square) in totals.items():
            state[f"mean.{index}"] = mean.float()
            state[f"deviation.{index}"] = (mean_square - mean.square()).clamp_min(0).sqrt().float()
        return state

    def wrap(self, model: Model, state: State) -> nn.Module:
        """The model with the snapping before each of its activations."""
        return _Sparsified(model, state, self.t)


class _Sparsified(nn.Module):
    """The model under MeanSparse."""

    def __init__(self, model: Model, state: State, t: float) -> None:
        """Keeps the model, the statistics that `fit` measured, and the threshold."""
        super().__init__()
        self.model = model
        self.state = state
        self.t = t

    def forward(self, images: Tensor) -> Tensor:
        """The logits, with the values near each channel's mean replaced."""
        with BeforeActivations(self.snap):
            return self.model(images)

    def snap(self, index: int, values: Tensor) -> Tensor:
        """The input of the activation number `index`, with the values near their channel's mean set to it."""
        mean = self.state[f"mean.{index}"].to(values)
        threshold = self.t * self.state[f"deviation.{index}"].to(values)
        return torch.where((values.detach() - mean).abs_() < threshold, mean, values)


class BeforeActivations(TorchFunctionMode):
    """A context in which `change` gets the number and the input of each activation, and gives its new input."""

    def __init__(self, change: Callable[[int, Tensor], Tensor]) -> None:
        """Starts to count the activations from 0."""
        super().__init__()
        self._change = change
        self._count = 0

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        """Runs one operation, on the changed input if it is an activation."""
        name = getattr(func, "__name__", "")
        if name.removesuffix("_") in ACTIVATIONS and args:
            changed = self._change(self._count, args[0])
            self._count += 1
            is_in_place = name.endswith("_") or (kwargs or {}).get("inplace")
            args = (args[0].copy_(changed) if is_in_place else changed, *args[1:])
        return func(*args, **kwargs or {})


@torch.no_grad()
def _moments(model: Model, images: Tensor) -> list[Tensor]:
    """For each activation, the mean and the mean square of each channel of its input, shaped to broadcast over that."""
    moments = []

    def measure(index: int, values: Tensor) -> Tensor:
        """Notes the moments of one activation's input, and leaves it as it is."""
        channels = 2 if values.dim() == 3 else 1  # a transformer's tokens come before their channels
        others = [dim for dim in range(values.dim()) if dim != channels]
        powers = (values, values.square())
        moments.append(torch.stack([power.mean(others, keepdim=True).double() for power in powers]))
        return values

    with BeforeActivations(measure):
        model(images)
    return moments
