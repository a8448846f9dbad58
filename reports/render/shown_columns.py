"""Says which kinds of column a table shows, by which its notes are chosen."""

from collections.abc import Sequence
from dataclasses import dataclass

from reports.constants import TIMING
from reports.render.columns import RAND_AUTOATTACK, attack_column_names
from reports.result import Result


@dataclass(frozen=True)
class ShownColumns:
    """Which columns a table shows, so that no note explains a column that the reader can't see."""

    results: list[Result]
    columns: Sequence[str] | None
    """Names from `tables.choices`, or None for all the columns."""

    def any_of(self, *names: str) -> bool:
        """Whether the table has a column with one of these names."""
        return self.columns is None or any(name in self.columns for name in names)

    @property
    def attacks(self) -> bool:
        """Whether the table has the accuracy under a single attack."""
        return self.any_of(*attack_column_names(self.results))

    @property
    def accuracies(self) -> bool:
        """Whether the table has any accuracy, clean or attacked."""
        return self.attacks or self.any_of("clean", "worst")

    @property
    def verdicts(self) -> bool:
        """Whether the table has a verdict, on the worst case or on an extra measure."""
        tested = {name for result in self.results for name in result.comparison.figure_tests}
        return self.any_of("verdict", *(f"{name}_verdict" for name in tested))

    @property
    def comparisons(self) -> bool:
        """Whether the table has any part of the test against the baseline."""
        return self.verdicts or self.any_of("change", "won-lost", "p")

    @property
    def times(self) -> bool:
        """Whether the table has the time of a prediction, in milliseconds or as an overhead."""
        return self.any_of("ms", "overhead")

    def depends_on(self, work: str, result: Result) -> bool:
        """Whether a column lacks a figure, or has another, if `work` fails: an attack, a measure or the timing."""
        if work == TIMING:
            return self.times
        if work in result.further.figures:
            return self.any_of(work, f"{work}_verdict")
        return self.any_of(work, "worst") or self.comparisons or (work == "autoattack" and self.any_of(RAND_AUTOATTACK))
