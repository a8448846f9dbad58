"""AID-Purifier: purification by a discriminator of clean from adversarial images."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from defenses.base import Model, Shape, State, Train, require_positive


@dataclass(frozen=True)
class Aid:
    """Trains a discriminator of clean from attacked images on inner layers, and moves each image up its score.

    This is AID-Purifier (Hwang et al., arXiv 2107.06456). The authors pick two layers of a WideResNet, and their
    discriminator has a branch for each. We read the convolutions a quarter and half of the way through any network,
    into one small MLP with standardised inputs.

    Args:
        radius: The Linf radius of both the attack that the discriminator is trained on and the purification.
    """

    radius: float = 8 / 255

    version: ClassVar = 2
    needs: ClassVar = {"layers", "train"}

    def __post_init__(self) -> None:
        """Checks the user's `radius`: the Linf bound of both AID-Purifier's purification and its training attack."""
        require_positive(radius=self.radius)

    def unsuited(self, model: Model, shape: Shape) -> str | None:
        """Why AID-Purifier can't defend this model, for the user: it must read inner convolutions. None if it can."""
        if not _convolution_names(model):
            return "it reads convolutional layers, and the model shows none"
        if _convolutions_get_only_the_image(model, shape):
            return "it reads inner convolutional layers, and the model's get only the image, as in a vision transformer"
        return None

    def fit(self, model: Model, train: Train) -> State:
        """Trains AID-Purifier's discriminator of clean from adversarial images, and returns its weights for `wrap`."""
        return dict(_train_discriminator(model, train, self.radius).state_dict())

    def wrap(self, model: Model, state: State) -> nn.Module:
        """The defended classifier: AID-Purifier moves each image to where its discriminator finds it cleanest."""
        # `centre` holds a mean for each of the discriminator's inputs, so it gives their number.
        discriminator = _Discriminator(len(state["centre"]))
        discriminator.load_state_dict(state)
        return _Purified(model, discriminator.requires_grad_(False), self.radius)


class _Discriminator(nn.Module):
    """An MLP that scores how clean an image is, from `width` channel means of the model's inner activations."""

    def __init__(self, width: int, hidden: int = 128) -> None:
        """Builds AID-Purifier's MLP, which tells clean from adversarial images by `width` means of inner activations.

        Training sets `centre` and `scale`, which standardise those inputs.
        """
        super().__init__()
        self.centre: Tensor = nn.Buffer(torch.zeros(width))
        self.scale: Tensor = nn.Buffer(torch.ones(width))
        self.mlp = nn.Sequential(nn.Linear(width, hidden), nn.ReLU(), nn.Linear(hidden, 1))

    def forward(self, channel_means: Tensor) -> Tensor:
        """Scores how clean each image looks, from the channel means of inner activations. Higher is cleaner."""
        scores: Tensor = self.mlp((channel_means - self.centre) / self.scale)
        return scores[:, 0]


class _Purified(nn.Module):
    """The model behind AID's purifier."""

    def __init__(self, model: Model, discriminator: _Discriminator, radius: float) -> None:
        """Puts AID-Purifier before the model. It may move each pixel by `radius` to raise the discriminator's score."""
        super().__init__()
        self.model = model
        self.discriminator = discriminator
        self.radius = radius

    def forward(self, images: Tensor) -> Tensor:
        """Moves each image, by PGD, to where the discriminator finds it cleanest, and classifies it there."""

        def cleanness(points: Tensor) -> Tensor:
            """The discriminator's score, which the purifier raises: the higher, the less an image looks attacked."""
            scores: Tensor = self.discriminator(_discriminator_input(self.model, points))
            return scores

        origin = images.detach()
        purified = _maximise_by_pgd(cleanness, origin, self.radius, step_size=self.radius / 4)
        # The difference is zero. It passes gradients to the input as if the purifying change were a constant.
        return self.model(purified + (images - origin))


