"""Measures what one image costs a network, and chooses from that how many images to handle at a time."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from bench.models.copies import shallow_copy
from defenses.base import Shape
from reports.constants import BLOCK


@dataclass(frozen=True)
class Footprint:
    """What a forward pass of one image takes and gives."""

    classes: int
    activation_bytes: int
    multiplications: float
    """In convolutions and linear layers."""

    def gpu_batch_size(self, device: torch.device, memory_share: float = 1 / 8) -> int:
        """The batch, of at most a block, whose activations fill `memory_share` of a GPU's memory.

        The rest is room for a backward pass, and for a defence that runs the model several times.
        """
        budget = torch.cuda.get_device_properties(device).total_memory * memory_share
        return int(max(1, min(BLOCK, budget // self.activation_bytes)))

    def cpu_batch_size(self, image_shape: Shape, cache_bytes: int = 2**25, max_bytes: int = 2**28) -> int:
        """The batch size on a CPU, for images of this shape.

        Args:
            image_shape: Channels, height and width.
            cache_bytes: The activations that stay in a CPU's cache. A batch of 32 or more small images fills that.
            max_bytes: The most activations in a batch of large images.
        """
        if is_large_image(image_shape):
            within_memory = max(1, max_bytes // self.activation_bytes)
            return min(within_memory, images_per_attack(image_shape))
        return max(32, cache_bytes // self.activation_bytes)

    def is_slow_on_cpu(self, min_multiplications: float = 10e9) -> bool:
        """Whether an image takes a CPU core about half a second or more. A ViT-B has 17 billion multiplications."""
        return self.multiplications >= min_multiplications


@torch.no_grad()
def measure(network: nn.Module, images: Tensor, unseen_activations: int = 100) -> Footprint:
    """Runs `network` once on `images`, with hooks on its layers, and returns what one image took.

    TorchScript's layers can't be hooked, so they are taken to hold `unseen_activations` times the size of the image.
    A ResNet-18 holds 55 times.
    """
    hooked = shallow_copy(network)
    sizes = [images.nbytes]
    for layer in hooked.modules():
        is_leaf = not list(layer.children())
        if is_leaf and not isinstance(layer, torch.jit.ScriptModule):
            layer.register_forward_hook(lambda _, __, output: sizes.append(getattr(output, "nbytes", 0)))
    multiplications = _record_multiplications(hooked)
    logits = hooked(images.clone())
    if any(isinstance(layer, torch.jit.ScriptModule) for layer in hooked.modules()):
        sizes.append(unseen_activations * images.nbytes)
    return Footprint(
        classes=logits.shape[1],
        activation_bytes=sum(sizes) // len(images),
        multiplications=sum(multiplications) / len(images),
    )


def _record_multiplications(network: nn.Module) -> list[int]:
    """Hooks a network's convolutions and linear layers. Returns a list that fills with each call's multiplications."""
    counts: list[int] = []

    def record(layer: Any, inputs: object, output: Tensor) -> None:
        weights_per_output = layer.weight[0].numel()
        counts.append(output.numel() * weights_per_output)

    for layer in network.modules():
        if isinstance(layer, nn.Conv2d | nn.Linear):
            layer.register_forward_hook(record)
    return counts


def images_per_attack(image_shape: Shape, max_values: int = 2**22) -> int:
    """How many images an attack can work on together: the largest round share of a block within `max_values` numbers.

    The limit is low because an attack holds some tens of copies of each image.
    """
    for parts in (1, 2, 5, 10, 20, 50, 100):
        count = BLOCK // parts
        if count * math.prod(image_shape) <= max_values:
            return count
    return 1


def is_large_image(image_shape: Shape) -> bool:
    """Whether an attack can't work on a whole block of such images together."""
    return images_per_attack(image_shape) < BLOCK


def repeated_to(images: Tensor, count: int) -> Tensor:
    """A batch of exactly `count` images, which goes through `images` as many times as that takes."""
    return images[torch.arange(count) % len(images)]
