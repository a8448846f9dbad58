"""Transfer from the undefended model (Croce et al., ICML 2022, arXiv 2202.13711)."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import ClassVar

import torch
from torch import Tensor

from attacks import losses
from attacks.base import Context, Threat, per_image
from attacks.pgd_loop import PgdRuns, cosine_schedule
from attacks.search.persistence import persist
from attacks.search.schedule import Search
from attacks.target import Target

# How many of an image's transfer examples aim at one wrong class each. One more raises the cross-entropy.
TARGETED_POINTS = 3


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
        """With a `source`, asks the harness for that model in place of the undefended model's transfer examples."""
        if self.source is not None:
            object.__setattr__(self, "source_model", self.source)
            object.__setattr__(self, "uses_hints", None)
            object.__setattr__(self, "cost", HighestLoss.cost)

    def run(self, model: Target, images: Tensor, labels: Tensor, context: Context) -> Tensor:
        """A stack of transfer examples, made on the `source` model or else by the harness. `model` is never called."""
        if context.source is not None:
            return HighestLoss().run(context.source, images, labels, context)
        return torch.stack(context.hints)


@dataclass(frozen=True)
class HighestLoss:
    """Makes transfer examples: a point for the margin, for each runner-up target, and for the cross-entropy."""

    version: ClassVar = 1
    cost: ClassVar = (90, 90)
    gradients: ClassVar = "direct"

    def run(self, model: Target, images: Tensor, labels: Tensor, context: Context) -> Tensor:
        """A stack of batches of high-loss points: `fast`'s search, and then a short PGD run for each loss.

        The search stops at the first mistake. The runs go on, as a confident mistake transfers better.
        """
        search = Search(model, images, labels, context)
        search.run(rank_all=True)
        persist(search, context)

        maximise = partial(_maximise_loss, model, context.threat, images)
        highest_margin = maximise(search.closest, losses.margin, labels)
        examples = [highest_margin]
        rows = torch.arange(len(images), device=images.device)
        runners_up = search.margins.argsort(1, descending=True)[:, 1:TARGETED_POINTS]
        for columns in runners_up.unbind(1):
            start = search.points[rows, columns]
            examples.append(maximise(start, losses.targeted_margin, labels, search.targets[rows, columns]))
        examples.append(maximise(highest_margin, losses.cross_entropy, labels))
        return torch.stack(examples)


def _maximise_loss(
    model: Target,
    threat: Threat,
    images: Tensor,
    start: Tensor,
    loss: Callable[..., Tensor],
    *arguments: Tensor,
    steps: int = 10,
) -> Tensor:
    """Each image's point of highest `loss(logits, *arguments)` on a PGD run that goes on past a misclassification."""
    best = start
    highest = images.new_full((len(images),), -torch.inf)
    runs = PgdRuns(images, start)
    for size in cosine_schedule(steps + 1, images.device):
        _, values, gradient = model.gradient(runs.points, loss, *arguments)
        better = values > highest
        best = torch.where(per_image(better, best), runs.points, best)
        highest = torch.where(better, values, highest)
        runs.step(threat, gradient, size)
    return best
