"""Whatever computes the same function gets the same figures, however it is written, wrapped or saved."""

import copy
from contextlib import contextmanager
from functools import cache
from pathlib import Path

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
    def __init__(self, call):
        self.call = call

    def fit(self, model, train):
        return {}

    def wrap(self, model, state):
        return Around(model, self.call)


class Items(Dataset):
    """It never raises IndexError."""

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
TABLE = {"model": ALL_WAYS, "defence": CALLS | LOSSY_CALLS, "data": DATA, "caller": CALLERS}
QUICK = WAYS.keys() - TABLE["defence"].keys() | {"exported", "autocast", "log of softmax", "shuffled DataLoader"}
CASES = [
    pytest.param(part, way, marks=() if way in QUICK else pytest.mark.slow) for part in TABLE for way in TABLE[part]
]


def figures(network, defenses, test=TEST, train=TRAIN):
    options = {"attacks": ["apgd-ce", "fast"], "defenses": defenses, "train": train, "audit": False, "timing": False}
    table = bench.evaluate(network, test, eps=0.035, batch_size=32, **options)
    flags = set(table["flags"].iloc[-1].split()) - {"no-effect"}
    return table[["clean", "fast"]].to_numpy().tolist(), table["apgd-ce"].iloc[-1], flags


@cache
def plain_figures(*defenses):
    return figures(models.linear(), list(defenses))


@pytest.mark.parametrize(("part", "way"), CASES)
def test_each_way_gets_the_plain_twins_figures(part, way):
    written = TABLE[part][way]
    defenses = [] if part == "model" and way in HAVE_NO_HEAD else ["rfi@k=1"]
    if part == "defence":
        defenses = ["logit-scale@scale=1"]
        exact, apgd, flags = figures(models.linear(), {"twin": Calling(written)})
    elif part == "caller":
        network = models.linear()
        with written():
            exact, apgd, flags = figures(copy.deepcopy(network), defenses)
    elif part == "data":
        exact, apgd, flags = figures(models.linear(), defenses, written(*TEST), written(*TRAIN))
    else:
        exact, apgd, flags = figures(written(models.linear()), defenses)
    expected = plain_figures(*defenses)
    assert 0 < exact[0][1] < exact[0][0]
    if part == "defence" and way in LOSSY_CALLS:
        assert exact[1] == pytest.approx(expected[0][1], abs=4)  # one image
        assert flags <= {"misleading-gradients", "no-gradients", "tied-logits", "named-attacks-only"}
    elif way.startswith("log of"):  # their logits are scaled up, which blinds the cross-entropy
        assert exact == expected[0]
        assert flags <= {"saturated-loss", "named-attacks-only"}
    else:
        assert exact == expected[0]
        assert apgd == pytest.approx(expected[1], abs=4)
        assert flags == expected[2]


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
    from bench.config import wrappers

    images = models.toy_data(5, 2)[0]
    plain = models.linear(2)
    for code, call in [
        (wrappers.FIRST_OUTPUT, lambda net, x: (net(x), x)),
        (wrappers.ONE_OUTPUT, lambda net, x: net(x)[:, 1] - net(x)[:, 0]),
    ]:
        exec(code, names := {"nn": torch.nn, "F": torch.nn.functional})
        assert torch.equal(names["Logits"](Around(plain, call))(images).argmax(1), plain(images).argmax(1))
