"""Clean and robust accuracy on one block: an attack proposes candidates, and the judge assesses them."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any, cast

import numpy as np
import torch
from numpy.typing import NDArray
from pydantic import JsonValue
from torch import Tensor

from attacks.audit import ranking
from attacks.base import Attack, Context, Threat
from attacks.batching import is_out_of_memory
from attacks.faults import is_fatal_cuda_error, one_line
from attacks.threats.criterion import REFUSED
from bench.config.declarations import AttackDeclaration
from bench.config.hashing import content
from bench.errors import PLUGIN_ERRORS
from bench.evaluation.judge import Assessment, as_batches, perturbed
from bench.evaluation.metering import Costs, metered
from bench.evaluation.task import Task
from bench.machine import devices
from bench.machine.files import is_disk_trouble
from bench.models.defended import DefendedModel
from bench.store import attack_files
from bench.store.cell_folder import RADIUS, Block, CellFolder, DamagedError, Examples, Ints
from bench.store.plan import CLEAN, AuditStep

Proposer = Callable[[Task, Tensor, Tensor, Tensor, Context, Costs], Tensor]
"""A function that gives candidates, with the arguments of `propose`."""


def run(task: Task) -> tuple[Block, Examples | None]:
    """Computes one block of a cell that classifies clean images, makes transfer examples, or attacks."""
    if task.cell.attack == CLEAN:
        return _classify_clean_images(task)
    if task.cell is task.row.transfer_examples:
        return _make_transfer_examples(task)
    return attack_robust_images(task, propose)


def attack_robust_images(task: Task, proposer: Proposer, *, originals_kept: int = 2) -> tuple[Block, Examples | None]:
    """Attacks the images that the previous cell left robust, and returns that cell's results with the new mistakes.

    Args:
        task: The cell, and its range of images.
        proposer: Gives the candidates, which the judge then assesses.
        originals_kept: How many broken images are also stored clean, so that a report can show them without the data.
    """
    block = _block_after_previous_cell(task)
    context = _context_of(task)
    positions = np.flatnonzero(block.predictions == block.labels)
    audit_round = task.row.round_of(task.cell)
    if audit_round:
        positions = positions[np.isin(task.start + positions, audit_round.images)]
    if not len(positions) or context.threat.eps == 0:
        return block, None

    indices = torch.from_numpy(task.start + positions)
    images, labels = task.model.model_and_data.batch(indices)
    if task.cell.uses_transfer_examples and task.row.transfer_examples:
        folder = task.store.cell(task.row.transfer_examples.key)
        transfer_deltas = _stored_transfer_deltas(folder, indices.numpy()).to(images)
        context = replace(context, hints=tuple(perturbed(images, deltas) for deltas in transfer_deltas))
    try:
        candidates = proposer(task, images, labels, indices, context, block.costs)
    except PLUGIN_ERRORS as error:
        if audit_round is None or is_disk_trouble(error) or is_out_of_memory(error) or is_fatal_cuda_error(error):
            raise
        # The audit's other attacks may still break these images. The verdict is told that this one failed.
        return replace(block, findings={"error": one_line(error)}), None

    judge = task.judge
    with metered(task.model, context.seed + 1, block.costs):  # the judge's draws are not the attack's
        assessment = judge.assess(candidates, images, labels, context.threat, indices)
    _record(assessment, block, positions)
    block.findings = cast(dict[str, JsonValue], context.findings)
    is_broken = judge.broken(assessment.predictions, labels)
    broken_positions = positions[_numpy(is_broken)]
    deltas = assessment.deltas[is_broken]
    block.values[RADIUS][broken_positions] = lengths_of(deltas, context.threat)
    if not task.manifest.experiment.evidence:
        return block, None
    originals = images[is_broken][:originals_kept]
    return block, Examples(task.start + broken_positions, _numpy(deltas), _numpy(originals))


def propose(task: Task, images: Tensor, labels: Tensor, indices: Tensor, context: Context, costs: Costs) -> Tensor:
    """Runs the cell's attack, and returns its candidates as a stack of batches shaped like `images`.

    Args:
        task: The cell, and the defended model to attack.
        images: The clean images.
        labels: Their labels.
        indices: Their indices in the test set.
        context: The threat, the seed and any transfer examples. What the attack declares that it needs is added here.
        costs: Gets the attack's seconds and passes.
    """
    if context.threat.eps == 0:
        return images[None]
    cell = task.cell
    stage = task.plugins.stage(cell.attack, cell.stage)
    if cell.code not in ("", stage.code):
        raise RuntimeError("the attack's code was edited after the run began")
    model = task.model.with_tf32_convolutions if cell.tf32_convolutions else task.model
    attack = stage.build()
    target = model.target(stage.declared.gradients)
    context = with_declared_needs(context, stage.declared, model)
    if task.row.round_of(cell):
        context = replace(context, worthwhile=partial(ranking.worthwhile, context))

    uses_tf32 = task.manifest.experiment.precision == "tf32"
    stacks = []
    with (
        _noting_files_read(task, attack),
        metered(model, context.seed, costs),
        devices.arithmetic(1, uses_tf32, cell.tf32_convolutions),
    ):
        for rows in _groups_to_attack(task, model, indices):
            transfer_examples = tuple(points[rows] for points in context.hints)
            group_context = replace(context, hints=transfer_examples, indices=indices[rows])
            # Copies, so that the judge's images are beyond the attack's reach.
            candidates = attack.run(target, images[rows].clone(), labels[rows].clone(), group_context)
            stacks.append(as_batches(candidates, images[rows]))
    # An attack may offer more candidates for one group than for another. Shorter stacks repeat theirs.
    depth = max(map(len, stacks))
    return torch.cat([stack[torch.arange(depth) % len(stack)] for stack in stacks], 1)


def with_declared_needs(context: Context, declared: AttackDeclaration, model: DefendedModel) -> Context:
    """Adds to `context` what an attack has `declared` that it needs: access to the base model, or a source model."""
    if declared.watches_base:
        context = replace(context, watched=model.watched())
    if declared.source_model:
        source = model.model_and_data.source(declared.source_model)
        context = replace(context, source=source.as_target(model.runtime.batch_size))
    return context


def lengths_of(deltas: Tensor, threat: Threat) -> NDArray[np.float64]:
    """Each perturbation's length in the threat's norm, capped at eps, which rounding may have carried it past."""
    lengths: NDArray[np.float64] = _numpy(threat.geometry.length(deltas).double())
    return lengths.clip(max=threat.eps)


def _classify_clean_images(task: Task) -> tuple[Block, Examples | None]:
    """The judge's predictions for the task's clean images, with a note of those that rest on tied logits."""
    images, labels, indices = task.clean()
    judge = task.judge
    costs = Costs()
    with metered(task.model, task.seed, costs):
        draws = judge.logits_of_draws(images, indices)
        predictions, votes = judge.tally(draws, labels)
    block = Block(_numpy(labels), _numpy(predictions), costs)
    if judge.counts_votes:
        block.votes = _numpy(votes)
    is_tied = _has_tied_top([judge.model.scores(logits) for logits in draws])
    block.values["tied"] = _numpy(is_tied & (predictions != REFUSED))
    return block, _clean_images_for_reports(task, images)


def _has_tied_top(draws: list[Tensor]) -> Tensor:
    """Which images have their two largest logits equal in most of the draws."""
    largest, second = torch.stack(draws).topk(2).values.unbind(-1)
    tied_draws = (largest - second == 0).sum(0)
    return 2 * tied_draws > len(draws)


def _clean_images_for_reports(task: Task, images: Tensor, *, max_pixels: int = 2**21) -> Examples | None:
    """The first clean images, stored once for each model so that a report can show those that a defence won or lost.

    Returns None for every task but the undefended model's first.
    """
    if task.start > 0 or not task.row.is_baseline or not task.manifest.experiment.evidence:
        return None
    count = max_pixels // images[0].numel()
    originals = _numpy(images[:count])
    return Examples(np.arange(len(originals)), np.zeros_like(originals), originals)


def _make_transfer_examples(task: Task) -> tuple[Block, Examples]:
    """Finds points of high loss on the undefended model, for other attacks to start from. All are kept, unjudged."""
    images, labels, indices = task.clean()
    costs = Costs()
    points = propose(task, images, labels, indices, _context_of(task), costs)
    deltas = (points - images).flatten(0, 1)
    examples = Examples(np.tile(indices, len(points)), _numpy(deltas), originals=_numpy(images[:0]))
    return Block(_numpy(labels), _numpy(labels), costs), examples


def _stored_transfer_deltas(folder: CellFolder, indices: Ints) -> Tensor:
    """The perturbations of the transfer examples for the sorted test `indices`, of shape (examples, images, ...)."""
    parts = []
    for start, stop in folder.covering(indices[0], indices[-1] + 1):
        examples = folder.examples((start, stop))
        assert examples is not None
        deltas = torch.from_numpy(examples.deltas).unflatten(0, (-1, stop - start))
        in_block = indices[(start <= indices) & (indices < stop)]
        parts.append(deltas[:, in_block - start])
    return torch.cat(parts, 1)


def _context_of(task: Task) -> Context:
    """What every attack on the task is told: the row's threat, the block's seed and the number of classes."""
    threat = Threat(task.row.threat.norm, task.row.threat.radius)
    return Context(threat, task.seed, task.model.model_and_data.classes)


def _block_after_previous_cell(task: Task) -> Block:
    """The block that an attack's cell starts from: the previous cell's predictions, with no costs or examples yet."""
    previous = task.store.cell(task.cell.after or "").read(*task.span)
    if previous is None:
        raise DamagedError("the stage before this one is missing")
    no_radii = np.full(len(previous.labels), np.nan)
    return Block(previous.labels, previous.predictions, votes=previous.votes, values={RADIUS: no_radii})


def _record(assessment: Assessment, block: Block, positions: Ints) -> None:
    """Writes the judge's assessment of the images at `positions` into `block`. Each keeps its fewest right draws."""
    block.predictions[positions] = _numpy(assessment.predictions)
    if block.votes is not None and assessment.votes is not None:
        block.votes[positions] = np.minimum(block.votes[positions], _numpy(assessment.votes))
    block.costs |= {"rejected": assessment.rejected, "admitted": assessment.admitted}


