"""Clean and robust accuracy on one block: an attack proposes candidates, and the judge assesses them."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any, cast

import numpy as np
import torch
from numpy.typing import NDArray
from pydantic import JsonValue
from torch import Tensor

from attacks import escalation
from attacks.audit import ranking
from attacks.base import Attack, Context, Threat
from attacks.batching import is_out_of_memory, join_stacks
from attacks.faults import is_fatal_cuda_error, one_line
from attacks.threats.criterion import REFUSED
from bench.config.declarations import AttackDeclaration
from bench.config.hashing import content
from bench.errors import PLUGIN_ERRORS
from bench.evaluation import expectation, look_alikes
from bench.evaluation.judge import Assessment, as_batches, perturbed
from bench.evaluation.metering import Costs, metered
from bench.evaluation.task import Proposer, Task
from bench.machine import devices
from bench.machine.files import is_disk_trouble
from bench.models.defended import DefendedModel
from bench.store import inputs_read
from bench.store.cell_folder import MARGIN, RADIUS, Block, CellFolder, DamagedError, Examples, Ints
from bench.store.plan import CLEAN, AuditStep
from reports.votes import Votes


def run(task: Task) -> tuple[Block, Examples | None]:
    """Does one unit of the work behind the accuracy columns, for one defence (`row`) on one range of test images.

    The task's `cell` says which: to classify the clean images, to make transfer examples on the undefended model, or to
    run one stage of an attack, such as one of AutoAttack's four. Returns the predictions, and any images to store with
    them.
    """
    if task.cell.attack == CLEAN:
        return _classify_clean_images(task)
    if task.cell is task.row.transfer_examples:
        return _make_transfer_examples(task)
    if _was_searched_for_transfer(task):
        return attack_robust_images(task, _propose_first_transfer_example)
    if look_alikes.may_be_spared(task):
        return attack_robust_images(task, _propose_after_trial)
    return attack_robust_images(task, propose)  # `propose` runs the attack, whose candidates are then checked


def attack_robust_images(task: Task, proposer: Proposer, *, originals_kept: int = 2) -> tuple[Block, Examples | None]:
    """Runs one stage of an attack on the images that earlier stages left robust, and checks what it proposes.

    Returns the earlier predictions with the new mistakes written in, and the adversarial examples if those are kept.

    Args:
        task: The attack stage (`cell`), the defended model, and the range of test images.
        proposer: Gives the candidate adversarial images. The task's `judge` then checks their distance and classifies
            them, as an attack's own word isn't trusted.
        originals_kept: How many broken images are also stored clean, so that a report can show them without the data.
    """
    block = _results_of_previous_stage(task)
    context = _context_of(task)
    # On a random defence an attack has something to gain for as long as any draw is right.
    positions = np.flatnonzero(block.votes.is_ever_right if block.votes else block.predictions == block.labels)
    # The audit, our own adaptive attacks on a defence that seems to gain, runs only on the images that it chose.
    audit_round = task.row.round_of(task.cell)
    if audit_round:
        positions = positions[np.isin(task.start + positions, audit_round.images)]
    if not len(positions) or context.threat.eps == 0:
        return block, None

    indices = torch.from_numpy(task.start + positions)
    images, labels = task.model.model_and_data.batch(indices)
    # Some attacks start from examples that were found on the undefended model, which they get as `hints`.
    if task.cell.uses_transfer_examples:
        context = replace(context, hints=_transfer_examples(task, images, indices))
    if task.cell.up_to:  # a point of a random defence's curve starts from other cells' examples too
        examples = tuple(stored_examples(task, key, images, indices) for key in task.cell.needs)
        context = replace(context, hints=context.hints + examples)
    try:
        candidates = proposer(task, images, labels, indices, context, block.costs)
    except PLUGIN_ERRORS as error:
        # A failure is raised if the attack is not the audit's, or if the machine is at fault.
        if audit_round is None or is_disk_trouble(error) or is_out_of_memory(error) or is_fatal_cuda_error(error):
            raise
        # The audit's other attacks may still break these images. The report is told that this one failed.
        return replace(block, findings={"error": one_line(error)}), None

    judge = task.judge
    # The cost is counted. The seed is not the attack's, so that a random defence can't be fooled by fitting its noise.
    with metered(task.model, context.seed + 1, block.costs):
        if block.votes:
            to_beat = torch.from_numpy(block.votes.merits[positions]).to(images.device)
            assessment = expectation.assess(judge, candidates, images, labels, context.threat, indices, to_beat)
        else:
            assessment = judge.assess(candidates, images, labels, context.threat, indices)
    _record(assessment, block, positions)
    block.findings = cast(dict[str, JsonValue], context.findings)  # what the attack noted for the report
    kept_positions = positions[_numpy(assessment.is_kept)]
    deltas = assessment.deltas[assessment.is_kept]
    block.values[RADIUS][kept_positions] = lengths_of(deltas, context.threat)
    if not task.manifest.experiment.evidence:  # --no-evidence: examples aren't kept
        return block, None
    originals = images[assessment.is_kept][:originals_kept]
    return block, Examples(task.start + kept_positions, _numpy(deltas), _numpy(originals))


def propose(task: Task, images: Tensor, labels: Tensor, indices: Tensor, context: Context, costs: Costs) -> Tensor:
    """Runs the task's attack, and returns its candidate adversarial images, unchecked, as a stack of batches.

    Args:
        task: The attack stage to run (`cell`), and the defended model to attack.
        images: The clean images.
        labels: Their labels.
        indices: Their indices in the test set.
        context: The threat, the seed and any transfer examples. Extra models that the attack asks for are added here.
        costs: Gets the attack's seconds and passes.
    """
    if context.threat.eps == 0:
        return images[None]
    cell = task.cell
    stage = task.plugins.stage(cell.attack, cell.stage)
    # `cell.code` is the hash of the attack's source when the run was planned, if one was noted.
    if cell.code not in ("", stage.code):
        raise RuntimeError("the attack's code was edited after the run began")
    # The plan says whether the attack searches with faster, less precise convolutions, as is PyTorch's default on GPUs.
    model = task.model.with_tf32_convolutions if cell.tf32_convolutions else task.model
    attack = stage.build()
    target = model.target(stage.declared.gradients)  # with the gradients that the attack asks for, as by EOT or BPDA
    context = with_declared_needs(context, stage.declared, model)
    # Only the audit's adaptive attacks, which check a defence's gain in robustness, belong to a round. They can call
    # `worthwhile` to learn which of those attacks are worth a full run.
    is_in_audit = bool(task.row.round_of(cell))
    if is_in_audit:
        context = replace(context, worthwhile=partial(ranking.worthwhile, context))

    uses_tf32 = task.manifest.experiment.precision == "tf32"
    stacks = []
    with (
        _recording_files_read(task, attack),
        metered(model, context.seed, costs),  # seeds the attack, and adds up its cost
        devices.arithmetic(1, uses_tf32, cell.tf32_convolutions),  # on one thread
    ):
        for rows in _groups_to_attack(task, model, indices):
            transfer_examples = tuple(points[rows] for points in context.hints)
            in_data = task.model.model_and_data.indices_in_data(indices[rows])
            group_context = replace(context, hints=transfer_examples, indices=in_data)
            # Copies, so that the attack can't alter the images that its candidates are checked against.
            candidates = attack.run(target, images[rows].clone(), labels[rows].clone(), group_context)
            # A named attack has a column of its own, which must not show the clean accuracy as if it were robust.
            if not is_in_audit and context.findings.pop("applied", True) is False:
                context.findings["replaced"] = True
                candidates = escalation.run_stand_in(target, images[rows].clone(), labels[rows], group_context)
            stacks.append(as_batches(candidates, images[rows]))
    return join_stacks(stacks)


def _was_searched_for_transfer(task: Task) -> bool:
    """Whether the task is `fast` on the undefended model, and the search for transfer examples has done its work."""
    is_given_examples = task.row.is_baseline and task.cell.uses_transfer_examples
    return is_given_examples and task.plugins.stage(task.cell.attack, task.cell.stage).declared.shares_transfer_search


def _propose_first_transfer_example(
    task: Task, images: Tensor, labels: Tensor, indices: Tensor, context: Context, costs: Costs
) -> Tensor:
    """Stands in for `fast` on the undefended model: each image's first transfer example is that search's best point."""
    return context.hints[0][None]


def _propose_after_trial(
    task: Task, images: Tensor, labels: Tensor, indices: Tensor, context: Context, costs: Costs
) -> Tensor:
    """Gives what `propose` does, but runs the attack on a few images only where `look_alikes` finds that enough."""
    first_examples, *_ = _transfer_examples(task, images, indices)
    return look_alikes.propose_after_trial(propose, first_examples, task, images, labels, indices, context, costs)


def with_declared_needs(context: Context, declared: AttackDeclaration, model: DefendedModel) -> Context:
    """Adds to an attack's `context` the extra models that its class asks for, which other attacks aren't given.

    `watched` lets an adaptive attack call the classifier inside the defence, and see what the defence feeds it.
    `source` is another model, to craft transfer examples on.
    """
    if declared.watches_base:
        context = replace(context, watched=model.watched())
    if declared.source_model:
        source = model.model_and_data.source(declared.source_model)
        context = replace(context, source=source.as_target(model.runtime.batch_size))
    return context


def lengths_of(deltas: Tensor, threat: Threat) -> NDArray[np.float64]:
    """Each perturbation's length in the threat's norm, to store as the radius at which its image breaks.

    It is capped at eps, which rounding may have carried it past.
    """
    lengths: NDArray[np.float64] = _numpy(threat.geometry.length(deltas).double())
    return lengths.clip(max=threat.eps)


def stored_examples(task: Task, cell_key: str, images: Tensor, indices: Tensor) -> Tensor:
    """The adversarial examples that an attack stored under `cell_key`, as starts for a search at another eps.

    There is one for each of the test images `indices`: the clean image, where that attack found none.
    """
    folder = task.store.cell(cell_key)
    deltas = torch.zeros(images.shape)
    for span in folder.covering(*task.span):  # each stored file that overlaps the task's images
        if examples := folder.examples(span):
            _, rows, stored_rows = np.intersect1d(indices.numpy(), examples.indices, return_indices=True)
            deltas[rows] = torch.from_numpy(examples.deltas[stored_rows])
    return perturbed(images, deltas.to(images))


def _classify_clean_images(task: Task) -> tuple[Block, Examples | None]:
    """The defended model's predictions for the task's clean images, which give clean accuracy and start every attack.

    Images whose top two logits tie are marked, as their class is arbitrary. Also returns any images that reports need.
    """
    images, labels, indices = task.clean()
    judge = task.judge
    costs = Costs()
    with metered(task.model, task.seed, costs):
        draws = judge.logits_of_draws(images, indices)
        predictions, votes = judge.tally(draws, labels)
        block = Block(_numpy(labels), _numpy(predictions), costs)
        if judge.choosing_draws:  # the clean image is a random defence's first candidate
            predictions, merits = expectation.try_out(judge, images, labels, indices, attacked=False)
            block.predictions = _numpy(predictions)
            block.votes = Votes(_numpy(votes), _numpy(merits))
            answers = torch.stack([judge.model.criterion.predictions(logits) for logits in draws])
            block.values["refused"] = _numpy((answers == REFUSED).double().mean(0))
    is_tied = _has_tied_top([judge.model.scores(logits) for logits in draws])
    # A tie doesn't matter where a detector refused the image.
    block.values["tied"] = _numpy(is_tied & (predictions != REFUSED))
    return block, _clean_images_for_reports(task, images)


def _has_tied_top(draws: list[Tensor]) -> Tensor:
    """Which images have their two largest logits equal, so that `argmax` alone decides their class.

    `draws` holds the logits of each call to a random defence, or of a single call. Most of them must tie.
    """
    largest, second = torch.stack(draws).topk(2).values.unbind(-1)
    tied_draws = (largest - second == 0).sum(0)
    return 2 * tied_draws > len(draws)


def _clean_images_for_reports(task: Task, images: Tensor, *, max_pixels: int = 2**21) -> Examples | None:
    """The first clean images, to be stored so that a report can show those on which a defence helped or harmed.

    They are stored as examples with no perturbation. One copy serves all defences of a model, so only the undefended
    model's first range of images gives any. Returns None for the others, and under `--no-evidence`.
    """
    if task.start > 0 or not task.row.is_baseline or not task.manifest.experiment.evidence:
        return None
    count = max_pixels // images[0].numel()
    originals = _numpy(images[:count])
    return Examples(np.arange(len(originals)), np.zeros_like(originals), originals)


def _make_transfer_examples(task: Task) -> tuple[Block, Examples]:
    """Finds points of high loss on the undefended model, for other attacks to start from.

    All are kept, whether or not they fool the model. The labels stand in for predictions.
    """
    images, labels, indices = task.clean()
    costs = Costs()
    points = propose(task, images, labels, indices, _context_of(task), costs)
    deltas = (points - images).flatten(0, 1)
    # Each image has several points, stored one batch after another. No clean images are stored with them.
    examples = Examples(np.tile(indices, len(points)), _numpy(deltas), originals=_numpy(images[:0]))
    values = look_alikes.margins_of_undefended(task, points[0], labels, costs)
    return Block(_numpy(labels), _numpy(labels), costs, values=values), examples


def _transfer_examples(task: Task, images: Tensor, indices: Tensor) -> tuple[Tensor, ...]:
    """The stored batches of points that were found on the undefended model, for the test images `indices`."""
    assert task.row.transfer_examples is not None
    stored = _stored_transfer_deltas(task.store.cell(task.row.transfer_examples.key), indices.numpy())
    return tuple(perturbed(images, deltas) for deltas in stored.to(images))


def _stored_transfer_deltas(folder: CellFolder, indices: Ints) -> Tensor:
    """Loads the perturbations that were found on the undefended model, for another attack to start from.

    `indices` are sorted test indices. The shape is (perturbations per image, images, ...).
    """
    parts = []
    # Each stored file covers a range of test images, and holds one batch of perturbations after another.
    for start, stop in folder.covering(indices[0], indices[-1] + 1):
        examples = folder.examples((start, stop))
        assert examples is not None
        deltas = torch.from_numpy(examples.deltas).unflatten(0, (-1, stop - start))
        in_block = indices[(start <= indices) & (indices < stop)]
        parts.append(deltas[:, in_block - start])
    return torch.cat(parts, 1)


def _context_of(task: Task) -> Context:
    """What every attack is told besides the model and the images: the threat model, a seed, and the class count."""
    threat = Threat(task.row.threat.norm, task.cell.up_to or task.row.threat.radius)
    return Context(threat, task.seed, task.model.model_and_data.classes)


def _results_of_previous_stage(task: Task) -> Block:
    """The results that an attack stage starts from: the predictions that the stage before it stored for these images.

    An image that is broken there stays broken. Costs, radii and margins start empty, as they are this stage's own.
    """
    previous = task.store.cell(task.cell.after or "").read(*task.span)
    if previous is None:
        raise DamagedError("the stage before this one is missing")
    unknown = {name: np.full(len(previous.labels), np.nan) for name in (RADIUS, MARGIN)}
    return Block(previous.labels, previous.predictions, votes=previous.votes, values=unknown)


def _record(assessment: Assessment, block: Block, positions: Ints) -> None:
    """Writes the checked outcome of an attack on the images at `positions` into `block`, the results to be stored.

    The numbers of candidates outside (`rejected`) and inside (`admitted`) the threat model are noted too.
    """
    is_kept = assessment.is_kept
    kept_positions = positions[_numpy(is_kept)]
    block.predictions[kept_positions] = _numpy(assessment.predictions[is_kept])
    if block.votes and assessment.votes is not None and assessment.merits is not None:
        block.votes.right[kept_positions] = _numpy(assessment.votes[is_kept])
        block.votes.merits[kept_positions] = _numpy(assessment.merits[is_kept])
    if assessment.margins is not None:
        block.values[MARGIN][kept_positions] = _numpy(assessment.margins[is_kept])
    block.costs |= {"rejected": assessment.rejected, "admitted": assessment.admitted}


def _recording_files_read(task: Task, attack: Attack) -> AbstractContextManager[object]:
    """A context that records which files and variables a user's attack reads, so that it runs again if one changes."""
    if content.is_ours(attack):  # a built-in attack
        return nullcontext()
    return inputs_read.noting_attack(task.store, task.cell.identity, task.manifest.experiment.folder, attack)


def _groups_to_attack(task: Task, model: DefendedModel, indices: Tensor) -> Iterator[slice]:
    """Yields the slices of `indices` that an attack gets in one call each. For most defences that is all at once.

    A stateful defence, whose answers depend on earlier calls, is attacked batch by batch. Before each it is put in the
    state that the earlier clean batches of the test set leave it in.
    """
    if model.memory is None:  # stateless
        yield slice(None)
        return
    batch_numbers, counts = (indices // model.memory.size).unique_consecutive(return_counts=True)
    audit_round = task.row.round_of(task.cell)
    # The audit runs our adaptive attacks on a defence, and in its step `TEST` checks that they work.
    if audit_round and audit_round.step == AuditStep.TEST:
        # Those checks need their images in one call, so all of them meet the state of the batch that holds the most.
        model.memory.seek(int(batch_numbers[counts.argmax()]))
        yield slice(0, len(indices))
        return
    start = 0
    for number, count in zip(batch_numbers.tolist(), counts.tolist(), strict=True):
        model.memory.seek(number)
        yield slice(start, start + count)
        start += count


def _numpy(tensor: Tensor) -> NDArray[Any]:
    """A tensor from any device as a NumPy array, the form in which results are stored."""
    return tensor.cpu().numpy()
