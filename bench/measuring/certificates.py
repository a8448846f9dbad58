"""What a defence's `certify` proves, held against what the attacks found."""

import math

import numpy as np
from scipy import special

from bench.experiment.identity.keys import key_of
from bench.measuring.accuracy.reading import smallest_radii
from bench.measuring.kind import Kind, Planning, Stored, Task
from bench.store.cell_folder import Block
from bench.store.plan import CLEAN, Cell, RowPlan
from reports.rows import REFUSED, Figure, Row

VERSION = 1
EXPONENTS = {"Linf": math.inf, "L2": 2, "L1": 1}
# How often a sound certificate may be called false.
FALSE_ALARMS = 1e-3
ROUNDING = 1e-4
# A guess, in predictions.
COST = 100
NOTE = (
    "Certified: the images that are proven right at this eps, each at the confidence shown. "
    "The true robust accuracy lies between that and the worst case."
)


class Certificates(Kind):
    name = "certified"

    def add_cells(self, planning: Planning) -> None:
        for row in planning.plan.rows:
            if row.columns and row.conditions and planning.plugins.defenses[row.defense].declared.certify:
                key = key_of(self.name, VERSION, row.columns[CLEAN][0].key, row.conditions.seed)
                row.further[self.name] = Cell(key=key, attack=self.name, stage=self.name, kind=self.name, dear=True)

    def prepare(self, planning: Planning) -> None:
        for row in planning.plan.rows:
            if (cell := row.further.get(self.name)) and row.pace:
                cell.expected_seconds = COST * row.pace.query.per_image

    def run(self, task: Task) -> tuple[Block, None]:
        images, labels, _ = task.clean()
        parts = [task.model.certify(batch) for batch in images.split(task.model.batch_size)]
        classes, radii = (
            np.concatenate([each.cpu().numpy() for each in column]) for column in zip(*parts, strict=True)
        )
        declared, pixels = task.model.declared, images[0].numel()
        # In each norm, the largest ball that fits inside the certified one.
        powers = {norm: max(0, 1 / EXPONENTS[declared.certified_norm] - 1 / p) for norm, p in EXPONENTS.items()}
        values = {norm: np.nan_to_num(radii.astype(float)) / pixels**power for norm, power in powers.items()}
        block = Block(labels.cpu().numpy(), classes.astype(np.int64), values=values)
        block.findings["alpha"] = declared.certificate_alpha
        return block, None

    def read(self, stored: Stored) -> None:
        if not any(self.name in planned.further for planned, _ in stored.pairs):
            return
        for planned, row in stored.pairs:
            row.figures = {self.name: Figure("Certified", ".2f", None)} | row.figures  # beside the worst case
            cell = planned.further.get(self.name)
            if cell and (block := stored.block(planned, row, cell, self.name)) and CLEAN in row.predictions:
                _add_to(row, block, stored, planned)


def _add_to(row: Row, block: Block, stored: Stored, planned: RowPlan) -> None:
    alpha, claimed, found = float(str(block.findings["alpha"])), block.values[row.norm], smallest_radii(stored, planned)
    is_claimed, clean = (block.predictions == block.labels) & (claimed > 0), row.predictions[CLEAN]
    refuted = int(np.sum(is_claimed & (clean != REFUSED) & (found < (1 - ROUNDING) * claimed)))
    # The proof may err, and so may each answer of a defence that votes.
    chance = min(1, alpha * (1 + row.attacker.get("tries", 1)))
    if refuted and special.bdtrc(refuted - 1, int(is_claimed.sum()), chance) < FALSE_ALARMS:
        row.flags.append("false-certificate")
        row.failed[Certificates.name] = (
            f"{refuted} of its {int(is_claimed.sum())} certified images were broken inside their radius, where its "
            f"certificate_alpha of {alpha:g} explains about {chance * is_claimed.sum():.1f}. The proof is wrong"
        )
        return
    row.certified = proven = is_claimed & (claimed >= row.radius) & (found > row.radius)
    level = f" at {100 * (1 - alpha):.10g}%" if alpha else ""
    row.figures[Certificates.name] = Figure("Certified", ".2f", 100 * float(proven.mean()), proven, level, NOTE)
    row.details["certified_confidence"] = 1 - alpha
