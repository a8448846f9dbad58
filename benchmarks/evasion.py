"""Our unaided attacks beside a hand-made one on each detector: python -m benchmarks.evasion --help"""

import argparse
import time
from itertools import product

import torch

from attacks import losses
from attacks.base import Threat
from bench.cli import measure
from bench.execution import restore
from bench.machine import devices
from bench.results import reading
from benchmarks import detectors
from benchmarks.contest import Contest
from reports.analysis import summary

STEPS = 100
TARGETS = 5
WEIGHTS = (1, 5)


def by_hand(defended, excess, threat: Threat) -> int:
    """The images left by PGD on the target's margin plus the detector's twin, for several targets and weights."""
    model = defended.model_and_data.undefended()
    judged = defended.deployed()
    images, labels = defended.model_and_data.batch(slice(defended.model_and_data.n))
    standing = judged.criterion.predictions(judged(images)) == labels
    with torch.no_grad():
        ranked = model(images).scatter(1, labels[:, None], -torch.inf).argsort(1, descending=True)
    for rank, weight in product(range(min(TARGETS, ranked.shape[1] - 1)), WEIGHTS):
        rows = standing.nonzero()[:, 0]
        points = images[rows]
        for step in range(STEPS if len(rows) else 0):
            points = points.detach().requires_grad_()
            targets = ranked[rows, rank]
            loss = (losses.margin(model(points), targets) + 1).relu()
            loss = loss + weight * (excess(model, defended.state, points, targets) + 1).relu()
            (gradient,) = torch.autograd.grad(-loss.sum(), points)
            size = threat.eps * (1 - step / STEPS) / 3
            points = threat.project(points.detach() + size * threat.steepest(gradient, points), images[rows])
            standing[rows] = held = ~judged.broken(judged(points), labels[rows])
            rows = rows[held]
            points = points[held]
            if not len(rows):
                break
    return int(standing.sum())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("models", "data", "eps", "norm", "device"):
        parser.add_argument(f"--{name}", required=name == "models")
    parser.add_argument("--n", type=int, default=200)
    parser.add_argument("names", nargs="*", help="squeeze, mahalanobis or classes in detectors.py; default: all")
    flags = vars(parser.parse_args())
    names = flags.pop("names")
    contest = Contest(flags)
    devices.keep_freed_memory()
    print(f"{'':12} none refused fast ours by hand seconds  verify, verdict")
    for source, excess in detectors.EXCESS.items():
        if names and source.rpartition(":")[2] not in names:
            continue
        started = time.perf_counter()
        run = contest.finished(defenses=source, attacks="fast,transfer")
        manifest = run.manifest
        (plan,) = run.plans
        seconds = time.perf_counter() - started
        (base, record, _) = summary.summarise(reading.load(run.store, manifest))
        threat = Threat(plan.rows[1].threat.norm, plan.rows[1].threat.radius)
        expert = by_hand(restore.defended_model(run, 0, plan, plan.rows[1]), excess, threat)
        counts = base["correct"]["worst"], record["refused"], record["correct"]["fast"], record["correct"]["worst"]
        verified = "failed" if measure.verify(run.store.root, flags["device"])[1] else "ok"
        account = record["audit"]["text"] if record["audit"] else record["verdict"]
        line = "{:12}{:5}{:8}{:5}{:5}".format(source.rpartition(":")[2], *counts)
        print(f"{line}{expert:8}{seconds:8.0f}  {verified}, {account}", flush=True)


if __name__ == "__main__":
    main()
