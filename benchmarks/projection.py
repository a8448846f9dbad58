"""Projects Table 3's cost from counted FLOPs and the published accuracies: python -m benchmarks.projection

With `--device cuda` it first times each architecture there, and projects from those speeds, not the assumed ones.
"""

import argparse
import copy
import timeit
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from attacks import losses
from attacks.audit.adaptive import Ascent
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
from reports.constants import BLOCK

TEST_IMAGES = 10_000
TRAINING_IMAGES = 50_000
# The passes of the model in one prediction, for each of Table 3's rows. Anti-adv takes five, and the other four one.
ANTIADV_PASSES = 5
TABLE3_DEFENSE_PASSES = (ANTIADV_PASSES, 1, 1, 1, 1)

# The parts of a run whose cost is projected, as the output names them.
FITS = "fits"
CHEAP_ATTACKS = "APGD and transfer"
DEFAULT_ATTACKS = "default attacks"
FAST_ATTACKS = "fast,transfer"
AUDIT = "the audit"
AUDIT_ALL = "--audit-all"


class Speed(NamedTuple):
    """How fast a device runs one architecture. The defaults are what is assumed of a GPU that wasn't timed."""

    flops_per_second: float = 50e12
    launch_seconds: float = 0.002
    """The fixed delay of each pass, whatever its batch's size."""


class Work(NamedTuple):
    """An amount of work for one model, forward and backward passes alike."""

    passes: float
    """Passes of one image."""
    launches: float
    """Passes of a whole batch."""


@dataclass
class ProjectedCost:
    """The work of one part of a run, and the time that it takes, summed over the models."""

    passes: float = 0
    launches: float = 0
    flops: float = 0
    compute_seconds: float = 0
    launch_seconds: float = 0

    def add(self, work: Work, flops_per_pass: int, speed: Speed) -> None:
        """Adds one model's `work` to this forecast of a run's cost, and the time that it takes at `speed`.

        `work` counts passes of one image, each of `flops_per_pass`, and launches: calls on a batch, each with a fixed
        delay.
        """
        self.passes += work.passes
        self.launches += work.launches
        self.flops += work.passes * flops_per_pass
        self.compute_seconds += work.passes * flops_per_pass / speed.flops_per_second
        self.launch_seconds += work.launches * speed.launch_seconds

    @property
    def hours(self) -> float:
        """The forecast of the running time: the arithmetic, plus the fixed delay of each call of the model on a GPU."""
        return (self.compute_seconds + self.launch_seconds) / 3600

    def __str__(self) -> str:
        """The forecast as a line to print: the work, the hours, and the mean speeds that they imply."""
        teraflops_per_second = self.flops / self.compute_seconds / 1e12
        launch_milliseconds = 1000 * self.launch_seconds / self.launches
        return (
            f"{self.passes / 1e6:,.0f} million passes in {self.launches / 1e6:.1f} million calls, "
            f"{self.flops / 1e18:.1f} EFLOP, {self.hours:.1f} h "
            f"at {teraflops_per_second:.0f} TFLOP/s and {launch_milliseconds:.1f} ms a call"
        )


def passes_per_robust_image(attacks: Sequence[Any], defense_passes: Sequence[int]) -> int:
    """For a forecast of cost, the model passes that `attacks` spend on one image that resists them all.

    It goes by each attack's declared `cost`, and is summed over the defences. `defense_passes` gives the passes that
    one prediction takes under each.
    """
    total = 0
    for attack in attacks:
        predictions, backward_passes = getattr(attack, "cost", (0, 0))  # one that declares none counts as free
        total += sum(passes_per_prediction * predictions + backward_passes for passes_per_prediction in defense_passes)
    return total


def attack_work(
    attacks: Sequence[Any],
    share: float,
    defense_passes: Sequence[int] = TABLE3_DEFENSE_PASSES,
    steps_per_search: int = 300,
) -> Work:
    """For a forecast of cost, the model passes and batched calls of running `attacks` on a `share` of the test set.

    Args:
        attacks: The built-in attacks to run.
        share: The share of the test images that resist to the end. The others are counted as free.
        defense_passes: For each defence that is attacked, the passes that one prediction takes.
        steps_per_search: The gradient steps that a search is assumed to take on one batch of 500 (`BLOCK`), however few
            resist. A search is an attack that gives each image few passes, but spreads them over many steps. Our attack
            `fast` takes under 300.
    """
    # These four count as searches. The others call the model once for each pass that a robust image costs.
    searches = [attack for attack in attacks if isinstance(attack, MarginSearch | HighestLoss | Ascent | BestPiece)]
    fixed_length = [attack for attack in attacks if attack not in searches]
    # A launch is one pass of a whole batch. A step is a prediction and a backward pass, under each defence.
    launches_per_step = sum(passes_per_prediction + 1 for passes_per_prediction in defense_passes)
    launches_per_block = passes_per_robust_image(fixed_length, defense_passes)
    launches_per_block += len(searches) * steps_per_search * launches_per_step
    return Work(
        passes=TEST_IMAGES * share * passes_per_robust_image(attacks, defense_passes),
        launches=TEST_IMAGES / BLOCK * launches_per_block,
    )


