"""AutoAttack (Croce and Hein, ICML 2020) through the library's own four classes, with its standard settings.

The library's driver is left out: its checks keep global state, and it can't resume.
"""

import logging
import math
from dataclasses import dataclass
from types import FunctionType
from typing import Any, ClassVar

import torch
from pyautoattack.autopgd_base import APGDAttack, APGDAttack_targeted
from pyautoattack.fab_base import FABAttack
from pyautoattack.square import SquareAttack
from torch import Tensor

from attacks import losses, projection
from attacks.base import Attack, Context, per_image
from attacks.target import FLOAT32_TOLERANCE, Target

MAX_TARGETS = 9
DLR_MIN_CLASSES = 4

# The preflight reports zero gradients once; the library would at every run.
_SILENT = logging.Logger("autoattack", logging.CRITICAL)


@dataclass(frozen=True)
class _UntargetedApgd:
    steps: int = 100
    restarts: int = 1
    """Runs in all, each on the images that the last one left."""

    relies_on: ClassVar = "gradients"
    cost: ClassVar = (102, 101)
    unhashed: ClassVar = ("cost",)

    def __post_init__(self) -> None:
        if self.steps < 1 or self.restarts < 1:
            raise ValueError("steps and restarts must be at least 1")
        object.__setattr__(self, "cost", (self.restarts * (self.steps + 2), self.restarts * (self.steps + 1)))

    def _run(self, loss: str, model: Target, images: Tensor, labels: Tensor, context: Context) -> Tensor:
        settings = _settings(context, images) | {"n_restarts": self.restarts}
        return _perturb(_Apgd(model, self.steps, loss=loss, **settings), images, labels)


@dataclass(frozen=True)
class ApgdCe(_UntargetedApgd):
    """APGD on the cross-entropy: 100 iterations, one run."""

    version: ClassVar = 1

    def run(self, model: Target, images: Tensor, labels: Tensor, context: Context) -> Tensor:
        return self._run("ce", model, images, labels, context)


@dataclass(frozen=True)
class ApgdDlr(_UntargetedApgd):
    """APGD on the untargeted DLR loss: 100 iterations, one run."""

    version: ClassVar = 1
    min_classes: ClassVar = DLR_MIN_CLASSES

    def run(self, model: Target, images: Tensor, labels: Tensor, context: Context) -> Tensor:
        return self._run("dlr", model, images, labels, context)


@dataclass(frozen=True)
class ApgdTargeted:
    """APGD on the targeted DLR loss, once for each of the top 9 wrong classes."""

    version: ClassVar = 1
    relies_on: ClassVar = "gradients"
    min_classes: ClassVar = DLR_MIN_CLASSES
    cost: ClassVar = (919, 909)

    def run(self, model: Target, images: Tensor, labels: Tensor, context: Context) -> Tensor:
        attack = _TargetedApgd(model, n_target_classes=_targets(context), **_settings(context, images))
        return _perturb(attack, images, labels)


@dataclass(frozen=True)
class FabTargeted:
    """FAB, once for each of the top 9 wrong classes."""

    version: ClassVar = 1
    relies_on: ClassVar = "gradients"
    cost: ClassVar = (1828, 900)

    def run(self, model: Target, images: Tensor, labels: Tensor, context: Context) -> Tensor:
        attack = _Fab(targeted=True, n_target_classes=_targets(context), **_settings(context, images))
        attack.target = model
        return _perturb(attack, images, labels)


@dataclass(frozen=True)
class Square:
    """The Square attack, which needs no gradient."""

    queries: int = 5000

    version: ClassVar = 1
    relies_on: ClassVar = "queries"
    added_for: ClassVar = "baseline-without-gradients"

    def __post_init__(self) -> None:
        if self.queries < 1:
            raise ValueError("queries must be at least 1")

    @property
    def cost(self) -> tuple[int, int]:
        return self.queries + 3, 0

    def run(self, model: Target, images: Tensor, labels: Tensor, context: Context) -> Tensor:
        square = _SQUARES[context.threat.norm]
        attack = square(model, p_init=0.8, n_queries=self.queries, resc_schedule=False, **_settings(context, images))
        return _perturb(attack, images, labels)


@dataclass(frozen=True)
class AutoAttack:
    """Standard AutoAttack: APGD-CE, APGD-T, FAB-T and Square, each on the survivors of the last."""

    def stages(self) -> dict[str, Attack]:
        return {"apgd-ce": ApgdCe(), "apgd-t": ApgdTargeted(), "fab-t": FabTargeted(), "square": Square()}


def _settings(context: Context, images: Tensor) -> dict[str, Any]:
    threat = context.threat
    return {"norm": threat.norm, "eps": threat.eps, "seed": context.seed, "n_restarts": 1, "device": images.device}


def _targets(context: Context) -> int:
    return min(MAX_TARGETS, context.classes - 1)


@torch.no_grad()
def _perturb(attack: Any, images: Tensor, labels: Tensor) -> Tensor:
    candidates: Tensor = attack.perturb(images.contiguous(), labels)
    return candidates


