"""Tells the defences that are so slow that probing, timing and judging them as usual would itself take hours."""

import torch
from torch import Tensor, nn

from bench.machine import devices
from bench.models.defended import DefendedModel


def is_slow(
    defended: DefendedModel,
    *,
    min_seconds: float = 0.08,
    min_overhead: float = 20,
    certain_seconds: float = 1.0,
    batch_size: int = 4,
) -> bool:
    """Whether a defence is so slow, in seconds and next to the undefended model, that checks and attacks must be cut.

    Args:
        defended: The model to time.
        min_seconds: A slow defence takes more than this for each further image in a batch.
        min_overhead: A slow defence also takes more than this many times what the undefended model takes.
        certain_seconds: On a CPU, a single image that takes this long spares timing a batch.
        batch_size: The size of the batch that is timed.
    """
    model_and_data = defended.model_and_data
    module = defended.with_own_network().module()  # a copy, so that these calls leave the run's model untouched
    images = model_and_data.probe_images[torch.arange(batch_size) % len(model_and_data.probe_images)]
    with devices.seeded(0):
        single_image = _seconds_of_call(module, images[:1])
        if single_image < min_seconds:
            return False
        if single_image > certain_seconds and model_and_data.device.type == "cpu":
            per_image = single_image
        else:
            # The difference leaves out what a call costs whatever its size.
            per_image = (_seconds_of_call(module, images) - single_image) / (batch_size - 1)
        base = model_and_data.undefended()
        if per_image <= min_seconds:
            return False
        # The quicker of two calls, as the first may have to warm up.
        base_per_image = min(_seconds_of_call(base, images) for _ in range(2)) / batch_size
        return per_image > min_overhead * base_per_image


@torch.no_grad()
def _seconds_of_call(module: nn.Module, images: Tensor) -> float:
    """How long one forward pass takes, less any wait for a core, so that a busy machine doesn't make it seem slow."""
    return devices.undisturbed_seconds(lambda: module(images.clone()), images.device)
