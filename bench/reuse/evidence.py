"""Checks stored results against a model as it is now: each example's bounds, and each prediction in float32."""

from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from attacks.base import Threat
from bench.machine import devices
from bench.models.defended import Defended
from bench.models.judge import NO_PREDICTION, RANDOM_DRAWS, perturbed, predicted_classes, rounded_otherwise
from bench.store.cell_folder import DamagedError, Span
from bench.store.manifest import block_seed
from bench.store.plan import CLEAN, Cell, RowPlan
from bench.store.store import Store

# Other hardware rounds differently, so a logit this close to the top (as a share of their range) is a tie.
TIE = 1e-5


@dataclass
class Findings:
    checked: int = 0
    without_evidence: int = 0
    bounds_only: int = 0
    """A batch-dependent model's predictions can't be had again outside their batch."""
    problems: list[str] = field(default_factory=list)
    clean_checked: int = 0


def problems_in(store: Store, model: Defended, row: RowPlan, cell: Cell, n: int, findings: Findings) -> Iterator[str]:
    """What doesn't hold in a cell's blocks. Damaged blocks are passed over: `views.damage` names those."""
    for span in store.cell(cell.key).covering(0, n):
        try:
            if cell.attack == CLEAN:
                yield from _check_clean(store, model, cell, span, findings)
            else:
                yield from _check_examples(store, model, row, cell, span, findings)
        except DamagedError:
            continue


def repeats_exactly(store: Store, model: Defended, clean: Cell, n: int) -> bool:
    """Whether judging the clean images again, in the same batches and with the same draws, gives the same."""
    folder = store.cell(clean.key)
    for span in folder.covering(0, n):
        if block := folder.read_if_whole(*span):
            with devices.seeded(block_seed(model.runtime.seed, span[0])):
                predictions = model.judge.predict(*model.subject.batch(slice(*span)))
            if not np.array_equal(predictions.cpu().numpy(), block.predictions):
                return False
    return True


def _check_clean(store: Store, model: Defended, cell: Cell, span: Span, findings: Findings) -> Iterator[str]:
    block = store.cell(cell.key).read(*span)
    if block is None or model.traits.randomized or model.traits.batch_dependent:
        return
    images, _ = model.subject.batch(slice(*span))
    holds = _gives(model, images, torch.from_numpy(block.predictions).to(images.device)).cpu().numpy()
    findings.clean_checked += len(holds)
    for index in np.arange(*span)[~holds]:
        yield f"image {index} doesn't get the prediction that was recorded"


def _check_examples(
    store: Store, model: Defended, row: RowPlan, cell: Cell, span: Span, findings: Findings
) -> Iterator[str]:
    folder = store.cell(cell.key)
    block, examples, before = folder.read(*span), folder.examples(span), store.cell(cell.after or "").read(*span)
    if block is None or before is None:
        return
    claimed = span[0] + np.flatnonzero((before.predictions == before.labels) & (block.predictions != block.labels))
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
    inside = Threat(row.threat.norm, row.threat.radius).admits(points, images).cpu().numpy()
    for index in claimed[~inside]:
        yield f"image {index} is outside [0, 1] or the eps ball"
    findings.checked += len(claimed)
    if model.traits.batch_dependent:
        findings.bounds_only += len(claimed)
        return
    recorded = torch.from_numpy(block.predictions[claimed - span[0]]).to(images.device)
    for index in claimed[~_gives(model, points, recorded).cpu().numpy()]:
        yield f"image {index} doesn't get the prediction that was recorded"


def _gives(model: Defended, points: Tensor, recorded: Tensor) -> Tensor:
    """A randomised model must give the recorded class in one of many draws; any other, under one of many roundings.

    A defence that takes signs turns a difference in rounding into a jump.
    """
    holds = torch.zeros_like(recorded, dtype=torch.bool)
    for attempt in range(10 * RANDOM_DRAWS):
        rows = (~holds).nonzero()[:, 0]
        # Many misses are no matter of rounding, and trying each again would take long.
        if len(rows) and (attempt < 3 or model.traits.randomized or len(rows) <= max(10, len(points) // 4)):
            logits = model.judge.model(rounded_otherwise(points[rows]) if attempt else points[rows])
            shortfall = logits.amax(1) - logits.gather(1, recorded[rows, None].clamp(min=0))[:, 0]
            tied = (shortfall <= TIE * (logits.amax(1) - logits.amin(1))) & (recorded[rows] != NO_PREDICTION)
            holds[rows] = tied | (predicted_classes(logits) == recorded[rows])
    return holds
