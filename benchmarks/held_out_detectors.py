"""Published kinds of detector whose formulas are none of `evade`'s losses.

`evade` keeps its loss for fine detail because of `Whitening`. The other three played no part in its tuning.
Like those of detectors.py, each gives a bare yes or no, and only the hand-made attack of evasion.py knows its score.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.detectors import CALIBRATION_IMAGES, REFUSAL_RATE, DetectorLoss, HardDetector
from defenses.base import Model, State, Train


class ScoreThreshold(HardDetector):
    """Refuses an image whose score is among the highest of the clean images'."""

    def learn(self, model: Model, images: Tensor, labels: Tensor) -> State:
        """What the score needs to know of the training images."""
        return {}

    def score(self, model: Model, state: State, images: Tensor, classes: Tensor) -> Tensor:
        """How suspect each image is, given that it is classified as its entry in `classes`."""
        raise NotImplementedError

    def fit(self, model: Model, train: Train) -> State:
        """Learns the score from some training images, and sets its limit on others."""
        learned_from = slice(CALIBRATION_IMAGES, 5000)
        state = self.learn(model, train.images[learned_from], train.labels[learned_from])
        calibration = train.images[:CALIBRATION_IMAGES]
        with torch.no_grad():
            scores = self.score(model, state, calibration, model(calibration).argmax(1))
        return state | {"limit": scores.quantile(1 - REFUSAL_RATE), "spread": scores.std()}

    def refuses(self, model: Model, state: State, images: Tensor, logits: Tensor) -> Tensor:
        """The images whose score is over the limit."""
        return self.score(model, state, images, logits.argmax(1)) > state["limit"]

    def loss(self, model: Model, state: State, images: Tensor, targets: Tensor) -> Tensor:
        """How far each score is over the limit, in thirds of the clean scores' standard deviation."""
        return 3 * (self.score(model, state, images, targets) - state["limit"]) / state["spread"]


class Energy(ScoreThreshold):
    """The free energy of the logits (Liu et al., NeurIPS 2020)."""

    def score(self, model: Model, state: State, images: Tensor, classes: Tensor) -> Tensor:
        """Minus the log of the summed exponentials of the logits."""
        return -model(images).logsumexp(1)


class Whitening(ScoreThreshold):
    """The weight of an image's least principal components (Hendrycks and Gimpel, ICLR workshop 2017)."""

    def learn(self, model: Model, images: Tensor, labels: Tensor) -> State:
        """The mean image, and the lesser half of the principal directions, each divided by its deviation."""
        pixels = images.flatten(1)
        variances, directions = torch.linalg.eigh(pixels.T.cov())
        half = len(variances) // 2
        return {"mean": pixels.mean(0), "whitening": directions[:, :half] / variances[:half].clamp_min(1e-6).sqrt()}

    def score(self, model: Model, state: State, images: Tensor, classes: Tensor) -> Tensor:
        """The log of the mean square of the whitened components."""
        return ((images.flatten(1) - state["mean"]) @ state["whitening"]).square().mean(1).log()


class Odds(ScoreThreshold):
    """How far noise moves the log-odds away from the predicted class (Roth et al., ICML 2019), with fixed noise."""

    def learn(self, model: Model, images: Tensor, labels: Tensor) -> State:
        """Two draws of noise."""
        return {"noise": 0.05 * torch.randn(2, *images.shape[1:])}

    def score(self, model: Model, state: State, images: Tensor, classes: Tensor) -> Tensor:
        """The most that another class gains on the predicted one under the noise."""
        changes = sum(model(images + noise) for noise in state["noise"]) / len(state["noise"]) - model(images)
        return changes.amax(1) - changes.gather(1, classes[:, None])[:, 0]


class Supervised(ScoreThreshold):
    """A linear classifier of the features, trained to tell FGSM's examples from clean images (Metzen et al., 2017)."""

    def learn(self, model: Model, images: Tensor, labels: Tensor) -> State:
        """Fisher's discriminant between the features of the images and those of their FGSM examples at 8/255."""
        with torch.enable_grad():
            points = images.clone().requires_grad_()
            (gradients,) = torch.autograd.grad(F.cross_entropy(model(points), labels), points)
        with torch.no_grad():
            clean = model.features(images)
            attacked = model.features((images + 8 / 255 * gradients.sign()).clamp(0, 1))
        covariance = clean.T.cov() + attacked.T.cov()
        ridge = 0.01 * covariance.diag().mean() * torch.eye(len(covariance))
        return {"direction": torch.linalg.solve(covariance + ridge, attacked.mean(0) - clean.mean(0))}

    def score(self, model: Model, state: State, images: Tensor, classes: Tensor) -> Tensor:
        """The features' place along the discriminant."""
        return model.features(images) @ state["direction"]


HELD_OUT_LOSSES: dict[str, DetectorLoss] = {
    f"{__name__}:{detector.__name__}": detector().loss for detector in (Energy, Whitening, Odds, Supervised)
}
"""By the name that `--defenses` takes."""
