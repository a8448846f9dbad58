"""The hashes and the probe, apart from any run."""

import collections
import functools
import importlib
import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

from bench.config import imports
from bench.config.hashing import content, source
from bench.store.behaviour import Behaviour, Reading
from defenses.rfi import Rfi


class Holder:
    def __init__(self, value):
        self._value = value


@dataclass(slots=True)
class Slotted:
    value: float


def linear(number):
    layer = nn.Linear(2, 2)
    nn.init.constant_(layer.weight, number)
    nn.init.zeros_(layer.bias)
    return nn.Sequential(layer)


def hooked(number):
    layer = nn.Identity()
    layer.register_forward_pre_hook(lambda _, inputs: inputs[0] * number)
    return layer


def buffered(number):
    layer = nn.Identity()
    layer.register_buffer("hidden", torch.tensor(number), persistent=False)
    return layer


def cyclic(number):
    holder = Holder([number])
    holder._value.append(holder)
    return holder


HIDING_PLACES = {
    "a nested dict": lambda number: {"a": [({"b": number},)]},
    "a set": lambda number: {number, "text"},
    "a deque": lambda number: collections.deque([number]),
    "an array": lambda number: np.full(5000, 1.0) + number * (np.arange(5000) == 2500),
    "an array of objects": lambda number: np.array([None, number]),
    "a slot": Slotted,
    "a closure": lambda number: lambda: number,
    "a default": lambda number: lambda x=number: x,
    "a partial": lambda number: functools.partial(max, number),
    "a bound method": lambda number: Holder(number).__init__,
    "a class attribute": lambda number: type("Made", (), {"value": number})(),
    "a decorated closure": lambda number: torch.no_grad()(lambda: number),
    "which lambda": lambda number: (lambda x: x + 1) if number == 1 else (lambda x: x - 1),
    "which function of torch": lambda number: torch.sin if number == 1 else torch.cos,
    "a layer's setting": nn.LeakyReLU,
    "a hook": hooked,
    "a buffer that isn't saved": buffered,
    "a sparse tensor": lambda number: (number * torch.eye(2)).to_sparse(),
    "bfloat16": lambda number: torch.tensor(number, dtype=torch.bfloat16),
    "int8 weights": lambda number: torch.ao.quantization.quantize_dynamic(linear(number), {nn.Linear}),
    "TorchScript's weights": lambda number: torch.jit.trace(linear(number), torch.ones(2)),
    "TorchScript's constants": lambda number: torch.jit.trace(nn.LeakyReLU(number), torch.ones(2)),
    "a traced graph": lambda number: torch.fx.symbolic_trace(nn.Sequential(nn.LeakyReLU(number))),
    "a cycle": cyclic,
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("hide", HIDING_PLACES.values(), ids=HIDING_PLACES)
def test_a_hash_sees_a_number_wherever_an_object_keeps_it(hide):
    first, again, other = (content.of_object(Holder(hide(number))) for number in (1.0, 1.0, 2.0))
    assert again == first
    assert other != first


SAMPLE = '''
"""Syntax whose tokens or trees differ between versions of Python."""
import enum, functools
from dataclasses import dataclass
from typing import NamedTuple
from torch import nn

class Mode(enum.Enum):
    SOFT = 1

class Size(NamedTuple):
    width: int = 3

@dataclass(frozen=True)
class Sample:
    mode: Mode = Mode.SOFT
    size: Size = Size()

    @functools.cached_property
    def area(self):
        return self.size.width**2

    def wrap(self, model, state):
        names = [f"{index!r:>{self.size.width}} {state=}" for index in range(LIMIT)]
        return nn.Sequential(*(lambda: [model for _ in names])())

LIMIT = 2
'''


def test_hashes_are_the_same_under_every_python_and_every_release():
    """If these change, every stored result of every user's plugin is computed again."""
    Path("sample.py").write_text(SAMPLE)
    sample = imports.load_attribute(f"{Path('sample.py').absolute()}:Sample")()
    network = nn.Sequential(nn.Conv2d(1, 1, 1), nn.BatchNorm2d(1), nn.ReLU(), nn.Flatten(), *linear(1.0)).eval()
    nn.init.ones_(network[0].weight)
    nn.init.ones_(network[0].bias)
    assert source.of_text(SAMPLE.encode()).startswith("c80084d6")
    assert content.of_object(sample).startswith("7bccd530")
    assert content.of_object(network).startswith("a7061e50")
    assert content.of_object(Rfi()).startswith("8f09f991")
    assert content.of_object(Rfi(3)).startswith("6a81a53c")


def test_code_with_no_file_is_known_by_its_bytecode():
    def hash_in_notebook(expression):
        namespace = {"__name__": "__main__"}
        exec(f"def purify(x):\n    return {expression}", namespace)
        return content.of_object(namespace["purify"])

    assert hash_in_notebook("x + 1") == hash_in_notebook("x + 1")
    assert hash_in_notebook("x + 1") != hash_in_notebook("x + 2")


def test_a_module_that_was_edited_but_not_reloaded_is_not_taken_for_the_new_code(monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    Path("edited_module.py").write_text("def purify(x):\n    return x + 1\n")
    module = importlib.import_module("edited_module")
    Path("edited_module.py").write_text("def purify(x):\n    return x + 2\n")
    stale = content.of_object(module.purify)
    assert stale != content.of_object(importlib.reload(module).purify)


def test_an_installed_one_file_module_does_not_count_other_projects_as_its_source():
    import isympy  # one file in site-packages, which imports all of SymPy

    assert len(source.of_module(vars(isympy))) == 1


def behaviour(values, platform="here", noise=0):
    return Behaviour(platform=platform, readings={"": Reading(values=values.tolist(), tolerance=1e-4, noise=noise)})


@pytest.fixture
def logits():
    values = np.random.default_rng(0).normal(size=(8, 10))
    values[:, 0] = -1e9  # a masked class must hide nothing
    return values


def test_the_probe_forgives_rounding(logits):
    assert behaviour(logits).agrees_with(behaviour(logits * (1 + 1e-5)))


def test_the_probe_forgives_a_jump_on_one_image_only_on_another_platform(logits):
    one_jump = logits.copy()
    one_jump[3] += 0.01
    assert not behaviour(logits).agrees_with(behaviour(one_jump))
    assert behaviour(logits).agrees_with(behaviour(one_jump, "another GPU"))


def test_the_probe_sees_a_change_on_every_image_even_on_another_platform(logits):
    assert not behaviour(logits).agrees_with(behaviour(logits + 0.01, "another GPU"))


def test_the_probe_forgives_a_change_within_the_models_own_noise(logits):
    noisy = behaviour(logits, noise=0.1)
    assert noisy.agrees_with(behaviour(logits + 0.01))
    assert not noisy.agrees_with(behaviour(logits + 0.1))