class _Oracle:
    """Answers one APGD run through the library's hook for external gradients. Broken images cost nothing more."""

    def __init__(self, target: Target, dlr: Any) -> None:
        self.predict, self._dlr = target, dlr

    def start(self, images: Tensor) -> None:
        self.examples = images.clone()
        self.broken = torch.zeros(len(images), dtype=torch.bool, device=images.device)
        self._last: tuple[Tensor, Tensor] | None = None

    def get_logits_loss_grad_xent(self, points: Tensor, labels: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        return self._answer(points, losses.cross_entropy, labels)

    def get_logits_loss_grad_dlr(self, points: Tensor, labels: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        def loss(logits: Tensor, labels: Tensor) -> Tensor:
            return (self._dlr if logits.shape[1] >= DLR_MIN_CLASSES else losses.margin)(logits, labels)

        return self._answer(points, loss, labels)

    def get_logits_loss_grad_target(self, points: Tensor, *classes: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        def loss(logits: Tensor, *classes: Tensor) -> Tensor:
            enough = logits.shape[1] >= DLR_MIN_CLASSES
            return (losses.targeted_dlr if enough else losses.targeted_margin)(logits, *classes)

        return self._answer(points, loss, *classes)

    def _answer(self, points: Tensor, loss: Any, *classes: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        alive = (~self.broken).nonzero()[:, 0]
        gradients = torch.zeros_like(points)
        if len(alive):
            logits, values, gradients[alive] = self.predict.gradient(points[alive], loss, *(c[alive] for c in classes))
            if self._last is None:
                self._last = logits, values
            else:
                self._last[0][alive], self._last[1][alive] = logits, values
            fooled = alive[self.predict.fooled(logits, classes[0][alive])]
            self.broken[fooled], self.examples[fooled] = True, points[fooled]
        assert self._last is not None
        return self._last[0], self._last[1], gradients


class _SkipsBroken:
    dlr_loss: Any

    def __init__(self, target: Target, steps: int = 100, **settings: Any) -> None:
        self._oracle = _Oracle(target, self.dlr_loss)
        super().__init__(self._oracle, n_iter=steps, is_tf_model=True, logger=_SILENT, **settings)  # type: ignore[call-arg]

    def attack_single_run(self, images: Tensor, labels: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        self._oracle.start(images)
        best, robust, loss, examples = super().attack_single_run(images, labels)  # type: ignore[misc]
        broken = self._oracle.broken
        return best, robust & ~broken, loss, torch.where(per_image(broken, images), self._oracle.examples, examples)


class _Apgd(_SkipsBroken, APGDAttack):  # type: ignore[misc]
    pass


class _TargetedApgd(_SkipsBroken, APGDAttack_targeted):  # type: ignore[misc]
    pass


class _Fab(FABAttack):  # type: ignore[misc]
    target: Target

    # The library's own loop, bound to our projections without patching its module.
    attack_single_run = FunctionType(
        FABAttack.attack_single_run.__code__,
        FABAttack.attack_single_run.__globals__
        | {"projection_linf": projection.project_linf, "projection_l2": projection.project_l2},
    )

    def _predict_fn(self, points: Tensor) -> Tensor:
        return self.target(points)

    def _get_predicted_label(self, points: Tensor) -> Tensor:
        return self.target(points).argmax(1)

    def get_diff_logits_grads_batch_targeted(self, points: Tensor, *classes: Tensor) -> tuple[Tensor, Tensor]:
        _, gaps, gradients = self.target.gradient(points, losses.targeted_margin, *classes)
        return gaps[:, None], gradients[:, None]


class _Square(SquareAttack):  # type: ignore[misc]
    def margin_and_loss(self, points: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        # NaN logits are a mistake; the library would silently stop attacking the image.
        logits = self.predict(points)
        lead = -losses.margin(logits, labels)
        if self.predict.tolerance > FLOAT32_TOLERANCE:
            # It goes on until the mistake is clear enough to survive the judge. In float32 it stays the library's.
            lead = lead + self.predict.tolerance * (logits.amax(1) - logits.amin(1))
        lead = lead.nan_to_num(-1.0)
        return lead, lead.clone()


class _L2Square(_Square):
    def attack_single_run(self, images: Tensor, labels: Tensor) -> tuple[None, Tensor]:
        if images.shape[2] < 5:
            raise ValueError("Square in L2 needs images at least 5 pixels high")
        return None, super().attack_single_run(images, labels)[1]


class _LinfSquare(_Square):
    def attack_single_run(self, images: Tensor, labels: Tensor) -> tuple[None, Tensor]:
        """The library's loop draw for draw, but touching only the square: it rewrites every pixel."""
        _, channels, height, width = images.shape
        result = (images + self.eps * self.random_choice([len(images), channels, 1, width])).clamp(0, 1)
        rows, lead = torch.arange(len(images), device=images.device), self.margin_and_loss(result, labels)[0]
        points = result.clone()
        for query in range(self.n_queries):
            if not (standing := lead > 0).all():
                result[rows] = points
                rows, lead, points, images, labels = (each[standing] for each in (rows, lead, points, images, labels))
                if not len(rows):
                    break
            side = min(max(round(math.sqrt(self.p_selection(query) * height * width)), 1), height, width)
            top, left = (int((size - side) * torch.rand(1)) for size in (height, width))
            window, clean = (each[:, :, top : top + side, left : left + side] for each in (points, images))
            before = window.clone()
            window.add_(2 * self.eps * self.random_choice([channels, 1, 1]))
            window.clamp_(clean - self.eps, clean + self.eps).clamp_(0, 1)
            tried = self.margin_and_loss(points, labels)[0]
            window.copy_(torch.where(per_image(tried < lead, window), window, before))
            lead = torch.minimum(lead, tried)
        result[rows] = points
        return None, result


_SQUARES = {"Linf": _LinfSquare, "L2": _L2Square}
