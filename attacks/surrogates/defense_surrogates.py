"""Surrogates of a defended model: each gives differentiable scores for an attack to raise, in its own way."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor

from attacks.surrogates.jacobians.interface import IdentityJacobian, LearnedJacobian
from attacks.target import Logits
from attacks.watched import Watched


class DefenseSurrogate(ABC):
    """A differentiable stand-in for a defence, which also reports what the real defence answers."""

    @abstractmethod
    def outputs(self, images: Tensor, readout: Logits | None = None) -> Tensor:
        """For each image, differentiable scores for PGD's loss, followed by the real defence's logits, to tell success.

        Args:
            images: The points to evaluate.
            readout: A function of the input to the network inside the defence, such as its features, to replace the
                class scores. A test of the attack fits a classifier on those, with a known adversarial example for PGD
                to find. A surrogate that can't see that input ignores it.
        """

    def with_readout(self, readout: Logits | None) -> Logits:
        """This surrogate as a plain model that gives `readout`, such as the features, in place of its class scores.

        A test of the attack fits a classifier on those, with a known adversarial example for PGD to find (Zimmermann et
        al., 2022). With None, the class scores stay.
        """
        return partial(self.outputs, readout=readout)


@dataclass(frozen=True)
class AutogradSurrogate(DefenseSurrogate):
    """Plain autograd through `model`, which is the defended model or a variant of it."""

    watched: Watched
    model: Logits

    def outputs(self, images: Tensor, readout: Logits | None = None) -> Tensor:
        """The model's scores, for PGD's loss, followed by its logits without a gradient, which tell if it is fooled.

        A `readout`, such as the base model's features, replaces the scores in a test of the attack.
        """
        return torch.cat(self.scores_and_logits(images, readout), 1)

    def scores_and_logits(self, images: Tensor, readout: Logits | None) -> tuple[Tensor, Tensor]:
        """Calls the model once. Returns differentiable scores for PGD's loss, and detached logits to tell success.

        The scores are its class logits. A test of the attack replaces them with a `readout`, such as the base model's
        features, which is averaged over the inputs that the defence makes of each image.
        """
        with self.watched.recording() as calls:
            logits = self.model(images)
        if readout is not None:
            # The base model's recorded inputs, by the image that each came from. None if that can't be told, and then
            # the class logits serve after all.
            base_inputs = self.watched.views_in(calls, len(images))
            if base_inputs is not None:
                return _mean_over_inputs(readout, base_inputs), logits.detach()
        return self.watched.criterion.scores(logits), logits.detach()


@dataclass(frozen=True)
class SuppliedSurrogate(DefenseSurrogate):
    """The stand-in that the defence's author supplies, as `model`."""

    watched: Watched
    model: Logits

    def outputs(self, images: Tensor, readout: Logits | None = None) -> Tensor:
        """The scores of a differentiable stand-in by the defence's author, followed by the real defence's logits.

        PGD follows the former, and the latter tell whether it has succeeded. `self.model` is the stand-in, and
        `self.watched` holds the real defence. To test an attack on a planted example, `readout` gives another function
        of the images, such as the base model's features, in place of the scores.
        """
        # A copy, as the stand-in may work in place, and the defence gets the same images after it.
        scores, _ = AutogradSurrogate(self.watched, self.model).scores_and_logits(images.clone(), readout)
        return _with_real_logits(scores, self.watched, images)


@dataclass(frozen=True)
class BpdaSurrogate(DefenseSurrogate):
    """BPDA (Athalye et al., ICML 2018), at the very images that the defence hands the base model."""

    watched: Watched
    jacobian: LearnedJacobian = field(default_factory=IdentityJacobian)
    """Carries the gradient from the base model's inputs back to the defence's."""

    def outputs(self, images: Tensor, readout: Logits | None = None) -> Tensor:
        """BPDA: the base model's logits on the defence's preprocessed images, with gradients through `self.jacobian`.

        They are averaged if the defence makes several inputs of an image, such as crops. The real defence's logits
        follow, to tell success. A `readout`, such as the base model's features, replaces the scores in a test of the
        attack.
        """
        # A Jacobian that calls a random defence to measure it must get the same draw as the images did.
        with self.watched.one_draw() if self.jacobian.probes_defense else nullcontext():
            logits, base_inputs = self.watched.look(images)
            base_inputs = self.jacobian.attach(images, base_inputs)
        scores = _mean_over_inputs(self.watched.base if readout is None else readout, base_inputs)
        return torch.cat([scores, logits], 1)


@dataclass(frozen=True)
class PathSurrogate(DefenseSurrogate):
    """BPDA with the identity at points along a purifier's path (Croce et al., ICML 2022)."""

    watched: Watched
    steps: Tensor
    """Which of the base model's inputs for an image lie on that path."""

    def outputs(self, images: Tensor, readout: Logits | None = None) -> Tensor:
        """The base model's mean logits over those points, or its `readout`'s, followed by the real defence's logits."""
        with torch.no_grad(), self.watched.recording() as calls:
            logits = self.watched.call_defense(images)
        base_inputs = self.watched.views_in(calls, len(images), max_inputs=None)
        # A purifier that stops early has a path of another length each time.
        path = None if base_inputs is None else base_inputs[self.steps.clamp(max=len(base_inputs) - 1)]
        path = IdentityJacobian().attach(images, path)
        return torch.cat([_mean_over_inputs(self.watched.base if readout is None else readout, path), logits], 1)


@dataclass(frozen=True)
class EnsembleSurrogate(DefenseSurrogate):
    """The mean of several surrogates, one for each network that a defence runs."""

    members: Sequence[DefenseSurrogate]

    def outputs(self, images: Tensor, readout: Logits | None = None) -> Tensor:
        """The mean of the members' outputs, so that PGD attacks all the networks inside a defence at once.

        `readout` gives the base model's features, which the other networks don't share, so it is ignored.
        """
        return torch.stack([member.outputs(images) for member in self.members]).mean(0)


def _with_real_logits(scores: Tensor, watched: Watched, images: Tensor) -> Tensor:
    """Appends the logits of the real defence, `watched`, for `images` to a differentiable surrogate's `scores`.

    PGD follows the scores, but only the real logits can tell whether the defence is fooled.
    """
    logits, _ = watched.look(images)
    return torch.cat([scores, logits], 1)


def _mean_over_inputs(model: Logits, base_inputs: Tensor) -> Tensor:
    """Averages `model`'s outputs over the inputs that a defence makes of each image, so that PGD attacks them all.

    Those may be crops, for one. `base_inputs` has the shape (inputs per image, images, ...).
    """
    return torch.stack([model(batch) for batch in base_inputs]).mean(0)
