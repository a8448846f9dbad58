"""What the report draws from the store: RFI's spectrum, and adversarial images that tell a row from its baseline."""

import contextlib
from collections.abc import Iterator

import numpy as np
import safetensors.numpy

from bench.results.stored import Pair, Stored
from bench.store.cell_folder import DamagedError, Floats
from bench.store.plan import CLEAN
from reports.rows import Example, Mask


def add_to(stored: Stored) -> None:
    originals: dict[int, Floats] = {}
    for cell in stored.plan.baseline.columns.get(CLEAN, []):
        folder = stored.store.cell(cell.key)
        with contextlib.suppress(DamagedError):
            if folder.spans() and (kept := folder.examples(folder.spans()[0])):
                originals = dict(zip(kept.indices.tolist(), kept.originals, strict=True))
    baselines = {planned.threat: (planned, row) for planned, row in stored.pairs if row.defense == row.baseline}
    for planned, row in stored.pairs:
        with contextlib.suppress(OSError, safetensors.SafetensorError, KeyError, TypeError):
            state = safetensors.numpy.load_file(stored.store.state_file(planned.state_key))
            row.spectrum = state["eigenvalues"], state["kept"]
        base = baselines.get(planned.threat, (planned, row))
        own = row.correct.get("worst")
        wanted = {"": ((planned, row), np.ones(row.n, bool))}
        if own is not None and (theirs := base[1].correct.get("worst")) is not None:
            wanted = {"won": (base, own & ~theirs), "lost": ((planned, row), theirs & ~own)} | wanted
        for outcome, (pair, images) in wanted.items():
            if images.any() and (outcome or not row.examples):
                with contextlib.suppress(DamagedError, StopIteration):
                    row.examples.append(next(_examples(stored, pair, images, originals))._replace(outcome=outcome))


def _examples(stored: Stored, pair: Pair, wanted: Mask, originals: dict[int, Floats]) -> Iterator[Example]:
    """From the first block alone."""
    planned, row = pair
    for cell in (
        cell
        for other, smaller in stored.sweep(planned)
        if smaller.radius <= row.radius
        for cell in other.attack_cells()
    ):
        folder = stored.store.cell(cell.key)
        for span in folder.covering(0, 1):
            if (block := folder.read(*span)) and (kept := folder.examples(span)):
                known = originals | dict(zip(kept.indices.tolist(), kept.originals, strict=False))
                answers = block.within(row.radius).predictions
                for index, delta in zip(kept.indices.tolist(), kept.deltas, strict=True):
                    if index < row.n and wanted[index] and index in known and answers[index] != block.labels[index]:
                        yield Example(
                            cell.title or cell.stage,
                            index,
                            int(block.labels[index]),
                            int(answers[index]),
                            known[index],
                            delta,
                        )
