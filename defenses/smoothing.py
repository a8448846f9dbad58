"""Randomised smoothing (Cohen et al., ICML 2019). They certify with 100,000 draws, where our default is a tenth."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import torch
import torch.nn.functional as F
from scipy import special
from torch import Tensor, nn

from defenses.base import Model, State, Train, require_positive

CHOOSING_DRAWS = 100
SURROGATE_DRAWS = 8
PIXELS_AT_ONCE = 2**19


@dataclass(frozen=True)
class Smoothing:
    """The majority under Gaussian noise, with a certified L2 radius. It refuses where the vote is unclear."""

    sigma: float = 0.25
    draws: int = 100
    samples: int = 10_000
    """The draws for a prediction, and for a certificate."""
    alpha: float = 0.001

    version: ClassVar = 1
    needs: ClassVar = frozenset[str]()
    randomized: ClassVar = True
    rejects: ClassVar = True
    certified_norm: ClassVar = "L2"

    def __post_init__(self) -> None:
        require_positive(sigma=self.sigma, draws=self.draws, samples=self.samples)
        if not 0 < self.alpha < 0.5:
            raise ValueError("alpha is the chance of a wrong certificate, such as 0.001")
        if 2 ** (1 - self.draws) > self.alpha:
            raise ValueError("with so few draws, even a unanimous vote is unclear")

    @property
    def certificate_alpha(self) -> float:
        return self.alpha

    def fit(self, model: Model, train: Train) -> State:
        return {}

    def wrap(self, model: Model, state: State) -> nn.Module:
        return _Vote(model, self)

    def surrogate(self, model: Model, state: State) -> nn.Module:
        return _MeanProbability(model, self.sigma)

    def certify(self, model: Model, state: State, images: Tensor) -> tuple[Tensor, Tensor]:
        classes = count_votes(model, images, self.sigma, CHOOSING_DRAWS).argmax(1)
        wins = count_votes(model, images, self.sigma, self.samples).gather(1, classes[:, None])[:, 0].cpu().numpy()
        # Clopper and Pearson's one-sided bound.
        lowest = np.nan_to_num(special.betaincinv(wins, self.samples - wins + 1, self.alpha))
        return classes, torch.from_numpy(self.sigma * special.ndtri(lowest.clip(min=0.5)))


@torch.no_grad()
def count_votes(model: Model, images: Tensor, sigma: float, draws: int) -> Tensor:
    """Of shape (images, classes). The noise is not clipped."""
    at_once = max(1, PIXELS_AT_ONCE // images.numel())
    votes = images.new_zeros((), dtype=torch.long)
    for start in range(0, draws, at_once):
        copies = images.repeat(min(at_once, draws - start), 1, 1, 1)
        logits = model(copies + sigma * torch.randn_like(copies))
        votes = votes + F.one_hot(logits.argmax(1), logits.shape[1]).unflatten(0, (-1, len(images))).sum(0)
    return votes


class _Vote(nn.Module):
    def __init__(self, model: Model, settings: Smoothing) -> None:
        super().__init__()
        self.model = model
        self.settings = settings
        # By the votes of the two leaders together: the most that the second may have, in a two-sided binomial test.
        totals = np.arange(settings.draws + 1)
        is_clear = 2 * special.bdtr(np.minimum(totals, totals[:, None]), totals[:, None], 0.5) <= settings.alpha
        self.most = nn.Buffer(torch.from_numpy(is_clear.sum(1) - 1))

    def forward(self, images: Tensor) -> Tensor:
        votes = count_votes(self.model, images, self.settings.sigma, self.settings.draws)
        first, second = votes.topk(2).values.unbind(1)
        refusal = first + second - self.most[first + second] - 0.5
        return torch.cat([votes, refusal[:, None]], 1).float()


class _MeanProbability(nn.Module):
    """What Salman et al. (NeurIPS 2019) attack."""

    def __init__(self, model: Model, sigma: float) -> None:
        super().__init__()
        self.model = model
        self.sigma = sigma

    def forward(self, images: Tensor) -> Tensor:
        draws = [self.model(images + self.sigma * torch.randn_like(images)) for _ in range(SURROGATE_DRAWS)]
        return torch.stack(draws).log_softmax(2).logsumexp(0)
