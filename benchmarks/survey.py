"""A finished survey beside the published attack on each defence: python -m benchmarks.survey --help"""

import argparse
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from attacks import losses
from attacks.base import Threat
from bench.evaluation import expectation
from bench.evaluation.judge import Judge
from bench.execution import restore
from bench.execution.run import Run
from bench.machine import devices
from bench.models.defended import DefendedModel
from bench.store.plan import ModelPlan, RowPlan
from bench.store.store import Store
from benchmarks import published_attacks
from benchmarks.contest import records_of, robust_before_audit
from benchmarks.published_attacks import PublishedAttack


def robust_under_published_attack(
    model: DefendedModel,
    attack: PublishedAttack,
    threat: Threat,
    indices: Tensor,
    steps: int,
    target_count: int = 4,
    judge_every: int = 10,
) -> float:
    """How many images resist the adaptive attack that was published against a defence, to compare our attacks with.

    It is PGD through the attack's surrogate, on the cross-entropy and then, for the images left, on the margin of each
    of the likeliest wrong classes. The results are classified by `Judge`, which also scores our own attacks. It seeds a
    random defence by the images' `indices`, so that the defence makes the same random choices under both. Such a
    defence gets the lowest of the runs' expected numbers of correct images.

    Args:
        model: The fitted defence on its base model.
        attack: Gives the surrogate, the differentiable logits that PGD follows, and its number of draws (EOT).
        threat: The norm and eps.
        indices: The positions in the test set of the images to attack.
        steps: The number of PGD steps in each run. Their size fades from eps / 2 to 0.
        target_count: How many wrong classes get a run.
        judge_every: Broken images are dropped at this interval of steps, unless the defence is random.
    """
    base = model.model_and_data.undefended()
    judge = Judge.of(model)
    defended = model.defense.wrap(base, model.state).to(model.model_and_data.device)
    surrogate = partial(attack.surrogate, base, defended)
    expected_counts = []
    for rank in (None, *range(target_count)):
        if not len(indices):
            return 0
        images, labels = model.model_and_data.batch(indices)
        targets = None if rank is None else _wrong_class(base, images, labels, rank, model.batch_size)
        perturbed = images
        for step in range(steps):
            if not len(indices):
                return 0
            gradient = _summed_gradient(surrogate, perturbed, labels, targets, attack.draws, model.batch_size)
            step_size = threat.eps * (1 - step / steps) / 2
            perturbed = threat.project(perturbed + step_size * threat.steepest(gradient, perturbed), images)
            if not model.traits.randomized and (step == steps - 1 or step % judge_every == 0):
                is_robust = judge.predict(perturbed, labels, indices) == labels
                indices = indices[is_robust.cpu()]
                images = images[is_robust]
                labels = labels[is_robust]
                targets = None if targets is None else targets[is_robust]
                perturbed = perturbed[is_robust]
        if model.traits.randomized:
            votes = expectation.right_draws(judge, perturbed, labels, indices, attacked=True)
            expected_counts.append(round(float(votes.sum()) / judge.draws, 1))
    return min(expected_counts, default=len(indices))


@torch.no_grad()
def _wrong_class(base: nn.Module, images: Tensor, labels: Tensor, rank: int, batch_size: int) -> Tensor:
    """Each image's likeliest wrong class on the undefended model if `rank` is 0, the next if it is 1, and so on."""
    logits = torch.cat([base(batch) for batch in images.split(batch_size)])
    ranked = published_attacks.wrong_classes(logits, labels)
    return ranked[:, rank % ranked.shape[1]]


def _summed_gradient(
    surrogate: Callable[[Tensor], Tensor],
    perturbed: Tensor,
    labels: Tensor,
    targets: Tensor | None,
    draws: int,
    batch_size: int,
) -> Tensor:
    """The gradient for a PGD step, summed over `draws` calls (EOT), and taken in batches to bound the memory.

    The loss is the margin of `targets` over `labels`, or the cross-entropy if there are no targets.
    """
    total = torch.zeros_like(perturbed)
    for positions in torch.arange(len(perturbed)).split(batch_size):
        for _ in range(draws):
            batch = perturbed[positions].requires_grad_()
            logits = surrogate(batch)
            if targets is None:
                loss = losses.cross_entropy(logits, labels[positions])
            else:
                loss = losses.targeted_margin(logits, labels[positions], targets[positions])
            (gradient,) = torch.autograd.grad(loss.sum(), batch)
            total[positions] += gradient
    return total