def transfer_work() -> Work:
    """For a forecast of cost, the work of making transfer examples for all test images, on the undefended model.

    `HighestLoss` is the attack that makes them. It spends its passes on every image, and a prediction takes one pass.
    """
    return attack_work([HighestLoss()], share=1, defense_passes=[1])


def fit_work(robust_share: float) -> list[Work]:
    """Forecasts the model passes and batched calls of fitting the defences to one model, for a run's projected cost.

    They go into extracting the training features, training SODEF's head, and the attacks by which the defence `rfi-opt`
    picks how many features to keep. `robust_share` of the images resist those attacks, and so cost their full length.
    """
    # SODEF's head trains for 32,824 small steps, and 3,910 through its solver, each of which counts as ten.
    sodef_launches = 32_824 + 10 * 3_910
    # The features take one pass for each training image, in batches of `BLOCK`. SODEF's head adds only calls of a batch
    # (launches), each of which has a fixed delay.
    features_and_sodef = Work(TRAINING_IMAGES, TRAINING_IMAGES / BLOCK + sodef_launches)
    transfer_examples = transfer_work()  # attacking the undefended model, for examples to start from
    # `rfi-opt` runs our attack `fast` on a one-pass model for each number of features in its grid.
    candidates = attack_work([Fast()], robust_share, defense_passes=[1] * len(GRID_PER_CLASS))
    # `rfi-opt` attacks its held-out images, not a whole test set.
    scale = RfiOpt.holdout / TEST_IMAGES
    rfi_opt = [Work(scale * work.passes, scale * work.launches) for work in (transfer_examples, candidates)]
    return [features_and_sodef, *rfi_opt]


def work_by_part(robust_share: float, won_share: float = 0.02) -> dict[str, list[Work]]:
    """Forecasts the model passes and calls that reproducing the RFI paper's Table 3 takes on one model, by part.

    The parts are fitting the defences, three choices of attacks (APGD alone, the default ones, or our `fast`), and our
    adaptive attacks (the audit) on some images or on all. Each choice of attacks includes transfer examples from the
    undefended model.

    Args:
        robust_share: The share of the test images that the model keeps under AutoAttack.
        won_share: The share that we assume is robust only with the defence. By default the audit attacks only those.
    """
    transfer_examples = transfer_work()
    default_attacks = [*AutoAttack().stages().values(), ApgdDlr()]  # AutoAttack's four attacks, and APGD-DLR
    # Where gradients seem masked, our attack `fast` adds the best adaptive attack of a short trial (`BestPiece`), and
    # Square with ever more queries. Of the table's defences, we count that only for Anti-adv, whose predictions each
    # take `ANTIADV_PASSES` passes.
    escalation = attack_work([BestPiece(), GrowingSquare()], robust_share, defense_passes=[ANTIADV_PASSES])
    audit_attacks = [Ascent(), RayS()]  # PGD on the defence's own gradients, and an attack that needs only labels
    return {
        FITS: fit_work(robust_share),
        CHEAP_ATTACKS: [transfer_examples, attack_work([ApgdCe(), ApgdDlr()], robust_share)],
        DEFAULT_ATTACKS: [transfer_examples, attack_work(default_attacks, robust_share)],
        FAST_ATTACKS: [transfer_examples, attack_work([Fast()], robust_share), escalation],
        AUDIT: [attack_work(audit_attacks, won_share)],
        AUDIT_ALL: [attack_work(audit_attacks, robust_share)],
    }


class PassSeconds(NamedTuple):
    """The time of one batch: for a forward pass, and for an attack's step, which adds a backward pass."""

    forward: float
    step: float


def shortest_seconds(call: Callable[[], object], device: torch.device, repeats: int) -> float:
    """The least time that `call` takes in `repeats` tries, which is the one least disturbed by warm-up or other load.

    It includes the work that the call queues on `device`.
    """

    def call_and_wait() -> None:
        """Makes the call and waits for the device, as a GPU returns before it is done and would look too fast."""
        call()
        devices.synchronize(device)

    devices.synchronize(device)  # so that work queued earlier isn't timed
    return min(timeit.repeat(call_and_wait, number=1, repeat=repeats))


def time_passes(network: nn.Module, mode: Mode, batch_size: int, device: torch.device) -> PassSeconds:
    """Times a forward pass and an attack's gradient step on random 32x32 images, to forecast a run's time from.

    `mode` gives the memory layout and the precision.
    """
    layout = torch.channels_last if mode.channels_last else torch.contiguous_format
    # `Head(None)` names no last linear layer, as none is needed here. `Passes` is a counter, unread here.
    classifier = Classifier(copy.deepcopy(network).to(memory_format=layout), Head(None), Passes(), mode)
    target = Target([classifier], batch_size)  # the wrapper through which attacks call a model
    images = torch.rand(batch_size, 3, 32, 32, device=device)
    labels = torch.zeros(batch_size, dtype=torch.long, device=device)
    repeats = 20 if batch_size == 1 else 2  # one image's time is short, and so noisy
    # The step gets one more try, as its first is slowed by picking the kernels of both passes.
    step = shortest_seconds(lambda: target.gradient(images, losses.margin, labels), device, 1 + repeats)
    forward = shortest_seconds(lambda: target(images), device, repeats)
    return PassSeconds(forward, step)


