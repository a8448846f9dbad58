"""A bundle, checked where none of the author's files exist."""

import re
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
    """Enters the author's working folder, and returns flags for `run`.

    Its three models find their weights beside their code, by a relative path, and by an absolute one outside it.
    """
    folder = tmp_path / "author/my project"
    outside = tmp_path / "author/checkpoints/absolute.pt"
    helpers.write_toy_data(folder / "data")
    outside.parent.mkdir()
    (folder / "code").mkdir()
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


def without_folders(report):
    return re.sub(r"[\s-]+", " ", re.sub(r"model=\S+", "", report))


def become_the_reviewer(tmp_path, monkeypatch):
    """Unpacks bundle.zip in another folder, enters that, and deletes all the author's files."""
    zipfile.ZipFile("bundle.zip").extractall(tmp_path / "reviewer/déballé")
    monkeypatch.chdir(tmp_path / "reviewer/déballé")
    shutil.rmtree(tmp_path / "author")


@pytest.mark.slow
def test_a_bundle_reports_and_verifies_after_the_original_is_deleted(project, tmp_path, monkeypatch):
    code = Path("code/nets.py")
    code.write_text(code.read_text().replace('Path(".token").read_text()', ""))  # a bundle would leave that file out
    save_tiny_ddpm(tmp_path / "author/ddpm")
    nets = ",".join(f"code/nets.py:{name}" for name in ("beside", "absolute", "relative"))
    run(*project, "--models", "code/nets.py:beside", "--defenses", "rfi@k=1+2", "--split", "val")
    defenses = f"jpeg+code/mine.py:Centre,rfi,diffpure@steps=1@model={tmp_path}/author/ddpm"
    run(*project, "--models", nets, "--defenses", defenses, "--seed", "0,1")
    authors_report = cli("report", "--all").out
    authors_verification = cli("verify", "--all").out
    result = finish(start("export", "bundle.zip", "--all"))  # in this process, the diffusion model is already loaded
    assert result.status == 0, result.out
    listed = ("the 30 clean images", "/code/layers.py", "/absolute.pt", "--seed 0,1", "torch 2.")
    for text in listed:
        assert text in result.out
    assert "test.npz" not in result.out

    become_the_reviewer(tmp_path, monkeypatch)
    assert without_folders(cli("report", "--all", "--out", ".").out) == without_folders(authors_report)
    assert Path("report/report.html").exists()
    elsewhere = finish(start("verify", "--all", "--trust-code", "--out", Path.cwd(), cwd=tmp_path))
    assert elsewhere.status == 0, elsewhere
    assert elsewhere.out.splitlines()[0] == authors_verification.splitlines()[0], elsewhere
    assert not authors_verification.startswith("0 ")

    for pattern in ("files/**/share.npy", "cells/*/*.examples.parquet"):
        file = next(Path().glob(pattern))
        content = file.read_bytes()
        file.write_bytes(content + b" ")
        result = cli("verify", "--all", "--out", ".")
        assert result.status == 1
        assert file.name in result.out
        file.write_bytes(content)
    test_images = next(file for file in Path("images").iterdir() if "train" not in file.name)
    helpers.flip_a_byte(test_images)
    assert cli("verify", "--all", "--out", ".").status == 1


@pytest.mark.slow
def test_the_demos_weights_are_packed(project, tmp_path, monkeypatch):
    run("--suite", "demo", "--n", 20, "--defenses", "rfi", "--attacks", "pgd", "--no-audit")
    assert cli("export", "bundle.zip").status == 0
    become_the_reviewer(tmp_path, monkeypatch)
    monkeypatch.setattr("bench.models.loaders.demo.SHIPPED", tmp_path / "missing.safetensors")
    assert cli("verify", "--out", ".").status == 0
    assert "bundle already" in refusal("export", "again.zip", "--out", ".")


ADDRESS = "postgresql://me:hunter2@localhost/mlflow"


@pytest.mark.parametrize(
    "option", [["--tracking-uri", ADDRESS], [f"--tracking-uri={ADDRESS}"]], ids=["apart", "joined"]
)
def test_a_password_for_mlflow_is_not_stored_or_packed(project, no_plots, option):
    run(*project, *option, "--models", "code/nets.py:beside", "--defenses", "none")
    assert "--no-audit --models code/nets.py:beside" in cli("export", "bundle.zip").out
    with zipfile.ZipFile("bundle.zip") as bundle:
        assert not any(b"hunter2" in bundle.read(name) for name in bundle.namelist())


