"""The loss of one batch under each recipe (appendix B.1 of Singh et al., arXiv 2307.11672v1)."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from attacks import losses
from attacks.base import Threat, unit
from bench.models.training.checkpoint import Training

INVERSION_STEP = 0.1


def standard(model: nn.Module, images: Tensor, labels: Tensor, training: Training) -> Tensor:
    return F.cross_entropy(model(images), labels)


def pgd(model: nn.Module, images: Tensor, labels: Tensor, training: Training) -> Tensor:
    """Madry et al. 2018."""
    return F.cross_entropy(model(_attack(model, images, labels, training, losses.cross_entropy)), labels)


def cw(model: nn.Module, images: Tensor, labels: Tensor, training: Training) -> Tensor:
    """The examples maximise Carlini and Wagner's margin loss."""
    return F.cross_entropy(model(_attack(model, images, labels, training, losses.margin)), labels)


def iat(model: nn.Module, images: Tensor, labels: Tensor, training: Training) -> Tensor:
    """Interpolated adversarial training (Lamb et al. 2019): mixup on the clean batch and on the attacked one."""
    attacked = _attack(model, images, labels, training, losses.cross_entropy)
    return (_mixup(model, images, labels) + _mixup(model, attacked, labels)) / 2


def noise(model: nn.Module, images: Tensor, labels: Tensor, training: Training) -> Tensor:
    """For randomised smoothing (Cohen et al. 2019). The noise is not clipped."""
    return F.cross_entropy(model(images + training.sigma * torch.randn(images.shape).to(images)), labels)


LOSSES = {"standard": standard, "pgd": pgd, "iat": iat, "cw": cw, "robust-features": standard, "noise": noise}


def robustify(features: nn.Module, images: Tensor, steps: int) -> Tensor:
    """Images that start as noise and take on only what a robust model sees (Ilyas et al. 2019)."""
    with torch.no_grad():
        wanted = features(images)
    points = torch.rand(images.shape).to(images.device)
    for _ in range(steps):
        distance = (features(points.requires_grad_()) - wanted).norm(dim=1).sum()
        points = (points.detach() - INVERSION_STEP * unit(torch.autograd.grad(distance, points)[0])).clamp(0, 1)
    return points


def _attack(
    model: nn.Module, images: Tensor, labels: Tensor, training: Training, loss: Callable[..., Tensor]
) -> Tensor:
    threat = Threat(training.norm, training.eps)
    size = min(1, 2.5 / training.steps) * threat.eps
    model.eval()  # the attack's passes must not move BatchNorm's statistics
    points = threat.random_start(images)
    for _ in range(training.steps):
        (gradient,) = torch.autograd.grad(loss(model(points.requires_grad_()), labels).sum(), points)
        points = threat.project(points.detach() + size * threat.steepest(gradient, points), images)
    model.train()
    return points


def _mixup(model: nn.Module, images: Tensor, labels: Tensor) -> Tensor:
    share = float(torch.rand(()))
    partners = torch.randperm(len(images))
    logits = model(share * images + (1 - share) * images[partners])
    return share * F.cross_entropy(logits, labels) + (1 - share) * F.cross_entropy(logits, labels[partners])
