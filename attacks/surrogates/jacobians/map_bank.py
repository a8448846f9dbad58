"""A way back for each image, where the defence chooses its transformation by the image or by chance.

It keeps the linear maps that it has learned. At every step, one probe tells which of them holds at each point.
Where none does, it learns a new one there.
"""

from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor

from attacks.surrogates.jacobians import local_map
from attacks.surrogates.jacobians.dense_map import MAX_INPUTS, DenseMap, paired_views
from attacks.surrogates.jacobians.transpose import Transpose
from attacks.watched import Watched

# Too small to leave a branch, and far above rounding in float32.
TINY = 2e-4
# By the cosine between what a probe does and what a map predicts: a local map that is exact, and one that still holds.
EXACT = 0.9
HOLDS = 0.85
# Under rounding, as in JPEG, even the best map predicts less. It must reach this share of what repeats.
SHARE_OF_REPEATABLE = 0.8
# A new map must fit its own image this many times as well as the others did.
IMPROVEMENT = 1.15
MAX_LOCAL = 400
MAX_DENSE = 12
MAX_FUTILE = 3
MAX_WEIGHTS = 2**25
# A random defence's maps are all learned at the start, under up to this many seeds, until several add nothing.
MAX_SEEDS = 64
FRUITLESS_SEEDS = 12
TRIED_IMAGES = 4
TRIED_DRAWS = 4
SAME = 0.99
# Images fall into branches if some pairs respond this many times as much alike as others.
GROUPED = 2.5


@dataclass
class MapBank:
    move: Tensor
    """The probe."""
    threshold: float
    is_local: bool = True
    transposes: list[Transpose] = field(default_factory=list)
    signatures: list[Tensor] = field(default_factory=list)
    """What each map makes of the probe, at unit length."""
    futile: int = 0
    """How many maps were no better than the others, even where they were learned."""
    has_branches: bool = True

    @classmethod
    def learn(cls, watched: Watched, images: Tensor, amplitude: float) -> Self | None:
        """Local maps if they are exact, from tiny probes or else from larger ones. Otherwise dense maps."""
        signs = (2 * torch.randint(2, images.shape[1:]) - 1).to(images)
        moved = (images + amplitude / 2 * torch.randn(images.shape).to(images).sign()).clamp(0, 1)
        for size in (TINY, amplitude):
            if (bank := cls(size * signs, HOLDS))._is_exact(watched, images[:TRIED_IMAGES], moved[:TRIED_IMAGES]):
                bank._learn_draws(watched, images)
                return bank
        if images[0].numel() > MAX_INPUTS:
            return None
        bank = cls(amplitude * signs, 0, is_local=False)
        here = bank._responses(watched, images, 0)
        there = bank._responses(watched, moved, 0)
        if here is None or there is None or here.shape != there.shape:
            return None
        bank.threshold = SHARE_OF_REPEATABLE * float((here * there).sum(2).median().clamp_min(0).sqrt())
        if not bank.threshold or (mean := dense_mean(watched, images, amplitude)) is None:
            return None
        bank._add(mean.matrices, distinct=False)
        bank.has_branches = not watched.randomized and _differ_in_groups(here)
        bank.choose(watched, images)
        return bank

    def copy(self) -> Self:
        """What an attack goes on to learn stays its own, so that no result depends on which ran first."""
        return replace(self, transposes=list(self.transposes), signatures=list(self.signatures))

    def cover(self, watched: Watched, images: Tensor) -> None:
        """A random defence may also choose by the image. It has, where no known map fits any of several draws."""
        if not (watched.randomized and self.is_local):
            return
        draws = [self._responses(watched, images, seed) for seed in range(TRIED_DRAWS)]
        known = [each for each in draws if each is not None and each.shape[2] == len(self.signatures[0])]

        def is_lacking(row: int) -> bool:
            return bool(known) and max(self._fit(each[:, row]) for each in known) < self.threshold

        futile = 0
        for row, image in enumerate(images):
            if futile < MAX_FUTILE and self._may_grow() and is_lacking(row):
                self._learn_draws(watched, image[None])
                futile += is_lacking(row)

    def __call__(self, watched: Watched, images: Tensor) -> Tensor | None:
        """Zeros in the shape of the views, whose gradient goes back through the map that holds for each."""
        chosen = self.choose(watched, images.detach())
        return None if chosen is None else ThroughMaps.apply(images, chosen, self.transposes, len(self.signatures[0]))

    def choose(self, watched: Watched, images: Tensor) -> Tensor | None:
        """The best map for each view and image."""
        if not self.has_branches:  # one map for each view
            return torch.arange(len(self.transposes), device=images.device)[:, None].expand(-1, len(images))
        responses = self._responses(watched, images, None)
        if responses is None or responses.shape[2] != len(self.signatures[0]):
            return None
        fits = responses @ torch.stack(self.signatures).T
        # A probe that moved nothing says nothing against the maps.
        lacking = ((fits.amax(2) < self.threshold) & responses.any(2)).any(0) & (not watched.randomized)
        for row in lacking.nonzero()[:, 0].tolist():
            if self._may_grow() and self._fit(responses[:, row]) < self.threshold:
                self._learn_at(watched, images[row], responses[:, row])
        return (responses @ torch.stack(self.signatures).T).argmax(2) if lacking.any() else fits.argmax(2)

    @property
    def _amplitude(self) -> float:
        return float(self.move.abs().max())

    def _may_grow(self) -> bool:
        if not self.is_local:
            return len(self.transposes) < MAX_DENSE and self.futile < MAX_FUTILE
        has_room = len(self.transposes) < MAX_LOCAL and sum(len(each.weights) for each in self.transposes) < MAX_WEIGHTS
        return has_room and self.futile < MAX_LOCAL // 2

    def _learn_at(self, watched: Watched, image: Tensor, responses: Tensor) -> None:
        if self.is_local:
            matrices = local_map.learn(watched.peek, image, self._amplitude)
        else:
            dense = DenseMap.learn(watched, image[None], self._amplitude)
            matrices = dense.matrices if dense else None
        before = self._fit(responses)
        self._add(matrices or [])
        self.futile += self._fit(responses) < min(self.threshold, IMPROVEMENT * before)

    def _fit(self, responses: Tensor) -> float:
        """Of the best maps to one image's views: the lowest cosine."""
        return float((responses @ torch.stack(self.signatures).T).amax(-1).min())

    def _is_exact(self, watched: Watched, images: Tensor, moved: Tensor) -> bool:
        """Whether a local map holds an attack's step away, on half of the images. Some will have changed branch."""
        holding = 0
        for seed, (image, other) in enumerate(zip(images, moved, strict=True)):
            matrices = local_map.learn(partial(_views_under, watched, seed), image, self._amplitude)
            responses = self._responses(watched, other[None], seed)
            if matrices and responses is not None and len(responses) == len(matrices):
                predicted = torch.stack([self._signature(each) for each in matrices])
                if (predicted * responses[:, 0]).sum(1).mean() >= EXACT:
                    holding += 1
                    self._add(matrices)
            if 2 * holding >= len(images):
                return True
        return False

    def _learn_draws(self, watched: Watched, images: Tensor) -> None:
        if not watched.randomized:
            self.choose(watched, images)
            return
        fruitless = 0
        for seed in range(TRIED_IMAGES, MAX_SEEDS):
            image = images[seed % len(images)]
            fruitless = fruitless + 1
            responses = self._responses(watched, image[None], seed)
            if responses is not None and self._fit(responses) < self.threshold:
                self._add(local_map.learn(partial(_views_under, watched, seed), image, self._amplitude) or [])
                fruitless = 0
            if fruitless > FRUITLESS_SEEDS + len(self.signatures):
                break

    def _add(self, matrices: list[Tensor], distinct: bool = True) -> None:
        for matrix in matrices:
            signature = self._signature(matrix)
            if not distinct or all(
                each.shape == signature.shape and each @ signature < SAME for each in self.signatures
            ):
                self.signatures.append(signature)
                self.transposes.append(Transpose(matrix))

    def _signature(self, matrix: Tensor) -> Tensor:
        return torch.nn.functional.normalize((matrix @ self.move.view(-1, 1))[:, 0], dim=0, eps=1e-30)

    def _responses(self, watched: Watched, images: Tensor, seed: int | None) -> Tensor | None:
        """What the probe does to each view, at unit length."""
        centres = images.clamp(self._amplitude, 1 - self._amplitude)
        if seed is None or not watched.randomized:
            before, after = paired_views(watched, centres, centres + self.move)
        else:
            with watched.seeded(seed):
                before = watched.peek(centres)
            with watched.seeded(seed):
                after = watched.peek(centres + self.move)
        if before is None or after is None or before.shape != after.shape:
            return None
        return torch.nn.functional.normalize((after - before).flatten(2).nan_to_num(), dim=2, eps=1e-30)


