"""Checks stored results against the images and against each other. No model runs for that."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import torch

from attacks.base import Threat
from bench.data.split import Split
from bench.evaluation.judge import choosing_draws, perturbed
from bench.export.verification.outcome import Verification
from bench.store.cell_folder import RADIUS, Block, DamagedError, Examples, Span
from bench.store.manifest import ModelFacts
from bench.store.plan import Cell, RowPlan
from bench.store.store import Store
from reports.constants import Mask


@dataclass(frozen=True)
class RecordChecker:
    """Checks the cells of one `row` on the `test` images, and counts what it has checked in `outcome`."""

    store: Store
    facts: ModelFacts
    test: Split
    row: RowPlan
    outcome: Verification

    def problems_in(self, cell: Cell) -> Iterator[str]:
        """Yields a sentence for each fault in a cell. Damaged files are left to `bench.store.damage`."""
        if cell.after and cell.after not in {other.key for other in self.row.all_cells()}:
            yield "it goes on from results that aren't this row's"
        for span in self.store.cell(cell.key).covering(0, self.facts.n):
            with suppress(DamagedError):
                yield from self._in_block(cell, span)

    def _in_block(self, cell: Cell, span: Span) -> Iterator[str]:
        """Yields the faults in one stored file of a cell."""
        start, stop = span
        folder = self.store.cell(cell.key)
        block = folder.read(start, stop)
        assert block is not None
        if stop > len(self.test) or len(block.labels) != stop - start:
            yield f"its results for images {start} to {stop - 1} don't match the images that there are"
            return
        yield from self._about(start, block.labels != self.test.labels[start:stop].numpy(), "has another label")
        self.outcome.checked["stored labels, against those of the images"] += stop - start
        examples = folder.examples(span)
        if examples and len(examples.originals) and not self._are_the_images(examples):
            yield "the clean images that it keeps for the report aren't the test images"
        if self.row.key.draws and block.votes:
            # A merit is minus the number of right draws, but for a fraction.
            is_usually_right = -2 * block.votes.merits.round() > choosing_draws(self.row.traits)
            differs = is_usually_right != (block.predictions == block.labels)
            yield from self._about(start, differs, "has a usual answer that its draws don't give")
        if cell.after or cell.up_to:
            yield from self._in_attack(cell, span, block, examples)

    def _are_the_images(self, examples: Examples, tolerance: float = 2 / 255) -> bool:
        """Whether the clean images beside some examples are the test images, up to what JPEG decoders differ by."""
        images = self.test.images(torch.from_numpy(examples.indices[: len(examples.originals)])).numpy()
        return images.shape == examples.originals.shape and np.allclose(images, examples.originals, atol=tolerance)

    def _in_attack(self, cell: Cell, span: Span, block: Block, examples: Examples | None) -> Iterator[str]:
        """Yields the faults in an attack's results: each change since the stage before needs an example within eps."""
        start, stop = span
        # A curve's search follows no stage, and marks an image that is wrong when clean by the radius 0.
        before = self.store.cell(cell.after or self.row.clean_cell.key).read(start, stop)
        if before is None:
            return
        is_changed = block.predictions != before.predictions
        if self.row.key.draws and block.votes and before.votes:
            # For an expected accuracy, a stage keeps each point that does more harm than the image's best so far.
            has_example = block.votes.merits > before.votes.merits
            is_changed |= (block.votes.right != before.votes.right) | (block.votes.merits != before.votes.merits)
        else:
            has_example = (before.predictions == before.labels) & (block.predictions != block.labels)
        yield from self._about(
            start, is_changed & ~has_example, "has another answer than before, and no example for it"
        )
        if RADIUS in block.values:
            radii = block.values[RADIUS]
            expected = np.nan if cell.after else np.where(before.predictions == before.labels, np.inf, 0)
            is_unfounded = ~has_example & ~np.isclose(radii, expected, equal_nan=True)
            yield from self._about(start, is_unfounded, "has a radius, and no example for it")
        if examples is None:
            self.outcome.without_evidence += int(has_example.sum())
        elif not np.array_equal(start + np.flatnonzero(has_example), examples.indices):
            yield f"the examples kept for images {start} to {stop - 1} are not those of the images marked broken"
        elif len(examples.indices):
            yield from self._in_examples(cell, start, block, examples)

    def _in_examples(self, cell: Cell, start: int, block: Block, examples: Examples) -> Iterator[str]:
        """Yields each example that lies outside the threat model, or at another distance than was stored for it."""
        images = self.test.images(torch.from_numpy(examples.indices))
        points = perturbed(images, torch.from_numpy(examples.deltas))
        # A curve's search serves every eps up to the largest, so its examples may exceed this row's.
        threat = Threat(self.row.threat.norm, cell.up_to or self.row.threat.radius)
        positions = examples.indices - start
        is_outside = np.zeros(len(block.labels), bool)
        is_outside[positions] = ~threat.admits(points, images).numpy()
        yield from self._about(start, is_outside, "is outside [0, 1] or the eps ball")
        if RADIUS in block.values:
            distances = threat.distance(points, images).numpy()
            is_elsewhere = np.zeros_like(is_outside)
            slack = 2 * threat.geometry.slack(threat.eps)
            is_elsewhere[positions] = ~np.isclose(block.values[RADIUS][positions], distances, rtol=1e-4, atol=slack)
            yield from self._about(
                start, is_elsewhere & ~is_outside, "has an example at another distance than its radius"
            )
        self.outcome.examples += len(positions)
        self.outcome.checked["examples, for lying within eps, at the distance that tables and curves use"] += len(
            images
        )

    def _about(self, start: int, is_faulty: Mask, complaint: str) -> list[str]:
        """A sentence for each faulty image of a block that begins at `start`, named by its index in the user's data."""
        positions = (start + np.flatnonzero(is_faulty)).tolist()
        return [f"image {self.facts.index_in_data(position)} {complaint}" for position in positions]
