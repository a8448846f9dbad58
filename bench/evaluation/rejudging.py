"""Shows today's judge the adversarial examples of superseded rows, so that they still count."""

from collections import defaultdict
from contextlib import suppress

import torch
from torch import Tensor

from attacks.base import Context
from bench.evaluation import accuracy
from bench.evaluation.judge import perturbed
from bench.evaluation.metering import Costs
from bench.evaluation.task import Task
from bench.store.cell_folder import Block, DamagedError, Examples, Floats


def run(task: Task) -> tuple[Block, Examples | None]:
    """Judges the examples of the cells that this one `needs`, as if an attack had proposed them."""
    return accuracy.attack_robust_images(task, _stored_candidates)


def _stored_candidates(
    task: Task, images: Tensor, labels: Tensor, indices: Tensor, context: Context, costs: Costs
) -> Tensor:
    """A stack of batches shaped like `images`, in which batch k holds each image's k-th stored example.

    An image that has fewer examples stands for itself. It takes the arguments of `accuracy.propose`.
    """
    deltas_by_index: dict[int, list[Floats]] = defaultdict(list)
    for key in task.cell.needs:
        folder = task.store.cell(key)
        for span in folder.covering(*task.span):
            with suppress(DamagedError):  # no run can make such a block again
                if examples := folder.examples(span):
                    for index, delta in zip(examples.indices.tolist(), examples.deltas, strict=True):
                        deltas_by_index[index].append(delta)
    per_image = [deltas_by_index[index] for index in indices.tolist()]
    deltas = torch.zeros(max(1, *map(len, per_image)), *images.shape)
    for position, own_deltas in enumerate(per_image):
        for k, delta in enumerate(own_deltas):
            deltas[k, position] = torch.from_numpy(delta)
    return perturbed(images, deltas.to(images))
