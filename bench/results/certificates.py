"""What a defence's `certify` proves, held against what the attacks found."""

import numpy as np
from scipy import special

from bench.results.accuracy import smallest_radii
from bench.results.stored import Stored
from bench.store.cell_folder import Block
from bench.store.plan import CLEAN, RowPlan
from reports.rows import REFUSED, Figure, Row

NAME = "certified"
# How often a sound certificate may be called false.
FALSE_ALARMS = 1e-3
ROUNDING = 1e-4
NOTE = (
    "Certified: the images that are proven right at this eps, each at the confidence shown. "
    "The true robust accuracy lies between that and the worst case."
)


def add_to(stored: Stored) -> None:
    if not any(NAME in planned.other_cells for planned, _ in stored.pairs):
        return
    for planned, row in stored.pairs:
        row.figures = {NAME: Figure("Certified", ".2f", None)} | row.figures  # beside the worst case
        cell = planned.other_cells.get(NAME)
        if cell and (block := stored.block(planned, row, cell, NAME)) and CLEAN in row.predictions:
            _add_to(row, block, stored, planned)


def _add_to(row: Row, block: Block, stored: Stored, planned: RowPlan) -> None:
    alpha = float(str(block.findings["alpha"]))
    claimed = block.values[row.norm]
    found = smallest_radii(stored, planned)
    is_claimed = (block.predictions == block.labels) & (claimed > 0)
    clean = row.predictions[CLEAN]
    refuted = int(np.sum(is_claimed & (clean != REFUSED) & (found < (1 - ROUNDING) * claimed)))
    # The proof may err, and so may each answer of a defence that votes.
    chance = min(1, alpha * (1 + row.attacker.get("tries", 1)))
    if refuted and special.bdtrc(refuted - 1, int(is_claimed.sum()), chance) < FALSE_ALARMS:
        row.flags.append("false-certificate")
        row.failed[NAME] = (
            f"{refuted} of its {int(is_claimed.sum())} certified images were broken inside their radius, where its "
            f"certificate_alpha of {alpha:g} explains about {chance * is_claimed.sum():.1f}. The proof is wrong"
        )
        return
    row.certified = proven = is_claimed & (claimed >= row.radius) & (found > row.radius)
    level = f" at {100 * (1 - alpha):.10g}%" if alpha else ""
    row.figures[NAME] = Figure("Certified", ".2f", 100 * float(proven.mean()), proven, level, NOTE)
    row.details["certified_confidence"] = 1 - alpha
