"""How a suite file and flags become an experiment."""

import shutil
from pathlib import Path

import pytest

from bench.config import suite
from bench.errors import InputError
from tests import helpers
from tests.helpers import MODELS, refusal, run

pytestmark = pytest.mark.usefixtures("no_forecast")


def test_names_are_read_as_people_type_them():
    experiment, _ = suite.resolve("demo", {"defenses": " RFI, Anti-adv,,rfi,None,", "attacks": "APGD_CE", "norm": "l2"})
    assert [named.label for named in experiment.defenses] == ["none", "rfi", "antiadv"]
    assert [named.label for named in experiment.attacks] == ["apgd-ce"]
    assert [(threat.norm, threat.eps) for threat in experiment.threats] == [("L2", "0.5")]


def test_nearly_equal_radii_stay_apart(toy):
    run(*toy, "--n", 20, "--attacks", "pgd", "--eps", "8/255, 0.031, 16/510")
    assert [row["eps"] for row in helpers.records()] == ["0.031", "8/255"]


@pytest.mark.parametrize("saved", [{}, {"encoding": "utf-8-sig"}, {"newline": "\r\n"}])
def test_a_suite_file_is_read_however_it_was_saved_and_flags_override_it(toy, saved):
    folder = Path("mes expériences")
    shutil.copytree("toy", folder / "données")
    shutil.copy(MODELS, folder / "my nets.py")
    text = 'models = ["my nets.py:linear"]\ndata = "données"\nattacks = "pgd"\neps = 0.03\nn = 99\n'
    (folder / "suite.toml").write_text(text, **saved)
    row = run("--suite", folder / "suite.toml", "--n", 30, out="résultats 1")["none"]
    assert row["correct"] == run(*toy, "--attacks", "pgd", "--n", 30)["none"]["correct"]
    assert row["model"] == "my nets.py:linear"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('defences = ["rfi"]', "Did you mean defenses"),
        ('[slurm]\npartion = "gpu"', "Did you mean partition"),
        ('models = [{ nmae = "x" }]', "Did you mean name"),
        ("eps = 8/255", "not valid TOML"),
        ('n = "many"', "valid integer"),
        ("n = 5", "No models"),
        ("#" * 2**20 + "\n", "limit of 1 MiB"),
        (f"models = {[f'm{i}' for i in range(300)]}\neps = {[i / 1000 for i in range(100)]}", "limit is 100,000"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_suite_file_is_refused(text, message):
    Path("suite.toml").write_text(text)
    assert message in refusal("run", "--suite", "suite.toml")


@pytest.mark.parametrize("key", ["n", "models", "slurm", "slurm.cpus"])
def test_a_very_deep_toml_key_is_refused(key):
    Path("suite.toml").write_text(key + ".a" * 2000 + " = 1")
    assert "suite.toml" in refusal("run", "--suite", "suite.toml")


def test_imagenet_has_its_own_radius():
    for flags in ({"models": "timm:resnet18"}, {"models": "Salman2020Do_R18", "dataset": "imagenet"}):
        experiment, _ = suite.resolve(None, flags)
        assert experiment.threats[0].eps == "4/255"
    assert "Give --eps" in refusal("run", "--models", "timm:resnet18", "--norm", "L2")
    assert "Add --dataset imagenet" in refusal("run", "--models", "Salman2020Do_R18")


def test_several_norms_each_get_their_default_eps():
    experiment, _ = suite.resolve(None, {"models": "m.py:f", "norm": "l1, Linf,L2"})
    threats = [(threat.norm, threat.eps) for threat in experiment.threats]
    assert threats == [("Linf", "8/255"), ("L2", "0.5"), ("L1", "12")]


def test_several_norms_cannot_share_one_eps():
    with pytest.raises(InputError, match="several norms"):
        suite.resolve(None, {"models": "m.py:f", "norm": "Linf,L2", "eps": "0.1"})


def test_a_model_that_names_no_data_set_is_told_which_folder_it_would_read(tmp_path):
    with pytest.raises(InputError, match="put cifar10/ in"):
        suite.resolve(None, {"models": "zero-shot:org/name,timm:resnet18", "data": str(tmp_path), "eps": "0.1"})


def test_class_names_are_the_same_however_their_spaces_and_accents_were_typed(tmp_path):
    file = tmp_path / "names.txt"
    file.write_text("tabby\u00a0cat\n\u00a0\nsea \t lion\ncafe\u0301", "utf-8")
    experiment, _ = suite.resolve(None, {"models": "zero-shot:org/name", "classes": str(file)})
    assert experiment.models[0].classes == ("tabby cat", "sea lion", "café")
