"""`fast` beside three libraries' APGD-T (9 targets, 100 steps) in Linf: python -m benchmarks.peers --help

`adv-lib` and `torchattacks` are no dependencies. Put them on the path first:

    pip install --no-deps --target peers adv-lib torchattacks
"""

import importlib
import math
import sys
from collections.abc import Callable
from types import ModuleType

from torch import Tensor, nn

from attacks.library import MAX_TARGETS
from benchmarks.compare import contest_from_arguments, print_scores
from benchmarks.contest import Peer


def adv_lib(model: nn.Module, images: Tensor, labels: Tensor, eps: float) -> Tensor:
    attack: Callable[..., Tensor] = importlib.import_module("adv_lib.attacks").apgd_targeted
    return attack(model, images, labels, eps, math.inf, num_targets=MAX_TARGETS)


def torchattacks(model: nn.Module, images: Tensor, labels: Tensor, eps: float) -> Tensor:
    apgd_t = importlib.import_module("torchattacks").APGDT
    attack: Callable[..., Tensor] = apgd_t(model, eps=eps, steps=100, n_classes=MAX_TARGETS + 1)
    return attack(images, labels)


PEERS: dict[str, Peer] = {"adv_lib": adv_lib, "torchattacks": torchattacks}


def main() -> None:
    contest = contest_from_arguments(__doc__, ("models", "dataset", "data", "model-dir", "eps", "device"))
    sys.modules["visdom"] = ModuleType("visdom")  # adv-lib imports it for plots, and it no longer builds
    for module in ("adv_lib.attacks", "torchattacks"):
        importlib.import_module(module)  # before anything is timed
    print(contest.describe())
    scores = {"library apgd-t": contest.library("apgd-t")}
    scores |= {f"{package} apgd-t": contest.other(peer) for package, peer in PEERS.items()}
    print_scores(scores | {"fast": contest.ours("fast")})


if __name__ == "__main__":
    main()