def _train_discriminator(
    model: Model, train: Train, radius: float, batch_size: int = 128, overshoot: float = 1.5
) -> _Discriminator:
    """Trains AID's discriminator for one epoch on random mixtures of clean and adversarial training images.

    The soft label of a mixture is its clean share. The adversarial end is a PGD perturbation of Linf size `radius`,
    lengthened by the factor `overshoot`.
    """
    batches = torch.randperm(len(train.labels)).split(batch_size)
    # The first batch sets how the inputs are standardised.
    first_inputs = _discriminator_input(model, train.images_at(batches[0]))
    device = first_inputs.device
    discriminator = _Discriminator(first_inputs.shape[1]).to(device)
    discriminator.centre = first_inputs.mean(0)
    discriminator.scale = first_inputs.std(0, correction=0).clamp_min(1e-6)

    optimizer = torch.optim.SGD(discriminator.parameters(), lr=0.01, momentum=0.9, weight_decay=2e-4)
    for rows in train.progress(batches, "batches"):
        images = train.images_at(rows)
        labels = train.labels[rows].to(device)
        adversarial = _maximise_by_pgd(partial(_cross_entropy, model, labels), images, radius, step_size=radius / 8)
        overshot = (images + overshoot * (adversarial - images)).clamp(0, 1)
        clean_share = torch.rand(len(rows)).to(images)
        mixed = overshot.lerp(images, clean_share.view(-1, 1, 1, 1))
        optimizer.zero_grad()
        with torch.enable_grad():
            scores = discriminator(_discriminator_input(model, mixed))
            F.binary_cross_entropy_with_logits(scores, clean_share).backward()
        optimizer.step()
    return discriminator


def _convolution_names(model: Model) -> list[str]:
    """The names of the model's convolutions in order, from which AID-Purifier picks the layers that it reads."""
    return [name for name, layer in model.layers.items() if isinstance(layer, nn.Conv2d)]


def _discriminator_input(model: Model, images: Tensor) -> Tensor:
    """What AID's discriminator reads: for each image, the channel means of the chosen inner layers, joined."""
    return torch.cat(_channel_means(model, images), 1)


def _channel_means(model: Model, images: Tensor, depths: tuple[float, ...] = (1 / 4, 1 / 2)) -> list[Tensor]:
    """What AID's discriminator reads: each channel's spatial mean at the convolutions `depths` of the way through.

    The layers' inputs are read, and not their outputs, because they follow an activation, where a perturbation shifts
    the mean.
    """
    names = _convolution_names(model)
    means = []

    def record_means(inputs: Tensor, outputs: Tensor) -> None:
        """A hook on a convolution, which collects each input channel's spatial mean for AID's discriminator."""
        means.append(inputs.mean((2, 3)))

    with model.hooked({names[round(depth * len(names))]: record_means for depth in depths}):
        model(images)
    return means


def _convolutions_get_only_the_image(model: Model, shape: Shape) -> bool:
    """Whether the convolutions that AID reads get the image itself, as a vision transformer's patch embedding does.

    The discriminator would then see nothing but the mean colour. The test is whether a flat grey image and a ramp of
    the same mean colour look alike to it.
    """
    channels, _, width = shape
    first_convolution = model.layers[_convolution_names(model)[0]]
    # The parameter only gives the device.
    flat = next(first_convolution.parameters()).new_full(shape, 0.5, dtype=torch.float32)
    ramp = torch.linspace(0, 1, width, device=flat.device).expand(shape)
    return all(
        len(flat_means) == channels and torch.allclose(flat_means, ramp_means, atol=1e-3)
        for flat_means, ramp_means in _channel_means(model, torch.stack([flat, ramp]))
    )


def _cross_entropy(model: Model, labels: Tensor, images: Tensor) -> Tensor:
    """The model's cross-entropy on each image, which PGD raises to make adversarial examples for AID's training."""
    return F.cross_entropy(model(images), labels, reduction="none")


def _maximise_by_pgd(
    score: Callable[[Tensor], Tensor], origin: Tensor, radius: float, step_size: float, steps: int = 10
) -> Tensor:
    """Raises each image's `score` by Linf PGD with no random start, within `radius` of `origin` and within [0, 1].

    AID-Purifier uses it both to attack its training images and to purify test images.
    """
    point = origin
    for _ in range(steps):
        with torch.enable_grad():
            point = point.detach().requires_grad_()
            (gradient,) = torch.autograd.grad(score(point).sum(), point)
        point = point.detach() + step_size * gradient.sign()
        point = point.clamp(origin - radius, origin + radius).clamp(0, 1)
    return point
