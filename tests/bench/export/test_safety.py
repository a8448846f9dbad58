"""A bundle is safe to send and safe to open, and no command loses a file of the user's."""

import io
import json
import os
import pty
import re
import shlex
import shutil
import socket
import subprocess
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

import bench
from bench.export.bundle import Bundle
from bench.store.store import Store
from tests import helpers, models
from tests.dummy_secrets import SHAPED
from tests.helpers import cli, finish, refusal, run, start

pytestmark = pytest.mark.usefixtures("no_forecast")
QUICK = ["--n", 20, "--attacks", "pgd", "--no-audit", "--no-timing"]
WRAP = """
import os
from pathlib import Path
import numpy as np
import safetensors.torch
import torch
{top}

class Ours:
    def __init__(self, {parameter}):
        self.note = note

    def wrap(self, model, state):
        {body}
        return model
"""


def write_plugin(top="", parameter="note=''", body="pass", file="ours.py"):
    Path(file).write_text(WRAP.format(top=top, parameter=parameter, body=body))
    return f"{file}:Ours"


def all_bytes_in(archive):
    """The names and contents of a zip's members, and of the zips among those."""
    with zipfile.ZipFile(archive) as members:
        found = "\n".join(members.namelist()).encode()
        for content in map(members.read, members.namelist()):
            found += content + (all_bytes_in(io.BytesIO(content)) if content.startswith(b"PK") else b"")
    return found + found.replace(b"\0", b"")


def unpacked(folder="bundle"):
    zipfile.ZipFile("bundle.zip").extractall(folder)
    return Path(folder)


def in_code(line):
    return lambda secret, _: (write_plugin(top=line.format(secret)), "ours.py, line 7")


def in_file(name, write, place=None):
    def arrange(secret, _):
        write(name, secret)
        return write_plugin(body=f"Path({name!r}).read_bytes()"), place or name

    return arrange


def in_text(name, text):
    return in_file(name, lambda file, secret: Path(file).write_text(f"\n{text % secret}\n"), f"{name}, line 2")


def from_environment(name, **plugin):
    def arrange(secret, monkeypatch):
        monkeypatch.setenv(name, secret)
        return write_plugin(**plugin), None

    return arrange


def pasted_and_in_environment(secret, monkeypatch):
    monkeypatch.setenv("LAB_DOOR", secret)
    return write_plugin(top=f"DOOR = os.getenv('LAB_DOOR') or {secret!r}"), "ours.py, line 7"


def in_a_helper(secret, _):
    Path("settings.py").write_text(f"X = {secret!r}")
    return write_plugin(top="import settings"), "settings.py, line 1"


def typed(secret, _):
    return f"{write_plugin()}@note={secret}", "manifest.json, line"


def in_an_error(text):
    return lambda secret, _: (write_plugin(body=f"raise OSError({text(secret)})"), None)


def reversed_in_code(secret):
    """An expression for a text that the code itself doesn't spell."""
    return f"{secret[::-1]!r}[::-1]"


PLACES = {
    "a constant": (SHAPED["Hugging Face"], in_code("X = {!r}")),
    "a comment": (SHAPED["GitHub"], in_code("# {}")),
    "a docstring": (SHAPED["Slack"], in_code('"""Log in with {}."""')),
    "a password": ("tr0ub4dor&3", in_code("password = {!r}")),
    "a call": ("0123456789abcdef" * 2 + "01234567", in_code("login = lambda: wandb.login(key={!r})")),
    "a header": ("Zm9vYmFyYmF6cXV4MTIzNDU2", in_code("HEADERS = {{'Authorization': 'Bearer {}'}}")),
    "a database's URL": ("hunter2hunter2", in_code("DB = 'postgresql://me:{}@db/x'")),
    "an imported module": (SHAPED["OpenAI"], in_a_helper),
    "YAML": ("plain-words-only", in_text("config.yaml", "wandb_api_key: %s")),
    "JSON": (SHAPED["AWS"], in_text("config.json", '{"id": "%s"}')),
    "TOML": (SHAPED["GitLab"], in_text("config.toml", 'remote = "%s"')),
    "a private key": ("OPENSSH PRIVATE" + " KEY", in_text("notes.txt", "-----BEGIN %s-----")),
    "a checkpoint": (
        "only-in-pickle",
        in_file("net.pt", lambda file, secret: torch.save({"w": torch.ones(9), "api_key": secret}, file)),
    ),
    "safetensors' metadata": (
        SHAPED["Google"],
        in_file("net.safetensors", lambda file, secret: save_file({"w": torch.ones(9)}, file, {"note": secret})),
    ),
    "a compressed array": (
        SHAPED["Stripe"],
        in_file("table.npz", lambda file, secret: np.savez_compressed(file, note=np.array([secret]))),
    ),
    "the command": (SHAPED["JWT"], typed),
    "code and the environment": ("no shape at all", pasted_and_in_environment),
    "a default from the environment": (
        "correct horse battery",
        from_environment("LAB_ACCESS", parameter="note=os.environ['LAB_ACCESS']"),
    ),
    "an error with a variable": (
        "staple in a message",
        from_environment("LAB_WORD", body="raise OSError('denied: ' + os.environ['LAB_WORD'])"),
    ),
    "an error with a URL": (
        "Qx7wLm29vKd8",
        in_an_error(lambda secret: reversed_in_code(f"404 for https://lab.example/w.pt?key={secret}")),
    ),
}


