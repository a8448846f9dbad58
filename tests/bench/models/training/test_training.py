import runpy
from pathlib import Path

import pytest
import torch

from bench.data.sources import digits
from bench.models.training import checkpoint, loop, networks
from tests import helpers
from tests.helpers import cli, refusal

SMALL = ["--arch", "small", "--dataset", "digits", "--eps", 0.2, "--steps", 4, "--batch-size", 64, "--device", "cpu"]


@pytest.mark.slow
def test_each_recipe_trains_and_the_adversarial_ones_are_clearly_more_robust():
    for recipe in ("standard", "pgd", "iat", "cw", "robust-features"):
        result = cli("train", "--recipe", recipe, *SMALL, "--epochs", 10, "--inversion-steps", 60)
        assert result.out == f"checkpoints/{recipe}.safetensors\n", result
    helpers.run("--suite", "table1", "--dataset", "digits", "--n", 200, "--eps", 0.2)
    correct = {row["model"].partition(".")[0]: row["correct"] for row in helpers.records() if row["defense"] == "none"}
    assert all(counts["clean"] > 170 for counts in correct.values()), correct
    for recipe in ("pgd", "iat", "cw"):
        assert correct[recipe]["pgd"] > correct["standard"]["pgd"] + 40, correct


def test_an_interrupted_training_ends_as_an_unbroken_one():
    training = checkpoint.Training(recipe="iat", arch="small", epochs=4, steps=1)

    def interrupt(line):
        if "epoch 2/" in line:
            raise KeyboardInterrupt

    def train(path, log):
        loop.train(training, digits("test"), Path(path), torch.device("cpu"), log)

    with pytest.raises(KeyboardInterrupt):
        train("broken.safetensors", interrupt)
    lines = []
    train("broken.safetensors", lines.append)
    train("whole.safetensors", print)
    assert len(lines) == 2  # one for each epoch that was left
    assert Path("broken.safetensors").read_bytes() == Path("whole.safetensors").read_bytes()


def test_other_settings_never_overwrite_a_checkpoint():
    flags = ["train", "--recipe", "standard", *SMALL, "--epochs", 1]
    assert cli(*flags).status == 0
    assert "another momentum" in refusal(*flags, "--momentum", 0.1)


def test_a_misspelt_recipe_is_refused_with_the_known_ones():
    assert "'pgd'" in refusal("train", "--recipe", "pdg")


def test_resnet18_has_the_cifar_forms_size():
    model = networks.resnet18((3, 32, 32), 10)
    assert sum(parameter.numel() for parameter in model.parameters()) == 11_173_962
    assert model(torch.rand(2, 3, 32, 32)).shape == (2, 10)


def test_the_ntk_script_finds_what_the_algebra_says(capsysbinary):
    # The change is |u.w| / d for a linear network's own outputs, and goes as 1 / sqrt(eigenvalue) for random labels.
    runpy.run_path(str(helpers.ROOT / "examples/ntk_features.py"), run_name="__main__")
    own, labels = capsysbinary.readouterr().out.splitlines()
    assert b"does not fall as" in own
    assert b"falls as" in labels
    assert Path("ntk-features.png").exists()
