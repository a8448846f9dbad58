"""Whatever computes the same function gets the same figures, however it is written, wrapped or saved."""

from functools import cache
from pathlib import Path

import pytest
import torch

import bench
from tests import models
from tests.helpers import refusal, run
from tests.ways import WAYS, exported

pytestmark = [
    pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:None of the inputs", "ignore::FutureWarning"),
    pytest.mark.usefixtures("no_forecast", "short_search"),
]
HAVE_NO_HEAD = {"masked class", "squeeze, then softmax", "scripted", "frozen script", "script inside", "exported"}
ALL_WAYS = WAYS | {"exported": lambda network: exported(network, models.SHAPE)}


def figures(network, defenses):
    (images, labels), train = models.toy_data(33), models.toy_data(100, seed=1)
    options = {"attacks": ["apgd-ce", "fast"], "defenses": defenses, "train": train, "audit": False}
    table = bench.evaluate(network, images, labels, eps=0.035, batch_size=32, **options)
    return table[["clean", "fast"]].to_numpy().tolist(), table["apgd-ce"][0], table["flags"][0]


@cache
def plain_figures(*defenses):
    return figures(models.linear(), list(defenses))


@pytest.mark.parametrize("way", ALL_WAYS)
def test_each_way_gets_the_plain_models_figures(way):
    defenses = [] if way in HAVE_NO_HEAD else ["rfi@k=1"]
    exact, apgd, flags = figures(ALL_WAYS[way](models.linear()), defenses)
    expected = plain_figures(*defenses)
    assert 0 < exact[0][1] < exact[0][0]
    assert (exact, apgd, flags) == (expected[0], pytest.approx(expected[1], abs=4), expected[2])


def test_a_call_under_inference_mode_on_a_model_built_there():
    with torch.inference_mode():
        inside = figures(models.linear(), ["antiadv"])
    assert inside == figures(models.linear(), ["antiadv"])


def test_a_torchscript_file_is_a_model(toy):
    torch.jit.script(models.linear()).save("net.pt")
    flags = [*toy, "--n", 50, "--attacks", "fast"]
    assert run(*flags, "--models", "net.pt")["none"]["correct"] == run(*flags, out="plain")["none"]["correct"]


@pytest.mark.parametrize(
    ("returned", "cure"),
    [
        ("Around(linear(), lambda net, x: (net(x), x))", "self[0](x)[0]"),
        ("Around(linear(), lambda net, x: {'scores': net(x)})", "self[0](x)[KEY]"),
        ("Around(linear(), lambda net, x: net(x)[:, :1].sigmoid())", "sigmoid removed"),
        ("Around(linear(), lambda net, x: net(x)[:, 0].sigmoid())", "sigmoid removed"),
        ("linear().state_dict()", "load_state_dict"),
        ("lambda x: x", "class Logits(nn.Module)"),
    ],
)
def test_what_is_almost_a_model_is_refused_with_the_wrapper_to_write(toy, returned, cure):
    Path("net.py").write_text(
        f"from tests.models import linear\nfrom tests.ways import Around\nmodel = lambda: {returned}"
    )
    assert cure in refusal("run", *toy, "--models", "net.py:model")


@pytest.mark.parametrize(("file", "cure"), [("net.onnx", "onnx2torch.convert('net.onnx')"), ("net.pth", "load_state")])
def test_a_file_of_weights_is_refused_with_the_wrapper_to_write(toy, file, cure):
    torch.save(models.linear().state_dict(), file)
    assert cure in refusal("run", *toy, "--models", file)


def test_the_wrappers_that_refusals_show_work():
    from bench.experiment import wrappers
    from tests.ways import Around

    images, plain = models.toy_data(5, 2)[0], models.linear(2)
    for code, call in [
        (wrappers.FIRST_OUTPUT, lambda net, x: (net(x), x)),
        (wrappers.ONE_OUTPUT, lambda net, x: net(x)[:, 1] - net(x)[:, 0]),
    ]:
        exec(code, names := {"nn": torch.nn, "F": torch.nn.functional})
        assert torch.equal(names["Logits"](Around(plain, call))(images).argmax(1), plain(images).argmax(1))
