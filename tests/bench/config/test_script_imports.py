"""Each of a user's files runs as it would as a script, whatever other files a command names."""

import builtins
import importlib
import itertools
import subprocess
import sys
import textwrap
import zipfile
from pathlib import Path

import pytest

from tests import helpers, models
from tests.helpers import run

pytestmark = pytest.mark.usefixtures("no_forecast")
QUICK = ["--attacks", "pgd@steps=1", "--n", 100, "--no-audit", "--no-timing"]
HELPERS = ["utils.py", "lib/top.py", "lib/late.py", "late.py", "nets/bare.py", "attacks/pgd.py", "defenses/own.py"]
DEFENSE = """
import importlib

import torch
import utils
from attacks.pgd import NUMBER as IN_ATTACKS
from defenses import own
from defenses.base import Preprocessed
from lib import top


def numbers():
    import late
    import lib.late

    bare = importlib.import_module("nets.bare")
    return [utils.NUMBER, top.NUMBER, lib.late.NUMBER, late.NUMBER, bare.NUMBER, IN_ATTACKS, own.NUMBER]


class Favour(torch.nn.Sequential):
    def forward(self, images):
        (number,) = set(numbers())
        return self[0](images) + 1000 * torch.eye(10)[number]


class Ours:
    def fit(self, model, train):
        return {}

    def wrap(self, model, state):
        return Favour(Preprocessed(torch.nn.Identity(), model))
"""
COUNTS = {name: int((helpers.LABELS[:100] == number).sum()) for number, name in enumerate("abc")}


@pytest.fixture(autouse=True)
def _forget_users_modules(monkeypatch, tmp_path):
    monkeypatch.setattr(sys, "path", [*sys.path, str(tmp_path)])
    yield
    for name, module in list(sys.modules.items()):
        spec = vars(module).get("__spec__") if module else None
        if name.partition(".")[0] == "nets" or str(tmp_path) in str(getattr(spec, "origin", "")):
            del sys.modules[name]


def write(path, text):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(textwrap.dedent(text))


def repository(folder, number):
    """Its defence always answers the class `number`, and fails if any helper is another repository's."""
    for helper in HELPERS:
        write(f"{folder}/{helper}", f"NUMBER = {number}")
    write(f"{folder}/lib/top.py", "from lib import late\nfrom . import late as same\nNUMBER = same.NUMBER")
    write(f"{folder}/lib/__init__.py", "")
    write(f"{folder}/attacks/__init__.py", "")
    write(f"{folder}/ours.py", DEFENSE)


def three_repositories(order):
    for number, name in enumerate("abc"):
        repository(name, number)
    return ["--defenses", ",".join(f"{name}={name}/ours.py:Ours" for name in order)]


def clean_counts(out="results"):
    return {row["label"]: row["correct"]["clean"] for row in helpers.records(out)[1:]}


@pytest.mark.parametrize("order", ["abc", "cab"])
def test_three_repositories_whose_modules_share_names_each_get_their_own(toy, order):
    assert len(set(COUNTS.values())) == 3
    run(*toy, *QUICK, *three_repositories(order))
    assert clean_counts() == COUNTS


@pytest.mark.slow
@pytest.mark.parametrize(("order", "workers"), list(zip(itertools.permutations("abc"), [1, 2] * 3, strict=True)))
def test_they_do_in_any_order_and_in_workers(toy, order, workers):
    command = ["run", *toy, *QUICK, *three_repositories(order), "--workers", workers, "--no-tracking"]
    assert helpers.finish(helpers.start(*command)).status == 0
    assert clean_counts() == COUNTS


@pytest.mark.slow
def test_they_do_in_a_bundle_whose_originals_are_gone(toy):
    run(*toy, *QUICK, *three_repositories("abc"))
    assert helpers.finish(helpers.start("export", "bundle.zip")).status == 0
    assert sum(name.endswith("attacks/pgd.py") for name in zipfile.ZipFile("bundle.zip").namelist()) == 3
    for name in "abc":
        Path(name).rename(f"{name}-moved")
    zipfile.ZipFile("bundle.zip").extractall("unpacked")
    result = helpers.finish(helpers.start("verify", "--trust-code", "--out", ".", cwd="unpacked"))
    assert result.status == 0, result


