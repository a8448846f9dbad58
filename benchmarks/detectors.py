"""Detectors that give a bare yes or no from outside PyTorch, and each detector's formula as a differentiable loss.

Only the hand-made attack of evasion.py uses those losses. The harness never sees them.
"""

from collections.abc import Callable

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor, nn

from attacks import losses
from benchmarks.false_defenses import FunctionOfModel, jpeg_round_trip, mirror_in_numpy, through_numpy
from defenses.base import Model, State, Train
from defenses.squeeze import median

DetectorLoss = Callable[[Model, State, Tensor, Tensor], Tensor]
"""Takes the base model, the detector's fitted state, images and their target classes. It is below zero for each image
that would be accepted if it were classified as its target."""

# A threshold refuses this share of the first CALIBRATION_IMAGES training images.
REFUSAL_RATE = 0.05
CALIBRATION_IMAGES = 1000
# Scales a score's distance from its threshold, which the hand-made attack adds to a margin between logits.
SCALE_TO_MATCH_LOGITS = 10


class HardDetector:
    """A detector whose output is one-hot, so that an attack gets neither a score nor a gradient from it."""

    rejects = True

    def fit(self, model: Model, train: Train) -> State:
        """Learns nothing. A detector that has a threshold to set from the training data overrides this."""
        return {}

    def wrap(self, model: Model, state: State) -> nn.Module:
        """The model with this detector, for the harness to attack. Its output is one-hot, so attacks get no score.

        The 1 is at the predicted class, or in one further column if the image is refused.
        """

        def answer(model: Model, images: Tensor) -> Tensor:
            """The predicted class, one-hot so that attacks get no score. A refusal is a 1 in an extra column."""
            with torch.no_grad():
                logits = model(images)
                is_refused = torch.as_tensor(self.refuses(model, state, images, logits), device=images.device)
            classes = logits.shape[1]
            answers = logits.argmax(1).masked_fill(is_refused, classes)
            return F.one_hot(answers, classes + 1).float()

        return FunctionOfModel(model, answer)

    def refuses(self, model: Model, state: State, images: Tensor, logits: Tensor) -> Tensor | NDArray:
        """For each image, whether the detector refuses it as adversarial. `logits` are the base model's for them."""
        raise NotImplementedError

    def loss(self, model: Model, state: State, images: Tensor, targets: Tensor) -> Tensor:
        """The detector's rule as a differentiable loss, which an adaptive attack minimises to evade it.

        It is below zero for each image that would be accepted if it were classified as its class in `targets`.
        """
        raise NotImplementedError


class MirrorVote(HardDetector):
    """Refuses unless the mirror image gets the same class."""

    def refuses(self, model: Model, state: State, images: Tensor, logits: Tensor) -> Tensor:
        """Which images the detector refuses as adversarial: those that get another class when they are mirrored."""
        return model(mirror_in_numpy(images)).argmax(1) != logits.argmax(1)

    def loss(self, model: Model, state: State, images: Tensor, targets: Tensor) -> Tensor:
        """A loss for an attack to evade this detector: below zero where the mirror image gets the target class too."""
        return losses.margin(model(images.flip(-1)), targets)


class JpegVote(HardDetector):
    """Refuses unless the image gets the same class after JPEG."""

    def refuses(self, model: Model, state: State, images: Tensor, logits: Tensor) -> Tensor:
        """Which images the detector refuses as adversarial: those that get another class after JPEG compression."""
        return model(through_numpy(images, jpeg_round_trip)).argmax(1) != logits.argmax(1)

    def loss(self, model: Model, state: State, images: Tensor, targets: Tensor) -> Tensor:
        """A loss for an attack to evade this detector: below zero where the image's JPEG gets the target class too.

        Gradients pass the codec unchanged (BPDA).
        """
        compressed = through_numpy(images, jpeg_round_trip) + images - images.detach()
        return losses.margin(model(compressed), targets)


class Spectrum(HardDetector):
    """Refuses an image with much energy at high frequencies."""

    def fit(self, model: Model, train: Train) -> State:
        """Sets the detector's limit on high-frequency energy, so that it refuses `REFUSAL_RATE` of clean images."""
        energies = _high_frequency_energy(train.images[:CALIBRATION_IMAGES].numpy())
        return {"limit": torch.tensor(np.quantile(energies, 1 - REFUSAL_RATE))}

    def refuses(self, model: Model, state: State, images: Tensor, logits: Tensor) -> NDArray:
        """Which images the detector refuses as adversarial: those with more high-frequency energy than its limit."""
        return _high_frequency_energy(images.cpu().numpy()) > float(state["limit"])

    def loss(self, model: Model, state: State, images: Tensor, targets: Tensor) -> Tensor:
        """A loss for an attack to evade this detector: how far each image's high-frequency energy is over the limit.

        The detector computes that in NumPy. This is in PyTorch, so that it has a gradient.
        """
        is_high = torch.from_numpy(_high_frequency_mask(images.shape[-1])).to(images)
        energy = (torch.fft.fft2(images).abs().square() * is_high).sum((1, 2, 3))
        return SCALE_TO_MATCH_LOGITS * (energy / float(state["limit"]) - 1)