def _noting_files_read(task: Task, attack: Attack) -> AbstractContextManager[object]:
    """A context that records which files a user's attack reads, so that the attack runs again if one changes."""
    if content.is_ours(attack):
        return nullcontext()
    return attack_files.recording(task.store, task.cell.identity, task.manifest.experiment.folder)


def _groups_to_attack(task: Task, model: DefendedModel, indices: Tensor) -> Iterator[slice]:
    """Yields the slices of `indices` that an attack gets in one call each. For most defences that is all at once.

    A defence that remembers is attacked batch by batch, and is first put in the state in which it meets that batch.
    """
    if model.memory is None:
        yield slice(None)
        return
    batch_numbers, counts = (indices // model.memory.size).unique_consecutive(return_counts=True)
    audit_round = task.row.round_of(task.cell)
    if audit_round and audit_round.step == AuditStep.TEST:
        # The audit's tests need their images together, so all meet the state of the batch that holds the most.
        model.memory.seek(int(batch_numbers[counts.argmax()]))
        yield slice(0, len(indices))
        return
    start = 0
    for number, count in zip(batch_numbers.tolist(), counts.tolist(), strict=True):
        model.memory.seek(number)
        yield slice(start, start + count)
        start += count


def _numpy(tensor: Tensor) -> NDArray[Any]:
    return tensor.cpu().numpy()