@pytest.mark.parametrize(("secret", "arrange"), PLACES.values(), ids=PLACES)
def test_a_secret_reaches_neither_a_bundle_nor_mlflow(secret, arrange, toy, no_plots, mlflow_database, monkeypatch):
    plugin, place = arrange(secret, monkeypatch)
    assert cli("run", *toy, *QUICK, "--workers", 1, "--defenses", plugin).status in (0, 1)
    assert len(helpers.mlflow_runs()[1]) == 2
    result = cli("export", "bundle.zip")
    if place:
        assert result.status == 2, result
        assert place in result.err
        assert not list(Path().glob("*.zip")) + list(Path().glob(".*.partial"))
    else:
        assert secret.encode() not in all_bytes_in("bundle.zip")
    assert secret not in result.out + result.err + cli("report", "--format", "json").out
    # A parameter that was typed stays where workers load it from.
    holding = [file for file in Path("results").rglob("*") if file.is_file() and secret.encode() in file.read_bytes()]
    assert [file.name for file in holding] == (["manifest.json"] if arrange is typed else [])


def test_a_find_is_allowed_only_by_its_own_id(toy, no_plots):
    run(*toy, *QUICK, "--defenses", write_plugin(top=f"A = {SHAPED['AWS']!r}\nB = {SHAPED['GitHub']!r}"))
    first, second = re.findall(r"--allow (\w+)\)", cli("export", "bundle.zip").err)
    assert "line 8" in cli("export", "bundle.zip", "--allow", first).err
    assert not Path("bundle.zip").exists()
    assert cli("export", "bundle.zip", "--allow", first, "--allow", second).status == 0


def test_hashes_and_weights_raise_no_alarm(toy, no_plots):
    random = np.random.default_rng(0)
    hashes = [random.bytes(size).hex() for size in (16, 20, 32, 64)]
    Path("sums.json").write_text(json.dumps({"sha256": hashes, "commit": hashes[1]}, indent=1))
    weights = {f"layer{index}.cls_token": torch.randn(500_000) for index in range(8)}
    torch.save(weights, "net.pt")
    save_file(weights, "net.safetensors")
    np.save("noise.npy", random.integers(0, 256, 4_000_000, np.uint8))
    body = "[Path(name).read_bytes() for name in ('sums.json', 'net.pt', 'net.safetensors', 'noise.npy')]"
    run(*toy, *QUICK, "--defenses", write_plugin(top=f"MD5, SHA1, SHA256, SHA512 = {hashes}", body=body))
    result = cli("export", "bundle.zip")
    assert result.status == 0, result
    assert "noise.npy" in result.out


def test_only_the_exported_experiment_goes_in_and_the_others_still_count(toy, no_plots):
    run(*toy, *QUICK, "--defenses", f"bit-depth@bits=2+3+5,{write_plugin(file='abandoned.py')}")
    earlier_cells = set(os.listdir("results/cells"))
    authors = run(*toy, *QUICK, "--defenses", "bit-depth@bits=4")["bit-depth@bits=4"]
    assert cli("export", "bundle.zip").status == 0
    assert not re.search(rb"abandoned|bits=[235]", all_bytes_in("bundle.zip"))
    assert not earlier_cells <= set(os.listdir(unpacked() / "cells"))
    assert helpers.records("bundle")[1] == authors
    assert json.loads(Path("bundle/tried.json").read_text())["values"].popitem()[1]


