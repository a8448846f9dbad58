"""`--corruptions`: accuracy on corrupted images, with a cell for each corruption."""

from dataclasses import replace

from bench.config.experiment import Experiment
from bench.data import corrupted
from bench.evaluation.task import Task
from bench.models.model_and_data import ModelAndData
from bench.store.cell_folder import Block
from reports.constants import SEVERITIES

VERSION = 1


def check_inputs(experiment: Experiment, model_and_data: ModelAndData) -> dict[str, str]:
    """Refuses corrupted images that don't match the test set. Returns a hash of each corruption, by its name."""
    if experiment.corruptions is None:
        return {}
    return corrupted.fingerprints(experiment.corruptions, model_and_data.test, model_and_data.classes, model_and_data.n)


def run(task: Task) -> tuple[Block, None]:
    """Whether each image is classified correctly under the cell's corruption, at each severity."""
    model_and_data = task.model.model_and_data
    source = task.manifest.experiment.corruptions or ""
    is_correct = {}
    for severity in SEVERITIES:
        split = corrupted.load_split(source, task.cell.stage, severity, model_and_data.test, model_and_data.classes)
        # A defended model of its own, so that one that remembers starts afresh.
        on_corrupted = replace(task, model=replace(task.model, model_and_data=model_and_data.with_test_images(split)))
        images, labels, indices = on_corrupted.clean()
        is_correct[str(severity)] = (on_corrupted.judge.predict(images, labels, indices) == labels).cpu().numpy()
    return Block(labels.cpu().numpy(), labels.cpu().numpy(), values=is_correct), None
