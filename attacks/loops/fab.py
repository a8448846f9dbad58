"""One targeted run of FAB (Croce and Hein, ICML 2020), from the clean image."""

from typing import Any

import torch
from pyautoattack.fab_base import FABAttack
from pyautoattack.fab_projections import projection_l1
from torch import Tensor

from attacks import losses
from attacks.target import FLOAT32_TOLERANCE, Target
from attacks.threats import projection
from attacks.threats.criterion import REFUSED
from attacks.threats.norms import per_image

_PROJECTIONS = {"Linf": projection.project_linf, "L2": projection.project_l2, "L1": projection_l1}
# How much further from its image a mistake is tried, where it is too narrow for the arithmetic.
STRETCHES = (1.01, 1.1, 2.0)


class Fab(FABAttack):  # type: ignore[misc]
    def __init__(self, target: Target, **settings: Any) -> None:
        super().__init__(targeted=True, **settings)
        self._predict_fn = target.class_logits
        self._target = target

    def attack_single_run(self, images: Tensor, labels: Tensor, **_: bool) -> Tensor:
        """For each image the nearest mistake that it met, at any distance, or else the image."""
        # Twice, as the library does, so that a random defence gets the same draws.
        rows = (self._predict_fn(images).argmax(1) == labels).nonzero()[:, 0]
        if not len(rows):
            return images
        targets = self._predict_fn(images).argsort(dim=1)[:, -self.target_class]
        found = self._walk(images[rows], labels[rows], targets[rows])
        if self._target.tolerance > FLOAT32_TOLERANCE:  # in float32 it stays the library's
            found = self._clearer(found, images[rows], labels[rows])
        return images.index_copy(0, rows, found)

    def _clearer(self, found: Tensor, images: Tensor, labels: Tensor) -> Tensor:
        """FAB ends on the boundary, where the judge may round the other way. So its finds move outwards, within eps."""
        lengths = self._length((found - images).flatten(1))[:, 0]
        rows = ((lengths > 0) & (lengths <= self.eps)).nonzero()[:, 0]
        if not len(rows):
            return found
        # Just short of eps, as the library drops a point that rounding carries past it.
        room = ((1 - 1e-5) * self.eps / lengths[rows]).clamp_min(1)
        clean = images[rows]
        deltas = found[rows] - images[rows]
        further = [(clean + per_image(room.clamp(max=each), deltas) * deltas).clamp(0, 1) for each in STRETCHES]
        points = torch.stack([found[rows], *further])
        margins = torch.stack([self._accepted_margin(each, labels[rows]) for each in points])
        return found.index_copy(0, rows, points[margins.argmax(0), torch.arange(len(rows), device=rows.device)])

    def _accepted_margin(self, points: Tensor, labels: Tensor) -> Tensor:
        outputs = self._target(points)
        refused = self._target.criterion.predictions(outputs) == REFUSED
        return losses.margin(self._target.scores(outputs), labels).masked_fill(refused, -torch.inf)

    def _walk(self, images: Tensor, labels: Tensor, targets: Tensor) -> Tensor:
        clean = points = nearest = images.flatten(1)
        shortest = clean.new_full((len(clean), 1), 1e10)
        gap = self._target.on_scores(losses.targeted_margin)
        for _ in range(self.n_iter):
            _, gaps, normals = self._target.gradient(points.view_as(images), gap, labels, targets)
            points = self._towards_boundary(points, clean, normals.flatten(1), gaps)
            outputs = self._target(points.view_as(images))
            wrong = (self._target.broken(outputs, labels) if self._target.refuses else outputs.argmax(1) != labels)[
                :, None
            ]
            delta = points - clean
            distance = self._length(delta)
            nearer = wrong & (distance < shortest)
            nearest = torch.where(nearer, points, nearest)
            shortest = torch.where(nearer, distance, shortest)
            points = torch.where(wrong, clean + delta * self.beta, points)
        return nearest.view_as(images)

    def _towards_boundary(self, points: Tensor, clean: Tensor, normals: Tensor, gaps: Tensor) -> Tensor:
        """Just past the linearised boundary, with a pull to where the clean image would meet it."""
        offsets = (normals * points).sum(1) - gaps
        moves = _PROJECTIONS[self.norm](torch.cat([points, clean]), normals.repeat(2, 1), offsets.repeat(2))
        (own, cleans) = moves.chunk(2)
        (own_length, clean_length) = self._length(moves).clamp_min(1e-8).chunk(2)
        pull = (own_length / (own_length + clean_length)).clamp(0, self.alpha_max)
        return torch.clamp((points + self.eta * own) * (1 - pull) + (clean + cleans * self.eta) * pull, 0, 1)

    def _length(self, deltas: Tensor) -> Tensor:
        if self.norm == "Linf":
            return deltas.abs().amax(1, keepdim=True)
        if self.norm == "L1":
            return deltas.abs().sum(1, keepdim=True)
        return deltas.square().sum(1, keepdim=True).sqrt()
