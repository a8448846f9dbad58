"""What `fast` falls back on where gradients can't be trusted."""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from attacks.audit.ranking import BestPiece
from attacks.base import Attack, Context
from attacks.library import Square
from attacks.target import Target

QUERIES = (200, 1000, 5000)


@dataclass(frozen=True)
class GrowingSquare:
    """Square with ever more queries, for as long as each round breaks an image."""

    version: ClassVar = 1
    relies_on: ClassVar = "queries"
    cost: ClassVar = (QUERIES[0], 0)

    def stages(self) -> dict[str, Attack]:
        return {"square": self}

    def run(self, model: Target, images: Tensor, labels: Tensor, context: Context) -> Tensor:
        points = images.clone()
        rows = torch.arange(len(images), device=images.device)
        for queries in QUERIES:
            points[rows] = Square(queries).run(model, images[rows], labels[rows], context)
            standing = (points[rows] == images[rows]).flatten(1).all(1)
            rows = rows[standing]
            if standing.all() or not len(rows):
                break
        return points


@dataclass(frozen=True)
class Escalation:
    """The piece of the audit that works best, which runs before `fast`, and Square, which runs after it."""

    def stages(self) -> dict[str, Attack]:
        return {"best-piece": BestPiece(), "square": GrowingSquare()}
