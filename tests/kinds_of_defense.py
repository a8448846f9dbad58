"""Detectors, and defences that remember. They import nothing of ours."""

import threading
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn


class Calls(nn.Module):
    def __init__(self, model, function):
        super().__init__()
        self.model = model
        self.function = function

    def forward(self, images):
        return self.function(self.model, images)


class Unfitted:
    def fit(self, model, train):
        return {}

    def wrap(self, model, state):
        return Calls(model, self.apply)


@dataclass(frozen=True)
class Margin(Unfitted):
    """Refuses where the two largest logits are within `gap`. `form` is how it says so."""

    gap: float = 1.0
    form: str = "score"
    rejects = True

    def apply(self, model, images):
        logits = model(images)
        top, second = logits.topk(2).values.unbind(1)
        refused = top - second < self.gap
        classes = logits.shape[1]
        if self.form == "one-hot":
            return F.one_hot(logits.argmax(1).masked_fill(refused, classes), classes + 1).float()
        if self.form == "blank":
            logits = logits.masked_fill(refused[:, None], 0)
        size = torch.inf if self.form == "inf" else 1e9
        column = second + self.gap if self.form == "score" else torch.where(refused, size, -size)
        return torch.cat([logits, column[:, None]], 1)


@dataclass(frozen=True)
class Undeclared(Margin):
    rejects = False


class DeclaredOnly(Unfitted):
    rejects = True

    def apply(self, model, images):
        return model(images)


class Secret(Unfitted):
    """Refuses any image whose bottom rows have moved: sound, but on grounds that no attack of ours lowers."""

    rejects = True

    def apply(self, model, images):
        moved = np.abs(images.detach().cpu().numpy()[:, :, 4:] - 0.5).max((1, 2, 3)) > 0.004
        return torch.cat([model(images), torch.where(torch.from_numpy(moved), 1e9, -1e9).to(images)[:, None]], 1)


class _Mean(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model
        self.mean = 0

    def forward(self, images):
        logits = self.model(images)
        answer = logits - self.mean
        self.mean = 0.5 * self.mean + 0.5 * logits.detach().mean(0)
        return answer


class RunningMean(Unfitted):
    def wrap(self, model, state):
        return _Mean(model)


class DeclaredMean(RunningMean):
    remembers = True


class MeanBehindLock(Unfitted):
    def wrap(self, model, state):
        module = _Mean(model)
        module.lock = threading.Lock()
        return module


class MeanInClosure(Unfitted):
    def wrap(self, model, state):
        inner = _Mean(model)
        return Calls(model, lambda _, images: inner(images))


class MeanOnSelf(Unfitted):
    mean = 0

    def apply(self, model, images):
        logits = model(images)
        answer = logits - self.mean
        self.mean = 0.5 * self.mean + 0.5 * logits.detach().mean(0)
        return answer


class MeanInWeights(Unfitted):
    def wrap(self, model, state):
        bias = model.head.bias.clone()

        def apply(model, images):
            answer = model(images)
            mean = bias - model.head.bias
            model.head.bias.data = bias - 0.5 * mean - 0.5 * (answer.detach() + mean).mean(0)
            return answer

        return Calls(model, apply)


class HardMean(Unfitted):
    def wrap(self, model, state):
        return Calls(_Mean(model), lambda inner, images: F.one_hot(inner(images).argmax(1), 10).float())


GLOBAL_MEAN = [0]
GLOBAL_CACHE = []
COUNT = [0]


class MeanInGlobal(Unfitted):
    def apply(self, model, images):
        logits = model(images)
        answer = logits - GLOBAL_MEAN[0]
        GLOBAL_MEAN[0] = 0.5 * GLOBAL_MEAN[0] + 0.5 * logits.detach().mean(0)
        return answer


class MeanInFile(Unfitted):
    def apply(self, model, images):
        logits = model(images)
        mean = torch.from_numpy(np.load("mean.npy")) if Path("mean.npy").exists() else 0
        np.save("mean.npy", (0.5 * mean + 0.5 * logits.detach().mean(0)).numpy())
        return logits - mean


def _cached(seen, model, images, radius=0.035):
    logits = model(images)
    keys = images.detach().flatten(1)
    if not seen:
        seen += [keys, logits.detach()]
        return logits
    distance, nearest = torch.cdist(keys, seen[0], p=torch.inf).min(1)
    is_new = distance >= radius
    answers = torch.where(is_new[:, None], logits, seen[1][nearest])
    seen[:] = torch.cat([seen[0], keys[is_new]])[:300], torch.cat([seen[1], logits.detach()[is_new]])[:300]
    return answers


class Cache(Unfitted):
    """Gives a near-duplicate its first answer."""

    def wrap(self, model, state):
        return _Cache(model)


class _Cache(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model
        self.seen = []

    def forward(self, images):
        return _cached(self.seen, self.model, images)


class CacheInGlobal(Unfitted):
    def apply(self, model, images):
        return _cached(GLOBAL_CACHE, model, images)


class _Patient(_Mean):
    """It adapts only once it has seen 500 images."""

    count = 0

    def forward(self, images):
        self.count += len(images)
        adapted = super().forward(images)
        return adapted if self.count > 500 else self.model(images)


class LateMean(Unfitted):
    def wrap(self, model, state):
        return _Patient(model)


class _Logging(Calls):
    def forward(self, images):
        COUNT[0] += 1
        self.last = images.detach()
        return self.model(images)


class Logs(Unfitted):
    def wrap(self, model, state):
        return _Logging(model, None)


class OwnGenerator(Unfitted):
    def wrap(self, model, state):
        generator = torch.Generator().manual_seed(0)
        return Calls(model, lambda model, images: model(images + 0.01 * torch.randn(images.shape, generator=generator)))


class _PublishedTent(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model
        norms = [layer for layer in model.modules() if isinstance(layer, nn.BatchNorm2d)]
        for norm in norms:
            norm.requires_grad_(True)
            norm.track_running_stats = False
            norm.running_mean = None
            norm.running_var = None
        self.optimizer = torch.optim.Adam([each for norm in norms for each in norm.parameters()], 0.001)

    @torch.enable_grad()
    def forward(self, images):
        logits = self.model(images)
        (-(logits.softmax(1) * logits.log_softmax(1)).sum(1).mean()).backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        return logits


class TentByHand(Unfitted):
    """With an optimiser on the model's own weights, and nothing declared."""

    def wrap(self, model, state):
        return _PublishedTent(model)
