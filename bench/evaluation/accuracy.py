"""One block of one cell: attack it, and have the judge assess what the attack proposes."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any, cast

import numpy as np
import torch
from numpy.typing import NDArray
from pydantic import JsonValue
from torch import Tensor

from attacks.audit import ranking
from attacks.base import Context, Threat
from attacks.batching import is_out_of_memory
from attacks.faults import one_line, spoils_process
from attacks.threats.criterion import REFUSED
from bench.config.declarations import AttackDeclaration
from bench.config.hashing import content
from bench.errors import PLUGIN_ERRORS
from bench.evaluation.judge import as_batches, perturbed, tied
from bench.evaluation.task import Task
from bench.machine import devices
from bench.machine.files import is_disk_trouble
from bench.models.defended import DefendedModel
from bench.store import attack_files
from bench.store.cell_folder import RADIUS, Block, CellFolder, DamagedError, Examples, Ints
from bench.store.plan import CLEAN, AuditStep

Costs = dict[str, float]
Proposer = Callable[[Task, Tensor, Tensor, Tensor, Context, Costs], Tensor]
"""A function such as `propose`."""
ORIGINALS_KEPT = 2
PIXELS_KEPT = 2**21


def run(task: Task) -> tuple[Block, Examples | None]:
    context = Context(
        Threat(task.row.threat.norm, task.row.threat.radius), task.seed, task.model.model_and_data.classes
    )
    if task.cell.attack != CLEAN and task.cell is not task.row.transfer_examples:
        return attack_robust_images(task, propose)
    (images, labels, indices) = task.clean()
    costs = Costs()
    if task.cell.attack == CLEAN:
        judge = task.judge
        with metered(task.model, task.seed, costs):
            predictions, votes = judge.tally(draws := judge.drawn(images, indices), labels)
        block = Block(_numpy(labels), _numpy(predictions), costs, _numpy(votes) if judge.counts_votes else None)
        ties = tied([judge.model.scores(each) for each in draws]) & (predictions != REFUSED)
        return replace(block, values={"tied": _numpy(ties)}), _originals(task, images)
    points = propose(task, images, labels, indices, context, costs)
    hints = Examples(np.tile(indices, len(points)), _numpy((points - images).flatten(0, 1)), _numpy(images[:0]))
    return Block(_numpy(labels), _numpy(labels), costs), hints


def _originals(task: Task, images: Tensor) -> Examples | None:
    """The first clean images, once for each model, so that a report can show those that a defence won or lost."""
    if task.span[0] or not task.row.is_baseline or not task.manifest.experiment.evidence:
        return None
    kept = _numpy(images[: PIXELS_KEPT // images[0].numel()])
    return Examples(np.arange(len(kept)), np.zeros_like(kept), kept)


def with_requests(context: Context, declared: AttackDeclaration, model: DefendedModel) -> Context:
    """`context` with what an attack has declared that it needs."""
    if declared.watches_base:
        context = replace(context, watched=model.watched())
    if declared.source_model:
        source = model.model_and_data.source(declared.source_model)
        context = replace(context, source=source.as_target(model.runtime.batch_size))
    return context


def attack_robust_images(task: Task, proposer: Proposer) -> tuple[Block, Examples | None]:
    """Has the judge assess the candidates that `proposer` gives for the images that the cell before left robust."""
    context = Context(
        Threat(task.row.threat.norm, task.row.threat.radius), task.seed, task.model.model_and_data.classes
    )
    before = task.store.cell(task.cell.after or "").read(*task.span)
    if before is None:
        raise DamagedError("the stage before this one is missing")
    block = Block(before.labels, before.predictions, votes=before.votes)
    block.values[RADIUS] = np.full(len(block.labels), np.nan)
    standing = np.flatnonzero(block.predictions == block.labels)
    audit_round = task.row.round_of(task.cell)
    if audit_round:
        standing = standing[np.isin(standing + task.span[0], audit_round.images)]
    if not len(standing) or context.threat.eps == 0:
        return block, None
    indices = standing + task.span[0]
    images, labels = task.model.model_and_data.batch(torch.from_numpy(indices))
    if task.cell.uses_transfer_examples and task.row.transfer_examples:
        hints = _hints(task.store.cell(task.row.transfer_examples.key), indices).to(images)
        context = replace(context, hints=tuple(perturbed(images, deltas) for deltas in hints))
    try:
        candidates = proposer(task, images, labels, torch.from_numpy(indices), context, block.costs)
    except PLUGIN_ERRORS as error:
        if audit_round is None or is_disk_trouble(error) or is_out_of_memory(error) or spoils_process(error):
            raise
        # The other pieces may still break these images. The verdict is told that this one failed.
        return replace(block, findings={"error": one_line(error)}), None
    judge = task.judge
    with metered(task.model, context.seed + 1, block.costs):  # the judge's draws are not the attack's
        verdicts = judge.assess(candidates, images, labels, context.threat, torch.from_numpy(indices))
    if block.votes is not None and verdicts.votes is not None:
        block.votes[standing] = np.minimum(block.votes[standing], _numpy(verdicts.votes))
    block.predictions[standing] = _numpy(verdicts.predictions)
    block.costs |= {"rejected": verdicts.rejected, "admitted": verdicts.admitted}
    block.findings = cast(dict[str, JsonValue], context.findings)
    broken = judge.broken(verdicts.predictions, labels)
    block.values[RADIUS][standing[_numpy(broken)]] = lengths_of(verdicts.deltas[broken], context.threat)
    if not task.manifest.experiment.evidence:
        return block, None
    originals = images[broken][:ORIGINALS_KEPT]
    return block, Examples(indices[_numpy(broken)], _numpy(verdicts.deltas[broken]), _numpy(originals))


def lengths_of(deltas: Tensor, threat: Threat) -> NDArray[np.float64]:
    """Without the rounding that may carry one past eps."""
    lengths: NDArray[np.float64] = _numpy(threat.geometry.length(deltas).double()).clip(max=threat.eps)
    return lengths


def propose(task: Task, images: Tensor, labels: Tensor, indices: Tensor, context: Context, costs: Costs) -> Tensor:
    if context.threat.eps == 0:
        return images[None]
    cell = task.cell
    experiment = task.manifest.experiment
    stage = task.plugins.stage(cell.attack, cell.stage)
    if cell.code not in ("", stage.code):
        raise RuntimeError("the attack's code was edited after the run began")
    model = task.model.with_tf32_convolutions if cell.tf32_convolutions else task.model
    attack = stage.build()
    target = model.target(stage.declared.gradients)
    context = with_requests(context, stage.declared, model)
    found = []
    if task.row.round_of(cell):
        context = replace(context, worthwhile=partial(ranking.worthwhile, context))
    with (
        nullcontext() if content.is_ours(attack) else attack_files.noting(task.store, cell.identity, experiment.folder),
        metered(model, context.seed, costs),
        devices.arithmetic(1, experiment.precision == "tf32", cell.tf32_convolutions),
    ):
        for rows in _by_state(task, model, indices):
            own = replace(context, hints=tuple(each[rows] for each in context.hints), indices=indices[rows])
            # Copies, so that the judge's images are beyond the attack's reach.
            found.append(as_batches(attack.run(target, images[rows].clone(), labels[rows].clone(), own), images[rows]))
    # An attack may offer more candidates in one call than in another.
    most = max(map(len, found))
    return torch.cat([each[torch.arange(most) % len(each)] for each in found], 1)


def _by_state(task: Task, model: DefendedModel, indices: Tensor) -> Iterator[slice]:
    """The images that an attack gets together. A defence that remembers is put in the state that they meet."""
    if model.memory is None:
        yield slice(None)
        return
    numbers, counts = (indices // model.memory.size).unique_consecutive(return_counts=True)
    if (
        audit_round := task.row.round_of(task.cell)
    ) and audit_round.step == AuditStep.TEST:  # its tests need their images together
        numbers = numbers[counts.argmax(0, keepdim=True)]
        counts = counts.sum(0, keepdim=True)
    for number, count, stop in zip(numbers.tolist(), counts.tolist(), counts.cumsum(0).tolist(), strict=True):
        model.memory.seek(number)
        yield slice(stop - count, stop)


def _hints(folder: CellFolder, indices: Ints) -> Tensor:
    """Deltas of shape (points, images, ...)."""
    parts = []
    for start, stop in folder.covering(indices[0], indices[-1] + 1):
        examples = folder.examples((start, stop))
        assert examples is not None
        deltas = torch.from_numpy(examples.deltas).unflatten(0, (-1, stop - start))
        parts.append(deltas[:, indices[(start <= indices) & (indices < stop)] - start])
    return torch.cat(parts, 1)


@contextmanager
def metered(model: DefendedModel, seed: int, costs: Costs) -> Iterator[None]:
    """Seeds a piece of work, and adds its time and passes to `costs`."""

    def read() -> Costs:
        devices.synchronize(model.model_and_data.device)
        return {"seconds": time.perf_counter(), "forward": model.passes.forward, "backward": model.passes.backward}

    before = read()
    with devices.seeded(seed), devices.arithmetic():
        yield
    for name, value in read().items():
        costs[name] = costs.get(name, 0) + value - before[name]


def _numpy(tensor: Tensor) -> NDArray[Any]:
    return tensor.cpu().numpy()
