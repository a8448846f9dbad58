"""Models and attacks that behave as CUDA does when it goes wrong."""

import multiprocessing
import os
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import nn

from bench.machine import cuda
from tests import models

ILLEGAL_ACCESS = "CUDA error: an illegal memory access was encountered"


class Recording(nn.Sequential):
    def forward(self, images):
        backends = torch.backends
        _ = backends.cudnn.allow_tf32, backends.cuda.matmul.allow_tf32  # these raise where the two switches disagree
        Path("searched" if images.requires_grad else "judged").write_text(
            f"convolutions {backends.cudnn.conv.fp32_precision}, products {backends.cuda.matmul.fp32_precision}, "
            f"benchmark {backends.cudnn.benchmark}"
        )
        return super().forward(images)


def recording():
    return Recording(*models.linear())


class Spoilable(nn.Sequential):
    def forward(self, images):
        if Path(f"spoiled-{os.getpid()}").exists():
            raise torch.AcceleratorError(ILLEGAL_ACCESS)
        return super().forward(images)


def spoilable():
    return Spoilable(*models.linear())


@dataclass(frozen=True)
class Spoiling:
    once: bool = False

    def run(self, model, images, labels, context):
        if self.once and Path("happened").exists():
            return images
        Path("happened").touch()
        Path(f"spoiled-{os.getpid()}").touch()
        raise torch.AcceleratorError(ILLEGAL_ACCESS)


@dataclass(frozen=True)
class Exclusive:
    """A defence that does nothing. Its file is imported by each worker, which then finds the GPU taken."""

    def fit(self, model, train):
        return {}

    def wrap(self, model, state):
        return model


def _refuse(device):
    raise cuda.BusyError(f"{device} is held by another process")


if multiprocessing.current_process().name == "Worker" and Path("exclusive-mode").exists():
    cuda.claim = _refuse


class RoundingByBatch(nn.Sequential):
    def forward(self, images):
        return super().forward(images) * (1 + 1e-6 * (len(images) % 5)) + torch.zeros(10).cuda()


def rounding_by_batch():
    return RoundingByBatch(*models.linear())
