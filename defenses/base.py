"""The defence interface. These are protocols: a plugin imports none of them."""

from collections.abc import Callable, Iterator, Sequence
from typing import Protocol

from torch import Tensor, nn

State = dict[str, Tensor]
"""What `fit` learns. Its scalars are reported as the row's `fitted` values."""


class Model(Protocol):
    """The frozen classifier, an `nn.Module` in eval mode: pixels in [0, 1] in, logits out."""

    def __call__(self, images: Tensor) -> Tensor: ...

    def features(self, images: Tensor) -> Tensor:
        """The input of `head`."""
        ...

    @property
    def head(self) -> nn.Linear: ...


class Train(Protocol):
    """The training split. No test image is reachable from it."""

    @property
    def images(self) -> Tensor:
        """Float32 NCHW in [0, 1], on the CPU."""
        ...

    @property
    def labels(self) -> Tensor: ...

    @property
    def features(self) -> Tensor:
        """`model.features` of every image, extracted once for all defences, on the model's device."""
        ...

    def feature_batches(self) -> Iterator[Tensor]:
        """`features` in order, a part at a time, for a training set too large to hold."""
        ...

    @property
    def threat(self) -> tuple[str, float]:
        """The norm and eps, for a defence that lists "threat" in its `needs`."""
        ...

    def shared(self, name: str, compute: Callable[[], State]) -> State:
        """Runs `compute` once per model and run, whichever defence asks."""
        ...

    def count_robust(self, candidates: Sequence[nn.Module], rows: Tensor) -> list[int]:
        """How many of the training images at `rows` each candidate keeps under the `fast` attack. Needs "threat"."""
        ...


class Defense(Protocol):
    """docs/extending.md lists what it may declare, such as its `needs`."""

    def fit(self, model: Model, train: Train) -> State: ...

    def wrap(self, model: Model, state: State) -> nn.Module:
        """The defended classifier. Never changes `model`."""
        ...


class WithSurrogate(Defense, Protocol):
    def surrogate(self, model: Model, state: State) -> nn.Module:
        """A differentiable stand-in for what `wrap` returns."""
        ...


class NewHead(nn.Module):
    """The model's features under another head."""

    def __init__(self, model: Model, head: nn.Module) -> None:
        super().__init__()
        self.model, self.head = model, head

    def forward(self, images: Tensor) -> Tensor:
        logits: Tensor = self.head(self.model.features(images))
        return logits


def with_head_weight(model: Model, weight: Tensor) -> nn.Module:
    """The model with another weight matrix in its last layer, and the same bias."""
    head = nn.Linear(weight.shape[1], weight.shape[0], bias=False, device="meta")
    head.weight, head.bias = nn.Parameter(weight, requires_grad=False), model.head.bias
    return NewHead(model, head)


def require_positive(**parameters: float | None) -> None:
    for name, value in parameters.items():
        if value is not None and not 0 < value < float("inf"):
            raise ValueError(f"{name} must be above 0")
