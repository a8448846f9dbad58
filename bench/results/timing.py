"""Reads what a prediction costs. That has no cells: each row's timing is in its plan."""

from bench.results.stored import StoredModel
from reports.constants import TIMING
from reports.result import BatchTiming, Timing


def add_timing(stored: StoredModel) -> None:
    """Copies each row's measured time and memory from its plan to its result, or else why timing it failed."""
    for planned, result in stored.pairs:
        if note := planned.timing:
            result.cost.timing = Timing(
                single=BatchTiming(**note.single.model_dump()),
                batched=BatchTiming(**note.batched.model_dump()),
                peak_memory_mb=note.peak_memory_mb,
                hardware=note.hardware,
                noisy=note.noisy,
            )
        # A row that has its columns was fitted and probed, so its error came from timing it.
        if planned.columns and planned.error:
            result.failed[TIMING] = planned.error
