"""MTA: classifies the mode of a zero-shot model's embeddings of many crops."""

from dataclasses import dataclass
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from defenses.base import Model, Shape, State, Train
from defenses.views import embedded_views


@dataclass(frozen=True)
class Mta:
    """Finds the mode of the embeddings of an image and its random crops by MeanShift, and classifies that.

    This is the MeanShift for test-time augmentation of Zanella and Ben Ayed (CVPR 2024).

    Args:
        views: The number of views, with the image itself.
    """

    views: int = 64

    version: ClassVar = 1
    needs: ClassVar = {"head"}
    randomized: ClassVar = True

    def __post_init__(self) -> None:
        """Refuses so few views that one has no neighbour."""
        if self.views < 5:
            raise ValueError("views must be at least 5")

    def unsuited(self, model: Model, shape: Shape) -> str | None:
        """Why MTA can't run on a model whose head doesn't take unit embeddings."""
        return None if model.prompts else "it needs the unit embeddings of a zero-shot: model"

    def fit(self, model: Model, train: Train) -> State:
        """MTA learns nothing."""
        return {}

    def wrap(self, model: Model, state: State) -> nn.Module:
        """The model that classifies each image's mode."""
        return _ModeSeeking(model, self.views)


class _ModeSeeking(nn.Module):
    """The model under MTA."""

    def __init__(self, model: Model, views: int) -> None:
        """Keeps the model, and the number of views."""
        super().__init__()
        self.model = model
        self.views = views

    def forward(self, images: Tensor) -> Tensor:
        """The logits of the mode of each image's views."""
        return self.classify(embedded_views(self.model, images, self.views))

    def classify(
        self, embeddings: Tensor, rounds: int = 5, steps: int = 5, coupling: float = 4, temperature: float = 0.2
    ) -> Tensor:
        """The logits for unit `embeddings` of shape (images, views, width), of which the first is the image's own.

        Each of the `rounds` takes `steps` on the views' weights, and as many on the mode. The authors stop those once
        they move by under 1e-6. `coupling` rewards a view for predicting what the heavier ones do.
        """
        views = embeddings.shape[1]
        squared_distances = (2 - 2 * embeddings @ embeddings.mT).clamp_min(0)
        # The nearest is the view itself. Of the others, 30% are its neighbours.
        nearest = squared_distances.topk(1 + int(0.3 * (views - 1)), largest=False).values[..., 1:]
        twice_bandwidths = nearest.mean(2).clamp_min(1e-12)
        probabilities = self.model.head(embeddings).softmax(2)
        affinities = probabilities @ probabilities.mT

        def kernel(mode: Tensor) -> Tensor:
            """The density that each view puts on the mode."""
            return (-(embeddings - mode[:, None]).square().sum(2) / twice_bandwidths).exp()

        mode = embeddings[:, 0]
        weights = torch.full_like(twice_bandwidths, 1 / views)
        for _ in range(rounds):
            densities = kernel(mode)
            for _ in range(steps):
                agreement = (affinities @ weights[..., None])[..., 0]
                weights = ((densities + coupling * agreement) / temperature).softmax(1)
            for _ in range(steps):
                mode = F.normalize(((kernel(mode) * weights)[..., None] * embeddings).sum(1), eps=1e-30)
        logits: Tensor = self.model.head(mode)
        return logits
