"""Whatever computes the same function gets the same figures, however it is written, wrapped or saved."""

import copy
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import NamedTuple

import pytest
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset, TensorDataset

import bench
from tests import models
from tests.helpers import refusal, run
from tests.ways import CALLS, LOSSY_CALLS, WAYS, Around, autocast, exported

pytestmark = [
    pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:None of the inputs", "ignore::FutureWarning"),
    pytest.mark.usefixtures("no_forecast", "short_search"),
]
HAVE_NO_HEAD = {"masked class", "squeeze, then softmax", "scripted", "frozen script", "script inside", "exported"}
HAVE_NO_HEAD |= {name for name in WAYS if name.startswith(("log of", "members", "masks", "takes a"))}
ALL_WAYS = WAYS | {"exported": lambda network: exported(network, models.SHAPE)}
TEST = models.toy_data(33)
TRAIN = models.toy_data(100, seed=1)


class Calling:
    """A defence whose module is `call(model, images)`."""

    def __init__(self, call):
        self.call = call

    def fit(self, model, train):
        return {}

    def wrap(self, model, state):
        return Around(model, self.call)


class Items(Dataset):
    """A data set whose items are `item(image, label)`. It never raises IndexError, so only its length ends it."""

    def __init__(self, images, labels, item):
        self.images = images
        self.labels = labels
        self.item = item

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        return self.item(self.images[index % len(self)], int(self.labels[index % len(self)]))


class Stream(IterableDataset):
    def __init__(self, images, labels):
        self.pairs = list(zip(images, labels, strict=True))

    def __iter__(self):
        return iter(self.pairs)


@contextmanager
def default_dtype(dtype):
    """Sets PyTorch's default float type, and checks at the end that the code inside has left it so."""
    torch.set_default_dtype(dtype)
    try:
        yield
        assert torch.get_default_dtype() == dtype
    finally:
        torch.set_default_dtype(torch.float32)


DATA = {
    "float64 with a gradient": lambda x, y: (x.double().requires_grad_(), y.int()),
    "Dataset": TensorDataset,
    "Dataset of dicts": lambda x, y: Items(x, y, lambda image, label: {"image": image.numpy(), "label": label}),
    "shuffled DataLoader": lambda x, y: DataLoader(TensorDataset(x, y), 8, shuffle=True, drop_last=True),
    "DataLoader of a stream": lambda x, y: DataLoader(Stream(x, y), 8, drop_last=True),
}
CALLERS = {
    "autocast": autocast,
    "no_grad": torch.no_grad,
    "inference_mode": torch.inference_mode,
    "float64 by default": lambda: default_dtype(torch.float64),
}
DEFENSE_CALLS = CALLS | LOSSY_CALLS
QUICK = (WAYS.keys() - DEFENSE_CALLS.keys()) | {"exported", "autocast", "log of softmax", "shuffled DataLoader"}
# In points of accuracy: one of the 33 test images.
ONE_IMAGE = 4


def cases(ways):
    """The names of `ways` as parameters, of which only the `QUICK` ones are not slow."""
    return [pytest.param(way, marks=() if way in QUICK else pytest.mark.slow) for way in ways]


class Figures(NamedTuple):
    """What an evaluation found."""

    exact: list
    """Each row's clean accuracy and its accuracy under `fast`, which no way of writing may change."""
    apgd: float
    """The last row's accuracy under APGD-CE, which rounding can move."""
    flags: set
    """The last row's flags."""


def evaluate(network, defenses, test=TEST, train=TRAIN):
    options = {"attacks": ["apgd-ce", "fast"], "defenses": defenses, "train": train, "audit": False, "timing": False}
    table = bench.evaluate(network, test, eps=0.035, batch_size=32, **options)
    exact = table[["clean", "fast"]].to_numpy().tolist()
    clean, robust = exact[0]
    assert 0 < robust < clean, "the attack must break some images and leave others, or the figures show nothing"
    flags = set(table["flags"].iloc[-1].split()) - {"no-effect"}
    return Figures(exact, table["apgd-ce"].iloc[-1], flags)


@cache
def plain_figures(*defenses):
    """The figures of the network as it is plainly written."""
    return evaluate(models.linear(), list(defenses))


def assert_same_figures(found, expected, way):
    assert found.exact == expected.exact
    if way.startswith("log of"):  # their logits are scaled up, which blinds the cross-entropy
        assert found.flags <= {"saturated-loss", "named-attacks-only"}
    else:
        assert found.apgd == pytest.approx(expected.apgd, abs=ONE_IMAGE)
        assert found.flags == expected.flags


