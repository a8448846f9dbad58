"""`--corruptions`: accuracy on corrupted images, with a cell for each corruption."""

import math
import zlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

import numpy as np
import torch

from bench.config.experiment import Experiment
from bench.data import corrupted
from bench.data.split import Split
from bench.evaluation.judge import with_rounding_noise
from bench.evaluation.task import Task
from bench.models.model_and_data import ModelAndData
from bench.store.cell_folder import Block
from reports.analysis import statistics
from reports.constants import SEVERITIES, Mask

VERSION = 1


def check_inputs(experiment: Experiment, model_and_data: ModelAndData) -> dict[str, str]:
    """Checks before a run that the images of `--corruptions` match the test set, and raises InputError if not.

    Returns a hash of each corruption by its name, such as "fog", for the cache keys of its results.
    """
    if experiment.corruptions is None:
        return {}
    return corrupted.fingerprints(experiment.corruptions, model_and_data.test, model_and_data.classes, model_and_data.n)


def run(task: Task) -> tuple[Block, None]:
    """Classifies the task's images under one common corruption, such as fog, for the accuracy under `--corruptions`.

    The result's `values` say which images are right at each severity. It must also hold one prediction for each image,
    so the true labels fill that field. The None says that there are no adversarial examples to store.
    """
    model_and_data = task.model.model_and_data
    is_correct = {}
    for severity in SEVERITIES:
        split = load(task.manifest.experiment, model_and_data, task.cell.stage, severity)
        is_correct[str(severity)] = _is_right(task, split, severity)
    labels = split.labels[slice(*task.span)].numpy()
    return Block(labels, labels, values=is_correct), None


def recheck(
    task: Task, count: int, split_at: Callable[[int], Split], retries: int = 10, false_alarms: float = 1e-6
) -> Iterator[str]:
    """Classifies the first `count` images under the task's corruption again, and yields a sentence for each fault.

    Args:
        task: The cell to check.
        count: How many images to classify at each severity.
        split_at: Gives the corrupted images for a severity.
        retries: How often other hardware's rounding is imitated, before an answer counts as other.
        false_alarms: How often chance may refute a random defence's answers, which are only checked as a whole.
    """
    task = replace(task, span=(0, min(count, task.row.settled_at or count)))
    stored = task.store.cell(task.cell.key).read(*task.span)
    if stored is None:
        return
    if stored.values.keys() != set(map(str, SEVERITIES)):
        yield "it has other severities than 1 to 5"
        return
    excess = np.zeros(len(stored.labels))
    for severity in SEVERITIES:
        split = split_at(severity)
        recorded = stored.values[str(severity)]
        differs = recorded != _is_right(task, split, severity)
        excess += np.where(recorded, 1, -1) * differs
        if task.row.traits.randomized:
            continue
        for _ in range(retries if differs.any() else 0):
            differs &= recorded != _is_right(task, split, severity, with_noise=True)
        for index in task.model.model_and_data.indices_in_data(torch.from_numpy(np.flatnonzero(differs))).tolist():
            yield f"image {index} doesn't get the answer that was recorded at severity {severity}"
    higher = int((excess > 0).sum())
    lower = int((excess < 0).sum())
    if task.row.traits.randomized and statistics.mcnemar(higher, lower) < false_alarms:
        yield f"{higher} images were right more often than today and {lower} less, which chance doesn't explain"


def load(experiment: Experiment, model_and_data: ModelAndData, name: str, severity: int) -> Split:
    """A model's test set under the corruption `name`."""
    source = experiment.corruptions or ""
    return corrupted.load_split(source, name, severity, model_and_data.test, model_and_data.classes)


def sample_size(model_and_data: ModelAndData, corruption_count: int, max_values: int = 2**26) -> int:
    """How many of the first images `verify` checks under each corruption: `max_values` pixel values in all."""
    values_per_image = math.prod(model_and_data.test.shape) * corruption_count * len(SEVERITIES)
    return min(model_and_data.n, max(1, max_values // values_per_image))


def sample(experiment: Experiment, model_and_data: ModelAndData, names: Iterable[str], count: int) -> dict[str, Split]:
    """The first `count` images under each corruption and severity, by `name_in_sample`, as bytes if they fit."""
    splits = {}
    for name in names:
        for severity in SEVERITIES:
            split = load(experiment, model_and_data, name, severity)
            rows = slice(min(count, len(split)))
            images = split.images(rows)
            as_bytes = (255 * images).round().byte()
            is_exact = as_bytes.float().div(255).equal(images)
            splits[name_in_sample(name, severity)] = Split(as_bytes if is_exact else images, split.labels[rows])
    return splits


def name_in_sample(corruption: str, severity: int) -> str:
    """What a bundle calls the images under one corruption at one severity."""
    return f"{corruption}-{severity}"


def _is_right(task: Task, split: Split, severity: int, with_noise: bool = False) -> Mask:
    """Which of the task's images in the corrupted `split` its model gets right, if asked `with_noise` for rounding."""
    # The same task with the corrupted images as its test set, on which a stateful defence starts afresh.
    model_and_data = task.model.model_and_data.with_test_images(split)
    on_corrupted = replace(task, model=replace(task.model, model_and_data=model_and_data))
    images, labels, indices = on_corrupted.clean()
    # A random defence is asked once, and meets other noise under each corruption and severity.
    draw = zlib.crc32(f"{task.cell.stage} {severity}".encode()) % 100 if task.row.key.draws else 0
    points = with_rounding_noise(images) if with_noise else images
    return np.asarray((on_corrupted.judge.predict(points, labels, indices, draw) == labels).cpu())
