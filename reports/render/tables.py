"""What the tables say, apart from how each format draws them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeVar

from reports.analysis import account, figures, lines
from reports.analysis.lines import Line
from reports.analysis.summary import measured_columns
from reports.records import Figure, Joint, Latency, Record, Timing
from reports.rows import AUDIT, STORED

TITLES = {
    "clean": "Clean",
    "apgd-ce": "APGD-CE",
    "apgd-dlr": "APGD-DLR",
    "autoattack": "AutoAttack",
    "transfer": "Transfer",
    "fast": "Fast",
    "pgd": "PGD",
    "square": "Square",
    "eot": "EOT",
    "bpda": "BPDA",
    "evade": "Evade",
    "resend": "Resend",
    "curve": "Curve",
    "audit": "Audit",
    "stored": "Stored",
    "worst": "Worst case",
    "fit": "Fit",
}

ACCOUNTS_TITLE = "The audit: each row's lead over the baseline, before and after"

ACROSS = 4
LONGEST_FLAG = 25

Item = TypeVar("Item")
Key = TypeVar("Key")


class Column(NamedTuple):
    title: str
    of: Callable[[Line], str]
    """Its text on a line."""
    numeric: bool = True
    merit: Callable[[Line], float | None] | None = None
    """Higher is better."""


@dataclass(frozen=True)
class Table:
    title: str
    columns: list[Column]
    lines: dict[str, list[Line]]
    """Those of each model and threat, under its heading."""

    @classmethod
    def of(cls, title: str, columns: list[Column], records: list[Record]) -> "Table":
        return cls(title, columns, grouped(lines.of(records), lambda line: heading(line.first)))

    def texts(self, column: Column) -> list[str]:
        return [column.of(line) for section in self.lines.values() for line in section]

    def width(self, column: Column) -> int:
        return max(map(len, [column.title, *self.texts(column)]))

    def within(self, characters: int) -> list["Table"]:
        """In parts that are no wider, each with the names. The later ones have no title, and no empty lines."""
        names, *others = self.columns
        room = max(characters - self.width(names), characters // 2)
        parts = [[names]]
        used = 0
        for column in others:
            size = 2 + (min(self.width(column), LONGEST_FLAG) if column is FLAGS else self.width(column))
            if used and used + size > room:
                parts = [*parts, [names]]
                used = 0
            parts[-1].append(column)
            used += size
        later = [Table("", columns, self._filled(columns[1:])) for columns in parts[1:]]
        return [replace(self, columns=parts[0]), *(part for part in later if part.lines)]

    def _filled(self, columns: list[Column]) -> dict[str, list[Line]]:
        kept = {name: [line for line in own if any(c.of(line) for c in columns)] for name, own in self.lines.items()}
        return {name: own for name, own in kept.items() if own}

    def without_empty_columns(self) -> "Table":
        return replace(self, columns=[column for column in self.columns if any(self.texts(column))])


def grouped(items: list[Item], key: Callable[[Item], Key]) -> dict[Key, list[Item]]:
    groups: dict[Key, list[Item]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return groups


def heading(record: Record, with_threat: bool = True) -> str:
    threat = f", {record['norm']} {record['eps']}" if with_threat else ""
    return f"{record['model_label']} on {record['dataset']}{threat}, n = {record['n']:,}" + context(record)


def context(record: Record) -> str:
    """What a reader must know besides the model, eps and n."""
    parts = ["validation split" if record["split"] == "val" else "", record["setting"]]
    if tries := record.get("tries"):
        parts.append(f"the attacker has {tries} {'try' if tries == 1 else 'tries'}")
    if poison := record.get("poison"):
        parts.append(f"the attacker may poison {poison} of each batch")
    return "".join(f", {part}" for part in parts if part)


def accuracy_table(records: list[Record]) -> Table:
    return Table.of("Accuracy (%) and wall-clock time per image", [DEFENSE, *_results(records).values()], records)


def verdict_table(records: list[Record]) -> Table:
    certified = [column for name, column in _results(records).items() if name == "certified"]
    return Table.of("Does it help?", [DEFENSE, WORST, *certified, CHANGE, TALLY, P, VERDICT, FLAGS], records)


def corruption_tables(records: list[Record]) -> list[Table]:
    """A few corruptions in each, so that it fits a page."""
    records = list({(lines.key_of(r)._replace(norm="", radius=0)): r for r in records if r.get("corrupted")}.values())
    names = list(dict.fromkeys(name for record in records for name in figures.by_corruption(record)))
    columns = [_corruption(name) for name in names]
    sections = grouped(lines.of(records), lambda line: heading(line.first, with_threat=False))
    return [
        Table(
            "Accuracy (%) under each corruption, over all severities",
            [DEFENSE, *columns[start : start + ACROSS]],
            sections,
        )
        for start in range(0, len(columns), ACROSS)
    ]


def cost_table(records: list[Record]) -> Table:
    spent_on = {name for record in records for name in record["seconds"]}
    names = [name for name in dict.fromkeys([*measured_columns(records)[1:], "audit"]) if name in spent_on]
    columns = [
        DEFENSE,
        _timed("ms, batch 1", lambda timing: _latency(timing["single"])),
        _timed("ms, batched", lambda timing: _latency(timing["batched"])),
        _timed("Batch", lambda timing: str(timing["batched"]["batch"])),
        Column("Passes", _passes),
        _timed("Peak MB", lambda timing: f"{timing['peak_memory_mb']:.1f}"),
        *(_seconds(name) for name in ["fit", *names]),
    ]
    if len({record["timing"]["hardware"] for record in records if record["timing"]}) > 1:
        columns.insert(1, _timed("Timed on", lambda timing: timing["hardware"])._replace(numeric=False))
    return Table.of(
        "Cost: median ms per image (IQR), forward+backward passes per prediction, seconds", columns, records
    )


def full_table(records: list[Record], with_model: bool, chosen: Sequence[str] | None = None) -> Table:
    """Table 3 with the answer beside it, for documents. `chosen` are names from `choices`."""
    left = [
        Column("Dataset", lambda line: line.first["dataset"], numeric=False),
        Column("Model", lambda line: line.first["model_label"] + context(line.first), numeric=False),
        Column("Norm", lambda line: line.first["norm"], numeric=False),
        Column("eps", lambda line: line.first["eps"], numeric=False),
        Column("n", lambda line: str(line.first["n"]), numeric=False),
    ]
    available = choices(records)
    names = chosen or [*_results(records), "change", "verdict"]
    # Flags always show: a figure without its warning would mislead.
    columns = [*(left if with_model else []), DEFENSE, *(available[name] for name in names if name != "flags"), FLAGS]
    table = Table.of("Accuracy (%)", columns, records)
    return table if chosen else table.without_empty_columns()


def choices(records: list[Record]) -> dict[str, Column]:
    """What `--columns` may name."""
    accuracies = {name: _accuracy(name) for name in measured_columns(records)}
    rest = {"change": CHANGE, "won-lost": TALLY, "p": P, "verdict": VERDICT}
    return accuracies | _results(records) | rest | {"flags": FLAGS}


def accounts(records: list[Record]) -> dict[str, list[str]]:
    """For each row that was audited or claimed a gain: what the audit made of it, then the tests of its attack."""
    found = {}
    several = len({heading(record) for record in records}) > 1
    for line in lines.of(records):
        for record in line.records:
            if audit := record["audit"]:
                name = line.name + (f", seed {record['seed']}" if len(line.records) > 1 else "")
                tests = account.describe_tests(audit["checks"])
                attack = (audit["checks"] or {}).get("attack")
                texts = [audit["text"], *(f"Test of {attack}, {test}" for test in tests)]
                found[f"{name} ({heading(record)})" if several else name] = texts
    return found


def _measured(records: list[Record]) -> list[str]:
    """The attacks that some row ran, or is yet to run. The audit meets only some images, so it has no accuracy."""
    ran = {name for record in records for name in figures.attempted(record)} - {AUDIT, STORED}
    return [name for name in measured_columns(records) if name in ran or (name == "worst" and ran - {"clean"})]


def _results(records: list[Record]) -> dict[str, Column]:
    """The columns of each kind of result: accuracy, any further ones, and timing."""
    further = {name: figure for record in records for name, figure in record.get("figures", {}).items()}
    columns = {name: _accuracy(name) for name in _measured(records)}
    compared = {name for record in records for name in figures.verdicts(record)}
    for name, figure in further.items():
        columns[name] = _further(name, figure)
        if name in compared:
            columns[f"{name}_verdict"] = _further_verdict(name, figure)
    return columns | {"ms": CLOCK[0], "overhead": CLOCK[1]}


def _further(name: str, figure: Figure) -> Column:
    def text(line: Line) -> str:
        own = [each for record in line.records if (each := record.get("figures", {}).get(name))]
        values = [each["value"] for each in own if each["value"] is not None]
        if len(values) == len(line.records):
            return lines.mean_and_spread(values, figure["format"]) + own[0].get("suffix", "")
        return next(
            (each["suffix"] for each in own if each["value"] is None and "suffix" in each), _why_missing(line, name)
        )

    return Column(figure["title"], text)


def _further_verdict(name: str, figure: Figure) -> Column:
    def text(line: Line) -> str:
        found = line.first.get("figures", {}).get(name, figure | {"value": None})
        comparison = None if found["value"] is None else found.get("comparison")
        return f"{comparison['verdict']} ({100 * comparison['change']:+.1f})" if comparison else ""

    return Column(f"{figure['title']}: verdict", text, numeric=False)


def _why_missing(line: Line, name: str) -> str:
    if invalid := sum(record.get("invalid", {}).get(name, 0) for record in line.records):
        return f"invalid ({invalid:,})"
    return "failed" if any(name in record["failed"] for record in line.records) else ""


def _accuracy(name: str) -> Column:
    def text(line: Line) -> str:
        if not (values := line.percents(name)):
            return _why_missing(line, name)
        figure = (line.first["published"] or {}).get(name)
        return lines.with_spread(values, 2) + (f" ({figure:.2f})" if figure else "")

    return Column(TITLES.get(name, name), text, merit=lambda line: line.percent(name))


def _worst(line: Line) -> str:
    if not (values := line.percents("worst")):
        return ""
    low, high = line.interval("worst")
    return f"{lines.with_spread(values, 1)} [{low:.1f}, {high:.1f}]"


def _change(change: Joint) -> str:
    low, high = change["interval"]
    return f"{100 * change['change']:+.1f} [{100 * low:+.1f}, {100 * high:+.1f}]"


def _compared(title: str, text: Callable[[Joint], str]) -> Column:
    return Column(title, lambda line: text(line.change) if line.change else "")


def _p(line: Line) -> str:
    comparison = line.compared["comparison"] if line.compared else None
    return f"{comparison['p_adjusted']:.2g}" if comparison else ""


def _timed(title: str, text: Callable[[Timing], str]) -> Column:
    return Column(title, lambda line: text(line.first["timing"]) if line.first["timing"] else "")


def _mean(title: str, value: Callable[[Record], float | None], text: Callable[[float], str]) -> Column:
    return Column(title, lambda line: "" if (mean := line.mean(value)) is None else text(mean))


def _corruption(name: str) -> Column:
    return _mean(name, lambda record: figures.by_corruption(record).get(name), "{:.1f}".format)


def _seconds(name: str) -> Column:
    return _mean(f"{TITLES.get(name, name)} s", lambda record: record["seconds"].get(name), "{:,.1f}".format)


def _milliseconds(value: float) -> str:
    return f"{value:.3g}" if 1e-4 <= value < 1000 else f"{value:.5f}" if value < 1 else f"{value:,.0f}"


def _latency(latency: Latency) -> str:
    return f"{_milliseconds(latency['median_ms'])} ({100 * latency['iqr_ms'] / latency['median_ms']:.0f}%)"


def _passes(line: Line) -> str:
    passes = line.first["passes_per_prediction"]
    return f"{passes['forward']:g}+{passes['backward']:g}" if passes else ""


def _defense(line: Line) -> str:
    chosen = dict.fromkeys(str(k) for record in line.records if (k := record["fitted"].get("k")))
    return line.name + (f" (k={'/'.join(chosen)})" if chosen and line.name == line.first["defense"] else "")


DEFENSE = Column("Defence", _defense, numeric=False)
CLOCK = [
    _mean("Wall-clock ms", lambda record: record["latency_ms"], _milliseconds),
    _mean("Overhead", lambda record: record["overhead"], "{:.2f}x".format),
]
WORST = Column("Worst case [95%]", _worst)
CHANGE = _compared("Change [95%]", _change)
TALLY = _compared("Won/lost", lambda change: f"{round(change['won'], 1):g}/{round(change['lost'], 1):g}")
P = Column("p", _p)
VERDICT = Column("Verdict", lambda line: line.verdict or "", numeric=False)
FLAGS = Column("Flags", lambda line: ", ".join(line.flags), numeric=False)
