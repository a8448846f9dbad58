"""Projected gradient descent (Madry et al., ICLR 2018), with the settings of the RFI paper's Tables 1 and 2."""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from attacks import losses
from attacks.base import Context, Threat
from attacks.target import Target

STEPS_AND_SIZE = {"Linf": (40, 1 / 4), "L2": (100, 1 / 5), "L1": (100, 1 / 5)}


@dataclass(frozen=True)
class Pgd:
    """PGD on the cross-entropy: 40 steps of eps/4 in Linf, 100 of eps/5 in L2 and L1."""

    steps: int | None = None
    restarts: int = 1
    """Runs in all, each on the images that the last one left."""

    version: ClassVar = 1
    relies_on: ClassVar = "gradients"
    cost: ClassVar = (70, 70)
    unhashed: ClassVar = ("cost",)

    def __post_init__(self) -> None:
        if self.restarts < 1 or (self.steps is not None and self.steps < 1):
            raise ValueError("steps and restarts must be at least 1")
        object.__setattr__(self, "cost", (self.restarts * (self.steps or 70),) * 2)

    def run(self, model: Target, images: Tensor, labels: Tensor, context: Context) -> Tensor:
        points = self._run_once(model, images, labels, context.threat)
        for _ in range(self.restarts - 1):
            standing = ~model.fooled(model(points), labels)
            if standing.any():
                points[standing] = self._run_once(model, images[standing], labels[standing], context.threat)
        return points

    def _run_once(self, model: Target, images: Tensor, labels: Tensor, threat: Threat) -> Tensor:
        steps, size = STEPS_AND_SIZE[threat.norm]
        points = threat.random_start(images)
        rows = torch.arange(len(images), device=images.device)
        for _ in range(self.steps or steps):
            logits, _, gradient = model.gradient(points[rows], model.on_scores(losses.cross_entropy), labels[rows])
            holding = ~model.fooled(logits, labels[rows])
            rows = rows[holding]
            if not len(rows):
                break
            moved = points[rows] + size * threat.eps * threat.steepest(gradient[holding], points[rows])
            points[rows] = threat.project(moved, images[rows])
        return points
