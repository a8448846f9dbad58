"""Reads what only the HTML page draws: RFI's spectrum, and adversarial images that tell a defence from its baseline."""

from contextlib import suppress

import numpy as np
import safetensors.numpy

from bench.results.stored import Pair, StoredModel
from bench.store.cell_folder import DamagedError, Floats
from bench.store.plan import CLEAN, Cell, RowPlan
from reports.constants import Mask
from reports.further import PicturedExample, Spectrum

Originals = dict[int, Floats]
"""Clean test images, by their index."""


def add_pictures(stored: StoredModel) -> None:
    """Adds to each result the spectrum of its fit, if it has one, and one or two adversarial examples."""
    originals = _stored_originals(stored)
    baselines = {
        planned.threat: (planned, result)
        for planned, result in stored.pairs
        if result.setup.defense == result.comparison.baseline
    }
    for pair in stored.pairs:
        planned, result = pair
        result.further.spectrum = _read_spectrum(stored, planned)
        result.further.examples = _choose_examples(stored, pair, baselines.get(planned.threat, pair), originals)


def _stored_originals(stored: StoredModel) -> Originals:
    """The first few clean images, which the undefended model's clean cell holds so that a report needs no data set."""
    for cell in stored.plan.baseline.columns.get(CLEAN, []):
        folder = stored.store.cell(cell.key)
        spans = folder.spans()
        with suppress(DamagedError):
            examples = folder.examples(spans[0]) if spans else None
            if examples:
                return dict(zip(examples.indices.tolist(), examples.originals, strict=True))
    return {}


def _read_spectrum(stored: StoredModel, planned: RowPlan) -> Spectrum | None:
    """The feature spectrum in a row's fitted state. Only RFI's has one: for any other, or if unreadable, None."""
    try:
        state = safetensors.numpy.load_file(stored.store.state_file(planned.state_key))
        return Spectrum(state["eigenvalues"], state["kept"])
    except (OSError, safetensors.SafetensorError, KeyError, TypeError):
        return None


def _choose_examples(stored: StoredModel, pair: Pair, baseline: Pair, originals: Originals) -> list[PicturedExample]:
    """An example of an image that a defence won against its `baseline`, and of one that it lost.

    Where there is neither, any example that breaks the defence is taken.
    """
    _, result = pair
    _, baseline_result = baseline
    robust = result.correct.get("worst")
    baseline_robust = baseline_result.correct.get("worst")
    examples = []
    if robust is not None and baseline_robust is not None:
        if won := _find_example(stored, baseline, robust & ~baseline_robust, originals):
            examples.append(won._replace(outcome="won"))
        if lost := _find_example(stored, pair, baseline_robust & ~robust, originals):
            examples.append(lost._replace(outcome="lost"))
    if examples:
        return examples
    any_example = _find_example(stored, pair, np.ones(result.setup.n, bool), originals)
    return [any_example] if any_example else []


def _find_example(stored: StoredModel, pair: Pair, wanted: Mask, originals: Originals) -> PicturedExample | None:
    """The first stored example that breaks one of the `wanted` images for a row, at its eps or a smaller one."""
    if not wanted.any():
        return None
    planned, result = pair
    radius = result.setup.radius
    rows = [row for row, _ in stored.sweep(planned) if row.threat.radius <= radius]
    with suppress(DamagedError):
        for row in rows:
            for cell in row.attack_cells():
                if example := _example_in_cell(stored, cell, radius, wanted, originals):
                    return example
    return None


def _example_in_cell(
    stored: StoredModel, cell: Cell, radius: float, wanted: Mask, originals: Originals
) -> PicturedExample | None:
    """The first example in a cell's first block that breaks one of the `wanted` images within `radius`.

    Only an image that is stored clean too can be pictured: in this cell, or among `originals`. Raises `DamagedError`.
    """
    folder = stored.store.cell(cell.key)
    for span in folder.covering(0, 1):
        block = folder.read(*span)
        examples = folder.examples(span) if block else None
        if block is None or examples is None:
            continue
        indices = examples.indices.tolist()
        clean_images = originals | dict(zip(indices, examples.originals, strict=False))
        predictions = block.within(radius).predictions
        for index, delta in zip(indices, examples.deltas, strict=True):
            label = int(block.labels[index])
            prediction = int(predictions[index])
            if index < len(wanted) and wanted[index] and index in clean_images and prediction != label:
                return PicturedExample(cell.title or cell.stage, index, label, prediction, clean_images[index], delta)
    return None
