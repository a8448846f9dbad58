"""The architectures. Each takes pixels in [0, 1], and ends in a linear layer at index -1."""

from collections.abc import Callable

from torch import nn

Shape = tuple[int, int, int]


def resnet18(shape: Shape, classes: int) -> nn.Sequential:
    """The CIFAR form: a 3x3 stem, and no pooling before the blocks."""
    from torchvision import models

    net = models.resnet18(num_classes=classes)
    stem = nn.Conv2d(shape[0], 64, 3, padding=1, bias=False), net.bn1, net.relu
    return nn.Sequential(*stem, net.layer1, net.layer2, net.layer3, net.layer4, net.avgpool, nn.Flatten(), net.fc)


def small(shape: Shape, classes: int) -> nn.Sequential:
    """A few convolutions, down to about 4x4: quick enough for a CPU."""
    channels, height, width = shape
    layers: list[nn.Module] = []
    outputs = 16
    while not layers or max(height, width) > 4:
        stride = 2 if layers or max(height, width) > 8 else 1
        layers += [nn.Conv2d(channels, outputs, 3, stride, 1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU()]
        channels = outputs
        outputs = min(2 * outputs, 128)
        height = -(-height // stride)
        width = -(-width // stride)
    return nn.Sequential(
        *layers, nn.Flatten(), nn.Linear(channels * height * width, 128), nn.ReLU(), nn.Linear(128, classes)
    )


ARCHITECTURES: dict[str, Callable[[Shape, int], nn.Sequential]] = {"resnet18": resnet18, "small": small}
