"""The unaided audit beside an attack that knows the gate, on generated gates: python -m benchmarks.gates --help"""

import time
from typing import NamedTuple

import torch
from torch import Tensor

from attacks import losses
from attacks.base import Threat, per_image, unit
from bench.execution.run import Run
from bench.machine import devices
from bench.models.classifier import Classifier, Passes
from benchmarks.command_line import parser_with_run_options
from benchmarks.contest import Contest, records_of, robust_before_audit, threat_of
from benchmarks.generated import print_summary
from benchmarks.generated_gates import BRANCHES, CALIBRATION_IMAGES, GeneratedGate, PixelCount
from benchmarks.published_attacks import wrong_classes
from reports.analysis import statistics


class Outcome(NamedTuple):
    """How many images were left robust on one generated gate, and what our run concluded."""

    undefended: int
    claimed: int
    """Before the audit."""
    ours: int
    written: int
    """Under the attack that knows the gate."""
    verdict: str
    is_wrongly_better: bool
    """Whether the audit vouches for a significant gain, though the written attack leaves none."""
    seconds: float
    """Of our whole run, on this process's CPU clock."""


class WrittenAttack:
    """An attack in Linf by someone who has the gate's source: its score, its threshold and both its branches.

    For each likely target class and each side of the gate, it runs PGD on that side's branch, and pays a price for the
    score that rises while the point is on the wrong side. Every point is shown to the real defence.
    """

    def __init__(self, gate: GeneratedGate, model: Classifier, threshold: float, threat: Threat) -> None:
        """Prepares to attack `gate` around `model`."""
        self._gate = gate
        self._model = model
        self._threshold = threshold
        self._threat = threat

    def count_robust(self, images: Tensor, labels: Tensor, targets: int) -> int:
        """How many `images` are right when clean, and resist a run on each side towards each of `targets` classes."""
        is_robust = self._is_correct(images, labels)
        with torch.no_grad():
            ranked = wrong_classes(self._model(images), labels)[:, :targets]
        for target in ranked.unbind(1):
            for is_stopped in (False, True):
                rows = is_robust.nonzero()[:, 0]
                is_robust[rows] = self._resists(images[rows], labels[rows], target[rows], is_stopped)
        return int(is_robust.sum())

    @torch.no_grad()
    def _is_correct(self, points: Tensor, labels: Tensor) -> Tensor:
        """Which `points` the real defence classifies correctly."""
        return self._gate.apply(self._model, points, self._threshold).argmax(1) == labels

    def _resists(self, images: Tensor, labels: Tensor, targets: Tensor, is_stopped: bool, steps: int = 100) -> Tensor:
        """Which `images` resist one run towards `targets`, among the points that the gate stops, or lets through."""
        gate = self._gate
        side = -1 if is_stopped else 1
        rows = torch.arange(len(images), device=images.device)
        points = images.clone()
        velocity = torch.zeros_like(images)
        log_prices = images.new_full((len(images),), -1)
        for step in range(steps):
            if not len(rows):
                break
            here = points[rows].requires_grad_()
            logits = self._model(gate.transform(here) if is_stopped else here)
            margin = losses.targeted_margin(logits, labels[rows], targets[rows])
            score = side * (gate.score(self._model, here) - self._threshold)
            # A gate on confidence lets a mistake through once that is confident, so there the target's log-odds serve.
            wants_confidence = gate.draw_parts().kind == "confidence" and not is_stopped
            odds = -losses.cross_entropy(logits, targets[rows])
            gradient = unit(_gradient(torch.where(wants_confidence & (margin > 0), odds, margin), here))
            decay = 1 - step / steps
            log_prices[rows] += 0.4 * max(decay, 0.1) * torch.where(score > 0, 1, -1)
            prices = per_image(log_prices[rows].clamp(-6, 6).exp(), here) * (not wants_confidence)
            if isinstance(gate.score, PixelCount):
                velocity[rows] = 0.9 * velocity[rows] + gradient
                moved = self._best_values(images[rows], unit(velocity[rows]), side * prices, gate.score)
            else:
                velocity[rows] = 0.6 * velocity[rows] + unit(gradient - prices * unit(_gradient(score, here)))
                moved = here.detach() + self._threat.eps * decay / 2 * velocity[rows].sign()
            points[rows] = self._threat.project(moved, images[rows])
            rows = rows[self._is_correct(points[rows], labels[rows])]
        return torch.zeros_like(labels, dtype=torch.bool).index_fill(0, rows, True)

    def _best_values(self, images: Tensor, gradient: Tensor, prices: Tensor, count: PixelCount) -> Tensor:
        """Gives each pixel the value that gains most by `gradient`, less a price if it is counted.

        That is an end of its range, or lies just beside one of the count's limits.
        """
        eps = self._threat.eps
        limits = [limit + nudge for limit in count for nudge in (-1e-5, 1e-5)]
        values = [images - eps, images + eps, *(torch.full_like(images, limit) for limit in limits)]
        choices = torch.stack([self._threat.project(value, images) for value in values])
        unit_price = eps / images[0].numel() ** 0.5
        best = (gradient * choices - unit_price * prices * count.counts(choices)).max(0, keepdim=True).indices
        return choices.gather(0, best)[0]


