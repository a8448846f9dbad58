"""Projects Table 3's cost from counted FLOPs and the published accuracies: python -m benchmarks.projection"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch.utils.flop_counter import FlopCounterMode

from attacks.audit.pieces import Ascent, Inner
from attacks.audit.rays import RayS
from attacks.escalation import GrowingSquare
from attacks.fast import Fast
from attacks.library import ApgdDlr, AutoAttack
from attacks.transfer import HighestLoss
from bench.experiment import suite
from bench.models.loaders.zoo import ZooModel
from bench.store.manifest import BLOCK
from reports.analysis import published

IMAGES = 10_000
# One call of Anti-adv is five passes of the model; the other four rows take one each.
CALLS = (5, 1, 1, 1, 1)
# Assumptions: a GPU's rate, the time to launch one pass of any size, and the share of images that a row wins.
FLOP_RATE, LAUNCH_SECONDS, WON_SHARE = 50e12, 0.002, 0.02
# A search's calls on a block, whatever its number of images. `fast` makes under 300.
SEARCH_CALLS = 300


class Work(NamedTuple):
    passes: float
    launches: float
    """Passes of a whole batch."""


def passes(attacks: Sequence[object], rows: Sequence[int] = CALLS) -> int:
    """For one image that resists, over a model's rows."""
    costs = [getattr(attack, "cost", (0, 0)) for attack in attacks]
    return sum(calls * forward + backward for calls in rows for forward, backward in costs)


def work(attacks: Sequence[Any], share: float, rows: Sequence[int] = CALLS) -> Work:
    """On `share` of the images. A search gives each image few passes, but spreads them over many calls."""
    searches = [attack for attack in attacks if isinstance(attack, Fast | HighestLoss | Ascent | Inner)]
    launches = passes([attack for attack in attacks if attack not in searches], rows)
    launches += len(searches) * SEARCH_CALLS * sum(calls + 1 for calls in rows)
    return Work(IMAGES * share * passes(attacks, rows), IMAGES / BLOCK * launches)


def modes(robust: float) -> dict[str, list[Work]]:
    hints, pieces = work([HighestLoss()], 1, [1]), [Ascent(), Inner(), RayS()]
    return {
        "default attacks": [hints, work([*AutoAttack().stages().values(), ApgdDlr()], robust)],
        "fast,transfer": [hints, work([Fast()], robust), work([GrowingSquare()], robust, CALLS[:1])],
        "the audit of each row's wins": [work(pieces, WON_SHARE)],
        "--audit-all": [work(pieces, robust)],
    }


def main() -> None:
    totals = {mode: torch.zeros(3, dtype=torch.float64) for mode in modes(0)}
    for spec in suite.resolve("table3", {})[0].models:
        model = ZooModel.find(spec.source, spec.dataset, "Linf", Path()).architecture().eval()
        with torch.no_grad(), FlopCounterMode(display=False) as counter:
            model(torch.rand(1, 3, 32, 32))
        figures = published.lookup(spec.dataset, spec.source, "none", "Linf", 8 / 255)
        assert figures is not None
        for mode, parts in modes(figures["autoattack"] / 100).items():
            for part in parts:
                totals[mode] += torch.tensor([part.passes, part.launches, part.passes * counter.get_total_flops()])
    for mode, total in totals.items():
        count, launches, flops = total.tolist()
        hours = (flops / FLOP_RATE + launches * LAUNCH_SECONDS) / 3600
        print(
            f"{mode}: {count / 1e6:,.0f} million passes in {launches / 1e6:.1f} million calls, "
            f"{flops / 1e18:.1f} EFLOP, {hours:.1f} h"
        )


if __name__ == "__main__":
    main()
