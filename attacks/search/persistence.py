"""What follows a search that ended while it was still breaking images: ever larger rounds, until one breaks none."""

from dataclasses import replace

import torch
from torch import Tensor

from attacks.base import Context
from attacks.library import ApgdCe, ApgdTargeted, FabTargeted, Square
from attacks.loops.square import TILES
from attacks.search.schedule import CAUTION, Search

# What Square costs for one image, in gradient steps. A step is a forward and a backward pass.
SQUARE_STEPS = sum(Square().cost) / 2


def persist(search: Search, context: Context, share_of_autoattack: float = 1 / 2) -> None:
    """Continues a PGD search that ended while it was still breaking images, lest it overstate the robust accuracy.

    It goes on in rounds that double in size, until a round breaks no image or the cost nears its ceiling. Up to half of
    a round goes to the Square attack. A model whose gradients mislead gets no rounds: more steps along them are wasted,
    and other attacks follow. Nor does a very slow one.

    Args:
        search: A finished search, which is updated in place. Its flag `still_finding` says that it was still breaking
            images, and is cleared once a round breaks none, or all are broken.
        context: The threat model and settings that the search was made with, for the Square attack.
        share_of_autoattack: The ceiling on the whole search's cost, as a share of what AutoAttack would take. It is
            scaled by the ratio of `caution`, the user's setting for thoroughness, to its default, `CAUTION`.
    """
    if search.model.misleading or not search.model.effort.searches_further:
        return
    share = share_of_autoattack * search.caution / CAUTION
    # In L2 and L1, Square starts from a grid of tiles, which a tiny image has no room for.
    can_run_square = context.threat.norm == "Linf" or search.images.shape[2] >= TILES
    # The first round may take as many gradient steps as the search itself was allowed.
    round_steps = search.limit
    had_square = torch.zeros_like(search.is_broken)
    while search.still_finding:
        robust_before = search.robust_count
        if not robust_before:
            return
        ceiling = share * _autoattack_steps(len(search.images), robust_before)
        # Square's queries count too, as the gradient steps that would cost as much.
        steps_left = ceiling - search.steps_taken - SQUARE_STEPS * int(had_square.sum())
        if steps_left < round_steps / 2:
            return  # so short a round would prove nothing
        round_steps = min(round_steps, steps_left)
        square_images = int(round_steps / 2 / SQUARE_STEPS) if can_run_square else 0
        search.run_further_round(round_steps - square_images * SQUARE_STEPS)
        _run_square_on_closest(search, context, had_square, square_images)
        search.still_finding = 0 < search.robust_count < robust_before
        round_steps *= 2


def _autoattack_steps(image_count: int, robust_count: int) -> float:
    """About what AutoAttack would cost in gradient steps, which sets the ceiling on our own search's cost.

    AutoAttack runs APGD-CE on all images, and its other attacks on the robust ones.
    """
    # A `cost` is (forward, backward) passes for an image, and a step is one of each.
    steps_per_image = sum(ApgdCe.cost) / 2
    steps_per_robust_image = sum(ApgdTargeted.cost + FabTargeted.cost) / 2 + SQUARE_STEPS
    return steps_per_image * image_count + steps_per_robust_image * robust_count


def _run_square_on_closest(search: Search, context: Context, had_square: Tensor, count: int) -> None:
    """Runs the Square attack on the `count` robust images nearest to a mistake, as it may succeed where PGD stalls.

    What it finds goes into `search`. Images in the mask `had_square` are skipped, and those that it attacks are added
    to that mask.
    """
    waiting = (~search.is_broken & ~had_square).nonzero()[:, 0]
    closest_first = search.closest_margin[waiting].argsort(descending=True, stable=True)
    rows = waiting[closest_first[:count]]
    if len(rows):
        had_square[rows] = True
        # Square reseeds the generators, which would give every later round the same starts.
        reseeded = replace(context, seed=int(torch.randint(2**31, ())))
        found = Square().run(search.model, search.images[rows], search.labels[rows], reseeded)
        # It takes a point for every image, and scores only those in `rows`.
        search.try_points(search.images.index_copy(0, rows, found), rows)
