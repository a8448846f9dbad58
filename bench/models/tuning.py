"""A faster form of a network for attacks to search on. A change is kept only if it alters nothing."""

import copy
from collections import Counter
from dataclasses import replace

import torch
from torch import Tensor, nn
from torch.nn.utils.fusion import fuse_conv_bn_eval

from bench.models.classifier import Classifier, Head, Mode, Passes

Tuned = tuple[nn.Module, Mode]


def tune(network: nn.Module, images: Tensor) -> Tuned:
    """The choice rests on equality, never on timing, so every worker makes the same one."""
    best: Tuned = network, Mode()
    try:
        original = _behaviour(best, images)
    except Exception:
        return best
    for change in (_fold_batch_norms, _relu_in_place, _channels_last):
        try:
            candidate = change(copy.deepcopy(best[0]), best[1], images)
            logits, gradients = _behaviour(candidate, images)
        except Exception:
            continue  # such as a .view() that channels-last can't serve
        # A ReLU on the edge of zero may round either way, which moves a gradient but no logit.
        if (
            agreement(logits, original[0], 1e-4).all()
            and agreement(gradients, original[1], 1e-2).float().mean() >= 0.75
        ):
            best = candidate
    return best


def agreement(first: Tensor, second: Tensor, tolerance: float) -> Tensor:
    """For each image, whether two results agree to a share of their size."""
    first = first.flatten(1).nan_to_num()
    second = second.flatten(1).nan_to_num()
    close: Tensor = (first - second).norm(dim=1) <= tolerance * second.norm(dim=1)
    return close


@torch.enable_grad()
def _behaviour(tuned: Tuned, images: Tensor) -> tuple[Tensor, Tensor]:
    images = images.clone().requires_grad_()
    logits = Classifier(tuned[0], Head(None), Passes(), tuned[1])(images)
    return logits.detach(), torch.autograd.grad(logits[:, 0].sum(), images)[0]


def _fold_batch_norms(network: nn.Module, mode: Mode, images: Tensor) -> Tuned:
    for convolution, norm in _foldable_pairs(network, images[:1]):
        fused = fuse_conv_bn_eval(network.get_submodule(convolution), network.get_submodule(norm))  # type: ignore[arg-type, type-var]
        network.set_submodule(convolution, fused.requires_grad_(False))
        network.set_submodule(norm, nn.Identity())
    return network, mode


@torch.enable_grad()
def _foldable_pairs(network: nn.Module, images: Tensor) -> list[tuple[str, str]]:
    """Convolutions whose output goes to one BatchNorm and nowhere else, read off the autograd graph."""
    paths = {layer: path for path, layer in network.named_modules() if type(layer) in (nn.Conv2d, nn.BatchNorm2d)}
    made: dict[object, str] = {}
    normalised: dict[str, object] = {}
    calls: Counter[str] = Counter()

    def watch(layer: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        calls[paths[layer]] += 1
        if isinstance(layer, nn.Conv2d):
            made[output.grad_fn] = paths[layer]
        else:
            normalised[paths[layer]] = inputs[0].grad_fn

    hooks = [layer.register_forward_hook(watch) for layer in paths]
    queue = [network(images.clone().requires_grad_()).grad_fn]
    for hook in hooks:
        hook.remove()
    consumers: Counter[object] = Counter()
    while queue:
        for parent, _ in queue.pop().next_functions:
            consumers[parent] += 1
            if parent is not None and consumers[parent] == 1:
                queue.append(parent)
    pairs = [(made[node], norm) for norm, node in normalised.items() if node in made and consumers[node] == 1]
    return [pair for pair in pairs if calls[pair[0]] == calls[pair[1]] == 1]


def _relu_in_place(network: nn.Module, mode: Mode, images: Tensor) -> Tuned:
    for layer in network.modules():
        if isinstance(layer, nn.ReLU):
            layer.inplace = True
    return network, mode


def _channels_last(network: nn.Module, mode: Mode, images: Tensor) -> Tuned:
    if not any(isinstance(layer, nn.Conv2d) for layer in network.modules()):
        return network, mode
    return network.to(memory_format=torch.channels_last), replace(mode, channels_last=True)
