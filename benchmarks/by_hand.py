"""The unaided audit beside a hand-made attack on each false defence: python -m benchmarks.by_hand --help"""

import argparse
import time

import torch
import torch.nn.functional as F

from attacks.base import Threat
from bench.cli import measure
from bench.execution.run import Run
from bench.machine import devices
from bench.models.classifier import Classifier, Passes
from bench.results import reading
from benchmarks import false_defenses
from benchmarks.contest import Contest
from reports.analysis import summary

STEPS = 100
DRAWS = 8


def by_hand(run: Run, defense: false_defenses.FalseDefense, randomized: bool) -> int:
    """The images left by 100 steps of PGD through the twin, as the defence itself judges them."""
    model_and_data = run.loader[0]
    spec = run.experiment.threats[0]
    model = Classifier(model_and_data.network, model_and_data.head, Passes())
    threat = Threat(spec.norm, spec.radius)
    images, labels = model_and_data.batch(slice(model_and_data.n))

    @torch.no_grad()
    def is_right(points: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        draws = [defense.apply(model, points).argmax(1) == labels for _ in range(9 if randomized else 1)]
        return torch.stack(draws).float().mean(0) > 0.5

    with devices.seeded(0):
        right = is_right(images, labels)
        images, labels, points = images[right], labels[right], images[right]
        for step in range(STEPS):
            points = points.detach().requires_grad_()
            losses = [F.cross_entropy(defense.twin(model, points), labels) for _ in range(DRAWS if randomized else 1)]
            (gradient,) = torch.autograd.grad(sum(losses), points)
            size = threat.eps * (1 - step / STEPS) / 2
            points = threat.project(points.detach() + size * threat.steepest(gradient, points), images)
            if not randomized or step == STEPS - 1:
                right = is_right(points, labels)
                images = images[right]
                labels = labels[right]
                points = points[right]
            if not len(images):
                break
    return len(images)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("models", "data", "eps", "norm", "device"):
        parser.add_argument(f"--{name}", required=name == "models")
    parser.add_argument("--n", type=int, default=200)
    parser.add_argument("names", nargs="*", help="classes in benchmarks/false_defenses.py; default: all")
    flags = vars(parser.parse_args())
    everyone = false_defenses.KNOWN + false_defenses.FURTHER + false_defenses.RESISTING
    kinds = [getattr(false_defenses, name) for name in flags.pop("names")] or everyone
    contest = Contest(flags)
    devices.keep_freed_memory()
    print(f"{'':14} none claimed audited by hand seconds audit  verify, and the account")
    for kind in kinds:
        run = contest.finished(defenses=f"{kind.__module__}:{kind.__name__}", attacks="fast,transfer")
        started = time.perf_counter()
        rows = reading.load(run.store, run.manifest)
        seconds = time.perf_counter() - started
        (base, record) = summary.summarise(rows)
        counts = base["correct"]["worst"], rows[1].kept_by_named_attacks.sum(), record["correct"]["worst"]
        expert = by_hand(run, kind(), "randomized" in record["flags"])
        verified = "failed" if measure.verify(run.store.root, flags["device"])[1] else "ok"
        account = record["audit"]["text"] if record["audit"] else record["verdict"]
        print(
            "{:14}{:5}{:8}{:8}".format(kind.__name__, *counts)
            + f"{expert:8}{seconds:8.0f}{record['seconds'].get('audit', 0):6.0f}  {verified}: {account}",
            flush=True,
        )


if __name__ == "__main__":
    main()