def test_the_working_folders_module_is_used_only_by_a_file_that_has_none_beside_it(toy):
    repository("a", 0)
    repository("b", 1)
    Path("b/utils.py").rename("utils.py")
    run(*toy, *QUICK, "--defenses", "a=a/ours.py:Ours,b=b/ours.py:Ours")
    assert clean_counts() == {"a": COUNTS["a"], "b": COUNTS["b"]}


def test_a_file_that_puts_its_repository_on_the_path_gets_that_ones_modules(toy):
    for number, name in enumerate("ab"):
        repository(name, number)
        prelude = "import pathlib, sys\nsys.path.append(str(pathlib.Path(__file__).parents[1]))\n"
        write(f"{name}/scripts/ours.py", prelude + DEFENSE)
    run(*toy, *QUICK, "--defenses", "a=a/scripts/ours.py:Ours,b=b/scripts/ours.py:Ours")
    assert clean_counts() == {"a": COUNTS["a"], "b": COUNTS["b"]}


def test_an_edit_to_a_module_in_the_users_own_attacks_package_is_noticed(toy):
    repository("a", 0)
    flags = [*toy, *QUICK, "--defenses", "a/ours.py:Ours"]
    before = run(*flags)["Ours"]["id"]
    write("a/attacks/pgd.py", "NUMBER = 0\nUNUSED = 1")
    assert run(*flags)["Ours"]["id"] != before


@pytest.mark.parametrize("call", ["parse_args()", "parse_known_args()[0]"])
def test_a_helpers_argparse_sees_no_arguments(toy, call):
    write(
        "net.py",
        f"""
        import argparse
        from tests.models import linear

        parser = argparse.ArgumentParser()
        parser.add_argument("--num_classes", type=int, default=10)

        def model():
            return linear(parser.{call}.num_classes)
        """,
    )
    row = run(*toy, *QUICK, "--models", "net.py:model", "--defenses", "none")["none"]
    assert row["correct"]["clean"] == (models.linear()(helpers.IMAGES[:100]).argmax(1) == helpers.LABELS[:100]).sum()


PICKLED = """
import pathlib
import torch
{imports}

def model():
    return torch.load(pathlib.Path(__file__).with_name("net.pt"), weights_only=False)

if __name__ == "__main__":
    torch.save(Net(torch.nn.Flatten(), torch.nn.Linear(36, 10)), pathlib.Path(__file__).with_name("net.pt"))
"""
NET = """
import torch

class Net(torch.nn.Sequential):
    def forward(self, images):
        return super().forward(images) + 1000 * torch.eye(10)[{number}]
"""


@pytest.mark.slow
@pytest.mark.parametrize("is_in_script", [False, True])
def test_each_pickled_model_gets_the_class_beside_it(toy, is_in_script):
    for number, name in enumerate("ab"):
        net = NET.format(number=number)
        write(f"{name}/nets.py", net)
        write(f"{name}/load.py", PICKLED.format(imports=net if is_in_script else "from nets import Net"))
        subprocess.run([sys.executable, f"{name}/load.py"], check=True)
    run(*toy, *QUICK, "--models", "a=a/load.py:model,b=b/load.py:model", "--defenses", "none")
    assert [row["correct"]["clean"] for row in helpers.records()] == [COUNTS["a"], COUNTS["b"]]


@pytest.mark.slow
def test_a_fit_can_hand_its_own_functions_to_a_spawned_process(toy):
    for number, name in enumerate("ab"):
        write(f"{name}/utils.py", f"def number():\n    return {number + 1}")
        write(
            f"{name}/ours.py",
            """
            import multiprocessing
            import torch
            import utils

            def tenfold(function):
                import utils
                return 10 * function() + utils.number()

            class Ours:
                def fit(self, model, train):
                    with multiprocessing.get_context("spawn").Pool(1) as pool:
                        return {"number": torch.tensor(pool.apply_async(tenfold, [utils.number]).get(120))}

                def wrap(self, model, state):
                    return model
            """,
        )
    run(*toy, *QUICK, "--defenses", "a=a/ours.py:Ours,b=b/ours.py:Ours")
    assert [row["fitted"] for row in helpers.records()[1:]] == [{"number": 11}, {"number": 22}]


def test_imports_are_as_they_were_after_a_run(toy):
    before = builtins.__import__, importlib.import_module, sys.modules["attacks.pgd"]
    run(*toy, *QUICK, *three_repositories("a"))
    assert (builtins.__import__, importlib.import_module, sys.modules["attacks.pgd"]) == before
