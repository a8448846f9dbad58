"""`verify --attack`: attacks a sample of the images that a row calls robust, as nothing stored can show that."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from attacks.base import Context, Threat
from bench.config.attack_plugin import AttackPlugin, Stage
from bench.evaluation import accuracy, expectation
from bench.evaluation.metering import Costs
from bench.evaluation.task import Task
from bench.execution.planning import attack_cells, attack_choice
from bench.export.verification.outcome import Verification
from bench.machine import devices
from bench.models.defended import DefendedModel
from bench.store.cell_folder import Ints
from reports.analysis import statistics
from reports.constants import BLOCK, Scores


def problems(
    task: Task, undefended: DefendedModel, claimed: Scores, outcome: Verification, false_alarms: float = 1e-3
) -> list[str]:
    """Attacks some robust images with `fast`, and says if the row is less robust than it claims.

    Args:
        task: The row and its model. Its cell and span play no part.
        undefended: The model on which transfer examples are made.
        claimed: For each image, whether the row calls it robust, or in what share of its draws.
        outcome: Counts the attacked images.
        false_alarms: How often chance may refute a random defence's sound claim.
    """
    claimed = claimed.astype(float)
    positions = _sample(task, claimed)
    outcome.checked["images that are called robust, drawn at random and attacked with `fast`"] += len(positions)
    size = task.model.model_and_data.span_size(task.model.runtime)
    parts = [_scores_under_attack(task, undefended, part) for part in torch.from_numpy(positions).split(size)]
    found = np.concatenate(parts) if len(positions) else np.zeros(0)
    lost = float(claimed[positions].sum() - found.sum())
    if task.row.key.draws:
        # The attack's candidate may harm an image less than the stored one did, which says nothing against the claim.
        draws = task.judge.draws
        is_refuted = expectation.falls_short(draws * claimed[positions], draws * found, draws)
        won_and_lost = statistics.won_and_lost(claimed[positions], found)
        if not is_refuted.any() and not (lost > 0 and statistics.mcnemar(*won_and_lost) < false_alarms):
            return []
        return [f"on {len(positions)} images it is right less often under `fast` than it claims"]
    broken = task.model.model_and_data.indices_in_data(torch.from_numpy(positions[found == 0])).tolist()
    if not broken:
        return []
    named = ", ".join(map(str, broken[:10])) + (", ..." if len(broken) > 10 else "")
    return [f"its figure is too high, as `fast` breaks {len(broken)} of {len(positions)} robust images: {named}"]


def _sample(task: Task, claimed: Scores, if_random: int = 100, if_slow: int = 12) -> Ints:
    """Some of the robust images: a block's worth, or fewer where attacks cost more. The author can't know which."""
    traits = task.row.traits
    size = if_random if traits.randomized else BLOCK
    robust = np.flatnonzero(claimed > 0)
    return np.sort(np.random.default_rng().permutation(robust)[: if_slow if traits.slow else size])


def _scores_under_attack(task: Task, undefended: DefendedModel, indices: Tensor) -> Scores:
    """For the test images `indices`, whether each resists the transfer examples and `fast`, or how often."""
    model = task.model
    images, labels = model.model_and_data.batch(indices)
    threat = Threat(task.row.threat.norm, task.row.threat.radius)
    context = Context(threat, task.seed, model.model_and_data.classes)

    def candidates_of(stage: Stage, attacked: DefendedModel, rows: Tensor, context: Context) -> Tensor:
        """What one stage of an attack proposes for the images `rows`."""
        staged = replace(task, cell=attack_cells.cell_of(stage, "", None, stage.identity), model=attacked)
        return accuracy.propose(staged, images[rows], labels[rows], indices[rows.cpu()], context, Costs())

    everything = torch.arange(len(images), device=images.device)
    transferred = candidates_of(task.plugins.transfer_attack, undefended, everything, context)
    stages = _stages_for(task)
    with devices.seeded(task.seed + 1):
        if task.judge.choosing_draws:
            context = replace(context, hints=tuple(transferred))
            found = [transferred, *(candidates_of(stage, model, everything, context) for stage in stages)]
            to_beat = images.new_full((len(images),), -torch.inf, dtype=torch.double)
            best = expectation.assess(task.judge, torch.cat(found), images, labels, threat, indices, to_beat)
            assert best.votes is not None
            return np.where(best.is_kept.cpu(), best.votes.cpu() / task.judge.draws, 1)
        is_broken = task.judge.assess(transferred, images, labels, threat, indices).is_kept
        for stage in stages:
            rows = everything[~is_broken]
            if len(rows):
                found_now = candidates_of(stage, model, rows, replace(context, hints=tuple(transferred[:, rows])))
                assessment = task.judge.assess(found_now, images[rows], labels[rows], threat, indices[rows.cpu()])
                is_broken[rows] = assessment.is_kept
    return (~is_broken).double().cpu().numpy()


def _stages_for(task: Task) -> list[Stage]:
    """The stages of `fast` on a row, and of the attacks that a run adds for its traits, such as EOT or BPDA."""
    row = task.row
    facts = attack_choice.RowFacts(row.traits, row.is_baseline, task.model.declared.surrogate, bool(row.key.tries))
    attacks = attack_choice.choose(facts, [facts], [AttackPlugin.load("fast")], task.plugins.attacks_by_weakness)
    return list({stage.identity: stage for stages in attacks.values() for stage in stages}.values())
