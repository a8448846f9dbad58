"""RFI with K chosen on held-out training images: the "opt. K" row of the paper's Table 3."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor, nn

from defenses.base import Model, State, Train, require_positive, with_head_weight
from defenses.rfi import accumulated_spectrum, feature_batches, project_head

GRID_PER_CLASS = (0.5, 1, 1.5, 2, 3, 5)


@dataclass(frozen=True)
class RfiOpt:
    """RFI with the k that is most robust on training images held out from the fit."""

    grid: tuple[int, ...] = ()
    """Default: 0.5 to 5 times the number of classes."""
    holdout: int = 1000
    """At most a fifth of the training split."""

    version: ClassVar = 1
    needs: ClassVar = {"head", "train", "threat"}

    def __post_init__(self) -> None:
        require_positive(holdout=self.holdout, grid=min(self.grid, default=None))

    def fit(self, model: Model, train: Train) -> State:
        order = torch.randperm(len(train.labels))
        held_out = max(1, min(self.holdout, len(order) // 5))
        rest = accumulated_spectrum(_without(order[:held_out], feature_batches(train)))
        grid = self.grid or [max(1, round(share * model.head.out_features)) for share in GRID_PER_CLASS]
        # The subspaces are nested, so equal ranks mean the same classifier: attack it once.
        by_rank: dict[int, State] = {}
        for k in sorted(grid):
            state = project_head(model.head.weight, rest, k)
            by_rank.setdefault(int(state["rank"]), state)
        states = list(by_rank.values())
        robust = train.count_robust([self.wrap(model, state) for state in states], order[:held_out])
        return states[robust.index(max(robust))] | {"holdout": torch.tensor(held_out)}

    def wrap(self, model: Model, state: State) -> nn.Module:
        return with_head_weight(model, state["weight"])


def _without(rows: Tensor, parts: Iterable[Tensor]) -> Iterator[Tensor]:
    start = 0
    for part in parts:
        yield part[~torch.isin(torch.arange(start, start + len(part)), rows)]
        start += len(part)
