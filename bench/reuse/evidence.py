"""Checks stored results against a model as it is now: each example's bounds, and each prediction in float32."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from attacks.base import Threat
from bench.machine import devices
from bench.measuring import kinds
from bench.measuring.judge import Judge, perturbed
from bench.models.defended import Defended
from bench.store.cell_folder import RADIUS, DamagedError, Ints, Span
from bench.store.manifest import block_seed
from bench.store.plan import CLEAN, Cell, RowPlan
from bench.store.store import Store


@dataclass
class Findings:
    checked: int = 0
    without_evidence: int = 0
    bounds_only: int = 0
    """Those of a batch-dependent model that weren't judged `replayable`."""
    problems: list[str] = field(default_factory=list)
    clean_checked: int = 0


def problems_in(store: Store, model: Defended, row: RowPlan, cell: Cell, n: int, findings: Findings) -> Iterator[str]:
    """What doesn't hold in a cell's blocks. Damaged blocks are passed over: `views.damage` names those."""
    can_replay = not model.traits.batch_dependent or bool(row.conditions and row.conditions.replayable)
    judge = Judge.of(model) if can_replay else None
    for span in store.cell(cell.key).covering(0, n):
        with suppress(DamagedError):
            if cell in row.further.values():
                yield from kinds.named(cell.kind).replay(model, store.cell(cell.key), span)
            elif cell.after or cell.up_to:
                yield from _check_examples(store, model, judge, row, cell, span, findings)
            elif (
                cell.attack == CLEAN
                and judge
                and not model.traits.randomized
                and (block := store.cell(cell.key).read(*span))
            ):
                findings.clean_checked += len(block.labels)
                yield from _replay(judge, model.subject.batch(slice(*span))[0], block.predictions, np.arange(*span))


def repeats_exactly(store: Store, model: Defended, clean: Cell, n: int) -> bool:
    """Whether predicting the clean images again, as one block and under its seed, gives the same."""
    folder, judge = store.cell(clean.key), Judge(model.deployed(), model.draws)
    for span in folder.covering(0, n):
        if block := folder.read_if_whole(*span):
            with devices.seeded(block_seed(model.runtime.seed, span[0])):
                predictions = judge.predict(*model.subject.batch(slice(*span)))
            if not np.array_equal(predictions.cpu().numpy(), block.predictions):
                return False
    return True


def _replay(judge: Judge, points: Tensor, recorded: Ints, indices: Ints) -> Iterator[str]:
    holds = judge.confirms(points, torch.from_numpy(recorded).to(points.device), torch.from_numpy(indices))
    for index in indices[~holds.cpu().numpy()]:
        yield f"image {index} doesn't get the prediction that was recorded"


def _check_examples(
    store: Store, model: Defended, judge: Judge | None, row: RowPlan, cell: Cell, span: Span, findings: Findings
) -> Iterator[str]:
    folder = store.cell(cell.key)
    block, examples = folder.read(*span), folder.examples(span)
    before = store.cell(cell.after).read(*span) if cell.after else block
    if block is None or before is None:
        return
    radii = block.values.get(RADIUS, np.full(len(block.labels), row.threat.radius))
    was_right = before.predictions == before.labels if cell.after else radii > 0
    claimed = span[0] + np.flatnonzero(was_right & (block.predictions != block.labels))
    if examples is None:
        findings.without_evidence += len(claimed)
        return
    if not np.array_equal(claimed, examples.indices):
        yield f"the examples kept for images {span[0]} to {span[1] - 1} are not those of the images marked broken"
        return
    if not len(claimed):
        return
    images, _ = model.subject.batch(torch.from_numpy(claimed))
    points = perturbed(images, torch.from_numpy(examples.deltas).to(images.device))
    threat = Threat(row.threat.norm, cell.up_to or row.threat.radius)
    excess = threat.distance(points, images).cpu().numpy() - radii[claimed - span[0]]
    inside = threat.admits(points, images).cpu().numpy() & (excess <= threat.geometry.slack(threat.eps))
    for index in claimed[~inside]:
        yield f"image {index} is outside [0, 1] or the eps ball"
    findings.checked += len(claimed)
    if judge is None:
        findings.bounds_only += len(claimed)
    else:
        yield from _replay(judge, points, block.predictions[claimed - span[0]], claimed)
