"""Replays stored predictions on a model as it is now, in float32."""

from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from bench.evaluation import expectation
from bench.evaluation.judge import Judge, perturbed
from bench.evaluation.poisoning import batches as poisoning
from bench.machine import devices
from bench.models.defended import DefendedModel
from bench.store.cell_folder import Block, DamagedError, Ints
from bench.store.plan import CLEAN, Cell, RowPlan
from bench.store.store import Store
from reports.constants import REFUSED, Mask


def gives_stored_predictions(store: Store, model: DefendedModel, rows: Iterable[RowPlan], n: int) -> bool:
    """Whether a defended `model` still gives the predictions that earlier runs stored, so they may be reused.

    `rows` are those runs' plans for it, one for each eps. The first `n` images are replayed, with their adversarial
    examples.
    """
    replayed: set[str] = set()
    for row in rows:
        is_of_this_seed = row.key.seed == model.runtime.seed
        if row.traits.randomized and (row.superseded or not is_of_this_seed):
            continue
        # A fresh copy of the model, as the earlier run called it.
        runtime = replace(model.runtime, batch_size=row.key.batch_size or model.runtime.batch_size, tries=row.key.tries)
        as_planned = replace(model.with_own_network(), runtime=runtime, traits=row.traits)
        # This seed shares only the clean predictions with another. Under `--tries`, an example may be mere luck.
        attack_cells = row.attack_cells() if is_of_this_seed and not row.key.tries else []
        for cell in [row.clean_cell, *attack_cells]:
            if cell.key not in replayed:  # a cell is one stage's stored results, and several runs may share it
                replayed.add(cell.key)
                with devices.seeded(0):
                    if any(problems_in(store, as_planned, row, cell, n, Counter(), quick=True)):
                        return False
    return True


def can_replay(row: RowPlan) -> bool:
    """Whether a row's predictions can be repeated, which they can't if they depend on a batch that wasn't kept."""
    return row.key.judged_in_place or not row.traits.batch_dependent


def problems_in(
    store: Store,
    model: DefendedModel,
    row: RowPlan,
    cell: Cell,
    n: int,
    checked: Counter[str],
    poison: int | None = None,
    quick: bool = False,
) -> Iterator[str]:
    """Replays one cell's predictions on `model`, and yields a sentence for each that fails.

    This serves `verify`, and the check before cached results are reused. Damaged files are passed over.

    Args:
        store: The results folder.
        model: The defended model as it is now.
        row: The plan for that model at one eps, which `cell` belongs to.
        cell: The clean predictions, an attack's stage, or the poisoned batches.
        n: Only the files that hold some of the first n images are replayed.
        checked: Counts what was replayed, by its kind.
        poison: The value of `--poison`.
        quick: Whether to spend about one pass on each point, where a full replay takes many draws or a whole batch.
    """
    if not can_replay(row):
        return
    checker = _Checker(model, Judge.of(model), row, quick)
    # A random defence's usual answers, where it has no expected accuracy, can't be repeated on clean images.
    has_clean_answers = not row.traits.randomized or row.key.draws or row.key.tries
    folder = store.cell(cell.key)
    for start, stop in folder.covering(0, n):
        with suppress(DamagedError):
            block = folder.read(start, stop)
            assert block is not None
            if cell.attack == CLEAN and has_clean_answers:
                images, _ = model.model_and_data.batch(slice(start, stop))
                # Under `--tries` a clean image's mistake may be one in a thousand, and needn't come again.
                positions = np.flatnonzero((block.predictions == block.labels) | (row.key.tries is None))
                yield from checker.problems(images[positions], block, positions, start, attacked=False)
                checked["clean predictions, made again"] += len(positions)
            elif cell.attack != CLEAN and (examples := folder.examples((start, stop))) and len(examples.indices):
                if cell.kind == "poisoned":
                    yield from poisoning.replay(model, block, examples, (start, stop), poison or 0)
                    checked["predictions in poisoned batches, made again"] += stop - start
                    continue
                images, _ = model.model_and_data.batch(torch.from_numpy(examples.indices))
                points = perturbed(images, torch.from_numpy(examples.deltas).to(images.device))
                yield from checker.problems(points, block, examples.indices - start, start, attacked=True)
                checked["examples, for getting the recorded prediction"] += len(points)


