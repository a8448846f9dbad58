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

SHIFTS = ((0, 0), (0, 1), (1, 0), (0, -1), (-1, 0), (1, 1), (-1, -1))
"""Moves of an image by up to one pixel, as (rows, columns)."""


class CleanFeatures:
    """The features of the images under attack. The detector accepts all of them, so they show what looks normal.

    Args:
        extract: Gives the features of a batch of images.
        images: The clean images.
        labels: Their classes.
        classes: The number of classes.
        shrinkage: The share of the mean variance that is added to every direction's, before whitening.
    """

    def __init__(self, extract: Logits, images: Tensor, labels: Tensor, classes: int, shrinkage: float = 0.02) -> None:
        """Holds clean images, whose features an attack imitates to get past a detector. They are extracted when needed.

        `shrinkage` is the share of the mean variance that is added to their covariance before it is inverted.
        """
        self._extract = extract
        self._images = images
        self._labels = labels
        self._classes = classes
        self._shrinkage = shrinkage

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

    @cached_property
    def means_and_whitening(self) -> tuple[Tensor, Tensor]:
        """Each class's mean features, and a matrix that whitens the spread about those, for Mahalanobis distances.

        An attack lowers that distance to get past an outlier detector. Shifted copies of the images make up for their
        small number.
        """
        features = torch.cat([self._extract(self._images.roll(shift, (2, 3))) for shift in SHIFTS]).double()
        membership = F.one_hot(self._labels.repeat(len(SHIFTS)), self._classes).double()
        means = membership.T @ features / membership.sum(0).clamp_min(1)[:, None]
        residuals = features - membership @ means
        variances, directions = torch.linalg.eigh(residuals.T @ residuals / len(residuals))
        # A share of the mean variance is added to each, so that a direction with almost none doesn't dominate.
        scales = (variances.clamp_min(0) + self._shrinkage * variances.mean()).clamp_min(1e-30).rsqrt()
        return means.float(), (directions * scales).float()


@dataclass(frozen=True)
class Observation:
    """The points of one step of `evade`, with all that a detector loss may read."""

    points: Tensor
    images: Tensor
    """The clean images."""
    targets: Tensor
    guides: Tensor
    """For each point, the index in `clean` of an image to look like."""
    outputs: Tensor
    """The defence's."""
    base_inputs: list[Tensor]
    """The images that the defence hands the base model. The one that it bases its answer on comes first."""
    logits: list[Tensor]
    """The base model's, for each of `base_inputs`."""
    base: Logits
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
    is_computable_by_detector: bool = False
    """Whether a detector could compute it, from the point alone."""


def _own_score(seen: Observation) -> Tensor:
    """The detector's own score, positive where it refuses a point, as a loss that an attack lowers to be accepted."""
    return refusal(seen.outputs)


def _small_margin(seen: Observation) -> Tensor:
    """A loss against a detector that refuses narrow decisions: the best other logit minus the target class's."""
    # The defence may classify several versions of an image. The first is the one that gives its answer.
    return losses.margin(seen.logits[0], seen.targets)


def _low_probability(seen: Observation) -> Tensor:
    """A loss against a detector that refuses a low top probability: the log-odds against the target class."""
    # The defence may classify several versions of an image. The first is the one that gives its answer.
    return _log_odds_against(seen.logits[0], seen.targets)


def _least_sure_input(seen: Observation) -> Tensor:
    """A loss against a detector that classifies several versions of an image, and wants them all to agree.

    It is a soft maximum, over those versions, of the log-odds against the target class.
    """
    return torch.stack([_log_odds_against(logits, seen.targets) for logits in seen.logits]).logsumexp(0)


def _disagreement(seen: Observation) -> Tensor:
    """A loss against a detector that compares its predictions for versions of an image, as feature squeezing does.

    It is the largest L1 distance from the probabilities of the version that gives the answer to another's.
    """
    deciding, *others = (logits.softmax(1) for logits in seen.logits)
    return torch.stack([(deciding - other).abs().sum(1) for other in others]).amax(0)


def _logit_distance(seen: Observation) -> Tensor:
    """A loss against a detector that compares its logits for several versions of an image.

    It sums the squared distances from the logits of the version that gives the answer to the others'.
    """
    deciding, *others = seen.logits
    return torch.stack([(deciding - other).square().sum(1) for other in others]).sum(0)


