"""Tells the defences that are so slow that probing, timing and judging them as usual would itself take hours."""

import torch
from torch import Tensor, nn

from bench.machine import devices
from bench.models.defended import DefendedModel

# Slow is both: this many seconds for each further image in a batch, and this many times the model's own.
MIN_SECONDS = 0.08
MIN_OVERHEAD = 20
# On a CPU, a single image that takes this long settles it.
CERTAIN_SECONDS = 1.0
BATCH = 4


def is_slow(defended: DefendedModel) -> bool:
    model_and_data = defended.model_and_data
    module = defended.anew().module()
    images = model_and_data.probe[torch.arange(BATCH) % len(model_and_data.probe)]
    with devices.seeded(0):
        single = _seconds(module, images[:1])
        if single < MIN_SECONDS:
            return False
        is_certain = single > CERTAIN_SECONDS and model_and_data.device.type == "cpu"
        # The difference leaves out what a call costs whatever its size.
        each = single if is_certain else (_seconds(module, images) - single) / (BATCH - 1)
        base = model_and_data.undefended()
        return each > MIN_SECONDS and each > MIN_OVERHEAD * min(_seconds(base, images) for _ in range(2)) / BATCH


@torch.no_grad()
def _seconds(module: nn.Module, images: Tensor) -> float:
    return devices.undisturbed_seconds(lambda: module(images.clone()), images.device)
