"""Jacobians that are measured again at every step, for a filter that adapts to the image, such as a median."""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from attacks.surrogates.jacobians.dense import DenseJacobian
from attacks.surrogates.jacobians.interface import LearnedJacobian
from attacks.surrogates.jacobians.local import learn_local_matrices
from attacks.surrogates.jacobians.probes import EXACT_COSINE, TINY_AMPLITUDE, random_signs
from attacks.surrogates.jacobians.transpose import Transpose, through_matrices
from attacks.watched import Watched


@dataclass(frozen=True)
class CorrectedJacobian(LearnedJacobian):
    """The defence's mean Jacobian, corrected at each point by a few random probes. It is rough, but cheap."""

    watched: Watched
    mean: DenseJacobian
    support: DenseJacobian
    """Has a 1 for each pixel that an output value depends on."""
    amplitude: float
    """How far a probe moves each pixel."""
    probes: int

    probes_defense: ClassVar[bool] = True

    def linearize(self, inputs: Tensor) -> Tensor:
        """BPDA's stand-in for the defence's preprocessing: its Jacobian averaged over images, corrected at `inputs`.

        Each output value depends on few pixels, so random moves of the whole image tell their slopes apart: whatever
        that `mean` Jacobian doesn't explain of a move's effect is credited to those pixels, as far as each moved.
        """
        proxy = self.mean.linearize(inputs)
        images = inputs.detach()
        before = self.watched.peek(images)  # the defence's real preprocessed images, or None if they can't be seen
        for _ in range(self.probes):
            move = (images + self.amplitude * random_signs(images.shape, like=images)).clamp(0, 1) - images
            after = self.watched.peek(images + move)
            if before is not None and after is not None and after.shape == proxy.shape:
                unexplained = after - before - self.mean.linearize(move)
                # `support` is a 0/1 matrix of the pixels that each output depends on, so this has the move as its
                # gradient on those. Dividing by the move's square gives slopes, which are averaged over the probes.
                along_move = self.support.linearize(move * inputs)
                proxy = proxy + unexplained * along_move / (self.probes * self.amplitude**2)
        return proxy


@dataclass(frozen=True)
class FreshJacobian(LearnedJacobian):
    """A new local Jacobian for each image at every point: the true slopes, in whichever branch the defence is."""

    watched: Watched

    probes_defense: ClassVar[bool] = True

    def linearize(self, inputs: Tensor) -> Tensor:
        """Measures the preprocessing's Jacobian at each image, and returns zeros that have it as their gradient.

        Adding them to the real preprocessed images gives BPDA. If the measurement fails, it returns those images with
        no gradient, or `inputs`, for plain BPDA, if they can't be seen.
        """
        # What the defence hands the base model, of shape (versions, images, ...): it may make several versions of an
        # image, such as the image and its mirror.
        base_inputs = self.watched.peek(inputs)
        by_image = [learn_local_matrices(self.watched.peek, image, TINY_AMPLITUDE) for image in inputs.detach()]
        if base_inputs is None:
            return inputs[None]
        if any(len(matrices) != len(base_inputs) for matrices in by_image):
            return base_inputs
        transposes = [Transpose(matrix) for matrices in by_image for matrix in matrices]
        # The backward pass multiplies each version of each image by its own transposed Jacobian, which `chosen` picks.
        chosen = torch.arange(len(transposes), device=inputs.device).view(len(inputs), -1).T
        return through_matrices(inputs, chosen, transposes, base_inputs[0, 0].numel()).view_as(base_inputs)

    def is_exact_at(self, image: Tensor) -> bool:
        """Whether a finite-difference Jacobian of the preprocessing at `image` predicts the effect of a new tiny move.

        Behind rounding it doesn't, and then measuring one at every attack step isn't worth the cost.
        """
        centre = image.clamp(TINY_AMPLITUDE, 1 - TINY_AMPLITUDE)
        move = TINY_AMPLITUDE * random_signs(image.shape, like=image)
        matrices = learn_local_matrices(self.watched.peek, centre, TINY_AMPLITUDE)
        base_inputs = self.watched.peek(torch.stack([centre, centre + move]))
        if base_inputs is None or len(base_inputs) != len(matrices):
            return False
        predicted = torch.cat([matrix @ move.view(-1, 1) for matrix in matrices]).flatten()
        real = (base_inputs[:, 1] - base_inputs[:, 0]).flatten()
        return bool(torch.cosine_similarity(predicted / TINY_AMPLITUDE, real / TINY_AMPLITUDE, 0) >= EXACT_COSINE)
