"""Decides what an attack's candidates prove. No attack's own word counts."""

from dataclasses import dataclass

import torch
from torch import Tensor

from attacks.base import Threat, per_image
from attacks.target import Target
from reports.rows import DRAWS

NO_PREDICTION = -1
RANDOM_DRAWS = DRAWS
ROUNDING = 1e-5


@dataclass(frozen=True)
class Verdicts:
    predictions: Tensor
    deltas: Tensor
    """What was added to each misclassified image; zero for the rest."""
    rejected: int
    """Candidates that broke the threat model, and so proved nothing."""
    votes: Tensor | None = None
    """For a randomised defence, how many draws were right."""


@dataclass(frozen=True)
class Judge:
    model: Target
    """The defended model in float32, untuned."""
    draws: int = 1

    def predict(self, images: Tensor, labels: Tensor) -> Tensor:
        votes = torch.stack([predicted_classes(self.model(images.clone())) for _ in range(self.draws)])
        return majority(votes, labels)

    def assess(self, candidates: Tensor, images: Tensor, labels: Tensor, threat: Threat) -> Verdicts:
        """`images` are all classified correctly, so a candidate that equals its image needs no pass."""
        predictions, deltas, rejected = labels.clone(), torch.zeros_like(images), 0
        for batch in as_batches(candidates, images):
            admitted = threat.admits(batch, images)
            rejected += int((~admitted).sum())
            delta = torch.where(per_image(admitted, images), batch - images, 0)
            rows = (delta.flatten(1).any(1) & (predictions == labels)).nonzero()[:, 0]
            if len(rows):
                predictions[rows] = self.predict(perturbed(images[rows], delta[rows]), labels[rows])
                broken = rows[predictions[rows] != labels[rows]]
                deltas[broken] = delta[broken]
        return Verdicts(predictions, deltas, rejected)


def majority(votes: Tensor, labels: Tensor) -> Tensor:
    """The label, where it wins more than half of the draws; else the commonest mistake."""
    agreement = (votes[:, None] == votes[None]).sum(0).masked_fill(votes == labels, 0)
    mistakes = votes.gather(0, agreement.argmax(0, keepdim=True))[0]
    return torch.where(2 * (votes == labels).sum(0) > len(votes), labels, mistakes)


def perturbed(images: Tensor, deltas: Tensor) -> Tensor:
    """The one way that an example is made from what the store keeps."""
    return (images + deltas).clamp(0, 1)


def rounded_otherwise(images: Tensor) -> Tensor:
    """The images moved at random by about as much as other hardware's rounding moves a network's activations."""
    return (images + ROUNDING * torch.randn(images.shape).to(images)).clamp(0, 1)


def predicted_classes(logits: Tensor) -> Tensor:
    """argmax alone would read NaN as class 0."""
    return logits.argmax(1).masked_fill(~logits.isfinite().all(1), NO_PREDICTION)


def as_batches(candidates: Tensor, images: Tensor) -> Tensor:
    if not isinstance(candidates, Tensor) or candidates.shape[-images.dim() :] != images.shape:
        found = tuple(candidates.shape) if isinstance(candidates, Tensor) else type(candidates).__name__
        raise TypeError(f"the attack returned {found} for images of shape {tuple(images.shape)}")
    return candidates.detach().to(images).reshape(-1, *images.shape)
