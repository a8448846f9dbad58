"""The interface between a defence and the harness, and a few building blocks for defences.

A defence is any object with the two methods of `Defense`. The harness calls `fit` with the classifier (`Model`) and
the training split (`Train`), passes the result to `wrap`, and attacks the module that `wrap` returns.

The types are protocols, so a plugin need not import them. docs/extending.md has examples.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol, TypeVar

import torch
from torch import Tensor, nn

State = dict[str, Tensor]
"""The tensors that `fit` learns and `wrap` receives. Scalars among them are reported as the row's `fitted` values."""

Shape = tuple[int, ...]
"""The shape of one image: channels, height, width."""

Hook = Callable[[Tensor, Tensor], Tensor | None]
"""A function of a layer's input and output. What it returns, unless None, replaces the output."""

T = TypeVar("T")


class UnsuitedError(ValueError):
    """Raised by `fit` when the defence turns out not to apply to this model or data. The message says why.

    A survey lists the defence's row with that reason. In any other run the row fails, and the others go on.
    """


class Prompt(Protocol):
    """A zero-shot model's last layer as a differentiable function of the first tokens of its prompt."""

    context: Tensor
    """The embeddings of those tokens, of shape (tokens, token width)."""

    def __call__(self, context: Tensor) -> Tensor:
        """The last layer's weights, of shape (classes, width), with `context` in their place."""
        ...


class Model(Protocol):
    """The classifier to defend: a frozen `nn.Module` in eval mode, with any normalisation inside it."""

    def __call__(self, images: Tensor) -> Tensor:
        """The logits, of shape (N, classes), for NCHW `images` with pixels in [0, 1]."""
        ...

    def features(self, images: Tensor) -> Tensor:
        """The input of `head` for these images, of shape (N, width): `head(features(images))` gives the logits."""
        ...

    def embedding(self, images: Tensor) -> Tensor:
        """The image embeddings, for a defence that works on them: a CLIP-like model's before they are normalised.

        For any other model, they are its `features`, the input of the last layer.
        """
        ...

    @property
    def prompts(self) -> Sequence[str]:
        """A CLIP-like model's prompt templates, each with `{}` for the class's name. Empty for any other model."""
        ...

    def embed_text(self, prompts: Sequence[str]) -> Tensor:
        """A zero-shot model's text embedding of each prompt, as rows of unit length.

        Call this in `fit`, since it may have to load the text encoder.
        """
        ...

    def tunable_prompt(self, tokens: int) -> Prompt:
        """A zero-shot model's first prompt, for a defence that tunes so many of its `tokens`. Call it in `wrap`."""
        ...

    def source(self, name: str) -> nn.Module:
        """A frozen second model, named as in --models. The defence's attribute `source_model` must name it too."""
        ...

    @property
    def head(self) -> nn.Linear:
        """The classifier's last linear layer, for a defence to read or replace. Not every model has one.

        A defence that uses it lists "head" in its `needs` attribute, so that such a model is refused at once.
        """
        ...

    @property
    def layers(self) -> Mapping[str, nn.Module]:
        """The network's modules by name, for a defence that reads or changes inner layers.

        Such a defence lists "layers" in its `needs` attribute.
        """
        ...

    def hooked(self, hooks: Mapping[str, Hook]) -> AbstractContextManager[None]:
        """A context in which every call of the model runs the given hooks, to read or change inner activations.

        Args:
            hooks: Maps a name in `layers` to the function to run after that layer.
        """
        ...

    def around(self, defended: nn.Module, shape: Shape) -> "Model":
        """Presents a defended classifier as a `Model`, so that a further defence can be put around it.

        Args:
            defended: The classifier that a defence has built on this model.
            shape: The shape of one input image, with which the last linear layer of `defended` is found.
        """
        ...


class Train(Protocol):
    """The training split, and services for fitting on it. No test image is reachable from it."""

    @property
    def images(self) -> Tensor:
        """All training images: float32 NCHW in [0, 1], on the CPU. For a large set, use `images_at`."""
        ...

    def images_at(self, rows: Tensor) -> Tensor:
        """The training images with the indices `rows`, on the model's device. No other image is loaded."""
        ...

    @property
    def labels(self) -> Tensor:
        """The class number of every training image, on the CPU, for a defence to fit on."""
        ...

    @property
    def image_shape(self) -> Shape:
        """One image's (channels, height, width). A defence may read it even where the data has no training split."""
        ...

    @property
    def device(self) -> torch.device:
        """The model's device, for the tensors that a defence makes. It is known even with no training split."""
        ...

    @property
    def features(self) -> Tensor:
        """The last layer's input for every training image, on the model's device. Extracted once for all defences."""
        ...

    def feature_batches(self) -> Iterator[Tensor]:
        """Yields the last layer's input for all training images in order, in batches, for a set too large to hold."""
        ...

    @property
    def threat(self) -> tuple[str, float]:
        """The norm ("Linf", "L2" or "L1") and the eps of the attacks, for a defence that tunes itself to them.

        Such a defence lists "threat" in its `needs` attribute, and is then fitted for each eps.
        """
        ...

    def shared(self, name: str, compute: Callable[[], State]) -> State:
        """Caches costly work that several defences share: `compute` runs once for each model in an experiment.

        Args:
            name: What is computed, such as "spectrum".
            compute: The computation. Two calls share a result only if their functions and closures are equal too.
        """
        ...

    def count_robust(self, candidates: Sequence[nn.Module], rows: Tensor) -> list[int]:
        """Counts the training images on which each candidate resists our PGD attack, for a defence to tune itself.

        It is a short form of `fast`, at the run's norm and eps. So the defence must list "threat" in its `needs`.

        Args:
            candidates: Defended classifiers, such as `wrap` returns.
            rows: The indices of the training images to attack.
        """
        ...

    def attacked(self, rows: Tensor) -> Tensor:
        """For each of the training images `rows`, the point within eps where the undefended model does worst.

        The defence must list "threat" in its `needs`.
        """
        ...

    def progress(self, steps: Sequence[T], name: str) -> Iterable[T]:
        """Yields `steps` and moves a progress bar, for a long fit. `name` says what they are, such as "batches"."""
        ...

    def seen_by(self, model: Model) -> "Train":
        """The same training split, but with the `features` that another `model` computes.

        Where defences are nested, the outer one is fitted on this, with the model as the inner one defends it.
        """
        ...


