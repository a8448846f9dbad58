import shutil
import subprocess
import sys
from pathlib import Path

from tests import helpers
from tests.helpers import PLUGINS


def test_the_working_folder_cannot_shadow_us_and_its_own_modules_still_load(toy):
    for name in ("attacks.py", "defenses/__init__.py", "reports/__init__.py", "statistics.py"):
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text("raise RuntimeError('the wrong one')")
    shutil.copy(PLUGINS, "mine.py")
    flags = ["--n", 10, "--attacks", "pgd", "--defenses", "mine:Chatty", "--no-tracking", "--workers", 2]
    result = helpers.finish(helpers.start("run", *toy, *flags))
    assert result.status == 0, result.err
    assert "mine:Chatty" in result.out
    assert "chatter" in result.err
    assert "chatter" not in result.out


def test_the_built_wheel_and_the_example_plugin_install_and_run(tmp_path):
    plugin = shutil.copytree(helpers.ROOT / "examples/plugin", tmp_path / "plugin")
    install = [sys.executable, "-m", "pip", "install", "--no-deps", "--no-index", "--no-build-isolation", "-q"]
    subprocess.run([*install, "--target", "site", helpers.ROOT, plugin], check=True, capture_output=True)
    installed = {"PYTHONPATH": str(tmp_path / "site")}
    flags = ["--suite", "demo", "--n", 20, "--defenses", "blur", "--attacks", "fgsm", "--no-tracking"]
    for arguments in (["run", *flags], ["report", "--format", "html"]):
        result = helpers.finish(helpers.start(*arguments, env=installed))
        assert result.status == 0, result.err
        assert "blur" in result.out, result.err
    base, blurred = helpers.records()
    assert base["correct"]["fgsm"] < base["correct"]["clean"]
    assert blurred["params"] == {"sigma": 0.5}
    assert (tmp_path / "site/bin/defense-bench").exists()