@pytest.mark.parametrize("way", cases(ALL_WAYS))
def test_each_way_of_writing_a_model_gets_the_plain_ones_figures(way):
    defenses = [] if way in HAVE_NO_HEAD else ["rfi@k=1"]
    found = evaluate(ALL_WAYS[way](models.linear()), defenses)
    assert_same_figures(found, plain_figures(*defenses), way)


@pytest.mark.parametrize("way", cases(CALLS))
def test_each_way_of_writing_a_defence_that_does_nothing_gets_the_plain_ones_figures(way):
    found = evaluate(models.linear(), {"twin": Calling(CALLS[way])})
    assert_same_figures(found, plain_figures("logit-scale@scale=1"), way)


@pytest.mark.parametrize("way", cases(LOSSY_CALLS))
def test_a_defence_that_only_rounds_or_cuts_gradients_gains_at_most_one_image(way):
    found = evaluate(models.linear(), {"twin": Calling(LOSSY_CALLS[way])})
    _, defended_row = found.exact
    _, plain_row = plain_figures("logit-scale@scale=1").exact
    assert defended_row == pytest.approx(plain_row, abs=ONE_IMAGE)
    assert found.flags <= {"misleading-gradients", "no-gradients", "tied-logits", "named-attacks-only"}


@pytest.mark.parametrize("way", cases(DATA))
def test_each_way_of_giving_the_data_gets_the_plain_ones_figures(way):
    found = evaluate(models.linear(), ["rfi@k=1"], DATA[way](*TEST), DATA[way](*TRAIN))
    assert_same_figures(found, plain_figures("rfi@k=1"), way)


@pytest.mark.parametrize("way", cases(CALLERS))
def test_no_mode_of_the_callers_changes_the_figures(way):
    network = models.linear()
    with CALLERS[way]():
        found = evaluate(copy.deepcopy(network), ["rfi@k=1"])
    assert_same_figures(found, plain_figures("rfi@k=1"), way)


def test_what_a_models_file_sets_as_it_is_imported_ends_there(toy):
    settings = "torch.set_grad_enabled(False); torch.autocast('cpu').__enter__(); torch.set_default_dtype(torch.double)"
    Path("net.py").write_text(f"import torch\nfrom tests import models\nmodel = models.linear()\n{settings}")
    flags = [*toy, "--n", 30, "--attacks", "fast", "--no-timing"]
    assert run(*flags, "--models", "net.py:model")["none"]["correct"] == run(*flags, out="plain")["none"]["correct"]
    assert torch.is_grad_enabled()
    assert not torch.is_autocast_enabled("cpu")
    assert torch.ones(1).dtype == torch.float


def test_a_torchscript_file_is_a_model(toy):
    torch.jit.script(models.linear()).save("net.pt")
    flags = [*toy, "--n", 50, "--attacks", "fast"]
    assert run(*flags, "--models", "net.pt")["none"]["correct"] == run(*flags, out="plain")["none"]["correct"]


@pytest.mark.parametrize(
    ("returned", "advice"),
    [
        ("Around(linear(), lambda net, x: (net(x), x))", "self[0](x)[0]"),
        ("Around(linear(), lambda net, x: {'scores': net(x)})", "self[0](x)[KEY]"),
        ("Around(linear(), lambda net, x: net(x)[:, :1].sigmoid())", "sigmoid removed"),
        ("Around(linear(), lambda net, x: net(x)[:, 0].sigmoid())", "sigmoid removed"),
        ("linear().state_dict()", "load_state_dict"),
        ("lambda x: x", "class Logits(nn.Module)"),
    ],
)
def test_what_is_almost_a_model_is_refused_with_the_wrapper_to_write(toy, returned, advice):
    Path("net.py").write_text(
        f"from tests.models import linear\nfrom tests.ways import Around\nmodel = lambda: {returned}"
    )
    assert advice in refusal("run", *toy, "--models", "net.py:model")


@pytest.mark.parametrize(
    ("file", "advice"), [("net.onnx", "onnx2torch.convert('net.onnx')"), ("net.pth", "load_state")]
)
def test_a_file_of_weights_is_refused_with_the_wrapper_to_write(toy, file, advice):
    torch.save(models.linear().state_dict(), file)
    assert advice in refusal("run", *toy, "--models", file)


def test_the_wrappers_that_refusals_show_work():
    from bench.config import wrappers

    images, _ = models.toy_data(5, 2)
    plain = models.linear(2)
    for code, call in [
        (wrappers.FIRST_OUTPUT, lambda net, x: (net(x), x)),
        (wrappers.ONE_OUTPUT, lambda net, x: net(x)[:, 1] - net(x)[:, 0]),
    ]:
        names = {"nn": torch.nn, "F": torch.nn.functional}
        exec(code, names)
        wrapped = names["Logits"](Around(plain, call))
        assert torch.equal(wrapped(images).argmax(1), plain(images).argmax(1))
