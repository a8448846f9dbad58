"""A small data set, and the check that a split holds exactly it."""

from pathlib import Path

import numpy as np
import torch

from bench.data.folders import read_split

IMAGES = np.random.default_rng(0).integers(0, 256, (24, 32, 32, 3), np.uint8)
LABELS = np.arange(24) % 12
NCHW = IMAGES.transpose(0, 3, 1, 2)


def from_npz(images=IMAGES, labels=LABELS):
    """The test split that is read from a `test.npz` of these arrays."""
    np.savez("test.npz", images=images, labels=labels)
    return read_split(Path.cwd(), "test", "cifar10")


def assert_same(split, images=NCHW):
    """Asserts that a split holds these images and the sample's labels."""
    assert torch.equal(split.images(), torch.tensor(images) / 255)
    assert split.labels.tolist() == LABELS.tolist()