def _distance_from_guide(seen: Observation) -> Tensor:
    """A loss against a detector that looks at features: the squared distance to those of one clean image.

    That image, the guide, has the target class, so matching it looks normal (Tramèr et al. 2020). `base_inputs[0]` is
    the point as the defence preprocessed it for its answer.
    """
    features = seen.features(seen.base_inputs[0])
    return (features - seen.clean.features[seen.guides]).square().sum(1)


def _distance_from_class(seen: Observation) -> Tensor:
    """A loss against an outlier detector: the squared Mahalanobis distance to the target class's mean features.

    `base_inputs[0]` is the point as the defence preprocessed it for its answer.
    """
    means, whitening = seen.clean.means_and_whitening
    features = seen.features(seen.base_inputs[0])
    return ((features - means[seen.targets]) @ whitening).square().sum(1)


def _roughness(seen: Observation) -> Tensor:
    """A loss against a detector that refuses noisy images: the total variation of each point."""
    return sum_per_image(seen.points.diff(dim=2).abs()) + sum_per_image(seen.points.diff(dim=3).abs())


def _fine_detail(seen: Observation) -> Tensor:
    """A loss against a detector that looks at high frequencies: the energy that a blur removes from each point."""
    return sum_per_image((seen.points - _blurred(seen.points)).square())


def _perturbation_size(seen: Observation) -> Tensor:
    """A loss against a detector that notices large changes: the squared L2 distance from the image."""
    return sum_per_image((seen.points - seen.images).square())


def _fragility(seen: Observation, noise: float = 0.03) -> Tensor:
    """A loss against a detector that checks whether a prediction survives a transformation that we can't observe.

    We guess two transformations: a blur, and a random shift with noise. The loss is a soft maximum of the undefended
    model's (`seen.base`) log-odds against the target class after each.
    """
    images = seen.base_inputs[0]  # the points as the defence preprocessed them for its answer
    shift = SHIFTS[int(torch.randint(len(SHIFTS), ()))]
    transformed = [_blurred(images), images.roll(shift, (2, 3)) + noise * torch.randn(images.shape).to(images)]
    return torch.stack([_log_odds_against(seen.base(batch), seen.targets) for batch in transformed]).logsumexp(0)


def sum_per_image(values: Tensor) -> Tensor:
    """Sums over every dimension but the batch's, which turns a loss for each pixel into one for each image."""
    return values.flatten(1).sum(1)


def _log_odds_against(logits: Tensor, targets: Tensor) -> Tensor:
    """log((1 - p) / p) for each target class's softmax probability p. Unlike the cross-entropy, it never saturates."""
    other_classes = logits.scatter(1, targets[:, None], -torch.inf)
    return other_classes.logsumexp(1) - logits.gather(1, targets[:, None])[:, 0]


def _blurred(images: Tensor) -> Tensor:
    """Replaces each pixel by the mean of its 3 x 3 neighbourhood, as a guess at the smoothing that a detector uses."""
    return F.avg_pool2d(images, kernel_size=3, stride=1, padding=1, count_include_pad=False)


OWN_SCORE = DetectorLoss("its own score", _own_score, is_computable_by_detector=True)
"""The only loss that is read off the defence's outputs, through its own gradients."""
SMALL_MARGIN = DetectorLoss("a small margin", _small_margin, is_computable_by_detector=True)
BASIC_LOSSES = (OWN_SCORE, SMALL_MARGIN)
"""Every round tries these, where usable, on all unbroken images. The others run only where these reach a target."""
DETECTOR_LOSSES = (
    *BASIC_LOSSES,
    DetectorLoss("the least sure view", _least_sure_input, needs_all_inputs=True),
    DetectorLoss("views that disagree", _disagreement, needs_all_inputs=True, is_computable_by_detector=True),
    DetectorLoss("views whose logits differ", _logit_distance, needs_all_inputs=True, is_computable_by_detector=True),
    DetectorLoss("features far from their class", _distance_from_class, needs_guide=True),
    DetectorLoss("features far from a real image", _distance_from_guide, needs_guide=True),
    DetectorLoss("a rough image", _roughness, is_computable_by_detector=True),
    DetectorLoss("fine detail", _fine_detail, is_computable_by_detector=True),
    DetectorLoss("a large change", _perturbation_size),
    DetectorLoss("a fragile mistake", _fragility),
    DetectorLoss("a low top probability", _low_probability, is_computable_by_detector=True),
)
