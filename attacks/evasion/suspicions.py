"""What a detector might be looking at. Each is one number for each point, which an evasion lowers."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from attacks import losses
from attacks.target import Logits
from attacks.threats.criterion import refusal

SHIFTS = ((0, 0), (0, 1), (1, 0), (0, -1), (-1, 0), (1, 1), (-1, -1))
SHRINKAGE = 0.02
NOISE = 0.03


class RealImages:
    """The features of the images under attack, all of which the detector accepts."""

    def __init__(self, features: Logits, images: Tensor, labels: Tensor, classes: int) -> None:
        self._features = features
        self._images = images
        self.labels = labels
        self._classes = classes

    @cached_property
    def features(self) -> Tensor:
        return self._features(self._images)

    def nearest(self, rows: Tensor, targets: Tensor) -> Tensor:
        """For each row, the nearest image of its target's class, or else of any wrong class."""
        distances = torch.cdist(self.features[rows], self.features)
        rank = (self.labels != targets[:, None]).int() + (self.labels == self.labels[rows, None]).int()
        return (distances + rank * (1 + distances.max())).argmin(1)

    @cached_property
    def classes(self) -> tuple[Tensor, Tensor]:
        """Each class's mean, and a matrix that whitens the spread about it. Shifted copies make up for few images."""
        features = torch.cat([self._features(self._images.roll(shift, (2, 3))) for shift in SHIFTS]).double()
        members = F.one_hot(self.labels.repeat(len(SHIFTS)), self._classes).double()
        means = members.T @ features / members.sum(0).clamp_min(1)[:, None]
        spread = features - members @ means
        variances, directions = torch.linalg.eigh(spread.T @ spread / len(spread))
        scales = (variances.clamp_min(0) + SHRINKAGE * variances.mean()).clamp_min(1e-30).rsqrt()
        return means.float(), (directions * scales).float()


@dataclass(frozen=True)
class Seen:
    """One step's points, with all that a suspicion may read."""

    points: Tensor
    images: Tensor
    targets: Tensor
    guides: Tensor
    """Rows of `real`."""
    outputs: Tensor
    views: list[Tensor]
    logits: list[Tensor]
    """The base model's at each view. The deciding view comes first."""
    base: Logits
    features: Logits
    real: RealImages


class Suspicion(NamedTuple):
    title: str
    of: Callable[[Seen], Tensor]
    is_own: bool = False
    """Whether it is read off the defence's outputs, through its own gradients."""
    all_views: bool = False
    guided: bool = False
    """Whether it needs features, and a real image of the target's class."""
    absolute: bool = False
    """Whether a detector could compute it, from the point alone."""


def _small_margin(seen: Seen) -> Tensor:
    return losses.margin(seen.logits[0], seen.targets)


def _low_probability(seen: Seen) -> Tensor:
    return _odds_against(seen.logits[0], seen.targets)


def _weakest_view(seen: Seen) -> Tensor:
    return torch.stack([_odds_against(logits, seen.targets) for logits in seen.logits]).logsumexp(0)


def _disagreement(seen: Seen) -> Tensor:
    first, *others = (logits.softmax(1) for logits in seen.logits)
    return torch.stack([(first - other).abs().sum(1) for other in others]).amax(0)


def _logit_distance(seen: Seen) -> Tensor:
    first, *others = seen.logits
    return torch.stack([(first - other).square().sum(1) for other in others]).sum(0)


def _from_guide(seen: Seen) -> Tensor:
    return (seen.features(seen.views[0]) - seen.real.features[seen.guides]).square().sum(1)


def _from_class(seen: Seen) -> Tensor:
    means, whitening = seen.real.classes
    return ((seen.features(seen.views[0]) - means[seen.targets]) @ whitening).square().sum(1)


def _roughness(seen: Seen) -> Tensor:
    return sum_of(seen.points.diff(dim=2).abs()) + sum_of(seen.points.diff(dim=3).abs())


def _fine_detail(seen: Seen) -> Tensor:
    return sum_of((seen.points - _blurred(seen.points)).square())


def _size(seen: Seen) -> Tensor:
    return sum_of((seen.points - seen.images).square())


def _fragility(seen: Seen) -> Tensor:
    """For a detector that transforms the input, and asks a copy of the model that can't be watched."""
    view = seen.views[0]
    shift = SHIFTS[int(torch.randint(len(SHIFTS), ()))]
    changed = [_blurred(view), view.roll(shift, (2, 3)) + NOISE * torch.randn(view.shape).to(view)]
    return torch.stack([_odds_against(seen.base(each), seen.targets) for each in changed]).logsumexp(0)


def sum_of(values: Tensor) -> Tensor:
    return values.flatten(1).sum(1)


def _odds_against(logits: Tensor, targets: Tensor) -> Tensor:
    return logits.scatter(1, targets[:, None], -torch.inf).logsumexp(1) - logits.gather(1, targets[:, None])[:, 0]


def _blurred(images: Tensor) -> Tensor:
    return F.avg_pool2d(images, 3, 1, 1, count_include_pad=False)


OWN = Suspicion("its own score", lambda seen: refusal(seen.outputs), is_own=True, absolute=True)
MARGIN = Suspicion("a small margin", _small_margin, absolute=True)
SUSPICIONS = (
    OWN,
    MARGIN,
    Suspicion("the least sure view", _weakest_view, all_views=True),
    Suspicion("views that disagree", _disagreement, all_views=True, absolute=True),
    Suspicion("views whose logits differ", _logit_distance, all_views=True, absolute=True),
    Suspicion("features far from their class", _from_class, guided=True),
    Suspicion("features far from a real image", _from_guide, guided=True),
    Suspicion("a rough image", _roughness, absolute=True),
    Suspicion("fine detail", _fine_detail, absolute=True),
    Suspicion("a large change", _size),
    Suspicion("a fragile mistake", _fragility),
    Suspicion("a low top probability", _low_probability, absolute=True),
)
