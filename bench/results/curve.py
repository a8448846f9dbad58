"""`--curve`: accuracy against eps, from each image's smallest breaking radius."""

import numpy as np
from numpy.typing import NDArray

from bench.results.accuracy import smallest_radii
from bench.results.stored import Pair, Stored
from bench.store.cell_folder import ALONE
from reports import records
from reports.rows import CURVE, Figure

POINTS = 64
# The share of the images that only other attacks may break, before the curve is flagged.
MAX_MISSED = 0.02
NOTE = (
    "Median radius: the eps that breaks half of the images, where one that is wrong when clean counts as 0. "
    "A curve was not audited, unless a note says where."
)


def add_to(stored: Stored) -> None:
    for planned in {planned.sweep: planned for planned, _ in stored.pairs if CURVE in planned.columns}.values():
        sweep = stored.sweep(planned)
        cell = planned.columns[CURVE][0]
        block = stored.store.cell(cell.key).read_if_whole(*stored.span)
        if block and all("worst" in row.correct for _, row in sweep):
            _add_to(sweep, smallest_radii(stored, planned), block.values[ALONE])


def _add_to(sweep: list[Pair], radii: NDArray[np.float64], alone: NDArray[np.float64]) -> None:
    rows = [row for _, row in sweep]
    last = sweep[-1][1]
    grid = last.radius * np.arange(POINTS + 1) / POINTS
    median = float(np.sort(radii)[(len(radii) - 1) // 2])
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
        row.radii = radii
        row.details[CURVE] = curve
        row.figures["median_radius"] = Figure(
            "Median radius", ".3g", curve["median"], None, suffix, NOTE, remark if row is last else ""
        )
        if missed > max(1, MAX_MISSED * row.n):
            row.flags.append("loose-curve")
