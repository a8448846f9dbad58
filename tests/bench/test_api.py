import inspect
import math
import random
from fractions import Fraction
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import event, given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import bench
from tests import models
from tests.helpers import MODELS, PLUGINS, attacked, run
from tests.plugins import Blinkers, Detach, Fgsm

pytestmark = pytest.mark.usefixtures("no_forecast", "short_search")


def random_states():
    """The state of each global random generator, in a form that == compares."""
    return {
        "torch": torch.get_rng_state().tolist(),
        "numpy": np.random.get_state(legacy=False)["state"]["key"].tolist(),
        "python": random.getstate(),
    }


def test_the_api_evaluates_in_eval_mode_and_leaves_the_caller_alone():
    model = models.convolutional()
    images = models.toy_data(30)[0]
    labels = model.eval()(images).argmax(1)
    wrapped = nn.DataParallel(model.train())
    weights = [tensor.clone() for tensor in model.state_dict().values()]
    original_images = images.clone()
    states_before = random_states()
    table = bench.evaluate(
        wrapped, images, labels, defenses=["rfi", "antiadv"], attacks="pgd@steps=5", train=(images, labels), audit=False
    )
    assert table.defense.tolist() == ["none", "rfi", "antiadv"]
    assert table.clean[0] == 100
    assert model.training
    assert all(parameter.requires_grad for parameter in model.parameters())
    assert all(parameter.grad is None for parameter in model.parameters())
    assert all(map(torch.equal, weights, model.state_dict().values()))
    assert torch.equal(images, original_images)
    assert random_states() == states_before
    assert not list(Path.cwd().iterdir())


def test_the_api_takes_defence_objects():
    images, labels = models.toy_data(200)
    table = bench.evaluate(
        models.fragile(), images, labels, defenses={"mine": Blinkers()}, attacks="fast", eps=[0.03, 0]
    )
    assert table.query("defense == 'mine'").verdict.tolist() == ["no evidence", "better"]


def test_the_api_refuses_normalised_images():
    images, labels = models.toy_data(200)
    with pytest.raises(bench.InputError, match="normalisation belongs inside"):
        bench.evaluate(models.linear(), images - 0.5, labels)


@pytest.mark.slow
def test_the_python_api_gives_what_the_command_gives(toy):
    flags = "--n 60 --attacks pgd@steps=2 --seed 0,1 --baseline Rival --split val --no-audit"
    defenses = f"Rival=rfi@k=1,Ours=jpeg+rfi@k=1+2,Own={PLUGINS}:Detach"
    run(*toy, *flags.split(), "--models", f"Net={MODELS}:linear", "--defenses", defenses)
    table = bench.evaluate(
        models.linear(),
        *models.toy_data(5),
        train=models.toy_data(300, seed=1),
        defenses={"Rival": "rfi@k=1", "Ours": "jpeg+rfi@k=1+2", "Own": Detach()},
        attacks="pgd@steps=2",
        eps=0.03,
        seed=range(2),
        baseline="Rival",
        split="val",
        label="Net",
        audit=False,
        out="api",
    )
    columns = ["label", "model_label", "seed", "split", "clean", "worst", "change", "p_adjusted", "verdict"]
    pd.testing.assert_frame_equal(table[columns], bench.load()[columns])
    pd.testing.assert_frame_equal(table, bench.load("api"))
    against_none = bench.load("api", baseline="none")
    assert against_none.verdict.isna().tolist() == [True] * 2 + [False] * 8  # none has no verdict, under either seed


def test_load_refuses_a_folder_with_no_results():
    with pytest.raises(bench.InputError, match="No results"):
        bench.load("nowhere")


def test_attack_objects_give_what_their_names_give():
    def row_under(attacks):
        return bench.evaluate(models.linear(), *models.toy_data(30), attacks=attacks, eps=0.05, timing=False).iloc[0]

    by_name = row_under([f"{PLUGINS}:Fgsm", "pgd@steps=1"])
    under_fgsm = by_name[f"{PLUGINS}:Fgsm"]
    under_pgd = by_name["pgd@steps=1"]
    assert under_fgsm < under_pgd

    labelled = row_under({"mine": Fgsm(), "weak": "pgd@steps=1"})
    assert labelled["mine"] == under_fgsm
    assert labelled["weak"] == under_pgd

    unlabelled = row_under([Fgsm(), "pgd@steps=1"])
    assert unlabelled["Fgsm"] == under_fgsm
    assert unlabelled["pgd@steps=1"] == under_pgd

    of_one_class = row_under([Fgsm(0), Fgsm()])
    assert of_one_class["Fgsm 1"] == by_name.clean
    assert of_one_class["Fgsm 2"] == under_fgsm


