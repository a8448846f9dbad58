"""One run of APGD (Croce and Hein, ICML 2020). An image leaves the batch as soon as it is broken."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from pyautoattack.autopgd_base import APGDAttack, APGDAttack_targeted
from torch import Tensor

from attacks import losses
from attacks.batching import RowsOfTensors
from attacks.target import Target
from attacks.threats.norms import per_image, to_device

DLR_MIN_CLASSES = 4
NEW_STEP_WEIGHT = 0.75

# The preflight reports zero gradients once; the library would at every run.
_SILENT = logging.Logger("autoattack", logging.CRITICAL)


@dataclass
class _Runs(RowsOfTensors):
    """One row for each image that is still standing."""

    rows: Tensor
    images: Tensor
    classes: Tensor
    """The label, then the target."""
    points: Tensor
    previous: Tensor
    gradient: Tensor
    step_size: Tensor
    best: Tensor
    best_gradient: Tensor
    best_loss: Tensor
    last_loss: Tensor
    rises: Tensor
    """Steps since the last checkpoint that raised the loss."""
    best_at_checkpoint: Tensor
    was_halved: Tensor

    def record(self, loss: Tensor) -> None:
        better = loss > self.best_loss
        self.best_loss = torch.where(better, loss, self.best_loss)
        self.best = torch.where(per_image(better, self.points), self.points, self.best)
        self.best_gradient = torch.where(per_image(better, self.points), self.gradient, self.best_gradient)
        self.rises += loss > self.last_loss
        self.last_loss = loss

    def halve_where_stalled(self, fewest_rises: float) -> None:
        """Such a run goes on from its best point."""
        stalled = (self.rises <= fewest_rises) | (~self.was_halved & (self.best_at_checkpoint >= self.best_loss))
        self.was_halved, self.best_at_checkpoint, self.rises = stalled, self.best_loss, torch.zeros_like(self.rises)
        stalled = per_image(stalled, self.points)
        self.step_size = torch.where(stalled, self.step_size / 2, self.step_size)
        self.points = torch.where(stalled, self.best, self.points)
        self.gradient = torch.where(stalled, self.best_gradient, self.gradient)


class _Loop:
    """Replaces the run of the library's two classes. Their restarts, targets and settings stay."""

    eps: float
    norm: str
    loss: str
    n_iter: int
    n_iter_2: int
    n_iter_min: int
    size_decr: int
    thr_decr: float
    y_target: Tensor | None
    normalize: Callable[[Tensor], Tensor]

    def __init__(self, target: Target, steps: int = 100, **settings: Any) -> None:
        self._target = target
        super().__init__(target.class_logits, n_iter=steps, logger=_SILENT, **settings)  # type: ignore[call-arg]

    def attack_single_run(self, images: Tensor, labels: Tensor) -> tuple[None, Tensor, None, Tensor]:
        """Which images stood, and an example for each of the others."""
        runs = self._start(images, labels)
        examples = images.clone()
        stood = torch.ones_like(labels, dtype=torch.bool)
        checkpoint = interval = self.n_iter_2
        climbed = self._target.on_scores(partial(_loss, self.loss))
        for step in range(self.n_iter + 1):
            if step:
                self._move(runs, NEW_STEP_WEIGHT if step > 1 else 1.0)
            logits, loss, runs.gradient = self._target.gradient(runs.points, climbed, runs.classes)
            if step:
                runs.record(loss)
            else:
                runs.best_gradient = runs.gradient
                runs.best_loss = loss
                runs.best_at_checkpoint = loss
            # A narrow mistake counts, but the run goes on for one that the judge is sure to accept.
            fooled = self._target.fooled(logits, runs.classes[:, 0])
            wrong = fooled | self._target.broken(logits, runs.classes[:, 0])
            stood[runs.rows] &= ~wrong
            examples[runs.rows] = torch.where(per_image(wrong, images), runs.points, examples[runs.rows])
            standing = (~fooled).nonzero()[:, 0]
            if not len(standing):
                break
            if len(standing) < len(fooled):
                runs = runs.only(standing)
            if step == checkpoint:
                runs.halve_where_stalled(interval * self.thr_decr)
                interval = max(interval - self.size_decr, self.n_iter_min)
                checkpoint += interval
        return None, stood, None, examples

    def _start(self, images: Tensor, labels: Tensor) -> _Runs:
        noise = 2 * torch.rand(images.shape) - 1 if self.norm == "Linf" else torch.randn(images.shape)
        points = (images + self.eps * self.normalize(to_device(noise, images))).clamp(0, 1)
        zeros = images.new_zeros(len(images))
        return _Runs(
            rows=torch.arange(len(images), device=images.device),
            images=images,
            classes=torch.stack([labels, labels if self.y_target is None else self.y_target], 1),
            points=points,
            previous=points,
            gradient=points,
            step_size=per_image(zeros + 2 * self.eps, images),
            best=points,
            best_gradient=points,
            best_loss=zeros,
            last_loss=zeros,
            rises=torch.zeros_like(labels),
            best_at_checkpoint=zeros,
            was_halved=zeros == 0,
        )

    def _move(self, runs: _Runs, weight: float) -> None:
        project = partial(self._project, images=runs.images)
        direction = runs.gradient.sign() if self.norm == "Linf" else self.normalize(runs.gradient)
        ahead = project(runs.points + runs.step_size * direction)
        blended = runs.points + (ahead - runs.points) * weight + (runs.points - runs.previous) * (1 - weight)
        runs.previous = runs.points
        runs.points = project(blended)

    def _project(self, points: Tensor, images: Tensor) -> Tensor:
        if self.norm == "Linf":
            return points.clamp_(images - self.eps, images + self.eps).clamp_(0, 1)
        delta = points - images
        length = per_image(delta.square().flatten(1).sum(1).sqrt(), delta)
        return (images + delta / (length + 1e-12) * length.clamp(max=self.eps)).clamp_(0, 1)