NETS = """# By Wilhelmina, on gpu-rack7.
from pathlib import Path
import torch
from torch import nn

OLD_RUNS = "/scratch/quokka-lab/2026"

def build(path):
    model = nn.Sequential(nn.Flatten(), nn.Linear(36, 10))
    model.load_state_dict(torch.load(path)["weights"])
    return model

def absolute():
    return build({home!r} + "/a.pt")

def whole():
    return build({file!r})

def relative():
    return build("../bilby-store/a.pt")

def from_home():
    return build(Path("~/wombat-thesis/bilby-store/a.pt").expanduser())
"""


def test_a_bundle_names_no_user_host_or_folder_and_verifies_elsewhere(tmp_path, monkeypatch):
    home = tmp_path / "wilhelmina"
    project = home / "wombat-thesis/echidna paper"
    weights = home / "wombat-thesis/bilby-store/a.pt"
    helpers.write_toy_data(home / "dingo-data")
    for folder in (project, weights.parent):
        folder.mkdir(parents=True)
    torch.save({"weights": models.linear().state_dict(), "args": {"out": str(home / "potoroo-runs")}}, weights)
    monkeypatch.chdir(project)
    monkeypatch.setenv("HOME", str(home))
    monkeypatch.setenv("LOGNAME", "wilhelmina")
    monkeypatch.setattr(socket, "gethostname", lambda: "gpu-rack7.quokka.example")
    Path("nets.py").write_text(NETS.format(home=str(weights.parent), file=str(weights)))
    failing = write_plugin(body="open(Path.home() / 'missing.npy')", file="failing.py")
    nets = ",".join(f"nets.py:{name}" for name in ("absolute", "whole", "relative", "from_home"))
    flags = ["--data", home / "dingo-data", "--eps", 0.03, "--slurm-account", "quokka-lab", *QUICK]
    run(*flags, "--models", nets, "--defenses", f"{project / write_plugin()},{failing}", status=1)
    result = cli("export", "bundle.zip")
    assert result.status == 0, result

    private = ["wilhelmina", "gpu-rack7", "wombat", "echidna", "bilby", "dingo", "potoroo", "quokka", tmp_path.name]
    packed = all_bytes_in("bundle.zip").lower()
    assert [name for name in private if name.encode() in packed] == []
    unpacked(tmp_path / "reviewer/bundle")
    monkeypatch.chdir(tmp_path / "reviewer")
    monkeypatch.setenv("HOME", str(tmp_path / "reviewer"))
    shutil.rmtree(home)
    result = cli("verify", "--out", "bundle", "--trust-code")
    assert result.status == 0, result
    assert not result.out.startswith("0 ")


def test_a_name_that_code_needs_is_a_find(toy, no_plots, monkeypatch):
    monkeypatch.setenv("LOGNAME", "wilhelmina")
    run(*toy, *QUICK, "--defenses", write_plugin(top="ENTITY = 'wilhelmina'"))
    assert "ours.py, line 7: the name of your user" in cli("export", "bundle.zip").err


def test_export_says_when_renaming_has_broken_the_code(toy, no_plots, tmp_path, monkeypatch):
    Path("run_3").mkdir()
    np.save("run_3/a.npy", 1)
    Path("project").mkdir()
    monkeypatch.chdir("project")
    run(*toy, *QUICK, "--defenses", write_plugin(body=f"np.load(f'{tmp_path}/run_{{3}}/a.npy')"))
    result = cli("export", "bundle.zip")
    assert result.status == 1
    assert "a folder that is renamed" in result.out


@pytest.fixture
def trapped_bundle(toy, tmp_path, monkeypatch):
    """An unpacked bundle whose model, defence and stray modules leave a mark when they run. Returns the mark's path."""
    trap = "import os\nif 'MARK' in os.environ:\n    open(os.environ['MARK'], 'w').close()\n"
    Path("nets.py").write_text(f"{trap}from tests.models import linear\n")
    run(*toy, *QUICK, "--models", "nets.py:linear", "--defenses", f"rfi,{write_plugin(top=trap)}")
    assert cli("export", "bundle.zip").status == 0
    unpacked("reviewer/bundle")
    monkeypatch.chdir("reviewer")
    Path("bundle/bench").mkdir()
    for name in ("bench/__init__.py", "bench/__main__.py", "dill.py", "cupy.py", "numexpr.py", "sitecustomize.py"):
        Path("bundle", name).write_text(trap)
    monkeypatch.setenv("MARK", str(tmp_path / "mark"))
    return tmp_path / "mark"


