"""AutoAttack (Croce and Hein, ICML 2020) through the library's four classes and standard settings, with our loops.

The library's driver is left out: its checks keep global state, and it can't resume.
"""

from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from attacks.base import Attack, Context
from attacks.loops.apgd import DLR_MIN_CLASSES, Apgd, L1Apgd, TargetedApgd, TargetedL1Apgd
from attacks.loops.fab import Fab
from attacks.loops.square import L1Square, L2Square, LinfSquare
from attacks.target import Target

MAX_TARGETS = 9


class _Protocol(NamedTuple):
    apgd: type[Any]
    targeted_apgd: type[Any]
    square: type[Any]
    apgd_runs: int = 1
    apgd_targets: int = MAX_TARGETS


_PROTOCOLS = {
    "Linf": _Protocol(Apgd, TargetedApgd, LinfSquare),
    "L2": _Protocol(Apgd, TargetedApgd, L2Square),
    "L1": _Protocol(L1Apgd, TargetedL1Apgd, L1Square, apgd_runs=5, apgd_targets=5),
}


@dataclass(frozen=True)
class _UntargetedApgd:
    steps: int = 100
    restarts: int = 1
    """Runs in all, each on the images that the last one left. In L1, each counts as the standard five."""

    relies_on: ClassVar = "gradients"
    cost: ClassVar = (102, 101)
    unhashed: ClassVar = ("cost",)

    def __post_init__(self) -> None:
        if self.steps < 1 or self.restarts < 1:
            raise ValueError("steps and restarts must be at least 1")
        object.__setattr__(self, "cost", (self.restarts * (self.steps + 2), self.restarts * (self.steps + 1)))

    def _run(self, loss: str, model: Target, images: Tensor, labels: Tensor, context: Context) -> Tensor:
        protocol = _PROTOCOLS[context.threat.norm]
        settings = _settings(context, images) | {"n_restarts": self.restarts * protocol.apgd_runs}
        return _perturb(protocol.apgd(model, self.steps, loss=loss, **settings), images, labels)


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
    """APGD on the targeted DLR loss, once for each of the top 9 wrong classes (5 in L1)."""

    version: ClassVar = 1
    relies_on: ClassVar = "gradients"
    min_classes: ClassVar = DLR_MIN_CLASSES
    cost: ClassVar = (919, 909)

    def run(self, model: Target, images: Tensor, labels: Tensor, context: Context) -> Tensor:
        protocol = _PROTOCOLS[context.threat.norm]
        targets = min(protocol.apgd_targets, _targets(context))
        attack = protocol.targeted_apgd(model, n_target_classes=targets, **_settings(context, images))
        return _perturb(attack, images, labels)


@dataclass(frozen=True)
class FabTargeted:
    """FAB, once for each of the top 9 wrong classes."""

    version: ClassVar = 1
    relies_on: ClassVar = "gradients"
    cost: ClassVar = (1828, 900)

    def run(self, model: Target, images: Tensor, labels: Tensor, context: Context) -> Tensor:
        attack = Fab(model, n_target_classes=_targets(context), **_settings(context, images))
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
        square = _PROTOCOLS[context.threat.norm].square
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
    return candidates.clamp(0, 1)  # its L1 projection can round to just outside
