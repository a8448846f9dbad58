"""`fast` beside three libraries' APGD-T (9 targets, 100 steps) in Linf: python -m benchmarks.peers --help

`adv-lib` and `torchattacks` are no dependencies. Put them on the path first:

    pip install --no-deps --target peers adv-lib torchattacks
"""

import importlib
import math
import sys
from types import ModuleType

from torch import Tensor, nn

from attacks.library import MAX_TARGETS
from benchmarks.command_line import parser_with_run_options, print_scores
from benchmarks.contest import Contest


def import_adv_lib(module: str) -> ModuleType:
    """Imports a module of adv-lib, whose attacks we compare ours with.

    adv-lib imports the plotting library visdom, which no longer builds, so that gets an empty stand-in.
    """
    sys.modules.setdefault("visdom", ModuleType("visdom"))
    return importlib.import_module(f"adv_lib.{module}")


def adv_lib_apgd_t(model: nn.Module, images: Tensor, labels: Tensor, eps: float) -> Tensor:
    """The Linf examples of adv-lib's targeted APGD, with AutoAttack's number of targets, to compare our attack with."""
    return import_adv_lib("attacks").apgd_targeted(model, images, labels, eps, math.inf, num_targets=MAX_TARGETS)


def torchattacks_apgd_t(model: nn.Module, images: Tensor, labels: Tensor, eps: float) -> Tensor:
    """The Linf examples of torchattacks' targeted APGD, at AutoAttack's steps and targets, to compare ours with."""
    # It is no dependency, so it is imported late. It tries one target fewer than `n_classes`.
    attack = importlib.import_module("torchattacks").APGDT(model, eps=eps, steps=100, n_classes=MAX_TARGETS + 1)
    return attack(images, labels)


def main() -> None:
    """Compares our attack `fast` with three libraries' APGD-T: prints the robust images, passes and seconds of each."""
    parser = parser_with_run_options(__doc__, ("models", "dataset", "data", "model-dir", "eps", "device"))
    contest = Contest(vars(parser.parse_args()))
    # Both libraries are imported now, so that their imports don't count in their attacks' times.
    import_adv_lib("attacks")
    importlib.import_module("torchattacks")
    print(contest.describe())
    scores = {"library apgd-t": contest.library("apgd-t")}
    scores["adv_lib apgd-t"], _ = contest.peer(adv_lib_apgd_t)
    scores["torchattacks apgd-t"], _ = contest.peer(torchattacks_apgd_t)
    scores["fast"] = contest.ours("fast")
    print_scores(scores)


if __name__ == "__main__":
    main()
