"""`--corruptions`: accuracy on corrupted images."""

import numpy as np

from bench.config.experiment import GENERATE
from bench.results.stored import Stored
from reports.rows import Figure

NAME = "corrupted"


def add_to(stored: Stored) -> None:
    names = stored.manifest.models[stored.model].inputs.get(NAME, {})
    is_generated = stored.manifest.experiment.corruptions == GENERATE
    kind = "generated corruption" if is_generated else "corruption"
    note = f"Corrupted: the mean over {len(names)} {kind}(s) at 5 severities, with no attack."
    note += " They have ImageNet-C's strengths, so they don't compare with CIFAR-10-C's." * is_generated
    for planned, row in stored.pairs if names else ():
        cells = [cell for cell in planned.other_cells.values() if cell.kind == NAME]
        blocks = {cell.stage: block for cell in cells if (block := stored.block(planned, row, cell, NAME))}
        row.figures[NAME] = figure = Figure("Corrupted", ".2f", None)
        if len(blocks) == len(names):
            right = np.array([each for block in blocks.values() for each in block.values.values()])
            row.figures[NAME] = figure._replace(
                value=100 * float(right.mean()), per_image=right.sum(0), note=note, out_of=len(right)
            )
            row.details[NAME] = {
                name: {severity: int(each.sum()) for severity, each in block.values.items()}
                for name, block in blocks.items()
            }
