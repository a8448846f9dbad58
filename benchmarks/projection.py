"""Projects Table 3's cost from counted FLOPs and the published accuracies: python -m benchmarks.projection"""

from pathlib import Path

import torch
from torch.utils.flop_counter import FlopCounterMode

from attacks.escalation import GrowingSquare
from attacks.fast import Fast
from attacks.library import ApgdDlr, AutoAttack
from attacks.transfer import HighestLoss
from bench.experiment import suite
from bench.models.zoo import ZooModel
from reports import published

IMAGES = 10_000
# One call of Anti-adv is five passes of the model; the other four rows take one each.
CALLS = (5, 1, 1, 1, 1)


def passes(attacks: list[object]) -> int:
    """For one image that resists, over a model's five rows."""
    costs = [getattr(attack, "cost", (0, 0)) for attack in attacks]
    return sum(calls * forward + backward for calls in CALLS for forward, backward in costs)


def main() -> None:
    transfer = sum(HighestLoss.cost)
    per_survivor = {
        "default attacks": passes([*AutoAttack().stages().values(), ApgdDlr()]),
        "fast,transfer": passes([Fast()]) + CALLS[0] * GrowingSquare.cost[0],
    }
    totals = {mode: [0.0, 0.0] for mode in per_survivor}
    for spec in suite.resolve("table3", {})[0].models:
        model = ZooModel.find(spec.source, spec.dataset, "Linf", Path()).architecture().eval()
        with torch.no_grad(), FlopCounterMode(display=False) as counter:
            model(torch.rand(1, 3, 32, 32))
        figures = published.lookup(spec.dataset, spec.source, "none", "Linf", 8 / 255)
        assert figures is not None
        for mode, cost in per_survivor.items():
            count = IMAGES * (figures["autoattack"] / 100 * cost + transfer)
            totals[mode][0] += count
            totals[mode][1] += count * counter.get_total_flops()
    for mode, (count, flops) in totals.items():
        hours = flops / 50e12 / 3600
        print(f"{mode}: {count / 1e6:,.0f} million passes, {flops / 1e18:.1f} EFLOP, {hours:.1f} h at 50 TFLOP/s")


if __name__ == "__main__":
    main()