def measure_speed(
    model: nn.Module, flops_per_pass: int, device: torch.device, batch_sizes: Sequence[int] = (250, 500)
) -> Speed:
    """Measures how fast `model` runs on `device`, to forecast a run's time. Prints each precision and memory layout.

    Returns the speed that attacks get by default (`--precision auto`): TF32 convolutions in the faster layout, at the
    first of `batch_sizes`.
    """
    # Speed the network up as a run does for its attacks, by folding BatchNorm and the like. A few random images serve
    # to check that this changes no result.
    with devices.arithmetic():
        network, _ = tuning.tune(model.to(device).requires_grad_(False), torch.rand(8, 3, 32, 32, device=device))
    tf32_speeds = []
    for precision in ("float32", "tf32", "bf16"):
        for channels_last in (False, True):
            mode = Mode(channels_last, bf16=precision == "bf16")
            with devices.arithmetic(tf32_convolutions=precision == "tf32"):
                single = time_passes(network, mode, 1, device)
                batched = {size: time_passes(network, mode, size, device) for size in batch_sizes}
            layout = "channels-last" if channels_last else ""
            rates = [f"{size}: {size / time.forward:7,.0f} {size / time.step:7,.0f}" for size, time in batched.items()]
            latency = f"1: {1000 * single.forward:.1f} ms {1000 * single.step:.1f} ms"
            print(f"  {precision:8}{layout:14}", *rates, latency, sep="   ", flush=True)
            if precision == "tf32":
                size = batch_sizes[0]
                # A step is two passes. One image's time stands for the fixed delay of a call.
                tf32_speeds.append(Speed(2 * flops_per_pass * size / batched[size].step, single.step / 2))
    return max(tf32_speeds)  # these compare by their first field, the FLOP/s


@torch.no_grad()
def count_flops(model: nn.Module) -> int:
    """The floating-point operations of one forward pass on one 32x32 image, which turn a count of passes into time."""
    with FlopCounterMode(display=False) as counter:
        model(torch.rand(1, 3, 32, 32))
    return counter.get_total_flops()


def project_table3(device: torch.device | None) -> dict[str, ProjectedCost]:
    """Forecasts what each part of reproducing the RFI paper's Table 3 costs, over all its models, without running it.

    Each architecture is timed on `device`. With None, a GPU's speed is assumed.
    """
    costs = defaultdict(ProjectedCost)
    measured_speeds = {}
    experiment, _ = suite.resolve("table3", {})
    for spec in experiment.models:
        # RobustBench's architecture with random weights. Nothing is downloaded, so the folder doesn't matter.
        model = ZooModel.find(spec.source, spec.dataset, "Linf", Path()).architecture().eval()
        flops_per_pass = count_flops(model)
        # Models that differ only in their number of classes are timed once.
        architecture = (type(model), round(flops_per_pass, -8))
        if device and architecture not in measured_speeds:
            print(f"{spec.dataset} {spec.source}, {flops_per_pass / 1e9:.1f} GFLOP an image")
            measured_speeds[architecture] = measure_speed(model, flops_per_pass, device)
        speed = measured_speeds.get(architecture, Speed())
        # The undefended model's published accuracy under AutoAttack says how many images cost a full attack.
        accuracies = published.lookup(spec.dataset, spec.source, "none", "Linf", 8 / 255)
        assert accuracies is not None
        for part, works in work_by_part(robust_share=accuracies["autoattack"] / 100).items():
            for work in works:
                costs[part].add(work, flops_per_pass, speed)
    return costs


def main() -> None:
    """Prints a forecast of how long reproducing the RFI paper's Table 3 takes, for planning GPU time.

    It gives each part's cost, and the hours until the table is filled for the first 500 images, and for all of them.
    """
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", help="the GPU to time")
    device_name = parser.parse_args().device
    try:
        device = devices.pick(device_name) if device_name else None
    except InputError as error:
        parser.error(str(error))
    if device:
        print(f"{devices.describe(device, 1)}. By batch size, images a second forward, then forward and backward.")
    costs = project_table3(device)
    for part, cost in costs.items():
        print(f"{part}: {cost}")
    fit_hours = costs[FITS].hours
    first_block_share = BLOCK / TEST_IMAGES
    # The defences must be fitted in full before the first images are attacked.
    cheap_hours = fit_hours + first_block_share * costs[CHEAP_ATTACKS].hours
    print(f"The clean, APGD and wall-clock columns on {BLOCK} images: {cheap_hours:.1f} h")
    for attacks in (DEFAULT_ATTACKS, FAST_ATTACKS):
        attack_hours = costs[attacks].hours + costs[AUDIT].hours
        print(
            f"{attacks}: the first whole table after {fit_hours + first_block_share * attack_hours:.1f} h, "
            f"and the last after {fit_hours + attack_hours:.1f} h"
        )


if __name__ == "__main__":
    main()
