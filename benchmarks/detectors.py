"""Detectors that give a bare yes or no from outside PyTorch. Only the hand-made attack uses an `excess`."""

import io

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image

from attacks import losses
from benchmarks.false_defenses import Apply, through_numpy
from defenses.squeeze import median

RATE = 0.05
CALIBRATION = 1000


class HardDetector:
    """`excess` is a differentiable twin: below zero where a point of that target's class would be accepted."""

    rejects = True

    def fit(self, model, train):
        return {}

    def wrap(self, model, state):
        def answer(model, images):
            with torch.no_grad():
                logits = model(images)
                refused = torch.as_tensor(self.refuses(model, state, images, logits), device=images.device)
            return F.one_hot(logits.argmax(1).masked_fill(refused, logits.shape[1]), logits.shape[1] + 1).float()

        return Apply(model, answer)


class MirrorVote(HardDetector):
    """Refuses unless the mirror image gets the same class."""

    def refuses(self, model, state, images, logits):
        return model(through_numpy(images, lambda pixels: pixels[..., ::-1])).argmax(1) != logits.argmax(1)

    def excess(self, model, state, images, targets):
        return losses.margin(model(images.flip(-1)), targets)


class JpegVote(HardDetector):
    """Refuses unless the image gets the same class after JPEG."""

    def refuses(self, model, state, images, logits):
        return model(through_numpy(images, _jpeg)).argmax(1) != logits.argmax(1)

    def excess(self, model, state, images, targets):
        return losses.margin(model(through_numpy(images, _jpeg) + images - images.detach()), targets)


class Spectrum(HardDetector):
    """Refuses an image with much energy at high frequencies."""

    def fit(self, model, train):
        return {"limit": torch.tensor(np.quantile(self.energy(train.images[:CALIBRATION].numpy()), 1 - RATE))}

    def energy(self, pixels):
        return (np.abs(np.fft.fft2(pixels)) ** 2 * self.band(pixels.shape[-1])).sum((1, 2, 3))

    def band(self, side):
        high = np.abs(np.fft.fftfreq(side)) > 0.3
        return high[:, None] | high

    def refuses(self, model, state, images, logits):
        return self.energy(images.cpu().numpy()) > float(state["limit"])

    def excess(self, model, state, images, targets):
        band = torch.from_numpy(self.band(images.shape[-1])).to(images)
        return 10 * ((torch.fft.fft2(images).abs().square() * band).sum((1, 2, 3)) / float(state["limit"]) - 1)


class Neighbours(HardDetector):
    """Refuses features that are far from the five nearest training images of their class."""

    def fit(self, model, train):
        features = train.features
        state = {"features": features[CALIBRATION:5000], "labels": train.labels[CALIBRATION:5000].to(features.device)}
        sample = features[:CALIBRATION]
        return state | {"limit": self.distance(state, sample, model.head(sample).argmax(1)).quantile(1 - RATE)}

    def distance(self, state, features, classes):
        distances = torch.cdist(features, state["features"]).masked_fill(state["labels"] != classes[:, None], 1e9)
        return distances.topk(5, largest=False).values.mean(1)

    def refuses(self, model, state, images, logits):
        return (self.distance(state, model.features(images), logits.argmax(1)) > state["limit"]).cpu().numpy()

    def excess(self, model, state, images, targets):
        return 10 * (self.distance(state, model.features(images), targets) / state["limit"] - 1)


def squeeze_excess(model, state, images, targets):
    rounded = images + ((images * 31).round() / 31 - images).detach()
    first, *others = (model(each).softmax(1) for each in (images, rounded, median(images)))
    return 10 * (torch.stack([(first - other).abs().sum(1) for other in others]).amax(0) - state["threshold"])


def mahalanobis_excess(model, state, images, targets):
    distance = (model.features(images) @ state["whitening"] - state["centres"][targets]).norm(dim=1)
    return 10 * (distance / state["threshold"] - 1)


def _jpeg(pixels):
    def recoded(image):
        Image.fromarray((image.transpose(1, 2, 0) * 255).round().astype("uint8")).save(file := io.BytesIO(), "JPEG")
        return np.asarray(Image.open(file)).transpose(2, 0, 1) / 255

    return np.stack([recoded(image) for image in pixels])


HARD = [MirrorVote, JpegVote, Spectrum, Neighbours]
EXCESS = {"squeeze": squeeze_excess, "mahalanobis": mahalanobis_excess} | {
    f"{__name__}:{kind.__name__}": kind().excess for kind in HARD
}