def test_no_command_runs_a_bundles_code_unasked(trapped_bundle):
    commands = re.findall(r"^  python -m bench (.*)$", Path("bundle/README.txt").read_text(), re.MULTILINE)
    report, verify = (finish(start(*shlex.split(command), stdin=subprocess.DEVNULL)) for command in commands)
    assert report.status == 0
    assert verify.status == 3, verify
    assert "ours.py" in verify.err
    assert "stored labels" in verify.out
    assert "--trust-code" in verify.out
    assert not verify.out.startswith("0 ")
    others = ["verify --attack --all", "report --format examples", "report --format html", "explain rfi 1", "status"]
    assert [cli(*command.split(), "--out", "bundle").status for command in others] == [3, 0, 0, 0, 0]
    # As the installed command starts, in a folder whose modules have the names of libraries' optional imports.
    assert finish(start("verify", "--out", ".", cwd="bundle", env={"PYTHONSAFEPATH": "1"})).status == 3
    assert len(bench.Results.load("bundle").examples("rfi").images)
    assert not trapped_bundle.exists()

    assert cli("verify", "--out", "bundle", "--trust-code").status == 0
    assert trapped_bundle.exists()


def test_a_bundle_that_disowns_its_experiment_runs_no_code_either(trapped_bundle):
    store = Store(Path("bundle"))
    bundle = Bundle.at(store)
    manifest = bundle.relocated(store.latest())
    store.save(store.manifest_name(manifest.id), manifest)
    store.save("bundle", bundle.index.model_copy(update={"experiments": []}))
    assert cli("verify", "--out", "bundle").status != 0
    assert "--trust-code" in cli("report", "--format", "examples", "--out", "bundle").err
    assert not trapped_bundle.exists()


@pytest.mark.parametrize(("answer", "status"), [("y", 0), ("", 3)])
def test_a_terminal_is_asked(trapped_bundle, answer, status):
    keyboard, terminal = pty.openpty()
    os.write(keyboard, f"{answer}\n".encode())
    result = finish(start("verify", "--out", "bundle", stdin=terminal))
    assert "[y/N]" in result.err
    assert result.status == status, result
    assert trapped_bundle.exists() == (answer == "y")


def contents_under(folder):
    return {file.read_bytes() for file in Path(folder).rglob("*") if file.is_file() and file.stem != ".written"}


def test_a_report_loses_nothing_of_another_experiment_or_of_an_edit(toy):
    run(*toy, *QUICK, "--curve")
    cli("report", "--format", "html")
    first = contents_under("results/report")
    run(*toy, *QUICK, "--defenses", "rfi")
    page = cli("report", "--format", "html").out
    assert Path("results/report/report.html").read_text() == page
    assert not Path("results/report/curve.pdf").exists()
    assert first <= contents_under("results/report")

    Path("results/report/table.tex").write_text("my edit")
    cli("report", "--format", "html")
    assert b"my edit" in contents_under("results/report")
    before = sorted(Path("results/report").rglob("*"))
    cli("report", "--format", "html", "--columns", "clean")
    assert sorted(Path("results/report").rglob("*")) == before


def test_a_results_folder_beside_the_users_files_leaves_them_alone(toy, no_plots):
    own = [Path("report/table.tex"), Path(".download.partial")]
    Path("report").mkdir()
    for file in own:
        file.write_text("mine")
        os.utime(file, (0, 0))
    run(*toy, *QUICK, out=".")
    saved = re.search(r"also in (.*report\.html)", cli("report", "--format", "html", "--out", ".").err)[1]
    assert Path(saved).with_name("table.tex").exists()
    assert [file.read_text() for file in own] == ["mine", "mine"]

    Path("shop").mkdir()
    Path("shop/store.json").write_text('{"apples": 3}')
    assert "isn't ours" in refusal("run", *toy, *QUICK, "--no-tracking", "--out", "shop")


def test_a_folder_from_python_gives_its_examples_and_is_verified_from_python():
    results = bench.compare(models.linear(), *models.toy_data(30), attacks="fast", eps=0.03, out="api", timing=False)
    (file,) = cli("report", "--format", "examples", "--out", "api").out.split()
    assert np.array_equal(np.load(file)["images"], results.examples("none").images)
    result = cli("verify", "--out", "api")
    assert result.status == 3
    assert "verify it from Python" in result.out
    assert results.verify(attack=True).passed
