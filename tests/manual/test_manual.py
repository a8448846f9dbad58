"""The manual is checked as a whole, and each page's commands are run as they are written."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from reports.analysis import flags
from tests import helpers
from tests.manual import options

DOCS = helpers.ROOT / "docs"
PAGES = [helpers.ROOT / "README.md", *sorted(DOCS.glob("*.md"))]
BLOCK = re.compile(r"(?:`(\w+\.\w+)`:\n\n)?```(\w+)\n(.*?)```", re.DOTALL)
MARK = re.compile(r"# Needs (a GPU|a download)")
# Another test runs the tutorial, with an installed wheel.
RUN_ELSEWHERE = {"walkthrough.md"}
# It would serve until Ctrl-C, so it is stopped once it has printed its link.
UI = 'coproc UI { exec python -m bench ui; }; read -r link <&"${UI[0]}"; kill $UI_PID; wait; [[ $link == http* ]]'


def commands(page):
    return [text for _, kind, text in BLOCK.findall(page.read_text()) if kind == "sh" and not MARK.match(text)]


def test_the_table_of_options_is_the_command_lines_own():
    assert options.PAGE.read_text() == options.updated_page(), "run python -m tests.manual.options"
    assert "| `--curve`" in options.PAGE.read_text()


def test_every_page_is_in_the_index_and_every_flag_is_explained():
    assert {page.name for page in PAGES} - set(re.findall(r"\]\(([\w.-]+)\)", (DOCS / "README.md").read_text())) == {
        "README.md"
    }
    assert [name for name in flags.EXPLANATIONS if f"`{name}`" not in (DOCS / "verdicts.md").read_text()] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(helpers.ROOT)))
def test_links_lead_somewhere_and_no_command_stands_outside_a_block(page):
    prose = BLOCK.sub("", page.read_text())
    assert not re.findall(r"`python3? [^`]*`", prose)
    for path, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", BLOCK.sub("", target.read_text()), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings], (
                path,
                anchor,
            )


@pytest.mark.slow
@pytest.mark.first
@pytest.mark.parametrize(
    "page", [p for p in PAGES if p.name not in RUN_ELSEWHERE and commands(p)], ids=lambda page: page.name
)
def test_a_pages_commands_run(page):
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
        elif kind in ("sh", "python") and not MARK.match(text):
            script = re.sub(r"^python -m bench ui\b.*", lambda _: UI, text, flags=re.MULTILINE)
            command = ["bash", "-ec", script] if kind == "sh" else [sys.executable, "-c", text]
            result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=900)
            assert result.returncode == 0, text + result.stdout + result.stderr
