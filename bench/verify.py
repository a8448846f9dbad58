"""Checks the stored evidence again: each example's bounds, and its prediction in float32."""

from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from attacks.base import Threat
from bench import devices
from bench.blocks import DamagedError, Span
from bench.cells import CLEAN
from bench.defended import Defended
from bench.jobs import load_defended
from bench.judge import NO_PREDICTION, RANDOM_DRAWS, perturbed, predicted_classes
from bench.plan import Cell, Manifest, RowPlan
from bench.session import Session

# Other hardware rounds differently, so a logit this close to the top (as a share of their range) is a tie.
TIE = 1e-5


@dataclass
class Findings:
    checked: int = 0
    without_evidence: int = 0
    bounds_only: int = 0
    """A batch-dependent model's predictions can't be had again outside their batch."""
    problems: list[str] = field(default_factory=list)


def verify(session: Session, manifest: Manifest) -> Findings:
    findings, seen = Findings(), set()
    with devices.arithmetic(), devices.seeded(manifest.experiment.seed):
        for model, plan in enumerate(session.store.plans(manifest)):
            for row in (row for row in (plan.rows if plan else []) if row.columns):
                assert plan is not None
                where = f"{manifest.experiment.models[model].label} / {manifest.experiment.defenses[row.defense].label}"
                try:
                    defended = load_defended(session, manifest, model, plan, row)
                except DamagedError as error:
                    findings.problems.append(f"{where}: {error}")
                    continue
                for cell in row.cells():
                    if cell is not row.hints and cell.key not in seen:
                        seen.add(cell.key)
                        for span in session.store.cell(cell.key).covering(0, manifest.models[model].n):
                            problems = _check(session, defended, row, cell, span, findings)
                            findings.problems += [
                                f"{where} / {cell.stage} at {row.threat.eps}: {text}" for text in problems
                            ]
    return findings


def _check(
    session: Session, model: Defended, row: RowPlan, cell: Cell, span: Span, findings: Findings
) -> Iterator[str]:
    folder = session.store.cell(cell.key)
    try:
        block, examples = folder.read(*span), folder.examples(span)
        before = None if cell.attack == CLEAN else session.store.cell(cell.after or "").read(*span)
    except DamagedError as error:
        yield str(error)
        return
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
    yield from (f"image {index} is outside [0, 1] or the eps ball" for index in claimed[~inside])
    findings.checked += len(claimed)
    if "batch-dependent" in row.traits.flags:
        findings.bounds_only += len(claimed)
        return
    recorded = torch.from_numpy(block.predictions[claimed - span[0]]).to(images.device)
    holds = _gives(model, points, recorded).cpu().numpy()
    yield from (f"image {index} doesn't get the prediction that was recorded" for index in claimed[~holds])


def _gives(model: Defended, points: Tensor, recorded: Tensor) -> Tensor:
    """A randomised model must give the recorded mistake in at least one of many draws."""
    holds = torch.zeros_like(recorded, dtype=torch.bool)
    for _ in range(10 * RANDOM_DRAWS if model.traits.randomized else 1):
        rows = (~holds).nonzero()[:, 0]
        if len(rows):
            logits = model.judge.model(points[rows])
            shortfall = logits.amax(1) - logits.gather(1, recorded[rows, None].clamp(min=0))[:, 0]
            tied = (shortfall <= TIE * (logits.amax(1) - logits.amin(1))) & (recorded[rows] != NO_PREDICTION)
            holds[rows] = tied | (predicted_classes(logits) == recorded[rows])
    return holds
