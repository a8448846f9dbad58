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


def test_the_api_evaluates_in_eval_mode_and_leaves_the_caller_alone():
    model = models.convolutional()
    images = models.toy_data(30)[0]
    labels = model.eval()(images).argmax(1)
    wrapped = nn.DataParallel(model.train())
    weights = [tensor.clone() for tensor in model.state_dict().values()]
    before = torch.get_rng_state(), np.random.get_state()[1].copy(), random.getstate(), images.clone()
    table = bench.evaluate(
        wrapped, images, labels, defenses=["rfi", "antiadv"], attacks="pgd@steps=5", train=(images, labels), audit=False
    )
    assert table.defense.tolist() == ["none", "rfi", "antiadv"]
    assert table.clean[0] == 100
    assert model.training
    assert all(parameter.requires_grad and parameter.grad is None for parameter in model.parameters())
    assert all(map(torch.equal, weights, model.state_dict().values()))
    after = torch.get_rng_state(), np.random.get_state()[1], random.getstate(), images
    assert all(np.array_equal(*pair) for pair in [(before[i], after[i]) for i in (0, 1, 3)])
    assert before[2] == after[2]
    assert not list(Path.cwd().iterdir())


def test_the_api_takes_defence_objects_and_refuses_bad_input():
    images, labels = models.toy_data(200)
    table = bench.evaluate(
        models.fragile(), images, labels, defenses={"mine": Blinkers()}, attacks="fast", eps=[0.03, 0]
    )
    assert table.query("defense == 'mine'").verdict.tolist() == ["no evidence", "better"]
    with pytest.raises(bench.InputError, match="normalisation belongs inside"):
        bench.evaluate(models.linear(), images - 0.5, labels)


@pytest.mark.slow
def test_the_python_api_gives_what_the_command_gives(toy):
    flags = [
        "--n",
        60,
        "--attacks",
        "pgd@steps=2",
        "--seed",
        "0,1",
        "--baseline",
        "Rival",
        "--split",
        "val",
        "--no-audit",
    ]
    run(
        *toy,
        "--models",
        f"Net={MODELS}:linear",
        *flags,
        "--defenses",
        f"Rival=rfi@k=1,Ours=jpeg+rfi@k=1+2,Own={PLUGINS}:Detach",
    )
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
    assert bench.load("api", baseline="none").verdict.isna().tolist() == [True] * 2 + [False] * 8
    with pytest.raises(bench.InputError, match="No results"):
        bench.load("nowhere")


def test_attack_objects_give_what_their_names_give():
    def table(attacks):
        return bench.evaluate(models.linear(), *models.toy_data(30), attacks=attacks, eps=0.05, timing=False).iloc[0]

    named = table([f"{PLUGINS}:Fgsm", "pgd@steps=1"])
    expected = [named[f"{PLUGINS}:Fgsm"], named["pgd@steps=1"]]
    assert expected[0] < expected[1]
    assert table({"mine": Fgsm(), "weak": "pgd@steps=1"})[["mine", "weak"]].tolist() == expected
    assert table([Fgsm(), "pgd@steps=1"])[["Fgsm", "pgd@steps=1"]].tolist() == expected
    assert table([Fgsm(0), Fgsm()])[["Fgsm 1", "Fgsm 2"]].tolist() == [named.clean, expected[0]]


def test_an_attack_object_is_left_as_it_was_and_is_run_again_only_when_it_differs():
    class Counting:
        def __init__(self, size):
            self.size = size
            self.calls = 0

        def run(self, model, images, labels, context):
            self.calls += 1
            return Fgsm(self.size).run(model, images, labels, context)

    def stored(attack):
        bench.evaluate(models.linear(), *models.toy_data(10), attacks=attack, eps=0.03, timing=False, out="results")
        return attacked()

    attack = Counting(1)
    first = stored(attack)
    assert attack.calls == 0
    assert stored(attack) == first != stored(Counting(0.5))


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


JUNK = [None, True, -1, 0, 1.5, 10**30, float("nan"), "", "x", "\0", b"x", [], [None], [[1]], {}, {1: 2}, object(), len]
JUNK += [Detach, torch.ones(2), torch.ones(2, 2), np.array(["a"]), np.float32(0.5), nn.Identity(), Path("/dev/null/x")]
DTYPES = [torch.float32, torch.float16, torch.bfloat16, torch.float64, torch.uint8, torch.int64, torch.bool]
CONTAINERS = [
    lambda x, y: (x, y),
    lambda x, y: (x.tolist(), y.tolist()),
    lambda x, y: (TensorDataset(x, y), None),
    lambda x, y: (DataLoader(TensorDataset(x, y), 2), None),
    lambda x, y: (list(zip(x, y, strict=True)), None),
]
GOOD = {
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
def data(draw):
    """Mostly what the model takes."""
    count = draw(st.sampled_from([4, 3, 2, 1] * 4 + [0]))
    shape = draw(st.sampled_from([(1, 6, 6), (6, 6), (6, 6, 1)] * 12 + [(), (36,), (3, 6, 6), (1, 0, 6), (1, 1, 1)]))
    dtype = draw(st.sampled_from([*DTYPES * 3, torch.complex64]))
    images = torch.linspace(0, 1 if dtype.is_floating_point else 255, count * math.prod(shape)).view(count, *shape)
    scale = draw(st.sampled_from([1] * 30 + [-1, 300, math.nan]))
    labels = torch.arange(count).view(count, *draw(st.sampled_from([(), (1,)]))).to(draw(st.sampled_from(DTYPES)))
    labels = labels + draw(st.sampled_from([0] * 30 + [-1, 10, 0.5]))
    return draw(st.sampled_from(CONTAINERS))((scale * images).to(dtype), labels)


@pytest.mark.slow
@settings(max_examples=150)
@given(data(), st.none() | data(), st.data())
def test_any_arguments_end_in_a_result_or_an_input_error(test, train, chosen):
    arguments = {"model": models.linear(), "images": test[0], "labels": test[1], "train": train}
    arguments |= {"attacks": "none", "timing": False, "audit": False}
    for name in chosen.draw(st.sets(st.sampled_from(list(GOOD)), max_size=3)):
        arguments[name] = chosen.draw(st.sampled_from(GOOD[name]))
    for name in chosen.draw(st.sets(st.sampled_from(list(inspect.signature(bench.evaluate).parameters)), max_size=1)):
        arguments[name] = chosen.draw(st.sampled_from(JUNK))
    try:
        table = bench.evaluate(**arguments)
    except bench.InputError:
        event("refused")
    else:
        event("result")
        assert 0 <= table.clean[0] <= 100
