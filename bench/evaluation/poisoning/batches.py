"""Poisons the first images of each batch, and has the judge classify the untouched images beside them."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from attacks.batching import Batcher
from attacks.target import Target
from bench.evaluation import expectation
from bench.evaluation.clean_batches import CleanBatches
from bench.evaluation.judge import Judge, perturbed
from bench.evaluation.poisoning import crafting
from bench.evaluation.task import Task
from bench.machine import devices
from bench.models.defended import DefendedModel
from bench.store.cell_folder import Block, Examples, Floats, Ints, Span
from bench.store.manifest import block_seed
from defenses.tent import WithBatchStatistics

VERSION = 2


class _PoisonedBatch(NamedTuple):
    """The outcome of poisoning one batch of the test set."""

    poisoned_indices: Ints
    """The indices in the test set of the images that the attacker replaced."""
    deltas: Floats
    """What the attacker added to each of those."""
    predictions: Ints
    """For every image of the batch."""
    predictions_under_noise: Ints
    """The same with uniform noise in place of the poison, as a control."""
    scores: NDArray[np.float64]
    """Whether each image is right, or for a random defence the share of its draws that are."""
    scores_under_noise: NDArray[np.float64]


def run(task: Task) -> tuple[Block, Examples | None]:
    """Measures how far an attacker who chooses the first `--poison` images of each batch can harm the other images.

    Returns the predictions for the task's images, with which of them were untouched and, as a control, the predictions
    beside plain noise. The poison is returned too, if examples are kept.
    """
    start, stop = task.span
    count = task.manifest.experiment.poison or 0
    batches = _batches_of(task.judge)  # the fixed batches of the test set in which the defence is scored
    # The poison follows the defended model's own ("direct") gradients, and those of stand-ins if it has none.
    target = task.model.target("direct")
    surrogates = _surrogates(task.model)
    numbers = _numbers_covering(batches, task.span)
    outcomes = [_poison_batch(task, number, count, target, surrogates) for number in numbers]

    # The first and the last batch may reach beyond the task's range of images.
    offset = numbers.start * batches.size
    in_block = slice(start - offset, stop - offset)
    predictions = np.concatenate([outcome.predictions for outcome in outcomes])[in_block]
    under_noise = np.concatenate([outcome.predictions_under_noise for outcome in outcomes])[in_block]
    is_untouched = np.arange(start, stop) % batches.size >= count
    labels = task.model.model_and_data.test.labels[start:stop].numpy()
    block = Block(labels, predictions, values={"untouched": is_untouched, "under_noise": under_noise})
    if task.judge.choosing_draws:  # an expected accuracy doesn't follow from the usual answers
        block.values["score"] = np.concatenate([outcome.scores for outcome in outcomes])[in_block]
        block.values["noise_score"] = np.concatenate([outcome.scores_under_noise for outcome in outcomes])[in_block]
    if not task.manifest.experiment.evidence:  # --no-evidence: examples aren't kept
        return block, None
    indices = np.concatenate([outcome.poisoned_indices for outcome in outcomes])
    deltas = np.concatenate([outcome.deltas for outcome in outcomes])
    return block, Examples(indices, deltas, originals=deltas[:0])  # no clean images are stored with them


def replay(model: DefendedModel, block: Block, poison: Examples, span: Span, count: int) -> Iterator[str]:
    """Classifies the batches of stored results again, and yields a sentence for each image whose answer differs.

    Args:
        model: The defended model as it is now.
        block: The recorded answers, beside the poison and beside noise.
        poison: What the attacker added to the first images of each batch.
        span: The range of test images that `block` covers.
        count: How many images of each batch the attacker chose.
    """
    start, stop = span
    judge = Judge.of(model)
    batches = _batches_of(judge)
    if not np.array_equal(block.values["untouched"], np.arange(start, stop) % batches.size >= count):
        yield f"it counts other images than those past the first {count} of each batch"
    for number in _numbers_covering(batches, span):
        rows = batches.range_of(number)
        images, labels = model.model_and_data.batch(rows)
        replaced = images[:count]
        deltas = torch.from_numpy(poison.deltas[poison.indices // batches.size == number]).to(images)
        first_untouched = rows.start + count
        # The test indices of the batch's unpoisoned images that lie within `span`. There may be none.
        untouched = torch.arange(max(start, first_untouched), max(min(stop, rows.stop), first_untouched))
        positions = untouched.numpy() - start
        with devices.seeded(block_seed(model.runtime.seed, rows.start)):
            noise = torch.rand(replaced.shape).to(images)
        trials = [(perturbed(replaced, deltas), block.predictions, "score")]
        trials.append((noise, block.values["under_noise"], "noise_score"))
        for first_images, predictions, score in trials:
            batch = torch.cat([first_images, images[count:]])
            within = _judging_within(judge, batch)
            recorded = torch.from_numpy(predictions[positions]).to(labels)
            is_refuted = ~within.confirms(batch[untouched - rows.start], recorded, untouched).cpu().numpy()
            if score in block.values and len(positions):
                _, votes = judge.tally(
                    [judge.logits_of_batch(number, batch, each) for each in range(judge.draws)], labels
                )
                stored = (judge.draws * block.values[score][positions]).round().astype(np.int64)
                is_refuted |= expectation.disagreements(
                    stored, votes[untouched - rows.start].cpu().numpy(), judge.draws
                )
            for index in model.model_and_data.indices_in_data(untouched[is_refuted]).tolist():
                yield f"image {index} doesn't get the prediction that was recorded"


def _poison_batch(task: Task, number: int, count: int, target: Target, surrogates: list[Target]) -> _PoisonedBatch:
    """Crafts the first `count` images of the test set's batch `number` to make a defence misclassify the others.

    They are optimised against `target`, which is the defended model, and against its `surrogates`. Returns the batch's
    predictions with this poison, and with uniform noise in its place as a control.
    """
    judge = task.judge  # it makes the predictions that count, always in the same batches
    batches = _batches_of(judge)
    rows = batches.range_of(number)
    images, labels = task.model.model_and_data.batch(rows)
    replaced = images[:count]
    target.batcher = Batcher(len(images), whole=True)  # never split, or the poison wouldn't meet the other images
    batches.seek(number)  # puts a stateful defence in the state in which it meets this batch
    # Seeded by the batch's own place, as two tasks' ranges of images may share the batch.
    with devices.seeded(block_seed(task.manifest.experiment.seed, rows.start)):
        noise = torch.rand(replaced.shape).to(images)
        has_victims = len(images) > count  # a short last batch may have none
        poison = crafting.craft(target, surrogates, images, labels, count) if has_victims else noise
    deltas = poison - replaced

    def answers_beside(first_images: Tensor) -> tuple[Ints, NDArray[np.float64]]:
        """The whole batch's predictions and shares of right draws, with poison or noise as its `first_images`."""
        batch = torch.cat([first_images, images[count:]])
        # A random defence is called several times, under fixed seeds, and its answers are combined.
        draws = [judge.logits_of_batch(number, batch, draw) for draw in range(judge.draws)]
        predictions, votes = judge.tally(draws, labels)
        return predictions.cpu().numpy(), votes.cpu().numpy() / judge.draws

    predictions, scores = answers_beside(perturbed(replaced, deltas))  # rebuilt from the deltas, as a replay will
    predictions_under_noise, scores_under_noise = answers_beside(noise)
    return _PoisonedBatch(
        poisoned_indices=rows.start + np.arange(len(replaced)),
        deltas=deltas.cpu().numpy(),
        predictions=predictions,
        predictions_under_noise=predictions_under_noise,
        scores=scores,
        scores_under_noise=scores_under_noise,
    )


