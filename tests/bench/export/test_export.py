"""A bundle, checked where none of the author's files exist."""

import shutil
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

import bench
from bench.export import packing
from tests import helpers, models
from tests.diffusion import save_tiny_ddpm
from tests.helpers import cli, finish, refusal, run, start

pytestmark = pytest.mark.usefixtures("no_forecast")
NETS = """
from pathlib import Path
import torch
from safetensors.torch import load_file
from layers import build

def beside():
    return build(load_file(Path(__file__).parent / "beside.safetensors"))

def absolute():
    assert Path({absolute!r}).exists()
    Path(".token").read_text()
    return build(torch.load({absolute!r}))

def relative():
    return build(torch.load("data/relative.pt"))
"""
LAYERS = """
from torch import nn

def build(weights):
    model = nn.Sequential(nn.Flatten(), nn.Linear(36, 10))
    model.load_state_dict(weights)
    return model
"""
MINE = """
import numpy as np
import torch

class Centre:
    def fit(self, model, train):
        self.mean = train.images.mean(0)

    def wrap(self, model, state):
        share = float(np.load("code/share.npy"))
        model.register_forward_pre_hook(lambda _, x: x[0].lerp(self.mean, share))
        return model
"""


@pytest.fixture
def project(tmp_path, monkeypatch):
    """The author's working folder. Its weights are found in three ways, and one lies outside it."""
    folder = tmp_path / "author/my project"
    outside = tmp_path / "author/checkpoints/absolute.pt"
    helpers.write_toy_data(folder / "data")
    for each in (outside.parent, folder / "code"):
        each.mkdir()
    monkeypatch.chdir(folder)
    Path("code/nets.py").write_text(NETS.format(absolute=str(outside)))
    Path("code/layers.py").write_text(LAYERS)
    Path("code/mine.py").write_text(MINE)
    Path(".token").write_text("secret")
    np.save("code/share.npy", 0.3)
    save_file(models.linear().state_dict(), "code/beside.safetensors")
    torch.save(models.fragile().state_dict(), outside)
    torch.save(models.linear(needless=1).state_dict(), "data/relative.pt")
    return ["--data", "data", "--eps", 0.03, "--n", 30, "--attacks", "pgd", "--no-audit"]


def unpack(tmp_path, monkeypatch):
    zipfile.ZipFile("bundle.zip").extractall(tmp_path / "reviewer/déballé")
    monkeypatch.chdir(tmp_path / "reviewer/déballé")
    shutil.rmtree(tmp_path / "author")


@pytest.mark.slow
def test_a_bundle_reports_and_verifies_after_the_original_is_deleted(project, tmp_path, monkeypatch):
    Path("code/nets.py").write_text(Path("code/nets.py").read_text().replace('Path(".token").read_text()', ""))
    save_tiny_ddpm(tmp_path / "author/ddpm")
    nets = ",".join(f"code/nets.py:{name}" for name in ("beside", "absolute", "relative"))
    run(*project, "--models", "code/nets.py:beside", "--defenses", "rfi@k=1+2", "--split", "val")
    defenses = f"jpeg+code/mine.py:Centre,rfi,diffpure@steps=1@model={tmp_path}/author/ddpm"
    run(*project, "--models", nets, "--defenses", defenses, "--seed", "0,1")
    before = cli("report", "--all").out
    checked = cli("verify", "--all").out
    result = finish(start("export", "bundle.zip"))  # in this process, the diffusion model is already loaded
    assert result.status == 0, result
    said = ("the 30 clean images", "my project/code/layers.py", "checkpoints/absolute.pt", "--seed 0,1", "torch 2.")
    assert all(text in result.out for text in said), result.out
    assert "test.npz" not in result.out

    unpack(tmp_path, monkeypatch)
    assert cli("report", "--all", "--out", ".").out == before
    assert Path("report/report.html").exists()
    elsewhere = finish(start("verify", "--all", "--out", Path.cwd(), cwd=tmp_path))
    assert elsewhere.status == 0, elsewhere
    assert elsewhere.out == checked, elsewhere
    assert not checked.startswith("0 ")

    for pattern in ("files/**/share.npy", "cells/*/*.examples.parquet"):
        file = next(Path().glob(pattern))
        content = file.read_bytes()
        file.write_bytes(content + b" ")
        result = cli("verify", "--all", "--out", ".")
        assert result.status == 1
        assert file.name in result.out
        file.write_bytes(content)
    helpers.flip_a_byte(next(file for file in Path("images").iterdir() if "train" not in file.name))
    assert cli("verify", "--all", "--out", ".").status == 1


@pytest.mark.slow
def test_the_demos_weights_are_local_and_so_are_packed(project, tmp_path, monkeypatch):
    run("--suite", "demo", "--n", 20, "--defenses", "rfi", "--attacks", "pgd", "--no-audit")
    assert cli("export", "bundle.zip").status == 0
    unpack(tmp_path, monkeypatch)
    monkeypatch.setenv("DEFENSE_BENCH_CACHE", str(tmp_path / "empty"))
    assert cli("verify", "--out", ".").status == 0
    assert not (tmp_path / "empty").exists()
    assert "bundle already" in refusal("export", "again.zip", "--out", ".")


