"""Projects Table 3's cost from counted FLOPs and the published accuracies: python -m benchmarks.projection

With `--device cuda` it first times each architecture there, and projects from those speeds, not the assumed ones.
"""

import argparse
import copy
import timeit
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from attacks import losses
from attacks.audit.pieces import Ascent
from attacks.audit.ranking import BestPiece
from attacks.audit.rays import RayS
from attacks.escalation import GrowingSquare
from attacks.fast import Fast, MarginSearch
from attacks.library import ApgdCe, ApgdDlr, AutoAttack
from attacks.target import Target
from attacks.transfer import HighestLoss
from bench.config import suite
from bench.errors import InputError
from bench.machine import devices
from bench.models import tuning
from bench.models.classifier import Classifier, Head, Mode, Passes
from bench.models.loaders.zoo import ZooModel
from defenses.rfi_opt import GRID_PER_CLASS, RfiOpt
from reports.analysis import published
from reports.rows import BLOCK

IMAGES = 10_000
TRAINING_IMAGES = 50_000
# One call of Anti-adv is five passes of the model; the other four rows take one each.
CALLS = (5, 1, 1, 1, 1)
# Assumptions: a GPU's rate, the time to launch one pass of any size, and the share of images that a row wins.
FLOP_RATE = 50e12
LAUNCH_SECONDS = 0.002
WON_SHARE = 0.02
# A search's calls on a block, whatever its number of images. `fast` makes under 300.
SEARCH_CALLS = 300
# SODEF's head trains for 32,824 small steps, and 3,910 through its solver, each of which counts as ten.
SODEF_LAUNCHES = 32_824 + 10 * 3_910
FITS = "fits"
CHEAP = "APGD and transfer"
DEFAULT = "default attacks"
FAST = "fast,transfer"
AUDIT = "the audit"
BATCHES = (250, 500)
PRECISIONS = ("float32", "tf32", "bf16")


class Speed(NamedTuple):
    flop_rate: float
    launch_seconds: float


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
    searches = [attack for attack in attacks if isinstance(attack, MarginSearch | HighestLoss | Ascent | BestPiece)]
    launches = passes([attack for attack in attacks if attack not in searches], rows)
    launches += len(searches) * SEARCH_CALLS * sum(calls + 1 for calls in rows)
    return Work(IMAGES * share * passes(attacks, rows), IMAGES / BLOCK * launches)


def fits(robust: float) -> list[Work]:
    """The training features, SODEF's head, and `rfi-opt`'s search for each k on its held-out images."""
    choosing = work([HighestLoss()], 1, [1]), work([Fast()], robust, [1] * len(GRID_PER_CLASS))
    held_out = [Work(*(count * RfiOpt.holdout / IMAGES for count in each)) for each in choosing]
    return [Work(TRAINING_IMAGES, TRAINING_IMAGES / BLOCK + SODEF_LAUNCHES), *held_out]


def modes(robust: float) -> dict[str, list[Work]]:
    hints = work([HighestLoss()], 1, [1])
    pieces = [Ascent(), RayS()]
    return {
        FITS: fits(robust),
        CHEAP: [hints, work([ApgdCe(), ApgdDlr()], robust)],
        DEFAULT: [hints, work([*AutoAttack().stages().values(), ApgdDlr()], robust)],
        FAST: [hints, work([Fast()], robust), work([BestPiece(), GrowingSquare()], robust, CALLS[:1])],
        AUDIT: [work(pieces, WON_SHARE)],
        "--audit-all": [work(pieces, robust)],
    }


def shortest(call: Callable[[], object], device: torch.device, repeats: int) -> float:
    def finish() -> None:
        call()
        devices.synchronize(device)

    devices.synchronize(device)
    return min(timeit.repeat(finish, number=1, repeat=repeats))


def time_passes(network: nn.Module, mode: Mode, batch: int, device: torch.device) -> tuple[float, float]:
    """Seconds for a forward pass, and for an attack's step, which adds a backward one."""
    layout = torch.channels_last if mode.channels_last else torch.contiguous_format
    target = Target([Classifier(copy.deepcopy(network).to(memory_format=layout), Head(None), Passes(), mode)], batch)
    images = torch.rand(batch, 3, 32, 32, device=device)
    labels = torch.zeros(batch, dtype=torch.long, device=device)
    # The first step picks the kernels of both passes.
    repeats = 20 if batch == 1 else 2
    step = shortest(lambda: target.gradient(images, losses.margin, labels), device, 1 + repeats)
    return shortest(lambda: target(images), device, repeats), step