def _surrogates(model: DefendedModel) -> list[Target]:
    """The stand-in models on which to craft images that harm the rest of a batch, if a defence has no gradients.

    That is the undefended model with batch norm on each batch's own statistics, as most defences that depend on their
    batch do so through batch norm. The list is empty where that is not needed, or can't be done.
    """
    network = WithBatchStatistics(model.model_and_data.undefended())
    has_batch_norm = bool(network.channels)
    if model.traits.lacks_gradients and model.base_traits.differentiable and has_batch_norm:
        return [Target([network], model.batch_size, whole=True)]
    return []


def _judging_within(judge: Judge, poisoned_batch: Tensor) -> Judge:
    """A copy of `judge`, which makes the predictions that count, for verifying stored results of batch poisoning.

    It classifies each image inside `poisoned_batch`, where the original would load the image's clean batch.
    """
    return replace(judge, batches=replace(_batches_of(judge), load=lambda rows: poisoned_batch))


def _batches_of(judge: Judge) -> CleanBatches:
    """The fixed batches of the test set in which a defence is scored, with None ruled out for the type checker.

    Only a defence whose answers depend on other images is poisoned, and `judge`, which scores it, then always has them.
    """
    assert judge.batches is not None
    return judge.batches


def _numbers_covering(batches: CleanBatches, span: Span) -> range:
    """The numbers of the fixed batches that overlap the range `span` of test images, as batches are poisoned whole."""
    start, stop = span
    return range(start // batches.size, (stop - 1) // batches.size + 1)
