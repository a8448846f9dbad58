"""docs/walkthrough.md, run as it is written, with the installed package."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests import helpers


@pytest.mark.first
def test_the_walkthrough_leads_to_a_table_and_a_bundle_that_verifies_alone(tmp_path):
    if not shutil.which("pdflatex"):
        pytest.skip("needs pdflatex")
    install = [sys.executable, "-m", "pip", "install", "--no-deps", "--no-index", "--no-build-isolation", "-q"]
    subprocess.run([*install, "--target", "site", helpers.ROOT], check=True, capture_output=True)
    page = (helpers.ROOT / "docs/walkthrough.md").read_text()
    *authors, reviewers = re.findall(r"```sh\n(.*?)```", page, re.DOTALL)

    def shell(script, folder):
        path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
        # Its own cache, which goes with the folder.
        own = {"PYTHONPATH": f"{tmp_path}/site", "PATH": path, "DEFENSE_BENCH_CACHE": f"{tmp_path}/{folder}/cache"}
        result = subprocess.run(
            ["bash", "-ec", script], cwd=folder, env=os.environ | own, capture_output=True, text=True
        )
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout

    for folder in ("author", "reviewer"):
        Path(folder).mkdir()
    Path("author/contrast.py").write_text(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1])
    shell("".join(authors), "author")
    table = Path("author/table.tex").read_text()
    assert table.count("Ours") == 2
    assert table.count(r"$\pm$") > 20
    assert "minus that of bit-depth" in table
    assert "Overfull" not in Path("author/paper.log").read_text()
    shutil.move("author/bundle.zip", "reviewer")
    shutil.rmtree("author")
    checked = re.search(r"([\d,]+) adversarial images checked: 0 problem", shell(reviewers, "reviewer"))
    assert int(checked[1].replace(",", "")) > 300