class Apgd(_Loop, APGDAttack):  # type: ignore[misc]
    pass


class TargetedApgd(_Loop, APGDAttack_targeted):  # type: ignore[misc]
    pass


class _Answers:
    """The model, behind the library's hook for external gradients, which lets it run in batches that fit."""

    def __init__(self, target: Target, loss: str) -> None:
        self.predict = target.class_logits
        self._target = target
        self._loss = target.on_scores(partial(_loss, loss))

    def _answer(self, points: Tensor, *classes: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        target = self._target
        labels = classes[0]
        outputs, values, gradient = target.gradient(points, self._loss, torch.stack([labels, classes[-1]], 1))
        logits = target.scores(outputs)
        if target.refuses:  # the library reads success off the largest logit
            right = logits.scatter(1, labels[:, None], torch.inf)
            logits = torch.where(target.broken(outputs, labels)[:, None], logits, right)
        return logits, values, gradient

    get_logits_loss_grad_xent = get_logits_loss_grad_dlr = get_logits_loss_grad_target = _answer


class _LibraryLoop:
    """In L1 the library's own loop runs, from three times eps down to eps. Its projection outweighs its waits."""

    def __init__(self, target: Target, steps: int = 100, **settings: Any) -> None:
        answers = _Answers(target, settings.get("loss", "dlr-targeted"))
        settings |= {"n_iter": steps, "use_largereps": True, "is_tf_model": True, "logger": _SILENT}
        super().__init__(answers, **settings)  # type: ignore[call-arg]


class L1Apgd(_LibraryLoop, APGDAttack):  # type: ignore[misc]
    pass


class TargetedL1Apgd(_LibraryLoop, APGDAttack_targeted):  # type: ignore[misc]
    pass


def _loss(name: str, logits: Tensor, classes: Tensor) -> Tensor:
    labels, targets = classes.unbind(1)
    if name == "ce":
        return losses.cross_entropy(logits, labels)
    enough = logits.shape[1] >= DLR_MIN_CLASSES
    if name == "dlr":
        return (losses.dlr if enough else losses.margin)(logits, labels)
    return (losses.targeted_dlr if enough else losses.targeted_margin)(logits, labels, targets)
