"""Projected gradient descent (Madry et al., ICLR 2018), with the settings of the RFI paper's Tables 1 and 2."""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from attacks import losses
from attacks.base import Context
from attacks.target import Target

STEPS_AND_SIZE = {"Linf": (40, 1 / 4), "L2": (100, 1 / 5)}


@dataclass(frozen=True)
class Pgd:
    """PGD on the cross-entropy: 40 steps of eps/4 in Linf, 100 of eps/5 in L2."""

    version: ClassVar = 1
    relies_on: ClassVar = "gradients"
    cost: ClassVar = (70, 70)

    def run(self, model: Target, images: Tensor, labels: Tensor, context: Context) -> Tensor:
        threat = context.threat
        steps, size = STEPS_AND_SIZE[threat.norm]
        points, rows = threat.random_start(images), torch.arange(len(images), device=images.device)
        for _ in range(steps):
            logits, _, gradient = model.gradient(points[rows], losses.cross_entropy, labels[rows])
            holding = ~model.fooled(logits, labels[rows])
            rows = rows[holding]
            if not len(rows):
                break
            moved = points[rows] + size * threat.eps * threat.steepest(gradient[holding], points[rows])
            points[rows] = threat.project(moved, images[rows])
        return points
