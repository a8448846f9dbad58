"""One targeted run of FAB (Croce and Hein, ICML 2020), from the clean image."""

from typing import Any

import torch
from pyautoattack.fab_base import FABAttack
from pyautoattack.fab_projections import projection_l1
from torch import Tensor

from attacks import losses
from attacks.target import Target
from attacks.threats import projection

_PROJECTIONS = {"Linf": projection.project_linf, "L2": projection.project_l2, "L1": projection_l1}


class Fab(FABAttack):  # type: ignore[misc]
    def __init__(self, target: Target, **settings: Any) -> None:
        super().__init__(targeted=True, **settings)
        self._predict_fn = self._target = target

    def attack_single_run(self, images: Tensor, labels: Tensor, **_: bool) -> Tensor:
        """For each image the nearest mistake that it met, at any distance, or else the image."""
        # Twice, as the library does, so that a random defence gets the same draws.
        rows = (self._target(images).argmax(1) == labels).nonzero()[:, 0]
        if not len(rows):
            return images
        targets = self._target(images).argsort(dim=1)[:, -self.target_class]
        return images.index_copy(0, rows, self._walk(images[rows], labels[rows], targets[rows]))

    def _walk(self, images: Tensor, labels: Tensor, targets: Tensor) -> Tensor:
        clean = points = nearest = images.flatten(1)
        shortest = clean.new_full((len(clean), 1), 1e10)
        for _ in range(self.n_iter):
            _, gaps, normals = self._target.gradient(points.view_as(images), losses.targeted_margin, labels, targets)
            points = self._towards_boundary(points, clean, normals.flatten(1), gaps)
            wrong = (self._target(points.view_as(images)).argmax(1) != labels)[:, None]
            delta = points - clean
            distance = self._length(delta)
            nearer = wrong & (distance < shortest)
            nearest, shortest = torch.where(nearer, points, nearest), torch.where(nearer, distance, shortest)
            points = torch.where(wrong, clean + delta * self.beta, points)
        return nearest.view_as(images)

    def _towards_boundary(self, points: Tensor, clean: Tensor, normals: Tensor, gaps: Tensor) -> Tensor:
        """Just past the linearised boundary, with a pull to where the clean image would meet it."""
        offsets = (normals * points).sum(1) - gaps
        moves = _PROJECTIONS[self.norm](torch.cat([points, clean]), normals.repeat(2, 1), offsets.repeat(2))
        (own, cleans), (own_length, clean_length) = moves.chunk(2), self._length(moves).clamp_min(1e-8).chunk(2)
        pull = (own_length / (own_length + clean_length)).clamp(0, self.alpha_max)
        return torch.clamp((points + self.eta * own) * (1 - pull) + (clean + cleans * self.eta) * pull, 0, 1)

    def _length(self, deltas: Tensor) -> Tensor:
        if self.norm == "Linf":
            return deltas.abs().amax(1, keepdim=True)
        if self.norm == "L1":
            return deltas.abs().sum(1, keepdim=True)
        return deltas.square().sum(1, keepdim=True).sqrt()
