"""The loss of one batch under each training method (appendix B.1 of Singh et al., arXiv 2307.11672v1).

Each takes the model in train mode, a batch of images with their labels, and the run's settings.
"""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from attacks import losses
from attacks.base import Threat, unit
from bench.models.training.checkpoint import Training


def standard(model: nn.Module, images: Tensor, labels: Tensor, training: Training) -> Tensor:
    """The loss of ordinary training: cross-entropy on the images as they are.

    `training` is unused: every method's loss is called with the same arguments.
    """
    return F.cross_entropy(model(images), labels)


def pgd(model: nn.Module, images: Tensor, labels: Tensor, training: Training) -> Tensor:
    """The loss of adversarial training (Madry et al. 2018): cross-entropy on PGD's examples."""
    adversarial = _pgd_examples(model, images, labels, training, losses.cross_entropy)
    return F.cross_entropy(model(adversarial), labels)


def cw(model: nn.Module, images: Tensor, labels: Tensor, training: Training) -> Tensor:
    """The loss of adversarial training on examples that maximise Carlini and Wagner's margin loss."""
    adversarial = _pgd_examples(model, images, labels, training, losses.margin)
    return F.cross_entropy(model(adversarial), labels)


def iat(model: nn.Module, images: Tensor, labels: Tensor, training: Training) -> Tensor:
    """The loss of interpolated adversarial training (Lamb et al. 2019): mixup on the clean and the attacked batch."""
    adversarial = _pgd_examples(model, images, labels, training, losses.cross_entropy)
    return (_mixup_loss(model, images, labels) + _mixup_loss(model, adversarial, labels)) / 2


def noise(model: nn.Module, images: Tensor, labels: Tensor, training: Training) -> Tensor:
    """The loss that trains for randomised smoothing (Cohen et al. 2019): on images with Gaussian noise, unclipped."""
    noisy = images + training.sigma * torch.randn(images.shape).to(images)
    return F.cross_entropy(model(noisy), labels)


# "robust-features" is ordinary training, on images from `robustify`.
LOSSES = {"standard": standard, "pgd": pgd, "iat": iat, "cw": cw, "robust-features": standard, "noise": noise}


def robustify(features: nn.Module, images: Tensor, steps: int, step_size: float = 0.1) -> Tensor:
    """Images that start as noise, and take on only what a robust model sees in `images` (Ilyas et al. 2019).

    Args:
        features: The robust model without its last layer.
        images: The images whose features are to be matched.
        steps: The steps of gradient descent on the distance between the features.
        step_size: The L2 length of each step.
    """
    with torch.no_grad():
        wanted = features(images)
    points = torch.rand(images.shape).to(images.device)
    for _ in range(steps):
        points.requires_grad_()
        distance = (features(points) - wanted).norm(dim=1).sum()
        (gradient,) = torch.autograd.grad(distance, points)
        points = (points.detach() - step_size * unit(gradient)).clamp(0, 1)
    return points


def _pgd_examples(
    model: nn.Module, images: Tensor, labels: Tensor, training: Training, loss: Callable[..., Tensor]
) -> Tensor:
    """Adversarial examples to train on: PGD on `loss` from a random start, in the ball that `training` sets."""
    threat = Threat(training.norm, training.eps)
    # The steps add up to 2.5 times eps, as in Madry et al., but no single one exceeds eps.
    step_size = min(1, 2.5 / training.steps) * threat.eps
    model.eval()  # the attack's passes must not move BatchNorm's statistics
    points = threat.random_start(images)
    for _ in range(training.steps):
        points.requires_grad_()
        (gradient,) = torch.autograd.grad(loss(model(points), labels).sum(), points)
        points = threat.project(points.detach() + step_size * threat.steepest(gradient, points), images)
    model.train()
    return points


def _mixup_loss(model: nn.Module, images: Tensor, labels: Tensor) -> Tensor:
    """The loss of mixup (Zhang et al. 2018): each image is blended with a random partner, and so are their losses."""
    share = float(torch.rand(()))
    partners = torch.randperm(len(images))
    logits = model(share * images + (1 - share) * images[partners])
    return share * F.cross_entropy(logits, labels) + (1 - share) * F.cross_entropy(logits, labels[partners])
