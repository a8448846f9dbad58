"""Randomised smoothing, with abstention and certificates."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import torch
import torch.nn.functional as F
from scipy import special
from torch import Tensor, nn

from defenses.base import Model, State, Train, require_positive


@dataclass(frozen=True)
class Smoothing:
    """The majority under Gaussian noise, with a certified L2 radius. It refuses where the vote is unclear.

    This is randomised smoothing (Cohen et al., ICML 2019).

    Args:
        sigma: The standard deviation of the noise.
        draws: The number of noisy copies that vote for a prediction.
        samples: The number of noisy copies for a certificate. The authors take 100,000.
        alpha: The chance that a certificate is wrong, and the level of the test that a vote must pass.
    """

    sigma: float = 0.25
    draws: int = 100
    samples: int = 10_000
    alpha: float = 0.001

    version: ClassVar = 1
    needs: ClassVar = frozenset[str]()
    randomized: ClassVar = True
    rejects: ClassVar = True
    certified_norm: ClassVar = "L2"

    def __post_init__(self) -> None:
        """Checks the user's settings for randomised smoothing, and that a vote of `draws` noisy copies can be clear.

        It abstains unless a two-sided binomial test passes at level `alpha`. With too few draws it always would.
        """
        require_positive(sigma=self.sigma, draws=self.draws, samples=self.samples)
        if not 0 < self.alpha < 0.5:
            raise ValueError("alpha is the chance of a wrong certificate, such as 0.001")
        unanimous_p_value = 2 ** (1 - self.draws)
        if unanimous_p_value > self.alpha:
            raise ValueError("with so few draws, even a unanimous vote is unclear")

    @property
    def certificate_alpha(self) -> float:
        """The chance that any one of randomised smoothing's certificates is wrong.

        The harness attacks certified images, and calls the proof wrong only if more break than this explains.
        """
        return self.alpha

    def fit(self, model: Model, train: Train) -> State:
        """Randomised smoothing is applied to the model as it is, so there are no tensors to pass to `wrap`."""
        return {}

    def wrap(self, model: Model, state: State) -> nn.Module:
        """The smoothed classifier, which votes under noise and refuses an unclear vote."""
        return _Vote(model, self)

    def surrogate(self, model: Model, state: State) -> nn.Module:
        """A differentiable stand-in for the vote, for attacks to use: the model's mean probabilities under noise."""
        return _MeanProbability(model, self.sigma)

    def certify(self, model: Model, state: State, images: Tensor, choosing_draws: int = 100) -> tuple[Tensor, Tensor]:
        """Cohen et al.'s CERTIFY: each image's smoothed class, and its certified L2 radius (0 if there is none).

        The class is chosen on `choosing_draws` noisy copies, and its probability is then bounded on fresh ones.
        """
        classes = count_votes(model, images, self.sigma, choosing_draws).argmax(1)
        votes = count_votes(model, images, self.sigma, self.samples)
        wins = votes.gather(1, classes[:, None])[:, 0].cpu().numpy()
        # Clopper and Pearson's one-sided bound. With no wins it is 0, where SciPy gives NaN.
        lowest_probability = np.nan_to_num(special.betaincinv(wins, self.samples - wins + 1, self.alpha))
        # The radius is sigma times the normal quantile of that bound, and 0 where the bound is at most a half.
        radii = self.sigma * special.ndtri(lowest_probability.clip(min=0.5))
        return classes, torch.from_numpy(radii)


@torch.no_grad()
def count_votes(model: Model, images: Tensor, sigma: float, draws: int, pixels_at_once: int = 2**19) -> Tensor:
    """Randomised smoothing's votes, of shape (images, classes): how often each class wins on `draws` noisy copies.

    The noise is Gaussian and isn't clipped. Several copies of the batch go through together, up to `pixels_at_once`.
    """
    draws_at_once = max(1, pixels_at_once // images.numel())
    votes = images.new_zeros((), dtype=torch.long)
    for done in range(0, draws, draws_at_once):
        copies = images.repeat(min(draws_at_once, draws - done), 1, 1, 1)
        logits = model(copies + sigma * torch.randn_like(copies))
        predictions = F.one_hot(logits.argmax(1), logits.shape[1])
        votes = votes + predictions.unflatten(0, (-1, len(images))).sum(0)
    return votes


class _Vote(nn.Module):
    """Cohen et al.'s PREDICT: the majority under noise, refused unless a binomial test finds a clear winner."""

    def __init__(self, model: Model, settings: Smoothing) -> None:
        """Sets up randomised smoothing's prediction, which abstains unless a binomial test finds a clear winner.

        `most[n]` is the most votes that the runner-up may have, if it and the winner have n together.
        """
        super().__init__()
        self.model = model
        self.settings = settings
        self.most = nn.Buffer(_most_runner_up_votes(settings.draws, settings.alpha))

    def forward(self, images: Tensor) -> Tensor:
        """Randomised smoothing's prediction: each class's votes under noise, and a last column that means "abstain".

        That column is the largest where a binomial test can't tell the winner from the runner-up.
        """
        votes = count_votes(self.model, images, self.settings.sigma, self.settings.draws)
        winner, runner_up = votes.topk(2).values.unbind(1)
        total = winner + runner_up
        # `most[n]` is the most votes that the runner-up may have, of n for the two, for the test to pass.
        votes_for_a_clear_win = total - self.most[total]
        refusal = votes_for_a_clear_win - 0.5  # above the winner's votes exactly where they fall short
        return torch.cat([votes, refusal[:, None]], 1).float()


def _most_runner_up_votes(draws: int, alpha: float) -> Tensor:
    """A table that tells randomised smoothing when to abstain: the most votes that the runner-up class may have.

    With more, a two-sided binomial test fails at level `alpha`. The index is the sum of the winner's and the
    runner-up's votes, from 0 to `draws`. -1 means that no split passes.
    """
    counts = np.arange(draws + 1)
    totals = counts[:, None]
    runner_up_votes = np.minimum(counts, totals)
    # A row for each total, and a column for each count of the runner-up. The counts that pass start at 0.
    is_clear = 2 * special.bdtr(runner_up_votes, totals, 0.5) <= alpha
    return torch.from_numpy(is_clear.sum(1) - 1)


class _MeanProbability(nn.Module):
    """The soft smoothed classifier that Salman et al. (NeurIPS 2019) attack in place of the vote."""

    def __init__(self, model: Model, sigma: float) -> None:
        """Sets up a differentiable stand-in for randomised smoothing's vote, under Gaussian noise of size `sigma`."""
        super().__init__()
        self.model = model
        self.sigma = sigma

    def forward(self, images: Tensor, draws: int = 8) -> Tensor:
        """Logits whose softmax is the model's mean probabilities over `draws` noisy copies of each image.

        Attacks take their gradients from these, as randomised smoothing's vote has none.
        """
        logits = [self.model(images + self.sigma * torch.randn_like(images)) for _ in range(draws)]
        return torch.stack(logits).log_softmax(2).logsumexp(0)
