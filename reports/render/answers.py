"""The answer in words: a sentence or two for each defence."""

from reports.analysis import figures, lines
from reports.analysis.lines import Line
from reports.records import Record
from reports.render import tables
from reports.rows import BASELINE

VERDICTS = {
    "proven": "helps, by a proof",
    "better": "helps",
    "unverified": "seems to help, but the audit can't vouch for that",
    "worse": "does harm",
    "no evidence": "isn't shown to help or to harm",
}


def of(records: list[Record]) -> dict[str, list[tuple[Line, str]]]:
    """Under each heading: each line but the baseline's, unless that is alone, with what follows its name."""
    found = {}
    for heading, group in tables.grouped(lines.of(records), lambda line: tables.heading(line.first)).items():
        base = next((line for line in reversed(group) if line.first["defense"] == line.first["baseline"]), None)
        found[heading] = [(line, _sentences(line, base)) for line in group if line is not base or len(group) == 1]
    return found


def _sentences(line: Line, base: Line | None) -> str:
    column = "worst" if line.percents("worst") else "clean"
    own = line.percent(column)
    theirs = base.percent(column) if base and base is not line else None
    text = f"{VERDICTS[line.verdict]}. It " if line.verdict else ""
    if own is None:
        return "failed." if any(record["failed"] for record in line.records) else "has no results yet."
    text += f"keeps {own:.1f}% under attack" if column == "worst" else f"gets {own:.1f}% of the clean images right"
    if base and theirs is not None:
        text += f", against {theirs:.1f}% " + (
            "undefended" if base.first["defense"] == BASELINE else f"for {base.name}"
        )
    if (overhead := line.mean(lambda record: record["overhead"])) and line.first["defense"] != BASELINE:
        text += f", and takes {overhead:,.1f} times as long"
    for name, verdict in figures.verdicts(line.first).items():
        text += f". {line.first['figures'][name]['title']}: {verdict}"
    if any(record["failed"] for record in line.records):
        return f"{text}. Part of it failed."
    return f"{text}." + (f" Mind its {'flag' if len(line.flags) == 1 else 'flags'}." if line.flags else "")
