"""Ways of writing one network. Each takes an `nn.Sequential` that ends in a linear layer."""

import warnings
from collections import namedtuple
from types import SimpleNamespace

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrizations, prune
from torch.utils.checkpoint import checkpoint


class Around(nn.Module):
    def __init__(self, network, call):
        super().__init__()
        self.network, self.call = network, call

    def forward(self, images):
        return self.call(self.network, images)


def around(call):
    return lambda network: Around(network, call)


def on_each_layer(change):
    def apply(network):
        with warnings.catch_warnings(action="ignore"):
            for layer in network.requires_grad_().modules():
                if isinstance(layer, nn.Conv2d | nn.Linear):
                    change(layer)
        return network

    return apply


def spectral(network):
    """Its first layer is divided by its largest singular value, which a hook puts back."""
    layer = next(each for each in network.requires_grad_().modules() if isinstance(each, nn.Conv2d | nn.Linear))
    largest, bias = float(torch.linalg.matrix_norm(layer.weight.detach().flatten(1), 2)), layer.bias
    nn.utils.spectral_norm(layer.train())
    for _ in range(300):
        next(iter(layer._forward_pre_hooks.values()))(layer, None)
    if bias is not None:
        bias.data /= largest
    layer.register_forward_hook(lambda _, __, output: output * largest)
    return network


def exported(network, shape):
    batch = ({0: torch.export.Dim.DYNAMIC},)
    return torch.export.export(network.eval(), (torch.rand(2, *shape),), dynamic_shapes=batch).module()


Outputs = namedtuple("Outputs", "logits aux")
WAYS = {
    "in place": around(lambda network, x: network(x.sub_(0.5).div_(0.25).mul(0.25).add(0.5))),
    "in place on its data": around(lambda network, x: (x.data.mul_(2), network(x - x.data / 2))[1]),
    "checkpointed": around(lambda network, x: checkpoint(network, x, use_reentrant=True)),
    "masked class": around(lambda network, x: F.pad(network(x), (0, 1), value=-torch.inf)),
    "logits attribute": around(lambda network, x: SimpleNamespace(logits=network(x))),
    "named tuple": around(lambda network, x: Outputs(network(x), None)),
    "dict": around(lambda network, x: {"features": x, "logits": network(x)}),
    "squeeze": around(lambda network, x: network(x).squeeze()),
    "squeeze, then softmax": around(lambda network, x: network(x).squeeze().log_softmax(1)),
    "weight norm": on_each_layer(nn.utils.weight_norm),
    "parametrised": on_each_layer(parametrizations.weight_norm),
    "pruned": on_each_layer(lambda layer: prune.identity(layer, "weight")),
    "spectral norm": spectral,
    "scripted": torch.jit.script,
    "frozen script": lambda network: torch.jit.freeze(torch.jit.script(network.eval())),
    "script inside": lambda network: nn.Sequential(nn.Identity(), torch.jit.script(network)),
    "double": lambda network: network.double(),
}
