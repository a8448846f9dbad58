import contextlib
import io
import json
import os
import runpy
import socket
import subprocess
import sys
import time
import zipfile
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import numpy as np
import pandas as pd
import torch
from PIL import Image

from bench.cli.main import run_cli
from bench.config.declarations import DefenseDeclaration
from bench.data import in_memory, sources
from bench.evaluation import memory_probe, preflight
from bench.models.defended import DefendedModel
from bench.models.model_and_data import ModelAndData
from bench.models.runtime import Runtime
from bench.store.notes import Traits
from tests import models

ROOT = Path(__file__).parent.parent
SHARED = ROOT.parent / "shared"
MODELS = ROOT / "tests/models.py"
PLUGINS = ROOT / "tests/plugins.py"


class CommandOutput(NamedTuple):
    status: int
    out: str
    err: str


def cli(*arguments):
    """The command line, in this process."""
    out = io.StringIO()
    err = io.StringIO()
    argv = mock.patch.object(sys, "argv", ["defense-bench", *map(str, arguments)])
    with argv, contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        try:
            run_cli()
        except SystemExit as stop:
            return CommandOutput(stop.code or 0, out.getvalue(), err.getvalue())
    raise AssertionError("the command line always exits")


def run(*arguments, out="results", status=0):
    """Runs an experiment, and returns its JSON rows by defence."""
    result = cli("run", "--no-tracking", "--workers", 1, "--device", "cpu", "--out", out, *arguments)
    assert result.status == status, result
    return {row["defense"].rpartition(":")[2]: row for row in records(out)}


def refusal(*arguments):
    result = cli(*arguments)
    assert result.status == 2, result
    assert not result.out
    message = result.err[result.err.index("Error: ") :]
    assert len(message.splitlines()) <= 2, message
    return message


def records(out="results"):
    return json.loads(cli("report", "--out", out, "--format", "json").out)


def samples(out="results", without=("distance", "margin")):
    """By default without the two columns that differ between two examples which break one image."""
    return pd.read_csv(io.StringIO(cli("report", "--out", out, "--format", "samples").out)).drop(columns=list(without))


def verdicts(attack, defense="none", out="results"):
    rows = samples(out).query("attack == @attack")
    rows = rows[rows.defense.str.endswith(defense)]
    return (rows.label == rows.prediction).to_numpy()


def written(out="results"):
    """Each stored block and fit, with the time that it was written."""
    files = [*Path(out).glob("cells/*/*.parquet"), *Path(out).glob("fitted/*.safetensors")]
    return {file: file.stat().st_mtime_ns for file in files}


def attacked(out="results"):
    """Each stored block, by its place in the folder, with the time that it was written."""
    return {file.relative_to(out): time for file, time in written(out).items() if "cells" in file.parts}


def unzip(archive, folder):
    zipfile.ZipFile(archive).extractall(folder)


def flip_a_byte(file):
    content = bytearray(file.read_bytes())
    content[len(content) // 3] ^= 0xFF
    file.write_bytes(content)


def start(*arguments, prefix=(), **options):
    """The command line, in a process of its own."""
    environment = os.environ | {"PYTHONPATH": str(ROOT)} | options.pop("env", {})
    command = [*prefix, sys.executable, "-m", "bench", *map(str, arguments)]
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen(command, env=environment, text=True, **streams | options)


def finish(process, timeout=400):
    try:
        out, err = process.communicate(timeout=timeout)
    finally:
        process.kill()
    return CommandOutput(process.returncode, out, err)


def wait_for(condition, seconds=200, pause=0.02):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(pause)
    return value


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def mlflow_runs(uri=None):
    from mlflow import MlflowClient

    client = MlflowClient(uri or f"sqlite:///{Path('results/mlflow.db').absolute()}")
    return client, client.search_runs([client.get_experiment_by_name("defense-bench").experiment_id])


def write_toy_data(folder, classes=10, n=1200):
    folder.mkdir(parents=True)
    for seed, (name, count) in enumerate([("test", n), ("train", 300)]):
        images, labels = models.toy_data(count, classes, seed)
        np.savez(folder / f"{name}.npz", images=images.numpy(), labels=labels.numpy())


def toy_flags(folder):
    """Writes the data, for a linear model whose answers are known."""
    write_toy_data(folder)
    return ["--models", f"{MODELS}:linear", "--data", str(folder), "--eps", "0.03"]


def exact_radii(layer, images, labels, norm):
    """The closed form for a linear classifier, where the box [0, 1] doesn't bind."""
    weight = layer.weight.detach().double()
    logits = images.flatten(1).double() @ weight.T + layer.bias.detach().double()
    lead = logits.gather(1, labels[:, None]) - logits
    slope = torch.linalg.vector_norm(weight[labels][:, None] - weight, {"Linf": 1, "L2": 2, "L1": np.inf}[norm], dim=2)
    return (lead / slope).scatter(1, labels[:, None], torch.inf).amin(1).clamp_min(0).numpy()


def provably_robust(layer, images, labels, norm, eps):
    return exact_radii(layer, images, labels, norm) > eps


def shared_model(name):
    return runpy.run_path(str(SHARED / "models/nets.py"))[name]().requires_grad_(False)


def shared_images(dataset, n):
    split = sources.load(dataset, str(SHARED / "data" / dataset), "test", Path())
    return split.images(slice(n)), split.labels[:n]


FAULTS = ROOT / "tests/faults.py"


def on_gpu(*arguments, **options):
    return run(*arguments, "--device", "cuda:1", **options)


def photograph(path, size=(300, 400), seed=0, mode="RGB"):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    coarse = Image.fromarray(np.random.default_rng(seed).integers(0, 256, (9, 9, 3), np.uint8))
    coarse.resize(size, Image.Resampling.BICUBIC).convert(mode).save(path, "JPEG")


class Payload:
    def __reduce__(self):
        return Path.touch, (Path("executed"),)


IMAGES, LABELS = (part[:200] for part in models.toy_data(1200))


def robust(model=None):
    return provably_robust((model or models.linear())[1], IMAGES, LABELS, "Linf", 0.03)


KINDS_OF_DEFENSE = ROOT / "tests/kinds_of_defense.py"


def defended_by(defense, network=None, images=IMAGES, labels=LABELS, **runtime):
    """With its traits, and no run around it."""
    device = torch.device("cpu")
    network = (network or models.linear()).eval().requires_grad_(False)
    model_and_data = ModelAndData(
        "toy", network, "", in_memory.read(images, labels, "images"), lambda: None, None, device
    )
    defended = DefendedModel(
        Runtime(device, 1, **runtime), model_and_data, defense, {}, DefenseDeclaration.read(defense, "it")
    )
    defended.traits = Traits(memory=memory_probe.memory_kind(defended))
    defended.traits = preflight.find_traits(defended.with_own_network())
    return defended
