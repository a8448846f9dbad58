"""Poisons each batch that holds some of a block's images, and has the judge answer for the others in it."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from attacks.batching import Batcher
from attacks.target import Target
from bench.evaluation.judge import Batches, Judge, perturbed
from bench.evaluation.poisoning import crafting
from bench.evaluation.task import Task
from bench.machine import devices
from bench.models.defended import DefendedModel
from bench.store.cell_folder import Block, CellFolder, Examples, Span
from bench.store.manifest import block_seed
from defenses.tent import WithBatchStatistics

VERSION = 1


def run(task: Task) -> tuple[Block, Examples | None]:
    count = task.manifest.experiment.poison or 0
    judge = task.judge
    model_and_data = task.model.model_and_data
    model = task.model.target("direct")
    stand_ins = _stand_ins(task.model)
    answers = []
    places = []
    deltas = []
    is_guided = True
    for number, rows in _batches_of(judge, task.span):
        images, labels = model_and_data.batch(rows)
        model.batcher = Batcher(len(images), whole=True)
        chosen = images[:count]
        _batches(judge).seek(number)
        # By the batch's own place, as two blocks may share it.
        with devices.seeded(block_seed(task.manifest.experiment.seed, rows.start)):
            noise = torch.rand(chosen.shape).to(images)
            crafted, guided = (
                crafting.craft(model, stand_ins, images, labels, count) if len(images) > count else (noise, True)
            )
        is_guided &= guided
        places.append(rows.start + np.arange(len(chosen)))
        deltas.append((crafted - chosen).cpu().numpy())
        both = [_answers(judge, number, images, labels, each) for each in (perturbed(chosen, crafted - chosen), noise)]
        answers.append(
            torch.stack(both).cpu().numpy()[:, max(0, task.span[0] - rows.start) : task.span[1] - rows.start]
        )
    predictions, under_noise = np.concatenate(answers, 1)
    values = {"untouched": np.arange(*task.span) % _batches(judge).size >= count, "under_noise": under_noise}
    block = Block(model_and_data.test.labels[slice(*task.span)].numpy(), predictions, values=values)
    block.findings = {} if is_guided else {"unguided": True}
    examples = Examples(np.concatenate(places), np.concatenate(deltas), deltas[0][:0])
    return block, examples if task.manifest.experiment.evidence else None


def replay(model: DefendedModel, folder: CellFolder, span: Span) -> Iterator[str]:
    block = folder.read(*span)
    examples = folder.examples(span)
    judge = Judge.of(model)
    if block is None or examples is None:
        return
    for number, rows in _batches_of(judge, span):
        images, labels = model.model_and_data.batch(rows)
        deltas = torch.from_numpy(examples.deltas[examples.indices // _batches(judge).size == number]).to(images)
        batch = torch.cat([perturbed(images[: len(deltas)], deltas), images[len(deltas) :]])
        indices = torch.arange(
            max(span[0], rows.start + len(deltas)), max(min(span[1], rows.stop), rows.start + len(deltas))
        )
        poisoned = replace(judge, batches=replace(_batches(judge), images=lambda _, batch=batch: batch))  # type: ignore[misc]
        recorded = torch.from_numpy(block.predictions)[indices - span[0]].to(labels)
        holds = poisoned.confirms(batch[indices - rows.start], recorded, indices).cpu()
        yield from (f"image {index} doesn't get the prediction that was recorded" for index in indices[~holds].tolist())


def _answers(judge: Judge, number: int, images: Tensor, labels: Tensor, chosen: Tensor) -> Tensor:
    batch = torch.cat([chosen, images[len(chosen) :]])
    return judge.tally([judge.in_place_of(number, batch, draw) for draw in range(judge.draws)], labels)[0]


def _stand_ins(model: DefendedModel) -> list[Target]:
    """Where its own gradients may mislead: the model on its batch's statistics, which most such defences use."""
    network = WithBatchStatistics(model.model_and_data.undefended())
    is_needed = model.traits.lacks_gradients and model.base_traits.differentiable and network.channels
    return [Target([network], model.batch_size, whole=True)] if is_needed else []


def _batches(judge: Judge) -> Batches:
    assert judge.batches is not None
    return judge.batches


def _batches_of(judge: Judge, span: Span) -> Iterator[tuple[int, slice]]:
    size = _batches(judge).size
    for number in range(span[0] // size, (span[1] - 1) // size + 1):
        yield number, slice(number * size, (number + 1) * size)
