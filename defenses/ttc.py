"""Test-time counterattacks (TTC) on a model's image embedding."""

import math
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor, nn

from defenses.base import Model, State, Train, require_positive


@dataclass(frozen=True)
class Ttc:
    """TTC: if noise hardly moves an image's embedding, it takes that for an attack, and pushes the embedding away.

    These are the test-time counterattacks of Xing et al. (CVPR 2025). They were made for CLIP.

    Args:
        radius: The Linf radius of the noise and of the counterattack.
        steps: The number of the counterattack's sign steps.
        step_size: How far a step moves each pixel.
        tau: An image counts as attacked if noise moves its embedding by less than this share of its length.
        beta: The counterattack is a mean of the perturbations at all steps, with weight exp(beta * step).
    """

    radius: float = 4 / 255
    steps: int = 2
    step_size: float = 1 / 255
    tau: float = 0.2
    beta: float = 2.0

    version: ClassVar = 1
    needs: ClassVar = {"head"}
    randomized: ClassVar = True

    def __post_init__(self) -> None:
        """Checks the user's settings for the test-time counterattack (TTC), which must all be positive.

        `radius`, `steps` and `step_size` set its PGD, `tau` is its threshold for taking an image as attacked, and
        `beta` weights its steps.
        """
        require_positive(radius=self.radius, steps=self.steps, step_size=self.step_size, tau=self.tau, beta=self.beta)

    def fit(self, model: Model, train: Train) -> State:
        """Test-time counterattacks need no training, so there are no tensors to pass to `wrap`."""
        return {}

    def wrap(self, model: Model, state: State) -> nn.Module:
        """The defended classifier, which perturbs an image that seems attacked to push its embedding away again."""
        return _Counterattack(model, self)


class _Counterattack(nn.Module):
    """The model behind TTC's counterattack."""

    def __init__(self, model: Model, settings: Ttc) -> None:
        """Puts a test-time counterattack (Xing et al., CVPR 2025) before the model, with these `settings`."""
        super().__init__()
        self.model = model
        self.settings = settings

    def forward(self, images: Tensor) -> Tensor:
        """Classifies each image with a counterattack added if it seems attacked, and otherwise with noise alone.

        It seems attacked if the noise hardly moves its embedding (TTC: Xing et al., CVPR 2025). The counterattack is
        PGD from that noise, and pushes the embedding away from the image's own.
        """
        settings = self.settings
        origin = images.detach()
        with torch.no_grad():
            anchor = self.model.embedding(origin)
        noise = self._project(settings.radius * (2 * torch.rand_like(origin) - 1), origin)
        deltas = [noise]
        squared_drifts = []
        for _ in range(settings.steps):
            with torch.enable_grad():
                point = (origin + deltas[-1]).requires_grad_()
                squared_drift = (self.model.embedding(point) - anchor).square().sum(1)
                (gradient,) = torch.autograd.grad(squared_drift.sum(), point)
            squared_drifts.append(squared_drift)
            deltas.append(self._project(deltas[-1] + settings.step_size * gradient.sign(), origin))
        counterattack = self._weighted_mean(deltas)
        # The first drift was measured at the noise alone. It is taken as a share of the embedding's length.
        drift_under_noise = squared_drifts[0].detach().sqrt() / anchor.norm(dim=1)
        seems_attacked = drift_under_noise < settings.tau
        return self.model(images + torch.where(seems_attacked.view(-1, 1, 1, 1), counterattack, noise))

    def _project(self, delta: Tensor, origin: Tensor) -> Tensor:
        """Clips a perturbation to the counterattack's Linf radius, and so that `origin + delta` stays in [0, 1]."""
        radius = self.settings.radius
        return (origin + delta.clamp(-radius, radius)).clamp(0, 1) - origin

    def _weighted_mean(self, deltas: list[Tensor]) -> Tensor:
        """The final counterattack: the mean of its perturbations at all PGD steps, weighted by exp(beta * step)."""
        # Counted from the last step, so that no weight overflows.
        weights = [math.exp(self.settings.beta * (step - self.settings.steps)) for step in range(len(deltas))]
        weighted = [weight * delta for weight, delta in zip(weights, deltas, strict=True)]
        return torch.stack(weighted).sum(0) / sum(weights)
