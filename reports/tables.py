"""What the tables say, apart from how each format draws them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from reports import account, flags, published
from reports.records import Comparison, Record
from reports.rows import DRAWS, Row
from reports.summary import measured_columns, pick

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

ACCOUNTS_TITLE = "The audit: each gain over none, from the claim to the verdict"


class Column(NamedTuple):
    title: str
    text: Callable[[Record], str]
    numeric: bool = True


@dataclass(frozen=True)
class Table:
    title: str
    columns: list[Column]
    sections: dict[str, list[list[str]]]
    """The rows of each model and threat, under its heading."""

    @classmethod
    def of(cls, title: str, columns: list[Column], records: list[Record]) -> "Table":
        sections: dict[str, list[list[str]]] = {}
        for record in records:
            sections.setdefault(heading(record), []).append([column.text(record) for column in columns])
        return cls(title, columns, sections)


def heading(record: Record) -> str:
    return f"{record['model']} on {record['dataset']}, {record['norm']} {record['eps']}, n = {record['n']:,}"


def accuracy_table(records: list[Record]) -> Table:
    return Table.of("Accuracy (%) and wall-clock time per image", [DEFENSE, *_accuracies(records), *CLOCK], records)


def verdict_table(records: list[Record]) -> Table:
    worst = Column("Worst case [95%]", lambda record: _with_interval(record, "worst"))
    tally = Column("Won/lost", _compared(lambda comparison: f"{comparison['won']}/{comparison['lost']}"))
    p = Column("p", _compared(lambda comparison: f"{comparison['p_adjusted']:.2g}"))
    return Table.of("Does it help?", [DEFENSE, worst, CHANGE, tally, p, VERDICT, FLAGS], records)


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
        *(Column(f"{TITLES.get(name, name)} s", _seconds(name)) for name in ["fit", *names]),
    ]
    return Table.of(
        "Cost: median ms per image (IQR), forward+backward passes per prediction, seconds", columns, records
    )


def full_table(records: list[Record], with_model: bool) -> Table:
    """Table 3 with the answer beside it, for documents."""
    context = [("Dataset", "dataset"), ("Model", "model"), ("Norm", "norm"), ("eps", "eps"), ("n", "n")]
    left = [Column(title, _field(key), numeric=False) for title, key in context if with_model]
    return Table.of("Accuracy (%)", [*left, DEFENSE, *_accuracies(records), *CLOCK, CHANGE, VERDICT, FLAGS], records)


def accounts(records: list[Record]) -> dict[str, list[str]]:
    """For each row that claimed a gain: what the audit made of it, then the tests of its attack."""
    found, several = {}, len({heading(record) for record in records}) > 1
    for record in records:
        if audit := record["audit"]:
            name = f"{record['defense']} ({heading(record)})" if several else record["defense"]
            tests, attack = account.describe_tests(audit["checks"]), (audit["checks"] or {}).get("attack")
            found[name] = [audit["text"], *(f"Test of {attack}, {test}" for test in tests)]
    return found


def notes(records: list[Record], rows: Sequence[Row] = ()) -> list[str]:
    lines = list(dict.fromkeys(f"Left out, {row.model} / {row.defense}: {row.skipped}." for row in rows if row.skipped))
    if any(record["published"] for record in records):
        lines.append(f"Figures in parentheses are published, not measured here: {published.SOURCE}.")
    if any(record["comparison"] for record in records):
        lines.append(
            "Change: worst case minus that of none, in points. Verdict: exact McNemar test, Holm-corrected, at 5%."
        )
    if any(record["verdict"] == "unverified" for record in records):
        lines.append("unverified: a gain that the audit could neither remove nor vouch for.")
    for record in records:
        if draws := (record["draws"] or {}).get("worst"):
            mean, majority, worst = (
                100 * count / record["n"] for count in (draws["mean"], draws["majority"], draws["worst"])
            )
            lines.append(
                f"{record['model']} / {record['defense']} at {record['eps']}, worst case over {DRAWS} draws: "
                f"{mean:.1f} on average, {worst:.1f} in all, and {majority:.1f} by majority, which the verdict uses."
            )
    hardware = dict.fromkeys(record["timing"]["hardware"] for record in records if record["timing"])
    lines += [f"Timed on {name}." for name in hardware]
    lines += [
        f"{name}: {text}" for name, text in flags.EXPLANATIONS.items() if any(name in r["flags"] for r in records)
    ]
    for record in records:
        for cause in dict.fromkeys(record["failed"].values()):
            names = ", ".join(name for name, other in record["failed"].items() if other == cause)
            lines.append(f"Failed: {record['model']} / {record['defense']} / {names}: {cause}")
    if any(record["pending"] for record in records):
        lines.append("Some cells are unfinished and so empty. The same command resumes them.")
    return lines


def _accuracies(records: list[Record]) -> list[Column]:
    return [Column(TITLES.get(name, name), _accuracy(name)) for name in measured_columns(records)]


def _accuracy(name: str) -> Callable[[Record], str]:
    def text(record: Record) -> str:
        if name not in record["correct"]:
            return "failed" if name in record["failed"] else ""
        figure = (record["published"] or {}).get(name)
        return f"{100 * record['correct'][name] / record['n']:.2f}" + (f" ({figure:.2f})" if figure else "")

    return text


def _with_interval(record: Record, name: str) -> str:
    if name not in record["intervals"]:
        return ""
    low, high = record["intervals"][name]
    return f"{100 * record['correct'][name] / record['n']:.1f} [{100 * low:.1f}, {100 * high:.1f}]"


def _change(comparison: Comparison) -> str:
    low, high = comparison["interval"]
    return f"{100 * comparison['change']:+.1f} [{100 * low:+.1f}, {100 * high:+.1f}]"


def _compared(text: Callable[[Comparison], str]) -> Callable[[Record], str]:
    return lambda record: text(record["comparison"]) if record["comparison"] else ""


def _field(key: str) -> Callable[[Record], str]:
    return lambda record: str(pick(record, key)[key])


def _seconds(name: str) -> Callable[[Record], str]:
    return lambda record: f"{record['seconds'][name]:,.1f}" if name in record["seconds"] else ""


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


def _defense(record: Record) -> str:
    chosen = record["fitted"].get("k")
    return str(record["defense"]) + (f" (k={chosen})" if chosen else "")


DEFENSE = Column("Defence", _defense, numeric=False)
CLOCK = [
    Column("Wall-clock ms", lambda record: _milliseconds(record["latency_ms"]) if record["latency_ms"] else ""),
    Column("Overhead", lambda record: f"{record['overhead']:.2f}x" if record["timing"] else ""),
]
CHANGE = Column("Change [95%]", _compared(_change))
VERDICT = Column("Verdict", lambda record: record["verdict"] or "", numeric=False)
FLAGS = Column("Flags", lambda record: ", ".join(record["flags"]), numeric=False)