def dense_mean(watched: Watched, images: Tensor, amplitude: float) -> DenseMap | None:
    """One map for all images."""
    return watched.once(("dense", amplitude), lambda sample: DenseMap.learn(watched, sample, amplitude), images)


def _differ_in_groups(responses: Tensor) -> bool:
    """A filter that adapts to each pixel, such as a median, makes all pairs of images equally unlike."""
    pairs = torch.triu_indices(responses.shape[1], responses.shape[1], 1)
    alike = (responses[:, pairs[0]] * responses[:, pairs[1]]).sum(2).mean(0)
    return len(alike) > 0 and bool(alike.quantile(0.95) > GROUPED * alike.quantile(0.1).clamp_min(0.02))


def _views_under(watched: Watched, seed: int, images: Tensor) -> Tensor | None:
    """A random defence gets them one at a time, so that each has the same draw."""
    if not watched.randomized:
        return watched.peek(images)
    views = []
    for image in images:
        with watched.seeded(seed):
            views.append(watched.peek(image[None]))
    return None if any(each is None for each in views) else torch.cat(views, 1)  # type: ignore[arg-type]


class ThroughMaps(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, images: Tensor, chosen: Tensor, transposes: list[Transpose], size: int) -> Tensor:
        context.chosen = chosen
        context.transposes = transposes
        context.shape = images.shape
        return images.new_zeros(*chosen.shape, size)

    @staticmethod
    def backward(context: Any, gradients: Tensor) -> tuple[Tensor | None, ...]:
        total = gradients.new_zeros(context.shape).flatten(1)
        for index in context.chosen.unique().tolist():
            views, rows = (context.chosen == index).nonzero().unbind(1)
            total.index_add_(0, rows, (context.transposes[index] @ gradients[views, rows].T.contiguous()).T)
        return total.view(context.shape), None, None, None
