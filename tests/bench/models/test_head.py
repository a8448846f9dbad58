import pytest
import torch
from torch import nn

from bench.models.classifier import find_head


class Forward(nn.Module):
    """Three linear layers, declared out of order, which `function(model, x)` calls as it likes."""

    def __init__(self, function):
        super().__init__()
        self.last = nn.Linear(8, 8)
        self.first = nn.Linear(8, 8)
        self.unused = nn.Linear(8, 8)
        self.function = function

    def forward(self, x):
        return self.function(self, x)


def calls_another_layer_afterwards(model, x):
    logits = model.last(x)
    model.unused(x)
    return logits


def rewrites_its_weights(model, x):
    model.last.weight.data = nn.functional.normalize(model.last.weight.data)
    return model.last(x)


@pytest.mark.parametrize(
    ("function", "path"),
    [
        (lambda model, x: model.last(model.first(x)), "last"),
        (calls_another_layer_afterwards, "last"),
        (lambda model, x: (model.last(x) + model.first(x)) / 2, None),
        (lambda model, x: model.last(x).relu_(), None),
        (lambda model, x: model.last(model.last(x)), None),
        (rewrites_its_weights, None),
    ],
)
def test_the_head_is_found_by_watching(function, path):
    assert find_head(Forward(function), torch.randn(4, 8)).path == path
