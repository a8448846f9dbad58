"""CLIPure's cosine variant (Zhang et al., ICLR 2025).

Their code normalises the gradient over the whole batch. We do so for each image, so that no answer depends on another.
"""

from dataclasses import dataclass
from typing import ClassVar

import torch.nn.functional as F
from torch import Tensor, nn

from defenses.base import Model, NewHead, Shape, State, Train, require_positive


@dataclass(frozen=True)
class CliPure:
    """CLIPure: moves the image's embedding toward that of the prompts with the class left blank."""

    steps: int = 10
    step_size: float = 30.0

    version: ClassVar = 1
    needs: ClassVar = {"head"}

    def __post_init__(self) -> None:
        require_positive(steps=self.steps, step_size=self.step_size)

    def unsuited(self, model: Model, shape: Shape) -> str | None:
        return None if model.prompts else "it needs the text embeddings of a zero-shot: model"

    def fit(self, model: Model, train: Train) -> State:
        blank = model.embed_text([prompt.replace("{}", "") for prompt in model.prompts]).mean(0)
        return {"blank": F.normalize(blank, dim=0)}

    def wrap(self, model: Model, state: State) -> nn.Module:
        return NewHead(model, nn.Sequential(_Purify(state["blank"], self), model.head))


class _Purify(nn.Module):
    def __init__(self, blank: Tensor, settings: CliPure) -> None:
        super().__init__()
        self.blank = nn.Buffer(blank)
        self.settings = settings

    def forward(self, embedding: Tensor) -> Tensor:
        for _ in range(self.settings.steps):
            gradient = self.blank - (embedding @ self.blank)[:, None] * embedding  # of the cosine, at unit length
            # As in their code, it is a constant for the attacker.
            embedding = F.normalize(embedding + self.settings.step_size * F.normalize(gradient).detach())
        return embedding