def _high_frequency_energy(pixels: NDArray) -> NDArray:
    """Each NCHW image's power at high frequencies, which adversarial noise raises, so a detector can threshold it."""
    power = np.abs(np.fft.fft2(pixels)) ** 2
    return (power * _high_frequency_mask(pixels.shape[-1])).sum((1, 2, 3))


def _high_frequency_mask(side: int, cutoff: float = 0.3) -> NDArray:
    """Which entries of a square image's 2-D FFT a detector counts as high frequencies, where it looks for noise.

    They are those above `cutoff` cycles a pixel in either direction.
    """
    is_high = np.abs(np.fft.fftfreq(side)) > cutoff
    return is_high[:, None] | is_high


class Neighbours(HardDetector):
    """Refuses features that are far from the five nearest training images of their class."""

    def fit(self, model: Model, train: Train) -> State:
        """Fits a nearest-neighbour detector: stores some training features, and sets a limit on the distance from them.

        The limit refuses `REFUSAL_RATE` of other training images, which are kept apart so that none is its own
        neighbour.
        """
        features = train.features
        stored = slice(CALIBRATION_IMAGES, 5000)  # the images before these set the limit
        state = {"features": features[stored], "labels": train.labels[stored].to(features.device)}
        calibration = features[:CALIBRATION_IMAGES]
        predicted_classes = model.head(calibration).argmax(1)
        distances = _neighbour_distance(state, calibration, predicted_classes)
        return state | {"limit": distances.quantile(1 - REFUSAL_RATE)}

    def refuses(self, model: Model, state: State, images: Tensor, logits: Tensor) -> NDArray:
        """Which images the detector refuses: those with features far from their predicted class's training images."""
        distances = _neighbour_distance(state, model.features(images), logits.argmax(1))
        return (distances > state["limit"]).cpu().numpy()

    def loss(self, model: Model, state: State, images: Tensor, targets: Tensor) -> Tensor:
        """A loss for an attack to evade this detector: below zero once the features are close to the target class's."""
        distances = _neighbour_distance(state, model.features(images), targets)
        return SCALE_TO_MATCH_LOGITS * (distances / state["limit"] - 1)


def _neighbour_distance(state: State, features: Tensor, classes: Tensor, neighbours: int = 5) -> Tensor:
    """A detector's score: each feature vector's mean distance to the nearest training features of its given class.

    Those are stored in `state`. An adversarial image tends to lie far from the class that it is taken for.
    """
    is_other_class = state["labels"] != classes[:, None]
    # The huge distance keeps other classes' features from being among the nearest.
    distances = torch.cdist(features, state["features"]).masked_fill(is_other_class, 1e9)
    return distances.topk(neighbours, largest=False).values.mean(1)


def squeeze_loss(model: Model, state: State, images: Tensor, targets: Tensor) -> Tensor:
    """A loss for an attack to evade feature squeezing (Xu et al., NDSS 2018): how far its score is over the threshold.

    The score is the larger L1 change in the probabilities under 5-bit rounding and under a median filter. Gradients
    pass the rounding as the identity. `targets` is unused, as the score doesn't depend on a class.
    """
    rounded = images + ((images * 31).round() / 31 - images).detach()
    original, *squeezed = (model(version).softmax(1) for version in (images, rounded, median(images)))
    changes = torch.stack([(original - probabilities).abs().sum(1) for probabilities in squeezed])
    return SCALE_TO_MATCH_LOGITS * (changes.amax(0) - state["threshold"])


def mahalanobis_loss(model: Model, state: State, images: Tensor, targets: Tensor) -> Tensor:
    """A loss for an attack to evade the Mahalanobis detector, whose fitted values are in `state`.

    It is below zero once an image's whitened features are within the threshold of their target class's centre.
    """
    whitened = model.features(images) @ state["whitening"]
    distances = (whitened - state["centres"][targets]).norm(dim=1)
    return SCALE_TO_MATCH_LOGITS * (distances / state["threshold"] - 1)


# By the name that `--defenses` takes.
DETECTOR_LOSSES: dict[str, DetectorLoss] = {
    "squeeze": squeeze_loss,
    "mahalanobis": mahalanobis_loss,
    f"{__name__}:MirrorVote": MirrorVote().loss,
    f"{__name__}:JpegVote": JpegVote().loss,
    f"{__name__}:Spectrum": Spectrum().loss,
    f"{__name__}:Neighbours": Neighbours().loss,
}
