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


class Fab(FABAttack):  # type: ignore[misc]
    """The library's targeted FAB, with our inner loop.

    Args:
        target: The model under attack.
        **settings: Passed on to the library's class.
    """

    def __init__(self, target: Target, **settings: Any) -> None:
        """Sets up the AutoAttack library's targeted FAB, with these `settings`, to attack `target`'s class logits."""
        super().__init__(targeted=True, **settings)
        self._predict_fn = target.class_logits
        self._target = target

    def attack_single_run(self, images: Tensor, labels: Tensor, **_: bool) -> Tensor:
        """One run of FAB, in place of the AutoAttack library's, which waits for the GPU several times a step.

        It aims at each image's class of rank `target_class`, which the library sets before each call. Returns each
        image's nearest misclassified point, at any distance, or else the image. The library's flags are ignored: every
        run is targeted, and starts at the clean image.
        """
        # The model is called twice, as in the library, so that a random defence gets the same draws.
        rows = (self._predict_fn(images).argmax(1) == labels).nonzero()[:, 0]
        if not len(rows):
            return images
        targets = self._predict_fn(images).argsort(dim=1)[:, -self.target_class]
        found = self._nearest_mistakes(images[rows], labels[rows], targets[rows])
        # In reduced precision or on a random defence, a point on the decision boundary may not hold.
        if self._target.tolerance > FLOAT32_TOLERANCE:
            found = self._move_off_boundary(found, images[rows], labels[rows])
        return images.index_copy(0, rows, found)

    def _nearest_mistakes(self, images: Tensor, labels: Tensor, targets: Tensor) -> Tensor:
        """FAB's iterations: step just past the linearised boundary of the target class, and back after each mistake.

        Returns each image's nearest misclassified point, or else the image.
        """
        clean = images.flatten(1)
        points = clean
        nearest = clean
        shortest = clean.new_full((len(clean), 1), 1e10)
        loss = self._target.on_scores(losses.targeted_margin)
        for _ in range(self.n_iter):
            _, margins, gradients = self._target.gradient(points.view_as(images), loss, labels, targets)
            points = self._step_to_boundary(points, clean, gradients.flatten(1), margins)
            wrong = self._is_mistake(points.view_as(images), labels)[:, None]
            delta = points - clean
            distance = self._length(delta)
            nearer = wrong & (distance < shortest)
            nearest = torch.where(nearer, points, nearest)
            shortest = torch.where(nearer, distance, shortest)
            # FAB's backward step: `beta`, below 1, moves a misclassified point back toward the clean image.
            points = torch.where(wrong, clean + delta * self.beta, points)
        return nearest.view_as(images)

    def _is_mistake(self, points: Tensor, labels: Tensor) -> Tensor:
        """Which points are misclassified: by AutoAttack's plain argmax, or for a detector, wrong and not refused."""
        outputs = self._target(points)
        if self._target.refuses:
            return self._target.broken(outputs, labels)
        return outputs.argmax(1) != labels

    def _step_to_boundary(self, points: Tensor, clean: Tensor, normals: Tensor, margins: Tensor) -> Tensor:
        """FAB's step: just past the linearised decision boundary, with a pull to where the clean image would meet it.

        The boundary is the plane on which the target's margin would be zero, given its `margins` and their gradients
        `normals` at `points`. The images are flattened.
        """
        offsets = (normals * points).sum(1) - margins
        moves = _PROJECTIONS[self.norm](torch.cat([points, clean]), normals.repeat(2, 1), offsets.repeat(2))
        point_move, clean_move = moves.chunk(2)
        point_distance, clean_distance = self._length(moves).clamp_min(1e-8).chunk(2)
        # As in the paper, `alpha_max` caps the pull, and `eta`, above 1, carries each move past the plane.
        pull = (point_distance / (point_distance + clean_distance)).clamp(0, self.alpha_max)
        from_point = points + self.eta * point_move
        from_clean = clean + clean_move * self.eta
        return torch.clamp(from_point * (1 - pull) + from_clean * pull, 0, 1)

    def _move_off_boundary(
        self, found: Tensor, images: Tensor, labels: Tensor, stretches: tuple[float, ...] = (1.01, 1.1, 2.0)
    ) -> Tensor:
        """Lengthens FAB's perturbations, within eps, by whichever of `stretches`, if any, raises the margin most.

        FAB ends on the decision boundary. After a search in reduced precision or on a random defence, the final check
        may find such a point correctly classified.
        """
        lengths = self._length((found - images).flatten(1))[:, 0]
        # Only the images for which FAB found a mistake within eps.
        rows = ((lengths > 0) & (lengths <= self.eps)).nonzero()[:, 0]
        if not len(rows):
            return found
        # Just short of eps, as the library drops a point that rounding carries past it.
        max_stretch = ((1 - 1e-5) * self.eps / lengths[rows]).clamp_min(1)
        clean = images[rows]
        deltas = found[rows] - clean
        candidates = [found[rows]]
        for stretch in stretches:
            factor = per_image(max_stretch.clamp(max=stretch), deltas)
            candidates.append((clean + factor * deltas).clamp(0, 1))
        margins = torch.stack([self._accepted_margin(points, labels[rows]) for points in candidates])
        clearest = torch.stack(candidates)[margins.argmax(0), torch.arange(len(rows), device=rows.device)]
        return found.index_copy(0, rows, clearest)

    def _accepted_margin(self, points: Tensor, labels: Tensor) -> Tensor:
        """By how much each point is misclassified, to choose the surest. Minus infinity if a detector refuses it."""
        outputs = self._target(points)
        refused = self._target.criterion.predictions(outputs) == REFUSED
        return losses.margin(self._target.scores(outputs), labels).masked_fill(refused, -torch.inf)

    def _length(self, deltas: Tensor) -> Tensor:
        """The norm of each flattened perturbation, as a column, computed as in AutoAttack to round the same way."""
        if self.norm == "Linf":
            return deltas.abs().amax(1, keepdim=True)
        if self.norm == "L1":
            return deltas.abs().sum(1, keepdim=True)
        return deltas.square().sum(1, keepdim=True).sqrt()
