"""What each table holds, apart from how a format draws it. Every function takes analysed results, in any order."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from reports.analysis import audit_verdict, counting, pooling
from reports.analysis.pooling import PooledResult
from reports.constants import AUDIT
from reports.render import columns
from reports.render.columns import DEFENSE, FLAGS, Column
from reports.result import Result

ACCOUNTS_TITLE = "The audit: adaptive attacks that check each apparent gain"
LONGEST_FLAG = 25
"""The characters that the column of flags needs at least, since its list may wrap."""
GAP = 2
"""The characters between two columns."""

Sections = dict[str, list[PooledResult]]
"""The rows of each model and threat, under its heading."""


@dataclass(frozen=True)
class Table:
    """A title, and the columns to show for some rows. The rows' names come first, unless their setup has columns."""

    title: str
    columns: list[Column]
    sections: Sections

    def cells(self, column: Column) -> list[str]:
        """A column's text for every row, from top to bottom, by which to measure its width or to find it empty."""
        return [column.text(row) for rows in self.sections.values() for row in rows]

    def width(self, column: Column) -> int:
        """How many characters wide a column must be drawn: the longest line of its cells and its title."""
        return max(len(line) for text in (column.title, *self.cells(column)) for line in text.split("\n"))

    def split_to_fit(self, characters: int) -> list["Table"]:
        """Splits a table that is too wide for a terminal or a page into several, to fit `characters` if it can.

        Each repeats the column of the rows' names. Only the first has the title, and the later ones leave out the rows
        that would be empty in them.
        """
        names, *others = self.columns
        # However long the names are, the other columns get at least half of the width.
        room = max(characters - self.width(names), characters // 2)
        parts: list[list[Column]] = [[]]
        used = 0
        for column in others:
            # The list of warnings (`FLAGS`) can wrap, so it needs only the room of its longest single one.
            width = min(self.width(column), LONGEST_FLAG) if column is FLAGS else self.width(column)
            # A part takes at least one column, even one that is too wide.
            if used and used + GAP + width > room:
                parts.append([])
                used = 0
            parts[-1].append(column)
            used += GAP + width
        first, *later = parts
        tables = [replace(self, columns=[names, *first])]
        for part in later:
            if sections := self._rows_with_text_in(part):
                tables.append(Table("", [names, *part], sections))
        return tables

    def without_empty_columns(self) -> "Table":
        """A copy of the table without the columns in which no row has text, which would only waste a page's width."""
        return replace(self, columns=[column for column in self.columns if any(self.cells(column))])

    def _rows_with_text_in(self, chosen: list[Column]) -> Sections:
        """By heading, the rows that have text in some `chosen` column, so that a split table has no blank rows."""
        sections = {}
        for heading, rows in self.sections.items():
            if filled := [row for row in rows if any(column.text(row) for column in chosen)]:
                sections[heading] = filled
        return sections


def sections_of(results: list[Result]) -> Sections:
    """The rows of a table of these results, under the heading of each model and threat."""
    return pooling.grouped(pooling.table_rows(results), lambda row: heading_of(row.first))


def heading_of(result: Result, with_threat: bool = True) -> str:
    """The line above a result's section of a table: its model, data, n, and unless turned off its norm and eps."""
    setup = result.setup
    threat = f", {setup.norm} {setup.eps}" if with_threat else ""
    return f"{result.names.model} on {setup.dataset}{threat}, {size_of(result)}{qualifiers_of(result)}"


def size_of(result: Result) -> str:
    """The part of a table's heading that says how many images a result's section has."""
    setup = result.setup
    return f"up to {setup.margin.max_n:,} images" if setup.margin else f"n = {setup.n:,}"


def qualifiers_of(result: Result) -> str:
    """The end of a table's heading, which names any unusual conditions of a result, such as ", validation split".

    Each part begins with a comma. `names.setting`, such as "precision bf16", is set where two sections would otherwise
    have the same heading, and says how they differ.
    """
    setup = result.setup
    parts = []
    if setup.split == "val":
        parts.append("validation split")
    if result.names.setting:
        parts.append(result.names.setting)
    if setup.tries:
        parts.append(f"the attacker has {setup.tries} {'try' if setup.tries == 1 else 'tries'}")
    if setup.poison:
        parts.append(f"the attacker may poison {setup.poison} of each batch")
    if setup.margin:
        parts.append(f"margin {setup.margin.points:g}")
    return "".join(f", {part}" for part in parts)


def accuracy_table(results: list[Result]) -> Table:
    """The report's main table: each defence's accuracy, clean and under each attack, and its time per image.

    It has the shape of Table 3 of the RFI paper (Singh et al.), so that the two are easy to compare.
    """
    measured = columns.measured(pooling.in_table_order(results))
    table = Table(accuracy_title(results), [DEFENSE, *measured.values()], sections_of(results))
    untimed = [column for column in (columns.WALL_CLOCK, columns.OVERHEAD) if not any(table.cells(column))]
    return replace(table, columns=[column for column in table.columns if column not in untimed])


def accuracy_title(results: list[Result]) -> str:
    """The title of the main table, which speaks of time only if some result has one."""
    is_timed = any(result.cost.latency_ms is not None for result in results)
    return "Accuracy (%) and wall-clock time per image" if is_timed else "Accuracy (%)"


def verdict_table(results: list[Result]) -> Table:
    """The table that says whether each defence helps: its robust accuracy, test against the baseline and warnings."""
    measured = columns.measured(pooling.in_table_order(results))
    shown = [DEFENSE, *columns.own_sizes(results).values(), columns.WORST_CASE]
    if "certified" in measured:
        shown.append(measured["certified"])
    shown += [columns.CHANGE, columns.WON_LOST, columns.P_VALUE, columns.VERDICT, FLAGS]
    return Table("Does it help?", shown, sections_of(results))


def corruption_tables(results: list[Result], columns_per_table: int = 4) -> list[Table]:
    """The tables of accuracy under each corruption, with so few columns in each that it fits a page."""
    # No attack is involved, so a defence's results under several threats are one row: their keys lose the threat.
    by_classifier = {
        result.key._replace(norm="", radius=0): result
        for result in pooling.in_table_order(results)
        if result.further.corrupted
    }
    corrupted = list(by_classifier.values())
    names = dict.fromkeys(name for result in corrupted for name in counting.percent_by_corruption(result))
    shown = [columns.corruption(name) for name in names]
    sections = pooling.grouped(pooling.pool_seeds(corrupted), lambda row: heading_of(row.first, with_threat=False))
    title = "Accuracy (%) under each corruption, over all severities"
    return [
        Table(title, [DEFENSE, *shown[start : start + columns_per_table]], sections)
        for start in range(0, len(shown), columns_per_table)
    ]


def cost_table(results: list[Result]) -> Table:
    """The table of what a prediction costs with each defence, and of the seconds that its fit and attacks took."""
    ordered = pooling.in_table_order(results)
    attacks = [name for name in columns.accuracy_column_names(ordered) if name != "clean"]
    timed = {name for result in ordered for name in result.cost.seconds}
    machines = {result.cost.timing.hardware for result in ordered if result.cost.timing}
    shown = [DEFENSE]
    if len(machines) > 1:
        shown.append(columns.HARDWARE)
    shown += [*columns.PREDICTION_COST, columns.seconds_spent("fit")]
    # `AUDIT` stands for all our adaptive attacks together.
    shown += [columns.seconds_spent(name) for name in dict.fromkeys([*attacks, AUDIT]) if name in timed]
    title = "Cost: forward+backward passes per prediction, and seconds (s) to fit the defence and to attack it"
    if any(result.cost.latency_ms is not None for result in results):
        title += ". Times are median ms per image, with the interquartile range as a share of that."
    return Table(title, shown, sections_of(results))


def document_table(
    results: list[Result], chosen: Sequence[str] | None = None, with_setup: bool = False, decimals: int | None = None
) -> Table:
    """Accuracy, time and verdict in one table, for Markdown and LaTeX, and wherever the user has chosen the columns.

    Args:
        results: The results to show.
        chosen: The names that the user gave in `--columns`. By default, all that were measured and aren't empty.
        with_setup: Whether the dataset, model, threat and n get columns too, for a format that has no headings.
        decimals: How many decimals percentages and their changes get. By default, two and one.
    """
    available = choices(results, decimals)
    names = chosen or [*columns.measured(pooling.in_table_order(results)), "change", "verdict"]
    # Rows that have different images must say so, whichever columns were chosen.
    sizes = [] if with_setup else list(columns.own_sizes(results))
    names = [*sizes, *(name for name in names if name != "n")]
    shown = _setup_columns() if with_setup else []
    # The flags always show, and last: a figure without its warning would mislead.
    shown.append(DEFENSE)
    for name in names:
        if name != "flags":
            shown.append(available[name])
        # A user who asks for AutoAttack gets the version that each row faced.
        if name == "autoattack" and columns.RAND_AUTOATTACK in available.keys() - set(names):
            shown.append(available[columns.RAND_AUTOATTACK])
    shown.append(FLAGS)
    table = Table("Accuracy (%)", shown, sections_of(results))
    return table if chosen else table.without_empty_columns()


def _setup_columns() -> list[Column]:
    """The columns that say on each row what a section's heading would: the dataset, model, threat and n."""
    return [
        Column("Dataset", lambda row: row.first.setup.dataset, numeric=False),
        Column("Model", lambda row: row.first.names.model + qualifiers_of(row.first), numeric=False),
        Column("Norm", lambda row: row.first.setup.norm, numeric=False),
        Column("eps", lambda row: row.first.setup.eps, numeric=False),
        Column("n", lambda row: str(row.first.setup.n), numeric=False),
    ]


def choices(results: list[Result], decimals: int | None = None) -> dict[str, Column]:
    """Every column that a user may pick with `--columns` for a table of these results, by the name to type.

    `decimals` is as in `document_table`.
    """
    percent_decimals = 2 if decimals is None else decimals
    ordered = pooling.in_table_order(results)
    accuracies = columns.accuracies(columns.accuracy_column_names(ordered), ordered, percent_decimals)
    comparison = {
        "change": columns.CHANGE if decimals is None else columns.change(decimals),
        "won-lost": columns.WON_LOST,  # the images that are robust only with the defence, and only with the baseline
        "p": columns.P_VALUE,
        "verdict": columns.VERDICT,
        "flags": FLAGS,
    }
    return accuracies | columns.measured(ordered, percent_decimals) | comparison


def audit_accounts(results: list[Result]) -> dict[str, list[str]]:
    """The report's section on how much of each defence's gain survived our adaptive attacks (the audit).

    By the name of each result that was audited or had a gain, the first line tells what became of that gain. A line
    follows for each test of whether those attacks work.
    """
    rows = pooling.table_rows(results)
    has_several_headings = len({heading_of(result) for row in rows for result in row.seeds}) > 1
    accounts = {}
    for row in rows:
        for result in row.seeds:
            if result.comparison.account is None:
                continue
            name = row.name
            if len(row.seeds) > 1:
                name += f", seed {result.setup.seed}"
            if has_several_headings:
                name += f" ({heading_of(result)})"
            accounts[name] = [result.comparison.account.text, *audit_verdict.describe_tests(result.audit)]
    return accounts