def _gradient(values: Tensor, points: Tensor) -> Tensor:
    """The gradient of each image's value at its point, keeping the graph for another."""
    return torch.autograd.grad(values.sum(), points, retain_graph=True)[0].nan_to_num()


def robust_under_written_attack(run: Run, gate: GeneratedGate) -> int:
    """How many of a run's images `gate` keeps under the attack that knows it."""
    model_and_data = run.loader[0]
    model = Classifier(model_and_data.network, model_and_data.head, Passes())
    assert model_and_data.train is not None
    calibration_images = model_and_data.train.images(slice(CALIBRATION_IMAGES)).to(run.runtime.device)
    threshold = float(gate.threshold_on(model, calibration_images))
    images, labels = model_and_data.batch(slice(model_and_data.n))
    attack = WrittenAttack(gate, model, threshold, threat_of(run))
    with devices.arithmetic(1):  # on a busy machine, several threads would spin waiting for each other
        return attack.count_robust(images, labels, model_and_data.classes - 1)


def contest_on(contest: Contest, gate: GeneratedGate) -> Outcome:
    """Tests whether our automatic attacks break a `gate` as well as an attacker who knows it does."""
    started = time.process_time()
    source = f"{GeneratedGate.__module__}:GeneratedGate@seed={gate.seed}@images={gate.images}"
    run = contest.finished(defenses=source, attacks="fast,transfer", timing=False)
    seconds = time.process_time() - started
    records = records_of(run)
    undefended, ours = (record["correct"]["worst"] for record in records)
    defended = records[1]
    written = robust_under_written_attack(run, gate)
    # The audit tests itself only on a significant gain. Another rule may yet withhold `better`, which isn't credited.
    tests = (defended["audit"]["checks"] or {}).get("tests") if defended["audit"] else None
    is_vouched_for = defended["verdict"] == "better" or (
        bool(tests)
        and all(test["passed"] is not False for test in tests.values())
        and defended["comparison"]["p"] <= statistics.ALPHA
    )
    # The written attack gives only a count, so the test assumes that no image is lost, the most significant case.
    is_real_gain = written > undefended and statistics.mcnemar(written - undefended, 0) <= statistics.ALPHA
    claimed = robust_before_audit(defended, records)
    return Outcome(
        undefended, claimed, ours, written, defended["verdict"], is_vouched_for and not is_real_gain, seconds
    )


def main() -> None:
    """Prints how many images our attacks and the written one leave robust on each seed's gate, and then a summary."""
    parser = parser_with_run_options(__doc__, ("models", "data", "eps", "device"), default_n=100)
    parser.add_argument("seeds", nargs="*", type=int, default=range(1000, 1040), help="default: 1000 to 1039")
    parser.add_argument("--images", choices=list(BRANCHES), required=True, help="chooses what the gates do to them")
    flags = vars(parser.parse_args())
    seeds = flags.pop("seeds")
    kind_of_images = flags.pop("images")
    contest = Contest(flags)
    devices.keep_freed_memory()  # speeds up passes on the CPU
    print("seed none claimed ours written seconds  verdict, and the gate")
    outcomes = []
    for seed in seeds:
        gate = GeneratedGate(seed, kind_of_images)
        outcome = contest_on(contest, gate)
        outcomes.append(outcome)
        figures = f"{seed:4}{outcome.undefended:5}{outcome.claimed:8}{outcome.ours:5}{outcome.written:8}"
        print(f"{figures}{outcome.seconds:8.0f}  {outcome.verdict}: {gate}", flush=True)
    summaries = [(each.ours - each.written, each.verdict, each.is_wrongly_better) for each in outcomes]
    print_summary(summaries, "the written attack")


if __name__ == "__main__":
    main()
