"""Detector losses: what a detector might be looking at. Each is one number for each point, which `evade` lowers."""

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


class CleanFeatures:
    """The features of the images under attack. The detector accepts all of them, so they show what looks normal.

    Args:
        extract: Gives the features of a batch of images.
        images: The clean images.
        labels: Their classes.
    """

    def __init__(self, extract: Logits, images: Tensor, labels: Tensor) -> None:
        """Holds clean images, whose features an attack imitates to get past a detector."""
        self._extract = extract
        self._images = images
        self._labels = labels

    @cached_property
    def features(self) -> Tensor:
        """The clean images' features, which an attack imitates to pass a detector. Computed when first needed."""
        return self._extract(self._images)

    def nearest_guides(self, rows: Tensor, targets: Tensor) -> Tensor:
        """For each of the images `rows`, the index of a clean image whose features to imitate, to pass a detector.

        That is the nearest in feature space with the target class, or where there is none, with any wrong class.
        """
        distances = torch.cdist(self.features[rows], self.features)
        is_not_target = self._labels != targets[:, None]
        is_own_class = self._labels == self._labels[rows, None]
        # 0 for the target class, 1 for another wrong class, and 2 for the image's own.
        penalty = is_not_target.int() + is_own_class.int()
        # Each unit of penalty outweighs any distance.
        return (distances + penalty * (1 + distances.max())).argmin(1)


@dataclass(frozen=True)
class Observation:
    """The points of one step of `evade`, with all that a detector loss may read."""

    points: Tensor
    targets: Tensor
    guides: Tensor
    """For each point, the index in `clean` of an image to look like."""
    outputs: Tensor
    """The defence's."""
    base_inputs: list[Tensor]
    """The images that the defence hands the base model. The one that it bases its answer on comes first."""
    logits: list[Tensor]
    """The base model's, for each of `base_inputs`."""
    features: Logits
    clean: CleanFeatures


class DetectorLoss(NamedTuple):
    """A quantity that is high where some kind of detector would refuse a point."""

    title: str
    compute: Callable[[Observation], Tensor]
    needs_all_inputs: bool = False
    """Whether it compares the several images that the defence hands the base model."""
    needs_guide: bool = False
    """Whether it needs features, and a clean image of the target's class."""


def _own_score(seen: Observation) -> Tensor:
    """The detector's own score, positive where it refuses a point, as a loss that an attack lowers to be accepted."""
    return refusal(seen.outputs)


def _small_margin(seen: Observation) -> Tensor:
    """A loss against a detector that refuses narrow decisions: the best other logit minus the target class's."""
    # The defence may classify several versions of an image. The first is the one that gives its answer.
    return losses.margin(seen.logits[0], seen.targets)


def _least_sure_input(seen: Observation) -> Tensor:
    """A loss against a detector that classifies several versions of an image, and wants them all to agree.

    It is a soft maximum, over those versions, of the log-odds against the target class.
    """
    return torch.stack([_log_odds_against(logits, seen.targets) for logits in seen.logits]).logsumexp(0)


def _distance_from_guide(seen: Observation) -> Tensor:
    """A loss against a detector that looks at features: the squared distance to those of one clean image.

    That image, the guide, has the target class, so matching it looks normal (Tramèr et al. 2020). `base_inputs[0]` is
    the point as the defence preprocessed it for its answer.
    """
    features = seen.features(seen.base_inputs[0])
    return (features - seen.clean.features[seen.guides]).square().sum(1)


def _fine_detail(seen: Observation) -> Tensor:
    """A loss against a detector that looks at high frequencies: the energy that a blur removes from each point."""
    blurred = F.avg_pool2d(seen.points, kernel_size=3, stride=1, padding=1, count_include_pad=False)
    return (seen.points - blurred).square().flatten(1).sum(1)


def _log_odds_against(logits: Tensor, targets: Tensor) -> Tensor:
    """log((1 - p) / p) for each target class's softmax probability p. Unlike the cross-entropy, it never saturates."""
    other_classes = logits.scatter(1, targets[:, None], -torch.inf)
    return other_classes.logsumexp(1) - logits.gather(1, targets[:, None])[:, 0]


OWN_SCORE = DetectorLoss("its own score", _own_score)
"""The only loss that is read off the defence's outputs, through its own gradients."""
SMALL_MARGIN = DetectorLoss("a small margin", _small_margin)
BASIC_LOSSES = (OWN_SCORE, SMALL_MARGIN)
"""Every round tries these, where usable, on all unbroken images. The others run only where these reach a target."""
DETECTOR_LOSSES = (
    *BASIC_LOSSES,
    DetectorLoss("the least sure view", _least_sure_input, needs_all_inputs=True),
    DetectorLoss("features far from a real image", _distance_from_guide, needs_guide=True),
    DetectorLoss("fine detail", _fine_detail),
)
