"""The committed baseline: the counts that each benchmark must keep to, and the commit that times are held to.

It has no times, nor ratios of times, as those don't carry over from one CPU to another.
"""

import json
from pathlib import Path

BASELINE_FILE = Path(__file__).with_name("baseline.json")
Counts = dict[str, float]

# For each kind of count, whether it is worse than the baseline's by more than its margin. The workload's weights are
# the same on every CPU, but its logits round differently, so an attack may take another path on a borderline image.
IS_REGRESSION = {
    "correct": lambda count, baseline: count < baseline - 5,
    "robust": lambda count, baseline: count > baseline + 2,
    "extra_robust": lambda count, baseline: count > max(baseline, 0) + 1,
    "passes_per_prediction": lambda count, baseline: count > baseline,
    "passes": lambda count, baseline: count > 1.3 * baseline,
    "pass_ratio": lambda count, baseline: count > 1.3 * baseline,
    "calls": lambda count, baseline: count > 1.5 * baseline,
    "waits": lambda count, baseline: count > 1.5 * baseline,
    "waits_per_call": lambda count, baseline: count > 1.2 * baseline,
    "wait_ratio": lambda count, baseline: count > min(1, 1.3 * baseline),
}


class Baseline:
    """The baseline file, and the counts that this run has compared with it."""

    def __init__(self, file: Path = BASELINE_FILE) -> None:
        """Reads what the regression tests compare with: each one's expected counts, and the commit to time against."""
        stored = json.loads(file.read_text())
        self._file = file
        self.reference_commit: str = stored["reference_commit"]
        self.counts: dict[str, Counts] = stored["counts"]
        self._measured: dict[str, Counts] = {}  # this run's counts by test, which may become the new baseline

    def regressions(self, benchmark: str, counts: Counts, allow_new: bool = False) -> list[str]:
        """A complaint for each of a test's counts, such as model passes, that is too much worse than the recorded one.

        Args:
            benchmark: The name of the test, under which baseline.json holds its counts.
            counts: What the test measured, by kind. They are also kept, so that `save_if_passed` can record them.
            allow_new: Whether a benchmark that the baseline lacks passes. Otherwise a rename would escape the gate.
        """
        self._measured[benchmark] = {kind: round(count, 4) for kind, count in counts.items()}
        if benchmark not in self.counts:
            return [] if allow_new else [f"{benchmark} has no baseline; add it with --update-baseline"]
        return [
            f"{benchmark}: {kind} is {counts[kind]:g}, against a baseline of {baseline:g}"
            for kind, baseline in self.counts[benchmark].items()
            if IS_REGRESSION[kind](counts[kind], baseline)
        ]

    def save_if_passed(self, exit_status: int) -> None:
        """Records this run's counts as those that later runs must match, unless pytest's `exit_status` shows a failure.

        They are counts such as model passes and robust images, and a regression mustn't become their new baseline.
        Tests that didn't run keep their old ones, and the commit that times are compared with stays the same.
        """
        if exit_status == 0:
            stored = {"reference_commit": self.reference_commit, "counts": self.counts | self._measured}
            self._file.write_text(json.dumps(stored, indent=1, sort_keys=True) + "\n")
