from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from bench.experiment import registry
from bench.experiment.identity.keys import key_of
from bench.measuring.accuracy.reading import smallest_radii
from bench.measuring.kind import Kind, Pair, Planning, Stored, Task
from bench.store.cell_folder import Block, Examples
from bench.store.plan import Cell, RowPlan
from reports import records
from reports.rows import CURVE, Figure

if TYPE_CHECKING:
    from numpy.typing import NDArray

VERSION = 1
POINTS = 64
# A guess, for an image that is right when clean.
STEPS = 200
# The share of the images that only other attacks may break, before the curve is flagged.
MAX_MISSED = 0.02
ALONE = "alone"
"""In a block's `values`: the radius before the examples of the row's other attacks were tried."""
NOTE = (
    "Median radius: the eps that breaks half of the images, where one that is wrong when clean counts as 0. "
    "A curve was not audited, unless a note says where."
)


class Curve(Kind):
    """Its search is also a column of each row, so the worst case counts what it finds."""

    name = CURVE

    def add_cells(self, planning: Planning) -> None:
        rows = [row for row in planning.plan.rows if row.columns and planning.manifest.experiment.curve]
        guides: dict[str, Cell] = {}
        for rows_of_sweep in (
            [row for row in rows if row.sweep == sweep] for sweep in dict.fromkeys(row.sweep for row in rows)
        ):
            if (last := rows_of_sweep[-1]).threat.radius:
                cell = _cell(planning, rows_of_sweep, guides.get(last.threat.norm))
                if last.is_baseline:
                    guides[last.threat.norm] = cell
                for row in rows_of_sweep:
                    row.columns[CURVE] = [cell]

    def prepare(self, planning: Planning) -> None:
        for row in planning.plan.rows:
            if CURVE in row.columns and row.pace:
                row.columns[CURVE][0].expected_seconds = STEPS * row.pace.correct * row.pace.gradient.per_image

    def run(self, task: Task) -> tuple[Block, Examples | None]:
        from bench.measuring.curve import shortening

        return shortening.run(task)

    def read(self, stored: Stored) -> None:
        for planned in {planned.sweep: planned for planned, _ in stored.pairs if CURVE in planned.columns}.values():
            sweep, cell = stored.sweep(planned), planned.columns[CURVE][0]
            block = stored.store.cell(cell.key).read_if_whole(*stored.span)
            if block and all("worst" in row.correct for _, row in sweep):
                _add_to(sweep, smallest_radii(stored, planned), block.values[ALONE])


def _cell(planning: Planning, sweep: list[RowPlan], guide: Cell | None) -> Cell:
    """The undefended model's rests on no other cell, so that any job can run it."""
    stage, last = planning.plugins.first_stage(registry.CURVE), sweep[-1]
    assert last.conditions is not None
    needs = [cell.key for row in sweep for cell in row.attack_cells()] if guide else []
    key = last.conditions.attack_key(
        last.defended, key_of(stage.identity, VERSION, needs), None, guide.key if guide else None
    )
    return Cell(
        key=key,
        attack=stage.source,
        stage=stage.name,
        approach=stage.declared.approach,
        kind=CURVE,
        dear=True,
        up_to=last.threat.radius,
        needs=needs,
        guide=guide,
    )


def _add_to(sweep: list[Pair], radii: NDArray[np.float64], alone: NDArray[np.float64]) -> None:
    rows, last = [row for _, row in sweep], sweep[-1][1]
    grid, median = last.radius * np.arange(POINTS + 1) / POINTS, float(np.sort(radii)[(len(radii) - 1) // 2])
    audited = {
        row.eps: [int(np.sum(row.correct["worst"] & ~row.unaudited)), int(row.correct["worst"].sum())]
        for row in rows
        if row.audit and row.audit.attacked.any()
    }
    curve = records.Curve(
        median=median if np.isfinite(median) else None,
        area=float(radii.clip(max=last.radius).mean()),
        up_to=last.eps,
        eps=grid.tolist(),
        correct=(radii > grid[:, None]).sum(1).tolist(),
        audited=audited,
    )
    places = [f"at {eps} ({count} of the {kept} images kept)" for eps, (count, kept) in audited.items()]
    remark = f"the curve up to there was audited only {' and '.join(places)}." if places else ""
    missed = max(int(np.sum((radii <= row.radius) & (alone > 1.01 * row.radius))) for row in rows)
    suffix = "" if curve["median"] is not None else f"> {last.eps}"
    for row in rows:
        row.radii, row.details[CURVE] = radii, curve
        row.figures["median_radius"] = Figure(
            "Median radius", ".3g", curve["median"], None, suffix, NOTE, remark if row is last else ""
        )
        if missed > max(1, MAX_MISSED * row.n):
            row.flags.append("loose-curve")
