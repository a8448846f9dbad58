"""`--curve` beside `fast` at eight eps, and beside adv-lib's APGD-T search or DDN: python -m benchmarks.curves --help

`adv-lib` is no dependency. benchmarks/peers.py says how to put it on the path.
"""

import math

from torch import Tensor, nn

from attacks.library import MAX_TARGETS
from benchmarks.command_line import parser_with_run_options
from benchmarks.contest import Contest
from benchmarks.peers import import_adv_lib


def apgd_t_search(model: nn.Module, images: Tensor, labels: Tensor, eps: float, bisections: int = 12) -> Tensor:
    """The smallest Linf examples that adv-lib finds by bisecting APGD-T's radius, to check our robustness curve by.

    It searches up to `eps`. adv-lib's default is 20 `bisections`, which costs more and moves no radius by over 1/4096
    of eps.
    """
    return import_adv_lib("attacks.auto_pgd").minimal_apgd(
        model,
        images,
        labels,
        math.inf,
        max_eps=eps / 2,  # it searches up to twice this
        targeted_version=True,
        num_targets=MAX_TARGETS,
        binary_search_steps=bisections,
    )


def ddn(model: nn.Module, images: Tensor, labels: Tensor, eps: float, steps: int = 1000) -> Tensor:
    """The smallest L2 examples that adv-lib's DDN finds (Rony et al., CVPR 2019), to check our robustness curve by.

    DDN has no use for `eps`, which is there so that all other libraries' attacks are called alike.
    """
    return import_adv_lib("attacks").ddn(model, images, labels, steps=steps, levels=None)


MINIMUM_NORM_PEERS = {"Linf": apgd_t_search, "L2": ddn}


def main(eps_count: int = 8) -> None:
    """Checks our curve of robust accuracy against eps (`--curve`), by printing it beside two other ways to get it.

    One is our attack `fast`, run afresh at `eps_count` values of eps. The other, in Linf and L2, is adv-lib's
    minimum-norm attack, for which it prints the cost and the area under the curve. A smaller area means a stronger
    attack.
    """
    contest = Contest(vars(parser_with_run_options(__doc__).parse_args()))
    # Only the curve: no other attack, no adaptive attacks (the audit), and no timing of predictions.
    (record,) = contest.records(attacks="none", curve=True, audit=False, timing=False)
    curve = record["curve"]
    n = record["n"]
    # Picks `eps_count` evenly spaced points of the curve, leaving out eps = 0.
    stride = (len(curve["eps"]) - 1) // eps_count
    robust_under_fast = []
    for eps in curve["eps"][stride::stride]:
        (fast_record,) = contest.records(attacks="fast", eps=str(eps), audit=False, timing=False)
        robust_under_fast.append(fast_record["correct"]["fast"])
    print("curve:", *curve["correct"][stride::stride])
    print("fast: ", *robust_under_fast)
    passes = sum(record["passes"]["curve"].values())
    print(f"curve: area {curve['area']:.6g}, {passes / n:,.0f} passes an image")
    if peer_attack := MINIMUM_NORM_PEERS.get(record["norm"]):
        score, radii = contest.peer(peer_attack)
        # An image adds its smallest breaking radius to the area, or the curve's largest eps if it resists that.
        area = float(radii.clamp(max=record["radius"]).sum()) / n
        print(f"{peer_attack.__name__}: area {area:.6g}, {score.passes / n:,.0f} passes an image")


if __name__ == "__main__":
    main()
