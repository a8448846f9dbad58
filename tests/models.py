"""Small models with known answers, for --models."""

import torch
from torch import nn

SHAPE = (1, 6, 6)


def prototypes(classes):
    """Only the top four rows of an image say anything about its class."""
    patterns = torch.randn(classes, *SHAPE, generator=torch.Generator().manual_seed(classes)).sign()
    patterns[:, :, 4:] = 0
    return patterns


def toy_data(n, classes=10, seed=0):
    """Pixels in [0.25, 0.75], so that the box never binds."""
    generator = torch.Generator().manual_seed(seed)
    labels = torch.randint(classes, (n,), generator=generator)
    noise = 0.05 * torch.randn(n, *SHAPE, generator=generator)
    noise[:, :, 4:] = 0
    return (0.5 + 0.05 * prototypes(classes)[labels] + noise).clamp(0.25, 0.75), labels


def linear(classes=10, needless=0.0):
    """`needless` weighs the bottom rows, which gives an attacker leverage and the classifier nothing."""
    weight = 4 * prototypes(classes)
    weight[:, :, 4:] = needless * torch.randn(classes, 1, 2, 6, generator=torch.Generator().manual_seed(1))
    layer = nn.Linear(36, classes)
    layer.weight.data = weight.flatten(1)
    layer.bias.data = -0.5 * weight.sum((1, 2, 3))
    return nn.Sequential(nn.Flatten(), layer)


def fragile():
    return linear(needless=3.0)


def softmax():
    return nn.Sequential(linear(), nn.Softmax(1))


def scaled():
    model = linear()
    model[1].weight.data *= 1000
    model[1].bias.data *= 1000
    return model


def convolutional():
    layers = nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Dropout(), nn.Flatten(), nn.Linear(64, 10)
    return nn.Sequential(*layers)


class Limited(nn.Sequential):
    def forward(self, images):
        if len(images) > 7:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return super().forward(images)


def short_of_memory():
    return Limited(*linear())


class Centred(nn.Sequential):
    def forward(self, images):
        return super().forward(0.07 * images.clamp(max=0.2) + 0.5)


def expects_normalised():
    return Centred(*linear())


def with_batch_norm():
    """Like `linear`, behind a BatchNorm that leaves the toy images nearly as they are."""
    norm = nn.BatchNorm2d(1)
    norm.running_mean.fill_(0.5), norm.running_var.fill_(0.058**2)
    norm.weight.data.fill_(0.058), norm.bias.data.fill_(0.5)
    return nn.Sequential(norm, *linear())