@pytest.mark.parametrize("joined", [False, True])
def test_a_password_for_mlflow_is_not_stored_or_packed(project, no_plots, joined):
    address = ["--tracking-uri", "postgresql://me:hunter2@localhost/mlflow"]
    arguments = [*project, *(["=".join(address)] if joined else address), "--models", "code/nets.py:beside"]
    run(*arguments, "--defenses", "none")
    assert "--no-audit --models code/nets.py:beside" in cli("export", "bundle.zip").out
    with zipfile.ZipFile("bundle.zip") as bundle:
        assert not any(b"hunter2" in bundle.read(name) for name in bundle.namelist())


def test_export_says_what_it_leaves_out_and_overwrites_only_a_bundle(project, no_plots):
    run(*project, "--models", "code/nets.py:absolute", "--defenses", "code/mine.py:Centre")
    assert ".token: it may hold a secret" in cli("export", "bundle.zip").out
    assert not any("token" in name for name in zipfile.ZipFile("bundle.zip").namelist())
    np.save("code/share.npy", 0.6)
    result = cli("export", "bundle.zip")
    assert result.status == 1
    assert "no longer gives the outputs" in result.out
    bench.evaluate(models.linear(), *models.toy_data(5), attacks="pgd", eps=0.03, out="api")
    assert "as an object" in cli("export", "api.zip", "--out", "api").out

    Path("thesis.zip").write_text("mine")
    assert "is no bundle" in refusal("export", "thesis.zip")
    assert ".zip file" in refusal("export", "code")
    next(Path("results").glob("cells/*/0-30.parquet")).unlink()
    assert "is missing" in refusal("export", "other.zip")


READER = """
from pathlib import Path

class Reader:
    def __init__(self, api_key=""):
        pass

    def fit(self, model, train):
        return {{}}

    def wrap(self, model, state):
        for name in {names}:
            Path(name).read_bytes()
        return model
"""


def test_a_bundle_holds_what_its_readme_lists_and_nothing_private(project, no_plots):
    private = ["keys/id_rsa", ".kaggle/kaggle.json", "credentials.json", "my.PEM", "../.ssh/config"]
    strays = ["results/notes/ideas.txt", "results/notes/credentials.json"]
    for name in (*private, *strays):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text("dummy secret")
    Path("table.npy").symlink_to(private.pop())
    Path("classes.txt").write_text("cat")
    Path("reader.py").write_text(READER.format(names=[*private, "table.npy", "classes.txt"]))
    run(*project, "--models", "code/nets.py:beside", "--defenses", "reader.py:Reader@api_key=abcdef12")
    result = cli("export", "bundle.zip")
    assert result.status == 0
    assert all(f"{name}: it may hold a secret" in result.out for name in (*private, "table.npy"))
    first, second = [line for line in result.err.splitlines() if line.startswith("Warning")]
    assert "classes.txt is packed" in first
    assert "command of experiment" in second
    with zipfile.ZipFile("bundle.zip") as bundle:
        assert not any(b"dummy secret" in bundle.read(name) for name in bundle.namelist())
        listed = bundle.read("README.txt").decode().partition("It holds")[2].partition("It leaves out")[0]
        files = [name for name in bundle.namelist() if not name.endswith("/") and name != "README.txt"]
    assert all((name if name.startswith(("files", "images")) else name.partition("/")[0]) in listed for name in files)


def test_code_that_holds_a_key_is_left_out_and_the_bundle_is_incomplete(project, no_plots):
    Path("code/keys.py").write_text("API_KEY = 'dummy-0123'")
    Path("code/mine.py").write_text(MINE.replace("import torch", "import keys"))
    run(*project, "--models", "code/nets.py:beside", "--defenses", "code/mine.py:Centre")
    result = cli("export", "bundle.zip")
    assert result.status == 1
    assert "keys.py is left out" in result.out
    assert not any(name.endswith("keys.py") for name in zipfile.ZipFile("bundle.zip").namelist())


def test_export_removes_what_a_killed_one_left_and_spares_a_living_one(project, no_plots, monkeypatch):
    run(*project, "--models", "code/nets.py:beside", "--defenses", "none")
    killed = Path(f".{'a' * 32}.partial")
    others = Path(".download.partial")
    killed.write_bytes(b"PK"), others.touch()
    add_needs = packing._add_needs

    def with_another_export_meanwhile(*arguments):
        monkeypatch.setattr(packing, "_add_needs", add_needs)
        assert cli("export", "second.zip").status == 0
        add_needs(*arguments)

    monkeypatch.setattr(packing, "_add_needs", with_another_export_meanwhile)
    assert cli("export", "first.zip").status == 0
    assert [*Path().glob(".*.partial")] == [others]


@pytest.mark.slow
def test_a_folder_that_transformers_saved_is_packed_and_not_called_published(project, no_plots, tmp_path, monkeypatch):
    import transformers

    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    sizes["initializer_range"] = 1.0  # so that its answers vary, and some are right
    config = transformers.ViTConfig(**sizes, image_size=6, patch_size=3, num_channels=1, num_labels=10)
    transformers.ViTForImageClassification(config).save_pretrained("tuned")
    transformers.ViTImageProcessor(size=6, image_mean=[0.5], image_std=[0.5]).save_pretrained("tuned")
    run(*project, "--models", f"hf:{Path('tuned').absolute()}", "--defenses", "none", "--n", 100)
    assert "published" not in cli("export", "bundle.zip").out
    unpack(tmp_path, monkeypatch)
    result = cli("verify", "--out", ".")
    assert result.status == 0, result
    assert not result.out.startswith("0 "), result
