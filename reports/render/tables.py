"""What the tables say, apart from how each format draws them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from reports.analysis import account, figures, lines
from reports.analysis.lines import Line
from reports.analysis.summary import measured_columns, pick
from reports.records import Figure, Joint, Record
from reports.render.notes import notes as notes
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
    "audit": "Audit",
    "stored": "Stored",
    "worst": "Worst case",
    "fit": "Fit",
}

ACCOUNTS_TITLE = "The audit: each row's lead over the baseline, before and after"


class Column(NamedTuple):
    title: str
    text: Callable[[Record], str]
    numeric: bool = True
    over_seeds: Callable[[Line], str] | None = None
    """Without it, a line shows the `text` of its first seed."""
    merit: Callable[[Line], float | None] | None = None
    """Higher is better."""

    def of(self, line: Line) -> str:
        return self.over_seeds(line) if self.over_seeds else self.text(line.first)


@dataclass(frozen=True)
class Table:
    title: str
    columns: list[Column]
    sections: dict[str, list[list[str]]]
    """The rows of each model and threat, under its heading."""
    lines: dict[str, list[Line]] = field(default_factory=dict)
    """Laid out like `sections`."""

    @classmethod
    def of(cls, title: str, columns: list[Column], records: list[Record]) -> "Table":
        grouped: dict[str, list[Line]] = {}
        for line in lines.of(records):
            grouped.setdefault(heading(line.first), []).append(line)
        texts = {name: [[column.of(line) for column in columns] for line in each] for name, each in grouped.items()}
        return cls(title, columns, texts, grouped)

    def without_empty_columns(self) -> "Table":
        rows = [row for section in self.sections.values() for row in section]
        used = [place for place in range(len(self.columns)) if any(row[place] for row in rows)]
        sections = {name: [[row[place] for place in used] for row in each] for name, each in self.sections.items()}
        return Table(self.title, [self.columns[place] for place in used], sections, self.lines)


def heading(record: Record) -> str:
    text = f"{record['model_label']} on {record['dataset']}, {record['norm']} {record['eps']}, n = {record['n']:,}"
    return text + context(record)


def context(record: Record) -> str:
    """What a reader must know besides the model, eps and n."""
    parts = ["validation split" if record["split"] == "val" else "", record["setting"]]
    return "".join(f", {part}" for part in parts if part)


def accuracy_table(records: list[Record]) -> Table:
    return Table.of("Accuracy (%) and wall-clock time per image", [DEFENSE, *_results(records).values()], records)


def verdict_table(records: list[Record]) -> Table:
    worst = _column("Worst case [95%]", lambda line: _with_interval(line, "worst"))
    return Table.of("Does it help?", [DEFENSE, worst, CHANGE, TALLY, P, VERDICT, FLAGS], records)


def cost_table(records: list[Record]) -> Table:
    names = [
        name
        for name in dict.fromkeys([*measured_columns(records)[1:], "audit"])
        if any(name in record["seconds"] for record in records)
    ]
    columns = [
        DEFENSE,
        Column("ms, batch 1", lambda record: _latency(record, "single")),
        Column("ms, batched", lambda record: _latency(record, "batched")),
        Column("Batch", lambda record: str(record["timing"]["batched"]["batch"]) if record["timing"] else ""),
        Column("Passes", _passes),
        Column("Peak MB", lambda record: f"{record['timing']['peak_memory_mb']:.1f}" if record["timing"] else ""),
        *(_seconds(name) for name in ["fit", *names]),
    ]
    return Table.of(
        "Cost: median ms per image (IQR), forward+backward passes per prediction, seconds", columns, records
    )


def full_table(records: list[Record], with_model: bool, chosen: Sequence[str] | None = None) -> Table:
    """Table 3 with the answer beside it, for documents. `chosen` are names from `choices`."""
    left = [
        Column("Dataset", lambda record: record["dataset"], numeric=False),
        Column("Model", lambda record: record["model_label"] + context(record), numeric=False),
        *(Column(title, _field(title.lower()), numeric=False) for title in ("Norm", "eps", "n")),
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
    found, several = {}, len({heading(record) for record in records}) > 1
    for line in lines.of(records):
        for record in line.records:
            if audit := record["audit"]:
                name = line.name + (f", seed {record['seed']}" if len(line.records) > 1 else "")
                tests, attack = account.describe_tests(audit["checks"]), (audit["checks"] or {}).get("attack")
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
    columns |= {name: _further(name, figure) for name, figure in further.items()}
    return columns | {"ms": CLOCK[0], "overhead": CLOCK[1]}


def _further(name: str, figure: Figure) -> Column:
    def text(line: Line) -> str:
        values = [record.get("figures", {}).get(name, figure | {"value": None})["value"] for record in line.records]
        known = [value for value in values if value is not None]
        return lines.mean_and_spread(known, figure["format"]) if known == values else _why_missing(line, name)

    return _column(figure["title"], text)


def _why_missing(line: Line, name: str) -> str:
    if invalid := sum(record.get("invalid", {}).get(name, 0) for record in line.records):
        return f"invalid ({invalid:,})"
    return "failed" if any(name in record["failed"] for record in line.records) else ""


def _column(title: str, text: Callable[[Line], str], numeric: bool = True) -> Column:
    return Column(title, lambda record: text(lines.of([record])[0]), numeric, text)


def _accuracy(name: str) -> Column:
    def text(line: Line) -> str:
        if not (values := line.percents(name)):
            return _why_missing(line, name)
        figure = (line.first["published"] or {}).get(name)
        return lines.with_spread(values, 2) + (f" ({figure:.2f})" if figure else "")

    return _column(TITLES.get(name, name), text)._replace(merit=lambda line: line.percent(name))


def _with_interval(line: Line, name: str) -> str:
    if not (values := line.percents(name)):
        return ""
    low, high = line.interval(name)
    return f"{lines.with_spread(values, 1)} [{low:.1f}, {high:.1f}]"


def _change(change: Joint) -> str:
    low, high = change["interval"]
    return f"{100 * change['change']:+.1f} [{100 * low:+.1f}, {100 * high:+.1f}]"


def _compared(text: Callable[[Joint], str]) -> Callable[[Line], str]:
    return lambda line: text(line.change) if line.change else ""


def _p(line: Line) -> str:
    comparison = line.compared["comparison"] if line.compared else None
    return f"{comparison['p_adjusted']:.2g}" if comparison else ""


def _field(key: str) -> Callable[[Record], str]:
    return lambda record: str(pick(record, key)[key])


def _mean(title: str, value: Callable[[Record], float | None], text: Callable[[float], str]) -> Column:
    return _column(title, lambda line: "" if (mean := line.mean(value)) is None else text(mean))


def _seconds(name: str) -> Column:
    return _mean(f"{TITLES.get(name, name)} s", lambda record: record["seconds"].get(name), "{:,.1f}".format)


def _milliseconds(value: float) -> str:
    return f"{value:.3g}" if 1e-4 <= value < 1000 else f"{value:.5f}" if value < 1 else f"{value:,.0f}"


def _latency(record: Record, size: Literal["single", "batched"]) -> str:
    if not record["timing"]:
        return ""
    latency = record["timing"][size]
    return f"{_milliseconds(latency['median_ms'])} ({100 * latency['iqr_ms'] / latency['median_ms']:.0f}%)"


def _passes(record: Record) -> str:
    passes = record["passes_per_prediction"]
    return f"{passes['forward']:g}+{passes['backward']:g}" if passes else ""


def _defense(line: Line) -> str:
    chosen = dict.fromkeys(str(k) for record in line.records if (k := record["fitted"].get("k")))
    return line.name + (f" (k={'/'.join(chosen)})" if chosen and line.name == line.first["defense"] else "")


DEFENSE = _column("Defence", _defense, numeric=False)
CLOCK = [
    _mean("Wall-clock ms", lambda record: record["latency_ms"], _milliseconds),
    _mean("Overhead", lambda record: record["overhead"], "{:.2f}x".format),
]
CHANGE = _column("Change [95%]", _compared(_change))
TALLY = _column("Won/lost", _compared(lambda change: f"{round(change['won'], 1):g}/{round(change['lost'], 1):g}"))
P = _column("p", _p)
VERDICT = _column("Verdict", lambda line: line.verdict or "", numeric=False)
FLAGS = _column("Flags", lambda line: ", ".join(line.flags), numeric=False)
