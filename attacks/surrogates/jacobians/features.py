"""The Jacobian of what a defence does after the network, by finite differences that cost no pass of the network."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from attacks.surrogates.jacobians.interface import LearnedJacobian, with_gradient_of
from attacks.target import Logits
from attacks.watched import Watched


@dataclass(frozen=True)
class FeatureJacobian(LearnedJacobian):
    """The Jacobian from the network's output (the *features*) to the defence's scores, at one batch of images.

    It is for a defence that calls the base model once. The rest of that defence can be run on any features, by
    answering its call with them.
    """

    watched: Watched
    images: Tensor
    features: Tensor
    """They carry the network's gradient, as if it had been handed the images themselves."""
    logits: Tensor
    """The defence's outputs for the images."""
    seed: int
    """Fixes a random defence's draw, for all runs on these images."""

    @classmethod
    def at(cls, watched: Watched, images: Tensor, max_features: int = 2048) -> Self | None:
        """Prepares finite differences through what a defence does to the network's output (the features) for `images`.

        It runs the defence (`watched`) once, intercepting its calls of the network to keep those features. Returns None
        unless the defence calls the network exactly once, on a batch shaped like `images`, and gets at most
        `max_features`: each costs one run of the rest of the defence.
        """
        assert watched.intercepting is not None
        features_by_call: list[Tensor | None] = []
        # A random defence must draw the same noise in every run, or the differences would measure that noise.
        seed = int(torch.randint(2**31, ())) if watched.randomized else 0

        def keep_features(network: Logits, base_input: Tensor) -> Tensor:
            """Runs the network for the defence, and keeps the first output with a BPDA gradient to the original images.

            The defence gets a detached copy, as the gradient of its further steps will come from finite differences.
            """
            # Any other call, such as a purifier's own pass, is recorded as None, and then no Jacobian is made.
            if features_by_call or base_input.shape != images.shape or base_input.requires_grad:
                features_by_call.append(None)
                return network(base_input)
            with torch.enable_grad():
                features = network(with_gradient_of(base_input.detach(), images))
            features_by_call.append(features)
            return features.detach().clone()

        with watched.seeded(seed), watched.intercepting(keep_features), torch.no_grad():
            logits = watched.defended(images.detach().clone())
        features = features_by_call[0] if len(features_by_call) == 1 else None
        if features is None or features.shape[1] > max_features:
            return None
        return cls(watched, images.detach(), features, logits, seed)

    def linearize(self, inputs: Tensor) -> Tensor:
        """Zeros shaped like the defence's scores, but with their Jacobian to the network's output, `inputs`.

        Adding them to the real scores gives an attack a finite-difference gradient through the defence's
        post-processing.
        """
        # Each column is the scores' slope as one of the network's outputs moves from its value for these images.
        axes = torch.eye(inputs.shape[1]).to(self.logits)
        jacobian = torch.stack([self._slopes_along(axis) for axis in axes], 2)
        return (jacobian @ (inputs - inputs.detach())[..., None])[..., 0]

    def differs_from_autograd(self, direction_count: int = 4, max_error: float = 0.5) -> bool:
        """Whether autograd gets the defence's post-processing of the network's output wrong, for most images.

        If so, an attack should use finite differences for it.

        Args:
            direction_count: In how many random directions the two are compared.
            max_error: They differ if autograd is off by more than this share of the measured slopes.
        """
        with torch.enable_grad():
            features = self.features.detach().requires_grad_()
            scores = self._scores_for(features)
            # A random mix of the scores gives one number for each image, whose slopes are compared.
            weights = torch.randn(scores.shape).to(scores)
            # The zero term keeps the features in the graph, where the defence detaches them.
            total = (scores * weights).sum() + 0 * features.sum()
            (gradient,) = torch.autograd.grad(total, features)
        directions = torch.randn(direction_count, *features.shape).to(features) / features.shape[1] ** 0.5
        measured = torch.stack([(self._slopes_along(direction) * weights).sum(1) for direction in directions])
        predicted = (gradient.nan_to_num() * directions).sum(2)
        is_off = (predicted - measured).norm(dim=0) > max_error * measured.norm(dim=0)
        # An image whose scores didn't move at all gives finite differences nothing to follow, and doesn't count.
        responds = measured.any(0)
        return bool((is_off & responds).float().mean() > 0.5)

    def _scores_for(self, features: Tensor) -> Tensor:
        """The defence's class scores for its images, had the network given it these `features`.

        `intercepting` answers in the network's place, so that isn't run, which makes finite differences through the
        rest of the defence cheap.
        """
        assert self.watched.intercepting is not None
        with self.watched.seeded(self.seed), self.watched.intercepting(lambda network, base_input: features.clone()):
            # `criterion.scores` drops any column by which a detector refuses.
            return self.watched.criterion.scores(self.watched.defended(self.images.clone()))

    @torch.no_grad()
    def _slopes_along(self, direction: Tensor, step_share: float = 0.01) -> Tensor:
        """The derivative of the defence's scores as the network's output moves in `direction`, by a forward difference.

        It stands in where autograd is wrong. The step is `step_share` of the root mean square of each image's features.
        """
        step = step_share * self.features.square().mean(1, keepdim=True).sqrt().clamp_min(1e-12)
        # The scores before the step: the defence's logits, without any column by which a detector refuses.
        scores = self.watched.criterion.scores(self.logits)
        return (self._scores_for(self.features + step * direction) - scores) / step
