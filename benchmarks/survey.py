"""A finished survey beside the published attack on each defence: python -m benchmarks.survey --help"""

import argparse
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from attacks.base import Threat
from bench.evaluation.judge import Judge
from bench.execution import restore
from bench.execution.run import Run
from bench.machine import devices
from bench.models.defended import DefendedModel
from bench.results import reading
from bench.store.store import Store
from benchmarks.published_attacks import RECIPES, Recipe
from reports.analysis import summary

JUDGED_EVERY = 10


def by_hand(model: DefendedModel, recipe: Recipe, threat: Threat, standing: Tensor, steps: int) -> int:
    """How many of the test images `standing` resist PGD on the cross-entropy, and then on the margin.

    The harness's judge decides, so that a random defence has the same draws as in the survey.
    """
    base = model.model_and_data.undefended()
    judge = Judge.of(model)
    defended = model.defense.wrap(base, model.state).to(model.model_and_data.device)
    for loss in (F.cross_entropy, _margin):
        images, labels = model.model_and_data.batch(standing)
        points = images
        for step in range(steps):
            if not len(standing):
                return 0
            gradient = torch.zeros_like(points)
            for rows in torch.arange(len(points)).split(model.batch_size):
                for _ in range(recipe.draws):
                    batch = points[rows].requires_grad_()
                    gradient[rows] += torch.autograd.grad(
                        loss(recipe.logits(base, defended, batch), labels[rows]), batch
                    )[0]
            size = threat.eps * (1 - step / steps) / 2
            points = threat.project(points + size * threat.steepest(gradient, points), images)
            # A random defence is judged once: trying again and again would break it by luck.
            if step == steps - 1 or (not model.traits.randomized and step % JUDGED_EVERY == 0):
                right = judge.predict(points, labels, standing) == labels
                standing = standing[right.cpu()]
                images = images[right]
                labels = labels[right]
                points = points[right]
    return len(standing)


def _margin(logits: Tensor, labels: Tensor) -> Tensor:
    rivals = logits.scatter(1, labels[:, None], -torch.inf).amax(1)
    return (rivals - logits.gather(1, labels[:, None])[:, 0]).sum()


def main() -> int:
    """Exits with 1 if the survey leaves over 3 images more than an attack by hand."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path, help="the folder of `run --suite survey --audit-all`, on one model")
    parser.add_argument("names", nargs="*", help="default: every defence that has a published attack")
    parser.add_argument("--steps", type=int, default=50, help="for each of the two losses")
    arguments = parser.parse_args()
    store = Store(arguments.out)
    manifest = store.latest()
    run = Run.open(store, manifest, devices.pick(manifest.resources.device), devices.cores())
    plan = store.plan(manifest, 0)
    assert plan is not None
    excess = 0
    rows = reading.load(store, manifest)
    records = {record["id"]: record for record in summary.summarise(rows)}
    print(f"{'':22}clean  fast named worst by hand  overhead  verdict, and the attack by hand")
    for planned, row in zip(plan.rows, rows, strict=True):
        name = row.defense.partition("@")[0]
        if "worst" not in row.correct or (arguments.names and name not in arguments.names):
            continue
        record = records[row.id]
        recipe = RECIPES.get(name)
        left = None
        if recipe:
            with devices.arithmetic(), devices.seeded(0):
                standing = torch.from_numpy(row.correct["clean"]).nonzero()[:, 0]
                threat = Threat(row.norm, row.radius)
                left = by_hand(restore.defended_model(run, 0, plan, planned), recipe, threat, standing, arguments.steps)
            excess = max(excess, record["correct"]["worst"] - left)
        counts = record["correct"]
        print(
            f"{row.defense:22}{counts['clean']:5}{counts.get('fast', ''):6}{row.kept_by_named_attacks.sum():6}"
            f"{counts['worst']:6}{'' if left is None else left:8}{record['overhead'] or 0:9.1f}x  "
            f"{record['verdict'] or ''}{', ' + recipe.name if recipe else ''}",
            flush=True,
        )
    return int(excess > 3)


if __name__ == "__main__":
    raise SystemExit(main())