def measure(model: nn.Module, flops: int, device: torch.device) -> Speed:
    """Prints every form's speed, and returns that of the one which `--precision auto` searches on."""
    with devices.arithmetic():
        network, _ = tuning.tune(model.to(device).requires_grad_(False), torch.rand(8, 3, 32, 32, device=device))
    speeds = []
    for precision in PRECISIONS:
        for channels_last in (False, True):
            mode = Mode(channels_last, bf16=precision == "bf16")
            with devices.arithmetic(tf32_convolutions=precision == "tf32"):
                seconds = {batch: time_passes(network, mode, batch, device) for batch in (1, *BATCHES)}
            rates = [
                f"{batch}: {batch / seconds[batch][0]:7,.0f} {batch / seconds[batch][1]:7,.0f}" for batch in BATCHES
            ]
            single = f"1: {1000 * seconds[1][0]:.1f} ms {1000 * seconds[1][1]:.1f} ms"
            print(
                f"  {precision:8}{'channels-last' if channels_last else '':14}", *rates, single, sep="   ", flush=True
            )
            if precision == "tf32":
                # A step is two passes.
                speeds.append(Speed(2 * flops * BATCHES[0] / seconds[BATCHES[0]][1], seconds[1][1] / 2))
    return max(speeds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", help="the GPU to time")
    name = parser.parse_args().device
    try:
        device = devices.pick(name) if name else None
    except InputError as error:
        parser.error(str(error))
    if device:
        print(f"{devices.describe(device, 1)}. By batch size, images a second forward, then forward and backward.")
    totals = {mode: torch.zeros(5, dtype=torch.float64) for mode in modes(0)}
    speeds: dict[tuple[type, int], Speed] = {}
    for spec in suite.resolve("table3", {})[0].models:
        model = ZooModel.find(spec.source, spec.dataset, "Linf", Path()).architecture().eval()
        with torch.no_grad(), FlopCounterMode(display=False) as counter:
            model(torch.rand(1, 3, 32, 32))
        flops = counter.get_total_flops()
        # Models that differ only in their number of classes are timed once.
        architecture = type(model), round(flops, -8)
        if device and architecture not in speeds:
            print(f"{spec.dataset} {spec.source}, {flops / 1e9:.1f} GFLOP an image")
            speeds[architecture] = measure(model, flops, device)
        speed = speeds.get(architecture, Speed(FLOP_RATE, LAUNCH_SECONDS))
        figures = published.lookup(spec.dataset, spec.source, "none", "Linf", 8 / 255)
        assert figures is not None
        for mode, parts in modes(figures["autoattack"] / 100).items():
            for part in parts:
                seconds = part.passes * flops / speed.flop_rate, part.launches * speed.launch_seconds
                totals[mode] += torch.tensor([part.passes, part.launches, part.passes * flops, *seconds])
    for mode, total in totals.items():
        count, launches, flops, computing, launching = total.tolist()
        print(
            f"{mode}: {count / 1e6:,.0f} million passes in {launches / 1e6:.1f} million calls, "
            f"{flops / 1e18:.1f} EFLOP, {(computing + launching) / 3600:.1f} h "
            f"at {flops / computing / 1e12:.0f} TFLOP/s and {1000 * launching / launches:.1f} ms a call"
        )
    hours = {mode: float(total[3:].sum()) / 3600 for mode, total in totals.items()}
    first = BLOCK / IMAGES
    print(f"The clean, APGD and wall-clock columns on {BLOCK} images: {hours[FITS] + first * hours[CHEAP]:.1f} h")
    for mode in (DEFAULT, FAST):
        attacking = hours[mode] + hours[AUDIT]
        print(
            f"{mode}: the first whole table after {hours[FITS] + first * attacking:.1f} h, "
            f"and the last after {hours[FITS] + attacking:.1f} h"
        )


if __name__ == "__main__":
    main()
