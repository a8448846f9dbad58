"""Ways of writing one network, which should all get the same figures.

Each of `WAYS` takes an `nn.Sequential` that ends in a linear layer, and returns another module for the same function.
A "call" is a function of a network and images, which does the work of a `forward`.
"""

import warnings
from collections import namedtuple
from functools import partial
from types import SimpleNamespace

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrizations, prune
from torch.utils.checkpoint import checkpoint


class Around(nn.Module):
    """A module whose `forward` is `call(network, images)`."""

    def __init__(self, network, call):
        super().__init__()
        self.network = network
        self.call = call

    def forward(self, images):
        return self.call(self.network, images)


def around(call):
    """The way of writing a network that puts `call` around it."""
    return lambda network: Around(network, call)


def on_each_layer(change):
    """The way of writing a network that applies `change` to each convolution and linear layer."""

    def apply(network):
        with warnings.catch_warnings(action="ignore"):
            for layer in network.requires_grad_().modules():
                if isinstance(layer, nn.Conv2d | nn.Linear):
                    change(layer)
        return network

    return apply


def with_spectral_norm(network):
    """`network` with its first layer divided by its largest singular value, which a hook multiplies back."""
    network.requires_grad_()
    layer = next(module for module in network.modules() if isinstance(module, nn.Conv2d | nn.Linear))
    largest = float(torch.linalg.matrix_norm(layer.weight.detach().flatten(1), 2))
    bias = layer.bias
    nn.utils.spectral_norm(layer.train())
    (power_iteration,) = layer._forward_pre_hooks.values()
    for _ in range(300):
        power_iteration(layer, None)
    if bias is not None:
        bias.data /= largest
    layer.register_forward_hook(lambda _, __, output: output * largest)
    return network


def exported(network, shape):
    """`network` after `torch.export`, for any number of images of this shape."""
    batch = ({0: torch.export.Dim.DYNAMIC},)
    return torch.export.export(network.eval(), (torch.rand(2, *shape),), dynamic_shapes=batch).module()


def under(context):
    """The call that runs a network inside `context()`."""

    def call(network, images):
        with context():
            return network(images)

    return call


def with_own_gradient(network, images):
    """A call that takes a gradient inside, as written by someone who never runs it under `no_grad`."""
    point = images.detach().requires_grad_()
    (gradient,) = torch.autograd.grad(network(point).sum(), point)
    return network(images + 0 * gradient)


def leaving_gradients_on(network, images):
    """A call that turns gradients on, and never off again."""
    torch.set_grad_enabled(True)
    return network(images.requires_grad_())


def log_of_mean_softmax(network, images):
    """A call that averages two members' probabilities, which are sharp enough to underflow, before the logarithm."""
    probabilities = (40 * network(images)).softmax(1)
    return torch.stack([probabilities, probabilities]).mean(0).log()


def masking_worst_class(network, images):
    """A call that sets each image's lowest logit to -inf."""
    logits = network(images)
    return logits.scatter(1, logits.argmin(1, keepdim=True), -torch.inf)


def writing_to_data(network, images):
    """A call that doubles its input through `.data`, which autograd doesn't notice, and halves it for the network."""
    images.data.mul_(2)
    return network(images - images.data / 2)


class Ensemble(nn.Module):
    """The mean of two members that are left in train mode, where `nn.Module` doesn't look for layers.

    `keep` puts the list of members into some container, and `members` takes them out of it.
    """

    def __init__(self, network, keep, members):
        super().__init__()
        layers = nn.Dropout(), nn.BatchNorm1d(10, eps=1e-12)
        self.kept = keep([nn.Sequential(network, *layers).train()] * 2)
        self.members = members

    def forward(self, images):
        return sum(member(images) for member in self.members(self.kept)) / 2


autocast = partial(torch.autocast, "cpu", torch.bfloat16)
# Each can be written inside a model, or by a defence around it.
CALLS = {
    "logits in float64": lambda network, x: network(x).double(),
    "images in float64": lambda network, x: network(x.double()),
    "enable_grad": under(torch.enable_grad),
    "leaves gradients on": leaving_gradients_on,
    "takes a gradient": with_own_gradient,
    "log of softmax": lambda network, x: torch.log(F.softmax(40 * network(x), dim=1)),
    "log of softmax, in place": lambda network, x: (40 * network(x)).softmax(-1).clone().log_(),
    "log of nn.Softmax": lambda network, x: nn.Softmax(1)(1000 * network(x)).log(),
    "log of exponentials": lambda network, x: (40 * network(x)).log_softmax(1).exp().log(),
    "log of the mean softmax": log_of_mean_softmax,
    "masks its worst class": masking_worst_class,
}
# A defence is run with these as they are, and so has rounding or no gradients. A model isn't.
LOSSY_CALLS = {
    "autocast": under(autocast),
    "autocast, then float": lambda network, x: under(autocast)(network, x).float(),
    "logits in float16": lambda network, x: network(x).half(),
    "images in float16": lambda network, x: network(x.to(dtype=torch.float16)),
    "no_grad": under(torch.no_grad),
    "inference_mode": under(torch.inference_mode),
}
Outputs = namedtuple("Outputs", "logits aux")
WAYS = {
    "in place": around(lambda network, x: network(x.sub_(0.5).div_(0.25).mul(0.25).add(0.5))),
    "in place on its data": around(writing_to_data),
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
    "spectral norm": with_spectral_norm,
    "scripted": torch.jit.script,
    "frozen script": lambda network: torch.jit.freeze(torch.jit.script(network.eval())),
    "script inside": lambda network: nn.Sequential(nn.Identity(), torch.jit.script(network)),
    "double": lambda network: network.double(),
    "half weights": lambda network: Around(network.half(), lambda network, x: network(x.half())),
    "members in a list": lambda network: Ensemble(network, list, list),
    "members in a dict": lambda network: Ensemble(network.double(), lambda both: dict(enumerate(both)), dict.values),
    "members in an object": lambda network: Ensemble(network, lambda both: SimpleNamespace(all=both), lambda x: x.all),
    **{name: around(call) for name, call in (CALLS | LOSSY_CALLS).items()},
}