@dataclass(frozen=True)
class _Checker:
    """Classifies stored points of one `row` again, with the `judge` of the `model` as it is now."""

    model: DefendedModel
    judge: Judge
    row: RowPlan
    quick: bool

    def problems(
        self, points: Tensor, block: Block, positions: Ints, start: int, attacked: bool, *, few: int = 4
    ) -> Iterator[str]:
        """Yields a complaint for each point that doesn't get the answers that were stored for it.

        The `verify` command prints these, and any one keeps cached results from being reused.

        Args:
            points: Clean images, or adversarial examples.
            block: The stored results.
            positions: Each point's place in `block`.
            start: The test set's index of the block's first image. Indices fix a point's draws and neighbours.
            attacked: Whether the points are an attack's, so that to refuse one is a right answer.
            few: How many points a `quick` replay gives a batch of their own, or all the draws.
        """
        if self.quick and attacked and self.row.traits.depends_on_others:
            points, positions = points[:few], positions[:few]
        if self.quick and self.row.key.draws and len(positions):
            suspects = self._against_every_draw(points, block, positions, start, attacked)[:few]
            points, positions = points[suspects], positions[suspects]
        if not len(positions):
            return
        indices = torch.from_numpy(start + positions)
        recorded = torch.from_numpy(block.predictions[positions]).to(points.device)
        if self.row.key.draws and block.votes:
            is_refuted = self._has_other_counts(points, block, positions, indices, attacked)
            yield from _about(self.model, start + positions[is_refuted], "isn't right as often as was recorded")
            # What is left to check of the usual answer is which mistake it is.
            rows = np.flatnonzero((block.predictions != block.labels)[positions] & ~is_refuted & (not self.quick))
        else:
            rows = np.arange(len(positions))
        holds = self.judge.confirms(points[rows], recorded[rows], indices[rows]).cpu().numpy()
        yield from _about(self.model, start + positions[rows][~holds], "doesn't get the prediction that was recorded")

    def _has_other_counts(self, points: Tensor, block: Block, positions: Ints, indices: Tensor, attacked: bool) -> Mask:
        """Which points a random defence gets right, or refuses, in another number of its draws than was stored.

        The arguments are those of `problems`.
        """
        assert block.votes is not None
        judge = self.judge
        labels = torch.from_numpy(block.labels[positions]).to(points.device)
        draws = judge.logits_of_draws(points, indices)
        _, right = judge.tally(draws, labels, attacked)
        is_refuted = expectation.disagreements(block.votes.right[positions], right.cpu().numpy(), judge.draws)
        if self.quick:
            return is_refuted
        # The choosing draws decide which of an image's points stands for it in the worst case.
        merits = expectation.try_out(judge, points, labels, indices, attacked).merits.cpu().numpy()
        chosen_by = [-each.round().astype(np.int64) for each in (block.votes.merits[positions], merits)]
        is_refuted |= expectation.disagreements(chosen_by[0], chosen_by[1], judge.choosing_draws)
        if "refused" in block.values:
            refusals = torch.stack([judge.model.criterion.predictions(logits) == REFUSED for logits in draws]).sum(0)
            stored = (judge.draws * block.values["refused"][positions]).round().astype(np.int64)
            is_refuted |= expectation.disagreements(stored, refusals.cpu().numpy(), judge.draws)
        return is_refuted

    def _against_every_draw(self, points: Tensor, block: Block, positions: Ints, start: int, attacked: bool) -> Ints:
        """Which points get an answer in one draw of a random defence that they got in none of the stored draws.

        The arguments are those of `problems`.
        """
        assert block.votes is not None
        labels = torch.from_numpy(block.labels[positions]).to(points.device)
        logits = self.judge.logits(points, torch.from_numpy(start + positions))
        _, is_right = self.judge.tally([logits], labels, attacked)
        return np.flatnonzero(block.votes.right[positions] == np.where(is_right.cpu().numpy(), 0, self.judge.draws))


def _about(model: DefendedModel, indices: Ints, complaint: str) -> list[str]:
    """A sentence with the `complaint` for each of the test images `indices`, named by its index in the user's data."""
    return [f"image {index} {complaint}" for index in model.model_and_data.indices_in_data(torch.from_numpy(indices))]