def test_an_attack_object_is_left_as_it_was_and_is_run_again_only_when_it_differs():
    class Counting:
        def __init__(self, size):
            self.size = size
            self.calls = 0

        def run(self, model, images, labels, context):
            self.calls += 1
            return Fgsm(self.size).run(model, images, labels, context)

    def stored_after(attack):
        bench.evaluate(models.linear(), *models.toy_data(10), attacks=attack, eps=0.03, timing=False, out="results")
        return attacked()

    attack = Counting(1)
    first = stored_after(attack)
    assert attack.calls == 0
    assert stored_after(attack) == first
    assert stored_after(Counting(0.5)) != first


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"attacks": {"worst": Fgsm()}}, "another column's"),
        ({"attacks": {"transfer": Fgsm()}}, "another column's"),
        ({"attacks": [nn.Identity()]}, "is no attack: it needs the methods run"),
        ({"defenses": {"mine": Detach}}, r"Give an instance: Detach\(\)"),
    ],
)
def test_plugins_that_would_be_misread_are_refused(arguments, message):
    with pytest.raises(bench.InputError, match=message):
        bench.evaluate(models.linear(), *models.toy_data(5), **arguments)


# Values that most arguments must refuse.
JUNK = [None, True, -1, 0, 1.5, 10**30, float("nan"), "", "x", "\0", b"x", [], [None], [[1]], {}, {1: 2}, object(), len]
JUNK += [Detach, torch.ones(2), torch.ones(2, 2), np.array(["a"]), np.float32(0.5), nn.Identity(), Path("/dev/null/x")]
DTYPES = [torch.float32, torch.float16, torch.bfloat16, torch.float64, torch.uint8, torch.int64, torch.bool]
# Each turns images x and labels y into the arguments `images` and `labels`.
CONTAINERS = [
    lambda x, y: (x, y),
    lambda x, y: (x.tolist(), y.tolist()),
    lambda x, y: (TensorDataset(x, y), None),
    lambda x, y: (DataLoader(TensorDataset(x, y), 2), None),
    lambda x, y: (list(zip(x, y, strict=True)), None),
]
UNUSUAL_BUT_VALID = {
    "defenses": ["rfi", [Detach()], {"mine": Detach()}],
    "attacks": ["none", Fgsm(), {"mine": Fgsm()}],
    "eps": [0, np.float32(0.1), torch.tensor([0.1, 0.2]), Fraction(8, 255)],
    "seed": [np.int64(1), range(2)],
    "batch_size": [1, np.int32(2)],
    "device": [torch.device("cpu")],
    "norm": ["L2", "l1"],
    "split": ["val"],
}


@st.composite
def images_and_labels(draw):
    """The arguments `images` and `labels`, in any container. Most draws are valid for the toy model."""

    def usually(valid, invalid, odds):
        return draw(st.sampled_from(valid * odds + invalid))

    count = usually([4, 3, 2, 1], [0], odds=4)
    shape = usually([(1, 6, 6), (6, 6), (6, 6, 1)], [(), (36,), (3, 6, 6), (1, 0, 6), (1, 1, 1)], odds=12)
    dtype = usually(DTYPES, [torch.complex64], odds=3)
    brightest = 1 if dtype.is_floating_point else 255
    images = torch.linspace(0, brightest, count * math.prod(shape)).view(count, *shape)
    images = images * usually([1], [-1, 300, math.nan], odds=30)

    label_shape = draw(st.sampled_from([(), (1,)]))
    label_dtype = draw(st.sampled_from(DTYPES))
    labels = torch.arange(count).view(count, *label_shape).to(label_dtype)
    labels = labels + usually([0], [-1, 10, 0.5], odds=30)

    in_container = draw(st.sampled_from(CONTAINERS))
    return in_container(images.to(dtype), labels)


@pytest.mark.slow
@settings(max_examples=150)
@given(images_and_labels(), st.none() | images_and_labels(), st.data())
def test_any_arguments_end_in_a_result_or_an_input_error(test, train, chosen):
    images, labels = test
    arguments = {"model": models.linear(), "images": images, "labels": labels, "train": train}
    arguments |= {"attacks": "none", "timing": False, "audit": False}
    for name in chosen.draw(st.sets(st.sampled_from(list(UNUSUAL_BUT_VALID)), max_size=3)):
        arguments[name] = chosen.draw(st.sampled_from(UNUSUAL_BUT_VALID[name]))
    parameters = list(inspect.signature(bench.evaluate).parameters)
    for name in chosen.draw(st.sets(st.sampled_from(parameters), max_size=1)):
        arguments[name] = chosen.draw(st.sampled_from(JUNK))
    try:
        table = bench.evaluate(**arguments)
    except bench.InputError:
        event("refused")
    else:
        event("result")
        assert 0 <= table.clean[0] <= 100
