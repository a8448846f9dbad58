"""The manual builds as a site, by the command that CONTRIBUTING.md gives."""

import shlex
import subprocess
import sys
from urllib.parse import urlsplit

import pytest
from bs4 import BeautifulSoup

from tests import helpers
from tests.manual.test_manual import commands
from tests.manual.test_supported_names import supported_names


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("site")
    (build,) = commands(helpers.ROOT / "CONTRIBUTING.md")
    assert build == "mkdocs build --strict\n"
    command = [sys.executable, "-m", *shlex.split(build), "--site-dir", folder]
    result = subprocess.run(command, cwd=helpers.ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return folder


def parsed(page):
    return BeautifulSoup(page.read_text(), "html.parser")


def test_the_reference_has_every_supported_name_with_its_docstring(site):
    reference = parsed(site / "reference.html")
    names = [f"{module}.{name}" for module, name in supported_names()]
    assert [name for name in names if not reference.find(id=name)] == []
    assert "The largest perturbation, for pixels in [0, 1]" in reference.text


def test_links_out_of_the_docs_folder_lead_to_copies_on_the_site(site):
    for name in ("index.html", "architecture.html", "api.html", "repository/CHANGELOG.html"):
        page = site / name
        for link in parsed(page).find(role="main").find_all("a", href=True):
            target = (page.parent / urlsplit(link["href"]).path).resolve()
            assert target.is_relative_to(site.resolve()), link
            assert target.exists(), link
    assert "class Defense" in parsed(site / "repository/defenses/base.py.source.html").text
