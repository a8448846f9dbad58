"""`--corruptions`: accuracy on corrupted images, with a cell for each corruption."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from bench.experiment.config import GENERATE, Experiment
from bench.experiment.identity.keys import key_of
from bench.measuring.kind import Kind, Planning, Stored, Task
from bench.store.cell_folder import Block
from bench.store.plan import CLEAN, Cell
from reports.rows import SEVERITIES, Figure

if TYPE_CHECKING:
    from bench.models.model_and_data import ModelAndData

VERSION = 1


class Corruptions(Kind):
    name = "corrupted"

    def check_inputs(self, experiment: Experiment, subject: ModelAndData) -> dict[str, str]:
        from bench.data import corrupted

        if experiment.corruptions is None:
            return {}
        return corrupted.fingerprints(experiment.corruptions, subject.test, subject.classes, subject.n)

    def add_cells(self, planning: Planning) -> None:
        for name, fingerprint in planning.manifest.models[planning.model].inputs.get(self.name, {}).items():
            for row in (row for row in planning.plan.rows if row.columns):
                key = key_of(self.name, VERSION, row.columns[CLEAN][0].key, fingerprint)
                row.further[f"{self.name} {name}"] = Cell(
                    key=key, attack=self.name, stage=name, kind=self.name, dear=True
                )

    def prepare(self, planning: Planning) -> None:
        for row in planning.plan.rows:
            for cell in (cell for cell in row.further.values() if cell.kind == self.name):
                cell.expected_seconds = len(SEVERITIES) * row.columns[CLEAN][0].expected_seconds

    def run(self, task: Task) -> tuple[Block, None]:
        from bench.data import corrupted

        subject, values = task.model.subject, {}
        for severity in SEVERITIES:
            split = corrupted.split(
                task.manifest.experiment.corruptions or "", task.cell.stage, severity, subject.test, subject.classes
            )
            # A defended model of its own, so that one that remembers starts afresh.
            own = replace(task, model=replace(task.model, subject=subject.on(split)))
            images, labels, indices = own.clean()
            values[str(severity)] = (own.judge.predict(images, labels, indices) == labels).cpu().numpy()
        return Block(labels.cpu().numpy(), labels.cpu().numpy(), values=values), None

    def read(self, stored: Stored) -> None:
        names = stored.manifest.models[stored.model].inputs.get(self.name, {})
        is_generated = stored.manifest.experiment.corruptions == GENERATE
        kind = "generated corruption" if is_generated else "corruption"
        note = f"Corrupted: the mean over {len(names)} {kind}(s) at 5 severities, with no attack."
        note += " They have ImageNet-C's strengths, so they don't compare with CIFAR-10-C's." * is_generated
        for planned, row in stored.pairs if names else ():
            cells = [cell for cell in planned.further.values() if cell.kind == self.name]
            blocks = {cell.stage: block for cell in cells if (block := stored.block(planned, row, cell, self.name))}
            row.figures[self.name] = figure = Figure("Corrupted", ".2f", None)
            if len(blocks) == len(names):
                right = np.array([each for block in blocks.values() for each in block.values.values()])
                row.figures[self.name] = figure._replace(
                    value=100 * float(right.mean()), per_image=right.sum(0), note=note, out_of=len(right)
                )
                row.details[self.name] = {
                    name: {severity: int(each.sum()) for severity, each in block.values.items()}
                    for name, block in blocks.items()
                }
