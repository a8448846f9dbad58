"""`--curve` beside `fast` at eight eps, and beside adv-lib's APGD-T search or DDN: python -m benchmarks.curves --help

`adv-lib` is no dependency. benchmarks/peers.py says how to put it on the path.
"""

import importlib
import math
import sys
from types import ModuleType

from torch import Tensor, nn

from attacks.library import MAX_TARGETS
from benchmarks.compare import contest_from_arguments

POINTS = 8
# Its default is 20, which costs more and moves no radius by over 1/4096 of eps.
BISECTIONS = 12
DDN_STEPS = 1000


def apgd_t_search(model: nn.Module, images: Tensor, labels: Tensor, eps: float) -> Tensor:
    search = importlib.import_module("adv_lib.attacks.auto_pgd").minimal_apgd
    settings = {"targeted_version": True, "num_targets": MAX_TARGETS, "binary_search_steps": BISECTIONS}
    return search(model, images, labels, math.inf, max_eps=eps / 2, **settings)  # it searches up to twice that


def ddn(model: nn.Module, images: Tensor, labels: Tensor, eps: float) -> Tensor:
    return importlib.import_module("adv_lib.attacks").ddn(model, images, labels, steps=DDN_STEPS, levels=None)


def main() -> None:
    contest = contest_from_arguments(__doc__, ("models", "dataset", "data", "model-dir", "norm", "eps", "device"))
    sys.modules["visdom"] = ModuleType("visdom")
    quick = {"audit": False, "timing": False}
    (record,) = contest.records(attacks="none", curve=True, **quick)
    curve = record["curve"]
    n = record["n"]
    stride = (len(record["curve"]["eps"]) - 1) // POINTS
    alone = [contest.records(attacks="fast", eps=str(eps), **quick)[0] for eps in curve["eps"][stride::stride]]
    print("curve:", *curve["correct"][stride::stride])
    print("fast: ", *(each["correct"]["fast"] for each in alone))
    print(f"curve: area {curve['area']:.6g}, {sum(record['passes']['curve'].values()) / n:,.0f} passes an image")
    if peer := {"Linf": apgd_t_search, "L2": ddn}.get(record["norm"]):
        radii, score = contest.radii(peer)
        area = float(radii.clamp(max=record["radius"]).sum()) / n
        print(f"{peer.__name__}: area {area:.6g}, {score.passes / n:,.0f} passes an image")


if __name__ == "__main__":
    main()
