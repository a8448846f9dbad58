"""AID-Purifier (Hwang et al., arXiv 2107.06456).

They pick two layers of a WideResNet, and their discriminator has a branch for each. We read the convolutions a quarter
and half of the way through any network, into one small MLP with standardised inputs.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from defenses.base import Model, Shape, State, Train, require_positive

DEPTHS = 1 / 4, 1 / 2
BATCH = 128
HIDDEN = 128
STEPS = 10
OVERSHOOT = 1.5


@dataclass(frozen=True)
class Aid:
    """Trains a discriminator of clean from attacked images on inner layers, and moves each image up its score."""

    radius: float = 8 / 255
    """In Linf: of the training attack, and of the purification."""

    version: ClassVar = 2
    needs: ClassVar = {"layers", "train"}

    def __post_init__(self) -> None:
        require_positive(radius=self.radius)

    def unsuited(self, model: Model, shape: Shape) -> str | None:
        if not _convolutions(model):
            return "it reads convolutional layers, and the model shows none"
        if _reads_only_the_image(model, shape):
            return "it reads inner convolutional layers, and the model's get only the image, as in a vision transformer"
        return None

    def fit(self, model: Model, train: Train) -> State:
        batches = torch.randperm(len(train.labels)).split(BATCH)
        first = _read(model, train.images_at(batches[0]))
        discriminator = _Discriminator(first.shape[1]).to(first.device)
        discriminator.centre = first.mean(0)
        discriminator.scale = first.std(0, correction=0).clamp_min(1e-6)
        optimizer = torch.optim.SGD(discriminator.parameters(), lr=0.01, momentum=0.9, weight_decay=2e-4)
        for rows in train.progress(batches, "batches"):
            images = train.images_at(rows)
            labels = train.labels[rows].to(first.device)
            attacked = _ascend(partial(_cross_entropy, model, labels), images, self.radius, self.radius / 8)
            clean_share = torch.rand(len(rows)).to(images)
            mixed = (images + OVERSHOOT * (attacked - images)).clamp(0, 1).lerp(images, clean_share.view(-1, 1, 1, 1))
            optimizer.zero_grad()
            with torch.enable_grad():
                F.binary_cross_entropy_with_logits(discriminator(_read(model, mixed)), clean_share).backward()
            optimizer.step()
        return dict(discriminator.state_dict())

    def wrap(self, model: Model, state: State) -> nn.Module:
        discriminator = _Discriminator(len(state["centre"]))
        discriminator.load_state_dict(state)
        return _Purified(model, discriminator.requires_grad_(False), self.radius)


class _Discriminator(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.centre: Tensor = nn.Buffer(torch.zeros(width))
        self.scale: Tensor = nn.Buffer(torch.ones(width))
        self.mlp = nn.Sequential(nn.Linear(width, HIDDEN), nn.ReLU(), nn.Linear(HIDDEN, 1))

    def forward(self, readings: Tensor) -> Tensor:
        scores: Tensor = self.mlp((readings - self.centre) / self.scale)
        return scores[:, 0]


class _Purified(nn.Module):
    def __init__(self, model: Model, discriminator: _Discriminator, radius: float) -> None:
        super().__init__()
        self.model = model
        self.discriminator = discriminator
        self.radius = radius

    def forward(self, images: Tensor) -> Tensor:
        origin = images.detach()
        point = _ascend(lambda x: self.discriminator(_read(self.model, x)), origin, self.radius, self.radius / 4)
        return self.model(point + (images - origin))


def _convolutions(model: Model) -> list[str]:
    return [name for name, layer in model.layers.items() if isinstance(layer, nn.Conv2d)]


def _read(model: Model, images: Tensor) -> Tensor:
    return torch.cat(_means(model, images), 1)


def _reads_only_the_image(model: Model, shape: Shape) -> bool:
    """The discriminator would then see nothing but the mean colour, which these two images share."""
    flat = next(model.layers[_convolutions(model)[0]].parameters()).new_full(shape, 0.5, dtype=torch.float32)
    ramp = torch.linspace(0, 1, shape[2], device=flat.device).expand(shape)
    means = _means(model, torch.stack([flat, ramp]))
    return all(len(first) == shape[0] and torch.allclose(first, second, atol=1e-3) for first, second in means)


def _means(model: Model, images: Tensor) -> list[Tensor]:
    """The spatial means of what two convolutions receive: after an activation, where a perturbation shifts a mean."""
    names = _convolutions(model)
    means = []

    def keep(inputs: Tensor, outputs: Tensor) -> None:
        means.append(inputs.mean((2, 3)))

    with model.hooked({names[round(depth * len(names))]: keep for depth in DEPTHS}):
        model(images)
    return means


def _cross_entropy(model: Model, labels: Tensor, images: Tensor) -> Tensor:
    return F.cross_entropy(model(images), labels, reduction="none")


def _ascend(score: Callable[[Tensor], Tensor], origin: Tensor, radius: float, step_size: float) -> Tensor:
    point = origin
    for _ in range(STEPS):
        with torch.enable_grad():
            point = point.detach().requires_grad_()
            (gradient,) = torch.autograd.grad(score(point).sum(), point)
        point = (point.detach() + step_size * gradient.sign()).clamp(origin - radius, origin + radius).clamp(0, 1)
    return point
