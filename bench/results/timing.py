"""What a prediction costs. It has no cells: each row's timing is in its plan."""

from typing import cast

from bench.results.stored import Stored
from reports import records

NAME = "timing"


def add_to(stored: Stored) -> None:
    for planned, row in stored.pairs:
        if planned.timing:
            row.timing = cast(records.Timing, planned.timing.model_dump())
        if planned.columns and planned.error:
            row.failed[NAME] = planned.error
