"""A model and images to measure on, with no download: the digits, enlarged to CIFAR's size."""

from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

from bench.data.sources import digits
from bench.data.split import Split
from bench.machine import devices
from bench.models.training import recipes
from bench.models.training.checkpoint import Training

EPS = 0.15


def enlarged_digits(name: str) -> Split:
    images = F.interpolate(digits(name).images(), size=32, mode="bilinear").expand(-1, 3, -1, -1)
    return Split((255 * images).round().byte().contiguous(), digits(name).labels)


def write_data(folder: Path) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    for name in ("train", "test"):
        split = enlarged_digits(name)
        np.savez(folder / f"{name}.npz", images=split.pixels.numpy(), labels=split.labels.numpy())
    return folder


def harden(model: nn.Module, device: torch.device, batches: int) -> nn.Module:
    """Brief adversarial training. Random weights would let every image fall at once, and cost the attacks nothing."""
    data = enlarged_digits("train")
    model = model.to(device).train()
    optimizer = torch.optim.Adam(model.parameters(), 2e-3)
    with devices.seeded(0), devices.arithmetic(tf32=True):
        for batch in range(batches):
            rows = torch.randperm(len(data))[:32]
            training = Training(recipe="pgd", eps=EPS * min(1, 3 * (batch + 1) / batches), steps=3)
            optimizer.param_groups[0]["lr"] = 2e-3 * min(1, 2 * (1 - batch / batches))
            optimizer.zero_grad()
            recipes.pgd(model, data.images(rows).to(device), data.labels[rows].to(device), training).backward()
            optimizer.step()
    return model.eval().cpu()
