from pathlib import Path

import pytest

from tests.helpers import MODELS, PLUGINS, refusal


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--defenses sodeff", "Did you mean sodef"),
        ("--defenses rfi@kk=2", "Did you mean k"),
        ("--defenses rfi@k=ten", "k can't be 'ten'"),
        ("--defenses rfi@k=0", "k must be above 0"),
        ("--defenses rfi@k", "@key=value"),
        ("--defenses rfi@k=1@k=2", "twice"),
        ("--defenses sodef@solver=euler", "'rk4', 'dopri5' or 'adjoint'"),
        ("--defenses missing.py:Mine", "No such file"),
        (f"--defenses {PLUGINS}:Detatch", "Did you mean Detach"),
        (f"--defenses {PLUGINS}:Fgsm", "is no defense"),
        ("--attacks apgd-cee", "Did you mean apgd-ce"),
        ("--models Carmon2019Unlabelled", "Did you mean Carmon2019Unlabeled"),
        ("--models Debenedetti2022Light_XCiT-S12,Addepalli2022Efficient_RN19", "Addepalli2022Efficient_RN18"),
        ("--models weights.pt", "FILE.py:function"),
        ("--models pgd.safetensors", "train --recipe"),
        (f"--models {MODELS}:toy_data", "failed to build"),
        ("--suite table4", "Did you mean table"),
        ("--eps 8", "Did you mean 8/255"),
        ("--eps -1", "from 0 up"),
        ("--eps nan", "from 0 up"),
        ("--eps 1/0", "from 0 up"),
        ("--eps ,", "from 0 up"),
        ("--n 0", "1,200 images"),
        ("--n 1201", "1,200 images"),
        ("--norm L0", "'Linf', 'L2' or 'L1'"),
        ("--device gpu", "Unknown device"),
        ("--device cuda:99", "CUDA devices"),
        ("--device cpu --precision tf32", "only on CUDA"),
        ("--batch-size 0", "batch_size"),
        ("--data nowhere", "not a folder"),
        ("--slurm-partition a;b", "slurm.partition"),
        ("--detach", "--executor slurm"),
        ("--out toy/test.npz", "is a file"),
    ],
    ids=lambda value: value[-30:],
)
def test_bad_input_is_refused_before_anything_is_written(toy, flags, message, monkeypatch):
    monkeypatch.setattr("bench.models.loaders.zoo.ZooModel.load", lambda self: pytest.fail("a download began"))
    assert message in refusal("run", *toy, *flags.split())
    assert not Path("results").exists()


@pytest.mark.parametrize("command", ["report", "status", "sync", "verify", "ui"])
def test_reading_an_empty_folder_is_refused(command):
    assert "No results" in refusal(command)


@pytest.mark.parametrize("seeds", ["0,x", "1,-1", ",", "0.5"])
def test_a_bad_seed_is_refused(toy, seeds):
    assert "seed" in refusal("run", *toy, "--seed", seeds)
