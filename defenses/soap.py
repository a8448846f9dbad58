"""SOAP: purification by a self-supervised loss."""

from dataclasses import dataclass
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from defenses.base import Model, State, Train, require_positive


@dataclass(frozen=True)
class Soap:
    """Moves the image until it gets the same logits as its mirrored centre crop, under the budget that does best.

    This is SOAP with the label-consistency task (Shi et al., ICLR 2021). They train the classifier with that loss; we
    don't. They choose one budget for a batch, and by default we choose one for each image.

    Args:
        steps: The number of sign steps under each budget.
        step_size: How far a step moves each pixel. The budgets are Linf radii of 0 to 10 times this.
        batch: As the authors do, give each batch of this many images the one budget with the lowest mean loss.
    """

    steps: int = 5
    step_size: float = 4 / 255
    batch: int | None = None

    version: ClassVar = 2
    needs: ClassVar = frozenset[str]()

    def __post_init__(self) -> None:
        """Checks the user's number and size of the sign steps by which the SOAP defence purifies an image."""
        require_positive(steps=self.steps, step_size=self.step_size, batch=self.batch)

    @property
    def predicts_in_batches_of(self) -> int | None:
        """The size of the batches that share a budget, in which the harness must judge the images."""
        return self.batch

    def fit(self, model: Model, train: Train) -> State:
        """The SOAP purifier is applied to the model as it is, so there are no tensors to pass to `wrap`."""
        return {}

    def wrap(self, model: Model, state: State) -> nn.Module:
        """The defended classifier, which first moves each image to make its logits agree with its mirrored crop's."""
        return _Purified(model, self)


class _Purified(nn.Module):
    """The model behind SOAP's purifier."""

    def __init__(self, model: Model, settings: Soap) -> None:
        """Puts SOAP's purifier before the model. `settings` gives the number and the size of its sign steps."""
        super().__init__()
        self.model = model
        self.steps = settings.steps
        self.step_size = settings.step_size
        self.shares_budget = settings.batch is not None

    def forward(self, images: Tensor) -> Tensor:
        """Classifies each image after SOAP has purified it, by making its logits agree with its mirrored crop's."""
        origin = images.detach()
        # The difference is zero. It passes gradients to the input as if the purifying change were a constant.
        return self.model(self._purify(origin) + (images - origin))

    def _purify(self, origin: Tensor, largest_budget: int = 10) -> Tensor:
        """SOAP's purifier: lowers a self-supervised loss by PGD under several budgets, and keeps each image's best.

        A budget is an Linf radius, counted in steps. A budget of b can't bind before step b + 1. So the run for b takes
        over its first b - 1 steps from the run before (`shared_start`), and budgets beyond the number of steps would
        all end alike, and are skipped.
        """
        best = origin
        lowest_loss = self._loss_to_choose_by(origin)
        shared_start = origin
        for budget in range(1, min(largest_budget, self.steps) + 1):
            shared_start = self._step(shared_start, origin, budget)
            point = shared_start
            for _ in range(self.steps - budget):
                point = self._step(point, origin, budget)
            loss = self._loss_to_choose_by(point)
            best = torch.where((loss < lowest_loss).view(-1, 1, 1, 1), point, best)
            lowest_loss = torch.minimum(loss, lowest_loss)
        return best

    def _loss_to_choose_by(self, points: Tensor) -> Tensor:
        """The loss by which a budget is chosen: each image's own, or the batch's mean."""
        loss = self._consistency_loss(points)
        return loss.mean(0, keepdim=True) if self.shares_budget else loss

    def _step(self, point: Tensor, origin: Tensor, budget: int) -> Tensor:
        """One sign step down SOAP's consistency loss, kept within `budget` step sizes of `origin` and within [0, 1]."""
        with torch.enable_grad():
            point = point.detach().requires_grad_()
            (gradient,) = torch.autograd.grad(self._consistency_loss(point).sum(), point)
        radius = budget * self.step_size
        point = point.detach() - self.step_size * gradient.sign()
        return point.clamp(origin - radius, origin + radius).clamp(0, 1)

    def _consistency_loss(self, images: Tensor, crop_share: float = 7 / 8) -> Tensor:
        """SOAP's loss: the mean squared difference between the logits of each image and of its mirrored centre crop.

        The crop has `crop_share` of each side, and is enlarged to the image's size.
        """
        height, width = images.shape[2:]
        top = round(height * (1 - crop_share) / 2)
        left = round(width * (1 - crop_share) / 2)
        mirrored_crop = images[..., top : height - top, left : width - left].flip(3)
        logits = self.model(images)
        crop_logits = self.model(F.interpolate(mirrored_crop, (height, width), mode="nearest"))
        return (logits - crop_logits).square().mean(1)
