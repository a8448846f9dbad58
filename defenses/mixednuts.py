"""MixedNUTS: lets an accurate model decide where the robust one is unsure."""

from dataclasses import dataclass
from itertools import product
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from defenses.base import Model, Shape, State, Train, UnsuitedError, require_positive

GRID = {"s": (0.5, 1.0, 2.0, 5.0), "p": (1.0, 2.0, 3.0, 4.0), "c": (-1.1, -0.7, -0.3, 0.2)}
"""The values that `fit` tries for each parameter that the user doesn't set."""


@dataclass(frozen=True)
class MixedNuts:
    """Mixes an accurate second model's one-hot answer into the robust model's reshaped probabilities.

    This is MixedNUTS (Bai et al., TMLR 2024). They search the parameters on attacked test images, and we on training
    images. For one base model they found s = 5, p = 4, c = -1.1 and a = 0.99875.

    Args:
        source: The accurate model, named as in --models.
        s: The scale of the reshaped logits.
        p: Their exponent.
        c: What is added to the standardised logits before the GELU.
        a: The robust model's weight in the mixture.
        beta: The share of the robust model's robust images that the search must keep out of the other model's hands.
        images: The number of training images for the search.
    """

    source: str | None = None
    s: float | None = None
    p: float | None = None
    c: float | None = None
    a: float | None = None
    beta: float = 0.985
    images: int = 500

    version: ClassVar = 1
    needs: ClassVar = {"train", "threat"}

    def __post_init__(self) -> None:
        """Refuses parameters outside their ranges."""
        require_positive(s=self.s, p=self.p, a=self.a, beta=self.beta, images=self.images)
        if self.beta > 1 or (self.a or 0) > 1:
            raise ValueError("a and beta must be at most 1")

    @property
    def source_model(self) -> str | None:
        """The model that the harness must load beside the defended one."""
        return self.source

    def unsuited(self, model: Model, shape: Shape) -> str | None:
        """Why the defence can't run without its second model."""
        return None if self.source else "it needs an accurate second model, as in mixednuts@source=MODEL"

    def fit(self, model: Model, train: Train, batch_size: int = 100) -> State:
        """Finds the s, p and c that leave the most clean mistakes to the accurate model, and the a that goes with them.

        The accurate model decides where the margin between the two largest probabilities is under (1 - a) / a. That
        limit is set so that the share `beta` of the images that resist an attack lie above it.
        """
        rows = torch.linspace(0, len(train.labels) - 1, min(self.images, len(train.labels))).long()
        labels = train.labels[rows].to(train.device)
        with torch.no_grad():
            clean = torch.cat([model(train.images_at(batch)) for batch in rows.split(batch_size)])
        attacked = torch.cat([model(batch).detach() for batch in train.attacked(rows).split(batch_size)])
        mistakes = clean[clean.argmax(1) != labels]
        robust = attacked[(attacked.argmax(1) == labels) & (clean.argmax(1) == labels)]
        if not len(robust) and self.a is None:
            raise UnsuitedError("it needs a robust model, and this one resists the attack on no training image")
        candidates = []
        for s, p, c in product(
            *(GRID[name] if getattr(self, name) is None else [getattr(self, name)] for name in GRID)
        ):
            a = self.a or 1 / (1 + float(_margins(reshaped(robust, s, p, c)).quantile(1 - self.beta)))
            kept_mistakes = int((_margins(reshaped(mistakes, s, p, c)) >= (1 - a) / a).sum())
            candidates.append((kept_mistakes, {"s": s, "p": p, "c": c, "a": a}))
        _, best = min(candidates, key=lambda candidate: candidate[0])
        return {name: torch.tensor(value, dtype=torch.float64) for name, value in best.items()}

    def wrap(self, model: Model, state: State) -> nn.Module:
        """The mixture of the two models."""
        assert self.source is not None
        return _Mixture(model, model.source(self.source), {name: float(value) for name, value in state.items()})


class _Mixture(nn.Module):
    """The robust `model` and the `accurate` one under MixedNUTS, with the parameters s, p, c and a in `settings`."""

    def __init__(self, model: Model, accurate: nn.Module, settings: dict[str, float]) -> None:
        """Keeps the two models and the parameters."""
        super().__init__()
        self.model = model
        self.accurate = accurate
        self.settings = settings

    def forward(self, images: Tensor) -> Tensor:
        """The log of the mixed probabilities."""
        settings = self.settings
        probabilities = reshaped(self.model(images), settings["s"], settings["p"], settings["c"])
        with torch.no_grad():
            answers = F.one_hot(self.accurate(images).argmax(1), probabilities.shape[1])
        mixed = settings["a"] * probabilities + (1 - settings["a"]) * answers
        # Where the robust model is unsure they are all close to uniform, and float32 would round their gaps away.
        log_mixed = mixed.clamp_min(1e-300).log()
        return (log_mixed - log_mixed.mean(1, keepdim=True)).float()


def reshaped(logits: Tensor, s: float, p: float, c: float) -> Tensor:
    """The softmax of s sign(g) |g|^p in float64, where g is the GELU of the standardised logits plus c."""
    gated = F.gelu(F.layer_norm(logits.double(), logits.shape[1:]) + c)
    return (s * gated.sign() * gated.abs() ** p).softmax(1)


def _margins(probabilities: Tensor) -> Tensor:
    """The gap between each image's two largest probabilities."""
    largest, second = probabilities.topk(2).values.unbind(1)
    return largest - second
