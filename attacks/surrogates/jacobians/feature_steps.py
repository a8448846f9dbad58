"""The gradient of what a defence does after the network, by finite differences that cost no pass of the network."""

from dataclasses import dataclass

import torch
from torch import Tensor

from attacks.target import Logits
from attacks.watched import Watched

MAX_FEATURES = 2048
# As a share of the features' typical size.
STEP = 0.01
DIRECTIONS = 4
MAX_ERROR = 0.5


@dataclass(frozen=True)
class Split:
    """A defence that calls the base model once, at some images: the network's output, and the rest of the defence."""

    watched: Watched
    images: Tensor
    features: Tensor
    """With the network's gradient, as if it had been handed the images themselves."""
    logits: Tensor
    seed: int

    @classmethod
    def at(cls, watched: Watched, images: Tensor) -> "Split | None":
        assert watched.intercepting is not None
        outputs = list[Tensor | None]()
        seed = int(torch.randint(2**31, ())) if watched.randomized else 0

        def keep(run: Logits, view: Tensor) -> Tensor:
            if outputs or view.shape != images.shape or view.requires_grad:  # such as a purifier's own pass
                outputs.append(None)
                return run(view)
            with torch.enable_grad():
                outputs.append(output := run(view.detach() + (images - images.detach())))
            return output.detach().clone()

        with watched.seeded(seed), watched.intercepting(keep), torch.no_grad():
            logits = watched.defended(images.detach().clone())
        features = outputs[0] if len(outputs) == 1 else None
        if features is None or features.shape[1] > MAX_FEATURES:
            return None
        return cls(watched, images.detach(), features, logits, seed)

    def rest(self, features: Tensor) -> Tensor:
        """The defence's scores, had the network given these."""
        assert self.watched.intercepting is not None
        with self.watched.seeded(self.seed), self.watched.intercepting(lambda run, view: features.clone()):
            return self.watched.criterion.scores(self.watched.defended(self.images.clone()))

    @torch.no_grad()
    def slopes(self, direction: Tensor) -> Tensor:
        step = STEP * self.features.square().mean(1, keepdim=True).sqrt().clamp_min(1e-12)
        return (self.rest(self.features + step * direction) - self.watched.criterion.scores(self.logits)) / step

    def scores(self) -> Tensor:
        scores = self.watched.criterion.scores(self.logits)
        if not self.features.requires_grad:
            return scores
        jacobian = torch.stack([self.slopes(each) for each in torch.eye(self.features.shape[1]).to(scores)], 2)
        return scores + (jacobian @ (self.features - self.features.detach())[..., None])[..., 0]

    def hides_its_gradient(self) -> bool:
        """Whether the rest responds to the features, and otherwise than autograd says."""
        with torch.enable_grad():
            features = self.features.detach().requires_grad_()
            scores = self.rest(features)
            weights = torch.randn(scores.shape).to(scores)
            total = (scores * weights).sum() + 0 * features.sum()
            (gradient,) = torch.autograd.grad(total, features)
        directions = torch.randn(DIRECTIONS, *features.shape).to(features) / features.shape[1] ** 0.5
        measured = torch.stack([(self.slopes(each) * weights).sum(1) for each in directions])
        errors = ((gradient.nan_to_num() * directions).sum(2) - measured).norm(dim=0)
        return bool(((errors > MAX_ERROR * measured.norm(dim=0)) & measured.any(0)).float().mean() > 0.5)
