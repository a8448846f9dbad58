"""Rewrites the table of options in docs/commands.md from the command line itself: python -m tests.manual.options"""

import re
from pathlib import Path

import typer.main

from bench.cli.main import app

PAGE = Path(__file__).parents[2] / "docs/commands.md"


def updated_page():
    options = typer.main.get_command(app).commands["run"].params
    rows = [f"| `{'`, `'.join([*each.opts, *each.secondary_opts])}` | {each.help} |\n" for each in options]
    table = "| Option | Meaning |\n|---|---|\n" + "".join(rows)
    return re.sub(
        r"(?<=<!-- options -->\n\n).*?(?=\n<!-- /options -->)", lambda _: table, PAGE.read_text(), flags=re.DOTALL
    )


if __name__ == "__main__":
    PAGE.write_text(updated_page())
