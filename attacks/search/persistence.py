"""What follows a search that ended while it was still finding: ever larger rounds, until one finds nothing."""

from dataclasses import replace

import torch
from torch import Tensor

from attacks.base import Context
from attacks.library import ApgdCe, ApgdTargeted, FabTargeted, Square
from attacks.loops.square import TILES
from attacks.search.schedule import CAUTION, Search

# A step is a forward and a backward pass.
SQUARE_STEPS = sum(Square().cost) / 2
AUTOATTACK_STEPS_PER_IMAGE = sum(ApgdCe.cost) / 2
AUTOATTACK_STEPS_PER_SURVIVOR = sum(ApgdTargeted.cost + FabTargeted.cost) / 2 + SQUARE_STEPS
CEILING_SHARE = 1 / 2


def persist(search: Search, context: Context) -> None:
    """After `search.run`. It leaves `still_finding` set only at the ceiling: half of AutoAttack's cost, by default.

    Where gradients mislead, more steps along them are wasted, and other attacks follow.
    """
    if search.model.misleading or not search.model.effort.searches_further:
        return
    share = CEILING_SHARE * search.caution / CAUTION
    steps = search.limit
    queried = torch.zeros_like(search.done)
    while search.still_finding and (survivors := int((~search.done).sum())):
        ceiling = share * (AUTOATTACK_STEPS_PER_IMAGE * len(queried) + AUTOATTACK_STEPS_PER_SURVIVOR * survivors)
        left = ceiling - search.steps_taken - SQUARE_STEPS * int(queried.sum())
        if left < steps / 2:
            return  # so short a round would prove nothing
        steps = min(steps, left)
        count = int(steps / 2 / SQUARE_STEPS) if context.threat.norm == "Linf" or search.images.shape[2] >= TILES else 0
        search.go_on(steps - count * SQUARE_STEPS)
        _query_closest(search, context, queried, count)
        search.still_finding = 0 < int((~search.done).sum()) < survivors
        steps *= 2


def _query_closest(search: Search, context: Context, queried: Tensor, count: int) -> None:
    """Square, on the `count` images nearest to falling that it hasn't had. It adds them to `queried`."""
    waiting = (~search.done & ~queried).nonzero()[:, 0]
    rows = waiting[search.closest_margin[waiting].argsort(descending=True, stable=True)[:count]]
    if len(rows):
        queried[rows] = True
        # Square reseeds the generators, which would give every later round the same starts.
        fresh = replace(context, seed=int(torch.randint(2**31, ())))
        found = Square().run(search.model, search.images[rows], search.labels[rows], fresh)
        search.try_points(search.images.index_copy(0, rows, found), rows)
