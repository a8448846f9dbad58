"""Collects what a defence's `certify` claims to prove about each image."""

import math

import numpy as np

from bench.evaluation.task import Task
from bench.store.cell_folder import Block

VERSION = 1
_EXPONENTS = {"Linf": math.inf, "L2": 2, "L1": 1}


def run(task: Task) -> tuple[Block, None]:
    """Asks a certified defence for each image's class and radius, from which reports work out certified accuracy.

    The defence certifies in one norm, and the radius is converted to each of the others. Its claims aren't checked
    here. Returns the per-image results to store, and None where an attack would return its adversarial examples.
    """
    images, labels, _ = task.clean()
    claims = [task.model.certify(batch) for batch in images.split(task.model.batch_size)]
    classes = np.concatenate([batch_classes.cpu().numpy() for batch_classes, _ in claims])
    radii = np.nan_to_num(np.concatenate([batch_radii.cpu().numpy() for _, batch_radii in claims]).astype(float))
    declared = task.model.declared
    # `alpha` is the chance, as the defence states it, that one of its certificates is wrong.
    block = Block(labels.cpu().numpy(), classes.astype(np.int64), findings={"alpha": declared.certificate_alpha})
    for norm, exponent in _EXPONENTS.items():
        # The largest Lq ball inside the certified Lp ball has its radius over d ** max(0, 1/p - 1/q), for d pixels.
        power = max(0, 1 / _EXPONENTS[declared.certified_norm] - 1 / exponent)
        block.values[norm] = radii / images[0].numel() ** power
    return block, None
