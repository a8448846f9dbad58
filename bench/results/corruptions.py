"""Reads the accuracy on corrupted images (`--corruptions`)."""

import numpy as np

from bench.config.experiment import GENERATE
from bench.results.stored import StoredModel
from bench.store.cell_folder import Block
from reports.further import FurtherFigure
from reports.result import Result

_COLUMN = "corrupted"
_TITLE = "Corrupted"


def add_corruptions(stored: StoredModel) -> None:
    """With `--corruptions`, gives each result a table entry for its mean accuracy on ImageNet-C-style images.

    The entry stays empty until the results of every corruption are stored.
    """
    # Under `_COLUMN`, this measure's name, `inputs` has a hash of each corruption's images. So this counts corruptions.
    count = len(stored.manifest.models[stored.model_index].inputs.get(_COLUMN, {}))
    if not count:
        return
    note = _footnote(count, is_generated=stored.manifest.experiment.corruptions == GENERATE)
    for planned, result in stored.pairs:  # for each defence and eps: the work planned, and the result to fill in
        # There is one stored unit of work (cell) for each corruption, whose name is its `stage`.
        cells = [cell for cell in planned.other_cells.values() if cell.kind == _COLUMN]
        blocks = {}
        for cell in cells:
            if block := stored.read_or_mark_missing((planned, result), cell, _COLUMN):
                blocks[cell.stage] = block
        if len(blocks) == count:
            _add_counts(result, blocks, note)
        else:
            result.further.figures[_COLUMN] = FurtherFigure(_TITLE, None)


def _add_counts(result: Result, blocks: dict[str, Block], note: str) -> None:
    """Records a defence's correct images under each corruption and severity, and the mean accuracy for the tables.

    `blocks` has each corruption's stored results by name, whose `values` say for each severity which images are
    correct. `note` is the footnote that explains the mean.
    """
    # A row for each corruption and severity. Each is one trial of every image, in the test against the baseline.
    correct = np.array([mask for block in blocks.values() for mask in block.values.values()])
    result.further.figures[_COLUMN] = FurtherFigure(
        _TITLE, 100 * float(correct.mean()), note=note, per_image=correct.sum(0), trials=len(correct)
    )
    result.further.corrupted = {
        name: {severity: int(mask.sum()) for severity, mask in block.values.items()} for name, block in blocks.items()
    }


def _footnote(count: int, is_generated: bool) -> str:
    """The footnote that explains a table's column of mean accuracy under `count` corruptions.

    `is_generated` says that we corrupted the images ourselves, instead of reading a published set.
    """
    if not is_generated:
        return f"Corrupted: the mean over {count} corruption(s) at 5 severities, with no attack."
    return (
        f"Corrupted: the mean over {count} generated corruption(s) at 5 severities, with no attack. "
        "They have ImageNet-C's strengths, so they don't compare with CIFAR-10-C's."
    )
