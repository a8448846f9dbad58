"""The defence interface. Its types are protocols: a plugin need import none of them."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Protocol, TypeVar

import torch
from torch import Tensor, nn

State = dict[str, Tensor]
"""What `fit` learns. Its scalars are reported as the row's `fitted` values."""
Shape = tuple[int, ...]
"""Of one image: channels, height, width."""
Hook = Callable[[Tensor, Tensor], Tensor | None]
"""Gets a layer's input and output. What it returns, unless None, replaces the output."""
T = TypeVar("T")


class UnsuitedError(ValueError):
    """From `fit`: the defence doesn't apply after all. A survey lists its row; in other runs that row alone fails."""


class Model(Protocol):
    """The frozen classifier, an `nn.Module` in eval mode: pixels in [0, 1] in, logits out."""

    def __call__(self, images: Tensor) -> Tensor: ...

    def features(self, images: Tensor) -> Tensor:
        """The input of `head`."""
        ...

    def embedding(self, images: Tensor) -> Tensor:
        """A zero-shot model's `features` before they are normalised. Any other model's `features`."""
        ...

    @property
    def prompts(self) -> Sequence[str]:
        """A zero-shot model's, each with `{}` for the class. Empty for any other."""
        ...

    def embed_text(self, prompts: Sequence[str]) -> Tensor:
        """A zero-shot model's text embeddings, of unit length. Call it in `fit`: it may load the text tower."""
        ...

    @property
    def head(self) -> nn.Linear: ...

    @property
    def layers(self) -> Mapping[str, nn.Module]:
        """The network's modules by name, for a defence that lists "layers" in its `needs`."""
        ...

    def hooked(self, hooks: Mapping[str, Hook]) -> AbstractContextManager[None]:
        """Inside it, each call of the model runs these hooks after the layers that they name."""
        ...

    def around(self, defended: nn.Module, shape: Shape) -> "Model":
        """`defended`, which was built on this model, as the model for a further defence."""
        ...


class Train(Protocol):
    """The training split. No test image is reachable from it."""

    @property
    def images(self) -> Tensor:
        """Float32 NCHW in [0, 1], on the CPU."""
        ...

    def images_at(self, rows: Tensor) -> Tensor:
        """Those images alone, on the model's device."""
        ...

    @property
    def labels(self) -> Tensor: ...

    @property
    def image_shape(self) -> Shape:
        """It and `device` are known even where there is no training split."""
        ...

    @property
    def device(self) -> torch.device: ...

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

    def progress(self, steps: Sequence[T], name: str) -> Iterable[T]:
        """Yields `steps`, and moves the fit's progress bar."""
        ...

    def seen_by(self, model: Model) -> "Train":
        """The same images, with another model's features."""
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


class WithCertificate(Defense, Protocol):
    def certify(self, model: Model, state: State, images: Tensor) -> tuple[Tensor, Tensor]:
        """For each image a class, and the radius within which no other is accepted. It is 0 where nothing is proven."""
        ...


class Preprocessed(nn.Module):
    """The model behind a transformation of its input."""

    def __init__(self, transform: Callable[[Tensor], Tensor], model: Model) -> None:
        super().__init__()
        self.transform = transform
        self.model = model

    def forward(self, images: Tensor) -> Tensor:
        return self.model(self.transform(images))


class NewHead(nn.Module):
    """The model's features under another head."""

    def __init__(self, model: Model, head: nn.Module) -> None:
        super().__init__()
        self.model = model
        self.head = head

    def forward(self, images: Tensor) -> Tensor:
        logits: Tensor = self.head(self.model.features(images))
        return logits


def with_head_weight(model: Model, weight: Tensor) -> nn.Module:
    """The model with another weight matrix in its last layer, and the same bias."""
    head = nn.Linear(weight.shape[1], weight.shape[0], bias=False, device="meta")
    head.weight = nn.Parameter(weight, requires_grad=False)
    head.bias = model.head.bias
    return NewHead(model, head)


def require_positive(**parameters: float | None) -> None:
    for name, value in parameters.items():
        if value is not None and not 0 < value < float("inf"):
            raise ValueError(f"{name} must be above 0")
