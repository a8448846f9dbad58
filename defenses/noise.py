"""A majority vote under Gaussian noise, without a certificate."""

from dataclasses import dataclass
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from defenses.base import Model, State, Train, require_positive


@dataclass(frozen=True)
class Noise:
    """The majority over copies of the image with Gaussian noise added.

    This is the prediction of randomised smoothing (Cohen et al., ICML 2019). They train with the noise, take thousands
    of draws, and abstain or certify. This does none of these, so sigma is small. `smoothing` is the whole method.

    Args:
        sigma: The standard deviation of the noise.
        draws: The number of noisy copies that vote.
    """

    sigma: float = 0.05
    draws: int = 8

    version: ClassVar = 1
    needs: ClassVar = frozenset[str]()
    randomized: ClassVar = True

    def __post_init__(self) -> None:
        """Checks the user's settings: `draws` copies of an image vote, under Gaussian noise `sigma`."""
        require_positive(sigma=self.sigma, draws=self.draws)

    def fit(self, model: Model, train: Train) -> State:
        """A vote under noise needs no training, so there are no tensors to pass to `wrap`."""
        return {}

    def wrap(self, model: Model, state: State) -> nn.Module:
        """The defended classifier, which takes the model's majority vote on noisy copies of each image."""
        return _Vote(model, self)


class _Vote(nn.Module):
    """The model's majority vote on noisy copies of each image."""

    def __init__(self, model: Model, settings: Noise) -> None:
        """Wraps the model in a majority vote under Gaussian noise. `settings` gives its size and how many vote."""
        super().__init__()
        self.model = model
        self.settings = settings

    @torch.no_grad()
    def forward(self, images: Tensor) -> Tensor:
        """Each class's votes over noisy copies of each image, in place of logits. No gradient passes."""
        sigma = self.settings.sigma
        draws = self.settings.draws
        logits = torch.stack([self.model(images + sigma * torch.randn_like(images)) for _ in range(draws)])
        classes = logits.shape[2]
        votes = F.one_hot(logits.argmax(2), classes).sum(0)
        # The mean probability is under one vote, so it only breaks ties.
        return votes + logits.softmax(2).mean(0)
