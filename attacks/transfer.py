"""Transfer from the undefended model (Croce et al., ICML 2022, arXiv 2202.13711)."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from attacks import losses
from attacks.base import Context, Threat, per_image
from attacks.search.persistence import persist
from attacks.search.runs import climb, cosine
from attacks.search.schedule import Search
from attacks.target import Target

TARGETED_POINTS = 3
STEPS = 10


@dataclass(frozen=True)
class Transfer:
    """Shows the defence the points of highest loss on the undefended model, also where that attack failed."""

    source: str | None = None
    """Another model to make the points on, named as in --models."""

    unhashed: ClassVar = ("cost", "uses_hints", "source_model")
    version: ClassVar = 1
    relies_on: ClassVar = "transfer"
    added_for: ClassVar = "doubtful-gradients"
    cost: ClassVar = (TARGETED_POINTS + 1, 0)
    uses_hints: ClassVar = "always"

    def __post_init__(self) -> None:
        if self.source is not None:
            for name, value in {"source_model": self.source, "uses_hints": None, "cost": HighestLoss.cost}.items():
                object.__setattr__(self, name, value)

    def run(self, model: Target, images: Tensor, labels: Tensor, context: Context) -> Tensor:
        if context.source is not None:
            return HighestLoss().run(context.source, images, labels, context)
        return torch.stack(context.hints)


@dataclass(frozen=True)
class HighestLoss:
    """Makes the hints: a point for the margin, for each runner-up target, and for the cross-entropy."""

    version: ClassVar = 1
    cost: ClassVar = (90, 90)
    gradients: ClassVar = "direct"

    def run(self, model: Target, images: Tensor, labels: Tensor, context: Context) -> Tensor:
        search = Search(model, images, labels, context)
        search.run(rank_all=True)
        persist(search, context)
        points = [_ascend(model, context.threat, images, search.closest, losses.margin, labels)]
        rows = torch.arange(len(images), device=images.device)
        for pairs in search.margins.argsort(1, descending=True)[:, 1:TARGETED_POINTS].unbind(1):
            start = search.points[rows, pairs]
            targets = search.targets[rows, pairs]
            points.append(_ascend(model, context.threat, images, start, losses.targeted_margin, labels, targets))
        points.append(_ascend(model, context.threat, images, points[0], losses.cross_entropy, labels))
        return torch.stack(points)


def _ascend(
    model: Target, threat: Threat, images: Tensor, points: Tensor, loss: Callable[..., Tensor], *arguments: Tensor
) -> Tensor:
    """The point of highest loss on a short run, which goes on past a misclassification."""
    best = points
    highest = images.new_full((len(images),), -torch.inf)
    velocity = torch.zeros_like(images)
    for size in cosine(torch.linspace(0, 1, STEPS + 1, device=images.device)):
        _, values, gradient = model.gradient(points, loss, *arguments)
        better = values > highest
        best = torch.where(per_image(better, points), points, best)
        highest = torch.where(better, values, highest)
        points = climb(threat, images, points, velocity, gradient, size)
    return best
