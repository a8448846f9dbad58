"""The architectures that `train` offers. Each takes pixels in [0, 1], and ends in a linear layer at index -1."""

import math
from collections.abc import Callable

from torch import nn

ImageShape = tuple[int, int, int]
"""Channels, height and width."""


def resnet18(shape: ImageShape, classes: int) -> nn.Sequential:
    """ResNet-18 (He et al. 2016) in its CIFAR form: a 3x3 stem, and no pooling before the blocks."""
    from torchvision import models

    channels, _, _ = shape
    net = models.resnet18(num_classes=classes)
    stem = nn.Conv2d(channels, 64, 3, padding=1, bias=False), net.bn1, net.relu
    return nn.Sequential(*stem, net.layer1, net.layer2, net.layer3, net.layer4, net.avgpool, nn.Flatten(), net.fc)


def small(shape: ImageShape, classes: int) -> nn.Sequential:
    """A CNN that trains quickly on a CPU: convolutions that halve the image to at most 4x4, then two linear layers."""
    channels, height, width = shape
    layers: list[nn.Module] = []
    out_channels = 16
    while not layers or max(height, width) > 4:
        # The first convolution leaves a tiny image at its size.
        stride = 1 if not layers and max(height, width) <= 8 else 2
        convolution = nn.Conv2d(channels, out_channels, 3, stride, padding=1, bias=False)
        layers += [convolution, nn.BatchNorm2d(out_channels), nn.ReLU()]
        channels = out_channels
        out_channels = min(2 * out_channels, 128)
        height = math.ceil(height / stride)
        width = math.ceil(width / stride)
    return nn.Sequential(
        *layers, nn.Flatten(), nn.Linear(channels * height * width, 128), nn.ReLU(), nn.Linear(128, classes)
    )


ARCHITECTURES: dict[str, Callable[[ImageShape, int], nn.Sequential]] = {"resnet18": resnet18, "small": small}
