"""The images that a defence hands the base model, as a differentiable function of the defence's input."""

from functools import cached_property

import torch
from torch import Tensor

from attacks.surrogates.diagnostics import SAMPLE_SIZE, unless_it_raises
from attacks.surrogates.jacobians.choice import jacobian_for_all_images
from attacks.surrogates.jacobians.interface import LearnedJacobian, with_gradient_of
from attacks.surrogates.straight_through import StraightThrough
from attacks.threats.threat import Threat
from attacks.watched import Watched


class BaseInputs:
    """Gives each of a defence's base inputs a gradient: by autograd where that reaches it, or else a learned Jacobian.

    A detector often hands the base model several versions of an image, to compare its answers. `len` is their number.

    Args:
        watched: The defence.
        images: The images under attack, on a few of which the defence is examined.
        threat: The threat model.
        noise_share: The share of a random start that is added to those. A transformation may leave a clean image as it
            is, and more noise might be refused.
    """

    def __init__(self, watched: Watched, images: Tensor, threat: Threat, noise_share: float = 0.1) -> None:
        """Examines the versions of an image that a defence hands the base model, so that each can be given a gradient.

        A version is the image or a preprocessed copy. On a few slightly noisy `images`, it finds which versions are the
        image itself, which ones autograd reaches, and which one gives the defence's answer.
        """
        self._watched = watched
        self._images = images
        # Some noise, as a transformation may leave a clean image as it is. Only a little, as a detector may refuse it.
        sample = images[:SAMPLE_SIZE].lerp(threat.random_start(images[:SAMPLE_SIZE]), noise_share)
        outputs, base_inputs = watched.look(sample)
        # (versions, channels, height, width), by which to notice a later call that hands the base model other inputs.
        self._usual_shape = None if base_inputs is None else base_inputs[:, 0].shape
        if base_inputs is None:  # none could be seen, so the image itself counts as the only version
            base_inputs = sample[None]
        self._is_unchanged = [batch.shape == sample.shape and batch.equal(sample) for batch in base_inputs]
        # This passes gradients straight through any detach or rounding. A defence that then raises has none.
        nothing_reached = (False, [False] * len(self))
        logits_reached, self._has_gradient = unless_it_raises(
            lambda: self._where_gradients_flow(sample), nothing_reached
        )
        self.logits_have_gradient = logits_reached
        """Whether a straight-through gradient leads from the defence's own class logits to its input."""
        self.deciding = self._find_deciding(outputs, base_inputs)
        """The index of the version on which the defence bases its answer."""

    def __len__(self) -> int:
        """How many versions of each image the defence hands the base model, such as the image and a blurred copy.

        With several, an attack also tries the losses that compare them, as a detector may.
        """
        return len(self._is_unchanged)

    def look_straight_through(self, points: Tensor) -> tuple[Tensor, Tensor | None]:
        """Runs the defence with gradients passed straight through its detach and rounding, so that PGD can use them.

        Returns its outputs, and the images that it handed the base model, or None if those can't be matched with
        `points`.
        """
        with self._watched.recording() as calls, StraightThrough():
            outputs = self._watched.defended(points.clone())
        return outputs, self._watched.views_in(calls, len(points))

    def look(self, points: Tensor, indices: list[int]) -> tuple[Tensor, list[Tensor]]:
        """Runs the defence. Returns its outputs, and the preprocessed copies of `points` that it handed the base model.

        It may make several, such as a blurred and a mirrored one, and `indices` picks among them. Each is given a
        gradient to `points`, even behind a non-differentiable step, so that PGD can use losses of it.
        """
        needs_autograd = any(self._has_gradient[index] and not self._is_unchanged[index] for index in indices)
        outputs, base_inputs = self.look_straight_through(points) if needs_autograd else self._watched.look(points)
        # A detector may not show the model what it refuses, so the copies may be missing, or differ in number or size
        # from those of the first call. The points themselves then stand in for every copy.
        if base_inputs is None or base_inputs[:, 0].shape != self._usual_shape:
            return outputs.detach(), [points for _ in indices]
        return outputs.detach(), [self._differentiable(points, base_inputs[index], index) for index in indices]

    def _differentiable(self, points: Tensor, base_input: Tensor, index: int) -> Tensor:
        """Makes `base_input`, the defence's `index`th preprocessed version of `points`, differentiable for PGD.

        It keeps its autograd gradient if it has one. Otherwise BPDA gives it an estimated Jacobian's, or the
        identity's. The identity can't serve a resized version, so where the shapes differ, the points take its place.
        """
        if self._is_unchanged[index]:
            return points
        if self._has_gradient[index]:
            return base_input
        proxy = points if self._jacobian is None else self._jacobian.linearize(points)[index]
        return with_gradient_of(base_input.detach(), proxy) if proxy.shape == base_input.shape else points

    @cached_property
    def _jacobian(self) -> LearnedJacobian | None:
        """A finite-difference Jacobian of the defence's preprocessing, for BPDA where autograd gives no gradient.

        A defence may hand the base model several preprocessed copies of an image, `len(self)` in all. This is None
        unless there is an estimate for each, as they are looked up by index.
        """
        jacobian = jacobian_for_all_images(self._watched, self._images)
        # `linearize` applies the Jacobian to the images, and gives one batch for each copy that it covers.
        if jacobian is None or len(jacobian.linearize(self._images[:1])) != len(self):
            return None
        return jacobian

    @torch.no_grad()
    def _find_deciding(self, outputs: Tensor, base_inputs: Tensor) -> int:
        """Which of the versions of an image that the base model gets gives the defence's answer, and so must be fooled.

        It is the index of the one whose log-probabilities are nearest to the defence's own. In a tie, the unchanged
        image wins.
        """
        defended = self._watched.criterion.scores(outputs).log_softmax(1)
        gaps = []
        for batch in base_inputs:
            differences = self._watched.base(batch).log_softmax(1) - defended
            gaps.append(float(differences.abs().nan_to_num().median()))
        return min(range(len(gaps)), key=lambda index: (gaps[index], not self._is_unchanged[index]))

    @torch.enable_grad()
    def _where_gradients_flow(self, sample: Tensor) -> tuple[bool, list[bool]]:
        """Finds what has a gradient to the defence's input once its detach and rounding pass gradients unchanged.

        Returns whether its class logits do (`scores` drops a detector's refusal column), and whether each preprocessed
        copy of the image that it hands the base model does. Such a copy needs no estimated Jacobian.
        """
        sample = sample.clone().requires_grad_()
        outputs, base_inputs = self.look_straight_through(sample)
        if base_inputs is None or len(base_inputs) != len(self):
            from_base_inputs = [False] * len(self)
        else:
            from_base_inputs = [_depends_on(batch, sample) for batch in base_inputs]
        return _depends_on(self._watched.criterion.scores(outputs), sample), from_base_inputs


def _depends_on(values: Tensor, inputs: Tensor) -> bool:
    """Whether autograd gives `values` a non-zero gradient to `inputs`, which an attack could follow.

    The values are summed with random weights, so that their gradients can't cancel.
    """
    if not values.requires_grad:
        return False
    total = (values * torch.rand_like(values)).sum()
    (gradient,) = torch.autograd.grad(total, inputs, retain_graph=True, materialize_grads=True)
    return bool(gradient.any())
