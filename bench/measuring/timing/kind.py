from typing import cast

from bench.measuring.kind import Kind, Planning, Stored
from reports import records


class Timing(Kind):
    """It has no cells: the rows are timed in turn before any attack, while nothing else of ours uses the device."""

    name = "timing"

    def prepare(self, planning: Planning) -> None:
        from bench.measuring.timing.timekeeper import Timekeeper

        if planning.manifest.resources.timing:
            plan = planning.plan
            Timekeeper(planning.cache, planning.classifiers, plan.baseline.defended).add_to(
                plan.rows, planning.redo_timing
            )

    def read(self, stored: Stored) -> None:
        for planned, row in stored.pairs:
            if planned.timing:
                row.timing = cast(records.Timing, planned.timing.model_dump())
            if planned.columns and planned.error:
                row.failed[self.name] = planned.error
