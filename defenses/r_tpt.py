"""R-TPT: tunes a zero-shot model's prompt for each image, and weights the image's crops by how alike they are."""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor, nn

from defenses.base import Model, Shape, State, Train, require_positive
from defenses.views import embedded_views

TUNED_TOKENS = 4


@dataclass(frozen=True)
class RTpt:
    """Takes one step on the prompt's leading tokens to make the surest crops surer, and averages the crops' logits.

    This is the robust test-time prompt tuning of Sheng et al. (CVPR 2025).

    Args:
        views: The number of views, with the image itself.
        rate: The learning rate of the one AdamW step.
    """

    views: int = 64
    rate: float = 0.005

    version: ClassVar = 1
    needs: ClassVar = {"head"}
    randomized: ClassVar = True

    def __post_init__(self) -> None:
        """Refuses so few views that none is among the surest tenth, and a rate that isn't positive."""
        require_positive(rate=self.rate)
        if self.views < 10:
            raise ValueError("views must be at least 10")

    def unsuited(self, model: Model, shape: Shape) -> str | None:
        """Why R-TPT can't run on a model that hasn't exactly one prompt, with four words before the class's name."""
        if len(model.prompts) == 1 and len(model.prompts[0].partition("{}")[0].split()) >= TUNED_TOKENS:
            return None
        return "it needs a zero-shot: model with one prompt, which has four words before the class's name"

    def fit(self, model: Model, train: Train) -> State:
        """R-TPT starts afresh for each image, and learns nothing beforehand."""
        return {}

    def wrap(self, model: Model, state: State) -> nn.Module:
        """The model that tunes its prompt for each image."""
        return _PromptTuned(model, self)


class _PromptTuned(nn.Module):
    """The model under R-TPT."""

    def __init__(self, model: Model, settings: RTpt) -> None:
        """Keeps the model with its text encoder."""
        super().__init__()
        self.model = model
        self.prompt = model.tunable_prompt(TUNED_TOKENS)
        self.settings = settings

    def forward(self, images: Tensor) -> Tensor:
        """The weighted mean of the logits of each image's views, under the prompt that was tuned on them."""
        return self.classify(embedded_views(self.model, images, self.settings.views))

    def classify(self, embeddings: Tensor, neighbours: int = 20, temperature: float = 0.01) -> Tensor:
        """The logits for unit `embeddings` of shape (images, views, width). An attack sees the prompt as a constant."""
        views = embeddings.shape[1]
        # The most similar is the view itself.
        similarities = (embeddings @ embeddings.mT).topk(min(views, neighbours + 1)).values[..., 1:]
        weights = (similarities.mean(2) / temperature).softmax(1)
        mean_embeddings = (weights[..., None] * embeddings).sum(1)
        return (self._tuned_heads(embeddings.detach()) @ mean_embeddings[..., None])[..., 0] + self.model.head.bias

    def _tuned_heads(self, embeddings: Tensor, weight_decay: float = 0.01, epsilon: float = 1e-8) -> Tensor:
        """For each image, the last layer's weights after one AdamW step on the mean entropy of its surest views."""
        rate = self.settings.rate
        heads = []
        with torch.enable_grad():
            context = self.prompt.context.clone().requires_grad_()
            head = self.prompt(context)  # all images start from it
            for views in embeddings:
                log_probabilities = (views @ head.T).log_softmax(1)
                entropies = -(log_probabilities.exp() * log_probabilities).sum(1)
                loss = entropies.topk(len(views) // 10, largest=False).values.mean()
                (gradient,) = torch.autograd.grad(loss, context, retain_graph=True)
                # AdamW's first step, in which the bias corrections cancel the decay of its averages.
                step = gradient / (gradient.abs() + epsilon) + weight_decay * context
                with torch.no_grad():
                    heads.append(self.prompt(context - rate * step))
        return torch.stack(heads)
