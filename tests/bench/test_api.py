import random
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn

import bench
from tests import models
from tests.helpers import MODELS, PLUGINS, run
from tests.plugins import Blinkers, Detach

pytestmark = pytest.mark.usefixtures("no_forecast", "short_search")


def test_the_api_evaluates_in_eval_mode_and_leaves_the_caller_alone():
    model, images = models.convolutional(), models.toy_data(30)[0]
    labels = model.eval()(images).argmax(1)
    wrapped, weights = nn.DataParallel(model.train()), [tensor.clone() for tensor in model.state_dict().values()]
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
