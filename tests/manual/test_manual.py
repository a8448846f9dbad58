"""The manual is checked as a whole, and each page's commands are run as they are written."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import typer.main
import yaml

from bench import __version__
from bench.cli.main import app
from docs.hooks import anchor
from reports.analysis import flags
from tests import helpers
from tests.manual import options

DOCS = helpers.ROOT / "docs"
PAGES = [*(helpers.ROOT / f"{name}.md" for name in ("README", "CONTRIBUTING", "CHANGELOG")), *sorted(DOCS.glob("*.md"))]
BLOCK = re.compile(r"(?:`(\w+\.\w+)`:\n\n)?```(\w+)\n(.*?)```", re.DOTALL)
MARK = re.compile(r"# Needs (a GPU|a download)")
# Other tests run these: the tutorial with an installed wheel, the worked example with a check of its table, and the
# site's build in the repository.
RUN_ELSEWHERE = {"walkthrough.md", "verdicts.md", "CONTRIBUTING.md"}
# It would serve until Ctrl-C, so it is stopped once it has printed its link.
UI = 'coproc UI { exec python -m bench ui; }; read -r link <&"${UI[0]}"; kill $UI_PID; wait; [[ $link == http* ]]'


def commands(page):
    """The page's scripts that need no GPU and no download. A block that the reader saves as a file is none."""
    blocks = BLOCK.findall(page.read_text())
    return [text for name, kind, text in blocks if kind in ("sh", "python") and not name and not MARK.match(text)]


def run_commands(page):
    """Saves the page's files and runs its scripts, in the working folder."""
    shutil.copytree(helpers.ROOT / "examples", "examples")
    environment = os.environ | {
        "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
        "PYTHONPATH": f"{helpers.ROOT}:{Path('site').absolute()}",
        # What a page installs stays in this folder.
        **{"PIP_TARGET": "site", "PIP_NO_DEPS": "1", "PIP_NO_INDEX": "1", "PIP_NO_BUILD_ISOLATION": "0"},
    }
    for name, kind, text in BLOCK.findall(page.read_text()):
        if name:
            Path(name).write_text(text)
        elif text in commands(page):
            script = re.sub(r"^python -m bench ui\b.*", lambda _: UI, text, flags=re.MULTILINE)
            command = ["bash", "-ec", script] if kind == "sh" else [sys.executable, "-c", text]
            result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=900)
            assert result.returncode == 0, text + result.stdout + result.stderr


def test_the_table_of_options_is_the_command_lines_own():
    assert options.PAGE.read_text() == options.updated_page(), "run python -m tests.manual.options"
    assert "| `--curve`" in options.PAGE.read_text()


def test_every_page_is_in_the_index_and_every_flag_is_explained():
    listed = {(DOCS / link).resolve() for link in re.findall(r"\]\(([\w./-]+)\)", (DOCS / "README.md").read_text())}
    assert {page.resolve() for page in PAGES} - listed == {(DOCS / "README.md").resolve()}
    assert [name for name in flags.EXPLANATIONS if f"`{name}`" not in (DOCS / "flags.md").read_text()] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(helpers.ROOT)))
def test_links_lead_somewhere_and_no_command_stands_outside_a_block(page):
    prose = BLOCK.sub("", page.read_text())
    assert not re.findall(r"`python3? [^`]*`", prose)
    assert not re.findall(r"^\s*(?:\$ )?(?:python3? -m|pip install|defense-bench run|```).*", prose, re.MULTILINE)
    # A block of any other kind, such as `bash`, would never be run.
    assert {kind for _, kind, _ in BLOCK.findall(page.read_text())} <= {"sh", "python", "toml", "text"}
    for path, fragment in re.findall(r"\]\((?!https://)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        if fragment:
            headings = re.findall(r"^#+ (.*)", BLOCK.sub("", target.read_text()), re.MULTILINE)
            assert fragment in map(anchor, headings), (path, fragment)


def test_even_the_commands_that_need_a_gpu_or_a_download_use_options_that_exist():
    known = typer.main.get_command(app).commands
    scripts = [text for page in PAGES for _, kind, text in BLOCK.findall(page.read_text()) if kind == "sh"]
    calls = re.findall(r"python -m bench (\w+)([^;&\n]*)", "".join(scripts).replace("\\\n", " "))
    assert len(calls) > 30
    for name, arguments in calls:
        accepted = {option for each in known[name].params for option in (*each.opts, *each.secondary_opts)}
        assert {word for word in shlex.split(arguments, comments=True) if word.startswith("--")} <= accepted, arguments


def test_the_citation_is_of_this_version():
    assert yaml.safe_load((helpers.ROOT / "CITATION.cff").read_text())["version"] == __version__


@pytest.mark.slow
@pytest.mark.first
@pytest.mark.parametrize(
    "page", [p for p in PAGES if p.name not in RUN_ELSEWHERE and commands(p)], ids=lambda page: page.name
)
def test_a_pages_commands_run(page):
    run_commands(page)


@pytest.mark.slow
def test_the_worked_example_gives_the_worst_cases_and_verdicts_on_its_page():
    page = DOCS / "verdicts.md"
    run_commands(page)
    # The single attacks' columns are left out, as another CPU's rounding can move them.
    line = r"^\| `(\S+)` \| ([\d.]+) \|.*\| ([\d.]+) \| (?:`(.+)` )?\|$"
    printed = {
        defense: (float(clean), float(worst), verdict or None)
        for defense, clean, worst, verdict in re.findall(line, page.read_text(), re.MULTILINE)
    }
    measured = {}
    for row in json.loads(helpers.cli("report", "--format", "json").out):
        clean, worst = (100 * row["correct"][column] / row["n"] for column in ("clean", "worst"))
        measured[row["defense"]] = (clean, worst, row["verdict"])
    assert printed == measured