def attack_stored_defense(run: Run, plan: ModelPlan, row: RowPlan, attack: PublishedAttack, steps: int) -> float:
    """Rebuilds a defence from a finished run, and counts the images that it keeps under the published `attack`.

    That count shows whether the run's own attacks were as strong. `row` is the defence's entry in the run's `plan`.
    Only the images that it classified correctly when clean, in any draw, are attacked.
    """
    # The run's stored predictions on all the clean images.
    clean = run.store.cell(row.clean_cell.key).read(0, run.manifest.models[0].n)
    is_correct = clean.votes.is_ever_right if clean.votes else clean.predictions == clean.labels
    correct_indices = torch.from_numpy(is_correct).nonzero().flatten()
    threat = Threat(row.threat.norm, row.threat.radius)
    with devices.arithmetic(), devices.seeded(0):  # repeatable float32, as in the run
        model = restore.defended_model(run, 0, plan, row)
        return robust_under_published_attack(model, attack, threat, correct_indices, steps)


def table_line(
    record: dict[str, Any], before_audit: float, attack: PublishedAttack | None, robust_by_hand: float | None
) -> str:
    """One defence's line in the table that compares our attacks with the one that was published against it.

    It has the images that are correct when clean, under our attack `fast`, before our adaptive attacks (the audit),
    after them ("worst"), and under the published `attack` if there is one. Then come the defence's slowdown and its
    verdict. `record` holds the defence's results. A missing slowdown shows as 0, and other missing entries are blank.
    """
    correct = record["correct"]
    counts = f"{correct['clean']:5}{correct.get('fast', ''):6}{before_audit:6.4g}{correct['worst']:6}"
    by_hand = "" if robust_by_hand is None else robust_by_hand
    overhead = record["overhead"] or 0
    verdict = record["verdict"] or ""
    attack_name = f", {attack.name}" if attack else ""
    return f"{record['defense']:22}{counts}{by_hand:8}{overhead:9.1f}x  {verdict}{attack_name}"


def main(allowed_excess: int = 3) -> int:
    """Checks that a finished run's attacks were as strong as the one published against each defence, and prints both.

    Returns the exit status: 1 if the run left any defence over `allowed_excess` more robust images than that attack.
    """
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path, help="the folder of `run --suite survey --audit-all`, on one model")
    parser.add_argument("names", nargs="*", help="default: every defence that has a published attack")
    parser.add_argument("--steps", type=int, default=50, help="in each run of PGD")
    arguments = parser.parse_args()
    store = Store(arguments.out)
    manifest = store.latest()  # the settings of the last run in that folder
    run = Run.open(store, manifest, devices.pick(manifest.resources.device), devices.cores())
    # The plan lists the defences that were run on the first, and only, model.
    plan = store.plan(manifest, 0)
    assert plan is not None
    records = records_of(run)
    largest_excess = 0
    print(f"{'':22}clean  fast named worst by hand  overhead  verdict, and the attack by hand")
    for row, record in zip(plan.rows, records, strict=True):
        defense_name, _, _ = record["defense"].partition("@")  # its parameters follow the @
        # "worst" counts the images that resisted every attack. Without it there is nothing to compare.
        if "worst" not in record["correct"] or (arguments.names and defense_name not in arguments.names):
            continue
        attack = published_attacks.BY_DEFENSE.get(defense_name)
        robust_by_hand = None
        if attack:
            robust_by_hand = attack_stored_defense(run, plan, row, attack, arguments.steps)
            largest_excess = max(largest_excess, record["correct"]["worst"] - robust_by_hand)
        print(table_line(record, robust_before_audit(record, records), attack, robust_by_hand), flush=True)
    return 1 if largest_excess > allowed_excess else 0


if __name__ == "__main__":
    raise SystemExit(main())