def test_export_says_what_it_leaves_out_and_overwrites_only_a_bundle(project, no_plots):
    run(*project, "--models", "code/nets.py:absolute", "--defenses", "code/mine.py:Centre")
    assert ".token: it may hold a secret" in cli("export", "bundle.zip").out
    assert not any("token" in name for name in zipfile.ZipFile("bundle.zip").namelist())

    np.save("code/share.npy", 0.6)  # changes the defence after its run
    result = cli("export", "bundle.zip")
    assert result.status == 1
    assert "no longer gives the outputs" in result.out

    bench.evaluate(models.linear(), *models.toy_data(5), attacks="pgd", eps=0.03, out="api")
    assert "as an object" in cli("export", "api.zip", "--out", "api").out

    Path("thesis.zip").write_text("mine")
    assert "is no bundle" in refusal("export", "thesis.zip")
    assert "another experiment" in refusal("export", "api.zip")
    assert ".zip file" in refusal("export", "code")
    next(Path("results").glob("cells/*/0-30.parquet")).unlink()
    assert "is missing" in refusal("export", "other.zip")


READER = """
from pathlib import Path

class Reader:
    def fit(self, model, train):
        return {{}}

    def wrap(self, model, state):
        for name in {names}:
            Path(name).read_bytes()
        return model
"""


def test_a_bundle_holds_what_its_readme_lists_and_nothing_private(project, no_plots):
    private = ["keys/id_rsa", ".kaggle/kaggle.json", "credentials.json", "my.PEM"]
    link_target = "../.ssh/config"
    strays = ["results/notes/ideas.txt", "results/notes/credentials.json"]
    for name in (*private, link_target, *strays):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text("dummy secret")
    Path("table.npy").symlink_to(link_target)
    Path("classes.txt").write_text("cat")
    Path("reader.py").write_text(READER.format(names=[*private, "table.npy", "classes.txt"]))
    run(*project, "--models", "code/nets.py:beside", "--defenses", "reader.py:Reader")
    result = cli("export", "bundle.zip")
    assert result.status == 1
    assert "needs a file that is left out" in result.out
    for name in (*private, "table.npy"):
        assert f"{name}: it may hold a secret" in result.out
    with zipfile.ZipFile("bundle.zip") as bundle:
        assert not any(b"dummy secret" in bundle.read(name) for name in bundle.namelist())
        readme = bundle.read("README.txt").decode()
        files = [name for name in bundle.namelist() if not name.endswith("/") and name != "README.txt"]
    listed = readme[readme.index("It holds") : readme.index("It leaves out")]
    for name in files:
        # The user's files and the images are listed one by one, and the records by their folder.
        expected = name if name.startswith(("files", "images")) else Path(name).parts[0]
        assert expected in listed


def test_code_with_a_private_name_is_left_out_and_the_bundle_is_incomplete(project, no_plots):
    Path("code/credentials.py").write_text("")
    Path("code/mine.py").write_text(MINE.replace("import torch", "import credentials"))
    run(*project, "--models", "code/nets.py:beside", "--defenses", "code/mine.py:Centre")
    result = cli("export", "bundle.zip")
    assert result.status == 1
    assert "credentials.py is left out" in result.out
    assert not any(name.endswith("credentials.py") for name in zipfile.ZipFile("bundle.zip").namelist())


def test_export_removes_what_a_killed_one_left_and_spares_a_living_one(project, no_plots, monkeypatch):
    run(*project, "--models", "code/nets.py:beside", "--defenses", "none")
    left_by_a_killed_export = Path(f".{'a' * 32}.partial")
    left_by_a_killed_export.write_bytes(b"PK")
    another_programs = Path(".download.partial")
    another_programs.touch()
    copy = packing.shutil.copyfileobj

    def with_another_export_meanwhile(*arguments):
        monkeypatch.setattr(packing.shutil, "copyfileobj", copy)
        assert cli("export", "second.zip").status == 0
        return copy(*arguments)

    monkeypatch.setattr(packing.shutil, "copyfileobj", with_another_export_meanwhile)
    assert cli("export", "first.zip").status == 0
    assert list(Path().glob(".*.partial")) == [another_programs]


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
    become_the_reviewer(tmp_path, monkeypatch)
    result = cli("verify", "--out", ".", "--trust-code")
    assert result.status == 0, result
    assert not result.out.startswith("0 "), result
