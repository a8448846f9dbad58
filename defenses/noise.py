"""The prediction of randomised smoothing (Cohen et al., ICML 2019).

They train with the noise, take thousands of draws, and abstain or certify. This does none of these, so sigma is small.
`smoothing` is the whole method.
"""

from dataclasses import dataclass
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from defenses.base import Model, State, Train, require_positive


@dataclass(frozen=True)
class Noise:
    """The majority over copies of the image with Gaussian noise added."""

    sigma: float = 0.05
    draws: int = 8

    version: ClassVar = 1
    needs: ClassVar = frozenset[str]()
    randomized: ClassVar = True

    def __post_init__(self) -> None:
        require_positive(sigma=self.sigma, draws=self.draws)

    def fit(self, model: Model, train: Train) -> State:
        return {}

    def wrap(self, model: Model, state: State) -> nn.Module:
        return _Vote(model, self)


class _Vote(nn.Module):
    def __init__(self, model: Model, settings: Noise) -> None:
        super().__init__()
        self.model = model
        self.settings = settings

    @torch.no_grad()
    def forward(self, images: Tensor) -> Tensor:
        sigma = self.settings.sigma
        draws = self.settings.draws
        logits = torch.stack([self.model(images + sigma * torch.randn_like(images)) for _ in range(draws)])
        votes = F.one_hot(logits.argmax(2), logits.shape[2]).sum(0)
        # The mean probability is under one vote, so it only breaks ties.
        return votes + logits.softmax(2).mean(0)
