"""Collects what a defence's `certify` claims to prove about each image."""

import math
import time

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from bench.evaluation.task import Task
from bench.models.defended import DefendedModel
from bench.store.cell_folder import Block
from reports.analysis import statistics

VERSION = 1
_EXPONENTS = {"Linf": math.inf, "L2": 2, "L1": 1}


def run(task: Task) -> tuple[Block, None]:
    """Asks a certified defence for each image's class and radius, from which reports work out certified accuracy.

    The defence certifies in one norm, and the radius is converted to each of the others. Its claims aren't checked
    here. Returns the per-image results to store, and None where an attack would return its adversarial examples.
    """
    images, labels, _ = task.clean()
    return _certify(task.model, images, labels), None


def recheck(
    task: Task, seconds: float = 60, step: int = 8, retests: int = 5, false_alarms: float = 1e-5
) -> tuple[int, list[str]]:
    """Computes stored certificates again, in a random order. Returns for how many, and a sentence for each fault.

    A certificate that may err comes from random draws. Its radius counts as other only if it lies far from those of
    several more runs, or if the radii as a whole lie to one side of today's.

    Args:
        task: The cell, on all its images.
        seconds: The sample ends after this long.
        step: How many images are certified at a time.
        retests: How many more runs a doubtful radius gets.
        false_alarms: How often chance may refute the radii as a whole.
    """
    model = task.model
    stored = task.store.cell(task.cell.key).read(0, task.row.settled_at or task.span[1])
    if stored is None:
        return 0, []
    alpha = model.declared.certificate_alpha
    problems = [] if stored.findings.get("alpha") == alpha else ["its confidence isn't the defence's own"]
    claimed = _signed_radii(stored)
    largest = np.abs(np.nan_to_num(claimed, posinf=0, neginf=0)).max(0)

    def certify(rows: NDArray[np.int64]) -> NDArray[np.float64]:
        """Today's signed radii of the images `rows`."""
        return _signed_radii(_certify(model, *model.model_and_data.batch(torch.from_numpy(rows))))

    deadline = time.monotonic() + seconds
    order = np.random.default_rng().permutation(len(claimed))
    count = higher = lower = 0
    while count < len(order) and time.monotonic() < deadline:
        rows = order[count : count + step]
        count += len(rows)
        found = certify(rows)
        differs = ~np.isclose(claimed[rows], found, rtol=1e-3, atol=1e-4 * largest).all(1)
        higher += int((differs & (claimed[rows] > found)[:, 0]).sum())
        lower += int((differs & (claimed[rows] < found)[:, 0]).sum())
        doubtful = rows[(np.abs(claimed[rows] - found) > largest / 5).any(1) if alpha else differs]
        if alpha and len(doubtful):
            runs = np.stack([certify(doubtful) for _ in range(retests)])
            allowed = 2.5 * np.ptp(runs, axis=0) + largest / 5
            doubtful = doubtful[(np.abs(claimed[doubtful] - runs.mean(0)) > allowed).any(1)]
        for index in model.model_and_data.indices_in_data(torch.from_numpy(doubtful)).tolist():
            problems.append(f"image {index} doesn't get the certificate that was recorded")
    if alpha and statistics.mcnemar(higher, lower) < false_alarms:
        problems.append(f"{higher} of its radii are above today's and {lower} below, which chance doesn't explain")
    return count, problems


def _signed_radii(block: Block) -> NDArray[np.float64]:
    """For each image, its certified radius in each norm, which is negative where the certified class is wrong."""
    signs = np.where(block.predictions == block.labels, 1.0, -1.0)
    return np.stack([signs * block.values[norm] for norm in _EXPONENTS], 1)


def _certify(model: DefendedModel, images: Tensor, labels: Tensor) -> Block:
    """The certified class of each image, and its radius in every norm."""
    claims = [model.certify(batch) for batch in images.split(model.batch_size)]
    classes = np.concatenate([batch_classes.cpu().numpy() for batch_classes, _ in claims])
    radii = np.nan_to_num(np.concatenate([batch_radii.cpu().numpy() for _, batch_radii in claims]).astype(float))
    declared = model.declared
    # `alpha` is the chance, as the defence states it, that one of its certificates is wrong.
    block = Block(labels.cpu().numpy(), classes.astype(np.int64), findings={"alpha": declared.certificate_alpha})
    for norm, exponent in _EXPONENTS.items():
        # The largest Lq ball inside the certified Lp ball has its radius over d ** max(0, 1/p - 1/q), for d pixels.
        power = max(0, 1 / _EXPONENTS[declared.certified_norm] - 1 / exponent)
        block.values[norm] = radii / images[0].numel() ** power
    return block
