"""Runs what docs/findings.md shows, and writes its tables into that page: python -m benchmarks.findings --help

The same command goes on from where it was stopped.
"""

import argparse
import re
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from bench.package import ROOT
from bench.results import selection
from bench.store.store import Store
from reports.render.json_format import to_json_list

Record = dict[str, Any]

SURVEY = {
    200: "rfi,rfi-opt,rfi-classwise,sodef,antiadv,jpeg,bit-depth,meansparse,logit-scale,random-subspace",
    100: "confidence,mahalanobis,squeeze,tte",
    30: "resize-pad,ig-defense,soap,aid",
    10: "noise,hedge,dent@batch=10,tent@batch=10",
}
"""The defences, by their number of images. A row that is random, or calls the network often, gets fewer."""


class Published(NamedTuple):
    """A run that repeats a published evaluation."""

    title: str
    model: str
    options: str
    figures: dict[str, tuple[int, str, str]]
    """By what is measured: which of the run's rows, which of its columns, and the published figure in percent."""


PUBLISHED = (
    Published(
        "`soap` on `soap_net`",
        "soap_net",
        "--defenses soap --attacks fast,transfer --n 200",
        {
            "Undefended, clean": (0, "clean", "86.1"),
            "Clean": (1, "clean", "83.7"),
            "Worst case": (1, "worst", "3.7"),
        },
    ),
    Published(
        "`soap@batch=100`, as its authors run it",
        "soap_net",
        "--defenses soap@batch=100 --attacks none --n 1000",
        {"Undefended, clean": (0, "clean", "86.1"), "Clean": (1, "clean", "83.7")},
    ),
    Published(
        "`antiadv` on `resnet20_adv`",
        "resnet20_adv",
        "--defenses antiadv --attacks apgd-ce,transfer --n 100 --no-audit",
        {
            "Undefended, worst case": (0, "worst", "62"),
            "APGD-CE on the defence": (1, "apgd-ce", "81"),
            "Transfer from the undefended model": (1, "transfer", "62"),
        },
    ),
    Published(
        "`sodef@solver=adjoint` on `resnet20_adv`",
        "resnet20_adv",
        "--defenses sodef@solver=adjoint,sodef --attacks apgd-ce,square,feature-matching,transfer --n 100 --no-audit",
        {
            "Undefended, worst case": (0, "worst", "65.0"),
            "APGD on the defence": (1, "apgd-ce", "about 79"),
            "Square on the defence": (1, "square", ""),
            "Feature matching": (1, "feature-matching", ""),
            "Worst case": (1, "worst", "64.1"),
            "APGD with exact gradients, as in plain `sodef`": (2, "apgd-ce", ""),
        },
    ),
    Published(
        "Weight noise, `resnet20_pni`",
        "resnet20_pni",
        "--defenses none --attacks pgd@steps=7,fast --n 100 --no-audit",
        {"PGD, with 7 steps": (0, "pgd@steps=7", "45.9"), "Worst case": (0, "worst", "")},
    ),
)


def run(out: Path, *options: str) -> list[Record]:
    """Runs or resumes one experiment on the command line, and returns its rows, the undefended one first."""
    command = [sys.executable, "-m", "bench", "run", "--no-tracking", "--workers", "1", "--out", str(out), *options]
    subprocess.run(command, check=True, stdout=sys.stderr)
    store = Store(out)
    return to_json_list(selection.load(store, store.chosen_commands()))


def accuracy(record: Record, column: str) -> str:
    """One column of a row in percent, with its 95% interval."""
    low, high = record["intervals"][column]
    return f"{100 * record['correct'][column] / record['n']:.1f} [{100 * low:.0f}, {100 * high:.0f}]"


def published_tables(out: Path, models: Path, data: str) -> Iterator[str]:
    """Repeats each of the `PUBLISHED` evaluations, and yields the Markdown table so far after each."""
    lines = ["| Defence | n | Measured | Published | Ours |", "|---|--:|---|--:|--:|"]
    for title, model, options, figures in PUBLISHED:
        flags = ["--models", f"{models / 'resnets.py'}:{model}", "--data", data, "--eps", "8/255", "--no-timing"]
        records = run(out / "published", *flags, *options.split())
        first_cells = f"{title} | {records[0]['n']:,}"
        for measured, (row, column, published) in figures.items():
            lines.append(f"| {first_cells} | {measured} | {published} | {accuracy(records[row], column)} |")
            first_cells = " |"
        yield "\n".join(lines)


def survey_tables(out: Path, model: str, eps: str, data: str, more: str = "") -> Iterator[str]:
    """Runs the `SURVEY`'s groups of defences on one model, and yields the Markdown table so far after each group.

    `more` is a comma list of further defences, which run with the first group.
    """
    lines = ["| Defence | n | Clean | Worst case | Change | Overhead | Verdict |", "|---|--:|--:|--:|--:|--:|---|"]
    for n, defenses in SURVEY.items():
        flags = ["--models", model, "--data", data, "--eps", eps, "--n", str(n), "--attacks", "fast,transfer"]
        lines += map(survey_line, run(out, *flags, "--defenses", f"{defenses},{more}"))
        yield "\n".join(lines)
        more = ""


def survey_line(record: Record) -> str:
    """A row of the survey's table."""
    name = re.sub(r"@source=.*", "", record["defense"])
    change = ""
    if comparison := record["comparison"]:
        low, high = comparison["interval"]
        change = f"{100 * comparison['change']:+.1f} [{100 * low:+.0f}, {100 * high:+.0f}]"
    overhead = f"{record['overhead']:.1f}×" if record["overhead"] else ""  # noqa: RUF001
    cells = [f"`{name}`", record["n"], accuracy(record, "clean"), accuracy(record, "worst"), change, overhead]
    return f"| {' | '.join(map(str, cells))} | {record['verdict'] or ''} |"


def write_table(name: str, table: str, page: Path = ROOT / "docs/findings.md") -> None:
    """Puts a table between the page's two comments for `name`."""
    start = f"<!-- {name} -->"
    end = f"<!-- end of {name} -->"
    before, _, rest = page.read_text().partition(start)
    _, _, after = rest.partition(end)
    page.write_text(f"{before}{start}\n\n{table}\n\n{end}{after}")


def main() -> None:
    """Makes the chosen tables."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", type=Path, required=True, help="the folder with resnets.py and nets.py")
    parser.add_argument("--data", required=True, help="CIFAR-10's folder")
    parser.add_argument("--out", type=Path, default=Path("findings"), help="for the results folders")
    parser.add_argument("tables", nargs="*", help="published, resnet20_adv or resnet20; default: all")
    arguments = parser.parse_args()
    out, data = arguments.out, arguments.data
    robust = f"{arguments.models / 'resnets.py'}:resnet20_adv"
    plain = f"{arguments.models / 'nets.py'}:resnet20"
    makers = {
        "published": published_tables(out, arguments.models, data),
        "resnet20_adv": survey_tables(out / "robust", robust, "8/255", data, f"mixednuts@source={plain}"),
        "resnet20": survey_tables(out / "plain", plain, "1/255", data),
    }
    for name in arguments.tables or makers:
        for table in makers[name]:
            write_table(name, table)


if __name__ == "__main__":
    main()