class Defense(Protocol):
    """A test-time defence. Its parameters are its constructor's arguments, which users set as `name@key=value`.

    It may also declare how it must be treated, by attributes such as `needs`, `randomized`, `rejects` and
    `remembers`. docs/extending.md lists them all.
    """

    def fit(self, model: Model, train: Train) -> State:
        """Learns whatever the defence needs before it sees a test image.

        Args:
            model: The classifier to defend.
            train: The training split.

        Returns:
            The tensors for `wrap`: `{}` if there is nothing to learn.
        """
        ...

    def wrap(self, model: Model, state: State) -> nn.Module:
        """Builds the defended classifier, which maps images in [0, 1] to logits.

        Args:
            model: The classifier to defend. It must be left unchanged.
            state: The tensors that this defence's `fit` learned.
        """
        ...


class WithSurrogate(Defense, Protocol):
    """A defence that lets no gradient through, and offers attacks a differentiable approximation of itself."""

    def surrogate(self, model: Model, state: State) -> nn.Module:
        """A differentiable stand-in for the classifier that `wrap` builds, from which attacks take gradients (BPDA)."""
        ...


class WithCertificate(Defense, Protocol):
    """A defence that can prove its robustness, in the norm that its `certified_norm` names (by default "L2")."""

    def certify(self, model: Model, state: State, images: Tensor) -> tuple[Tensor, Tensor]:
        """Proves a radius of robustness for each image of a batch, from which the certified accuracy is reported.

        Args:
            model: The classifier to defend.
            state: The tensors that this defence's `fit` learned.
            images: The clean images.

        Returns:
            Each image's class, and the radius within which the defence accepts no other class. The radius is 0 where
            nothing is proven.
        """
        ...


class Preprocessed(nn.Module):
    """A classifier that transforms its input before the model sees it.

    Args:
        transform: A function or module from a batch of images to a batch of images.
        model: The classifier to defend.
    """

    def __init__(self, transform: Callable[[Tensor], Tensor], model: Model) -> None:
        """Builds a defended classifier that applies `transform`, such as JPEG compression, before `model`."""
        super().__init__()
        self.transform = transform
        self.model = model

    def forward(self, images: Tensor) -> Tensor:
        """The model's logits for the images after the defence has preprocessed them."""
        return self.model(self.transform(images))


class ThroughNumpy(nn.Module):
    """A function of NumPy arrays, such as one of ART's pre- or postprocessors, as a layer. No gradient passes it.

    Args:
        function: From a batch of images, or of logits, to another. If it returns a tuple, the first item is taken.
    """

    def __init__(self, function: Callable[[Any], Any]) -> None:
        """Keeps the `function` to call."""
        super().__init__()
        self.function = function

    def forward(self, batch: Tensor) -> Tensor:
        """The function's value, with the type and on the device of `batch`."""
        output = self.function(batch.numpy(force=True).copy())  # a copy, as the function may work in place
        array = output[0] if isinstance(output, tuple) else output
        return batch.new_tensor(array.copy())  # PyTorch refuses the negative strides of a mirrored view


class NewHead(nn.Module):
    """A classifier that keeps the model's features and replaces its last linear layer.

    Args:
        model: The classifier to defend.
        head: A module from `model.features` to logits.
    """

    def __init__(self, model: Model, head: nn.Module) -> None:
        """Builds a defended classifier that keeps `model`'s features, and uses `head` in place of its last layer."""
        super().__init__()
        self.model = model
        self.head = head

    def forward(self, images: Tensor) -> Tensor:
        """The logits of a defence's own last layer, `head`, on the model's unchanged features."""
        logits: Tensor = self.head(self.model.features(images))
        return logits


def with_head_weight(model: Model, weight: Tensor) -> nn.Module:
    """A classifier like `model`, with `weight` (classes, width) in its last linear layer and the same bias.

    It serves defences that change only those weights. `model` itself is left as it is.
    """
    classes, width = weight.shape
    # On the meta device, so that no random weights are drawn only to be replaced.
    head = nn.Linear(width, classes, bias=False, device="meta")
    head.weight = nn.Parameter(weight, requires_grad=False)
    head.bias = model.head.bias
    return NewHead(model, head)


def require_positive(**parameters: float | None) -> None:
    """Checks a defence's parameters: raises a ValueError that names the first one that isn't finite and above 0.

    None passes, as it stands for a default. Call this in `__post_init__`: `require_positive(steps=self.steps)`.
    """
    for name, value in parameters.items():
        if value is not None and not 0 < value < float("inf"):
            raise ValueError(f"{name} must be above 0")
