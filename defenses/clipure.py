"""CLIPure: purification of a zero-shot model's image embedding."""

from dataclasses import dataclass
from typing import ClassVar

import torch.nn.functional as F
from torch import Tensor, nn

from defenses.base import Model, NewHead, Shape, State, Train, require_positive


@dataclass(frozen=True)
class CliPure:
    """CLIPure: moves the image's embedding toward that of the prompts with the class left blank.

    This is the cosine variant of Zhang et al. (ICLR 2025). Their code normalises the gradient over the whole batch.
    We do so for each image, so that no answer depends on another.

    Args:
        steps: The number of gradient steps.
        step_size: The length of each step, after which the embedding is normalised again.
    """

    steps: int = 10
    step_size: float = 30.0

    version: ClassVar = 1
    needs: ClassVar = {"head"}

    def __post_init__(self) -> None:
        """Checks the user's number and size of the steps by which the CLIPure defence purifies an image embedding."""
        require_positive(steps=self.steps, step_size=self.step_size)

    def unsuited(self, model: Model, shape: Shape) -> str | None:
        """The reason why CLIPure can't run on a model without a text encoder. None for a zero-shot model."""
        # Only a CLIP-like model has prompts. Users name one with the prefix "zero-shot:".
        return None if model.prompts else "it needs the text embeddings of a zero-shot: model"

    def fit(self, model: Model, train: Train) -> State:
        """Computes CLIPure's target: the mean direction of the model's prompts with the class's name left out.

        The CLIPure defence purifies an image's embedding by turning it toward this text embedding.
        """
        blank_prompts = [prompt.replace("{}", "") for prompt in model.prompts]
        mean_embedding = model.embed_text(blank_prompts).mean(0)
        return {"blank": F.normalize(mean_embedding, dim=0)}

    def wrap(self, model: Model, state: State) -> nn.Module:
        """The model with CLIPure's purification between its image embedding and its last layer."""
        return NewHead(model, nn.Sequential(_Purify(state["blank"], self), model.head))


class _Purify(nn.Module):
    """CLIPure's purification. `blank` is the unit text embedding of the prompts without a class."""

    def __init__(self, blank: Tensor, settings: CliPure) -> None:
        """Sets up CLIPure's purification, which turns image embeddings toward the text embedding `blank`.

        That is the embedding of the prompts with no class in them. `settings` gives the number and size of the steps.
        """
        super().__init__()
        self.blank = nn.Buffer(blank)
        self.settings = settings

    def forward(self, embedding: Tensor) -> Tensor:
        """CLIPure's purification: gradient steps that turn each unit image embedding toward `blank`.

        That is the text embedding of the prompts with no class in them, to which clean images are taken to lie closer.
        """
        for _ in range(self.settings.steps):
            cosine = embedding @ self.blank
            # The cosine's gradient along the unit sphere.
            gradient = self.blank - cosine[:, None] * embedding
            # As in the authors' code, the direction is a constant for the attacker.
            direction = F.normalize(gradient).detach()
            embedding = F.normalize(embedding + self.settings.step_size * direction)
        return embedding
