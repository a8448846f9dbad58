"""Replays stored results on a model as it is now: each example's bounds, and each prediction in float32."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from torch import Tensor

from attacks.base import Threat
from bench.evaluation.judge import Judge, perturbed
from bench.evaluation.poisoning import batches as poisoning
from bench.machine import devices
from bench.models.defended import DefendedModel
from bench.store.cell_folder import RADIUS, DamagedError, Ints, Span
from bench.store.plan import CLEAN, Cell, RowPlan
from bench.store.store import Store


@dataclass
class Tally:
    """What a replay has covered, in adversarial examples, and what it has found wrong."""

    checked: int = 0
    without_evidence: int = 0
    """The broken images whose examples weren't kept."""
    bounds_only: int = 0
    """The checked examples whose predictions can't be repeated, as they depended on a batch that wasn't kept."""
    problems: list[str] = field(default_factory=list)


def gives_stored_predictions(store: Store, model: DefendedModel, rows: Iterable[RowPlan]) -> bool:
    """Whether a defended `model` still gives the predictions that earlier runs stored, so they may be reused.

    `rows` are those runs' plans for it, one for each eps. Only the first images are replayed, with their adversarial
    examples. Results that depend on chance or on other images are skipped.
    """
    # As many images as are attacked and stored together. A slow defence has a lower limit, `images_per_task`.
    n = model.model_and_data.span_size(model.runtime)
    n = min(n, model.traits.effort.images_per_task or n)
    replayed: set[str] = set()
    for row in rows:
        if row.traits.randomized or row.traits.depends_on_others:
            continue
        # A fresh copy of the model, with what the earlier run found out about it, such as that it is slow.
        as_planned = replace(model.with_own_network(), traits=row.traits)
        for cell in [row.clean_cell, *row.attack_cells()]:
            if cell.key not in replayed:  # a cell is one stage's stored results, and several runs may share it
                replayed.add(cell.key)
                with devices.seeded(0):
                    if any(problems_in(store, as_planned, row, cell, n, Tally())):
                        return False
    return True


def problems_in(store: Store, model: DefendedModel, row: RowPlan, cell: Cell, n: int, tally: Tally) -> Iterator[str]:
    """Replays one attack stage's stored results (a `cell`) on `model`, and yields a sentence for each that fails.

    This serves the `verify` command, and the check before cached results are reused. Clean predictions and poisoned
    batches are replayed too. Damaged files are passed over: `bench.store.damage` names those.

    Args:
        store: The results folder.
        model: The defended model as it is now.
        row: The plan for that model at one eps, which `cell` belongs to.
        cell: Names the stored results to replay.
        n: Only the files that hold some of the first n images are replayed.
        tally: Gets the numbers of examples that were and weren't checked.
    """
    # A batch-dependent defence's predictions can be repeated only if each example was classified in its clean image's
    # place in a fixed batch (`judged_in_place`).
    can_replay = row.key.judged_in_place or not model.traits.batch_dependent
    judge = Judge.of(model) if can_replay else None  # it classifies the examples; without it only bounds are checked
    folder = store.cell(cell.key)
    for span in folder.covering(0, n):
        with suppress(DamagedError):
            if cell.kind == "poisoned":
                yield from poisoning.replay(model, folder, span)
            elif cell.after or cell.up_to:
                # Adversarial examples: from an attack on the images left robust `after` another stage, or from the
                # search for each image's smallest perturbation `up_to` some eps.
                yield from _check_examples(store, model, judge, row, cell, span, tally)
            elif cell.attack == CLEAN and judge and not model.traits.randomized and (block := folder.read(*span)):
                # Clean predictions, except a random defence's, which are a vote over noise.
                images, _ = model.model_and_data.batch(slice(*span))
                yield from _check_predictions(judge, images, block.predictions, np.arange(*span))


def _check_predictions(judge: Judge, points: Tensor, recorded: Ints, indices: Ints) -> Iterator[str]:
    """Classifies stored clean or adversarial images again, and yields a complaint for each whose class has changed.

    The `verify` command prints these, and any one keeps cached results from being reused. `judge` runs the model. It
    needs the images' `indices` in the test set to give a random or batch-dependent defence the same noise and
    neighbours as when the classes were `recorded`.
    """
    holds = judge.confirms(points, torch.from_numpy(recorded).to(points.device), torch.from_numpy(indices))
    for index in indices[~holds.cpu().numpy()]:
        yield f"image {index} doesn't get the prediction that was recorded"


def _check_examples(
    store: Store, model: DefendedModel, judge: Judge | None, row: RowPlan, cell: Cell, span: Span, tally: Tally
) -> Iterator[str]:
    """Verifies one attack stage's stored results (`cell`) on a range of test images, and yields a sentence per fault.

    Each image that the stage claims to have broken needs a stored example that is within eps and fools `model`. Without
    a `judge` to classify them, only the bounds are checked. `tally` counts the examples that were and weren't checked.
    """
    folder = store.cell(cell.key)
    block = folder.read(*span)
    examples = folder.examples(span)
    # An image counts as broken by this stage if it was still right after the stage before, `cell.after`. Only the
    # search for each image's smallest perturbation has none, and `before` then goes unused.
    before = store.cell(cell.after).read(*span) if cell.after else block
    if block is None or before is None:
        return
    # The length at which each image is said to break. Results that hold none claim only eps.
    radii = block.values.get(RADIUS, np.full(len(block.labels), row.threat.radius))
    # That search marks an image that is wrong when clean by radius 0.
    was_correct = before.predictions == before.labels if cell.after else radii > 0
    positions = np.flatnonzero(was_correct & (block.predictions != block.labels))
    start, stop = span
    indices = start + positions
    if examples is None:  # they weren't kept, as under --no-evidence
        tally.without_evidence += len(indices)
        return
    if not np.array_equal(indices, examples.indices):
        yield f"the examples kept for images {start} to {stop - 1} are not those of the images marked broken"
        return
    if not len(indices):
        return
    images, _ = model.model_and_data.batch(torch.from_numpy(indices))
    points = perturbed(images, torch.from_numpy(examples.deltas).to(images.device))
    # That search serves every eps `up_to` the largest, so its examples may exceed this row's.
    threat = Threat(row.threat.norm, cell.up_to or row.threat.radius)
    # An example must also be no longer than the radius that was stored for it, but for rounding (`slack`).
    beyond_stored_radius = threat.distance(points, images).cpu().numpy() - radii[positions]
    is_within_stored_radius = beyond_stored_radius <= threat.geometry.slack(threat.eps)
    is_inside = threat.admits(points, images).cpu().numpy() & is_within_stored_radius
    for index in indices[~is_inside]:
        yield f"image {index} is outside [0, 1] or the eps ball"
    tally.checked += len(indices)
    if judge is None:
        tally.bounds_only += len(indices)
    else:
        yield from _check_predictions(judge, points, block.predictions[positions], indices)
