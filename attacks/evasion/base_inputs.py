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
        self._watched = watched
        self._images = images
        sample = images[:SAMPLE_SIZE].lerp(threat.random_start(images[:SAMPLE_SIZE]), noise_share)
        outputs, base_inputs = watched.look(sample)
        self._usual_shape = None if base_inputs is None else base_inputs[:, 0].shape
        if base_inputs is None:
            base_inputs = sample[None]
        self._is_unchanged = [batch.shape == sample.shape and batch.equal(sample) for batch in base_inputs]
        nothing_reached = (False, [False] * len(self))
        logits_reached, self._has_gradient = unless_it_raises(lambda: self._reached(sample), nothing_reached)
        self.logits_have_gradient = logits_reached
        """Whether a straight-through gradient leads from the defence's own class logits to its input."""
        self.deciding = self._find_deciding(outputs, base_inputs)
        """The index of the base input on which the defence bases its answer."""

    def __len__(self) -> int:
        return len(self._is_unchanged)

    def look_straight_through(self, points: Tensor) -> tuple[Tensor, Tensor | None]:
        """Like `Watched.look`, gives the defence's outputs and base inputs, but with straight-through gradients."""
        with self._watched.recording() as calls, StraightThrough():
            outputs = self._watched.defended(points.clone())
        return outputs, self._watched.views_in(calls, len(points))

    def look(self, points: Tensor, indices: list[int]) -> tuple[Tensor, list[Tensor]]:
        """The defence's outputs at `points`, and the base inputs with these `indices`, each with a gradient to them."""
        needs_autograd = any(self._has_gradient[index] and not self._is_unchanged[index] for index in indices)
        outputs, base_inputs = self.look_straight_through(points) if needs_autograd else self._watched.look(points)
        # A detector may not show the model what it refuses.
        if base_inputs is None or base_inputs[:, 0].shape != self._usual_shape:
            return outputs.detach(), [points for _ in indices]
        return outputs.detach(), [self._differentiable(points, base_inputs[index], index) for index in indices]

    def _differentiable(self, points: Tensor, base_input: Tensor, index: int) -> Tensor:
        """Gives the base input of this `index` a gradient to `points`: its own, a learned Jacobian's or the identity's.

        If none of those fits its shape, the points themselves take its place.
        """
        if self._is_unchanged[index]:
            return points
        if self._has_gradient[index]:
            return base_input
        proxy = points if self._jacobian is None else self._jacobian.linearize(points)[index]
        return with_gradient_of(base_input.detach(), proxy) if proxy.shape == base_input.shape else points

    @cached_property
    def _jacobian(self) -> LearnedJacobian | None:
        """A Jacobian from the images to all the base inputs, learned when first needed. None if there is no such."""
        jacobian = jacobian_for_all_images(self._watched, self._images)
        if jacobian is None or len(jacobian.linearize(self._images[:1])) != len(self):
            return None
        return jacobian

    @torch.no_grad()
    def _find_deciding(self, outputs: Tensor, base_inputs: Tensor) -> int:
        """The index of the base input for which the base model's log-probabilities are nearest to the defence's own.

        In a tie, an input that is the unchanged image wins.
        """
        defended = self._watched.criterion.scores(outputs).log_softmax(1)
        gaps = []
        for batch in base_inputs:
            differences = self._watched.base(batch).log_softmax(1) - defended
            gaps.append(float(differences.abs().nan_to_num().median()))
        return min(range(len(gaps)), key=lambda index: (gaps[index], not self._is_unchanged[index]))

    @torch.enable_grad()
    def _reached(self, sample: Tensor) -> tuple[bool, list[bool]]:
        """Whether a straight-through gradient leads to the input from the class logits, and from each base input."""
        sample = sample.clone().requires_grad_()
        outputs, base_inputs = self.look_straight_through(sample)
        if base_inputs is None or len(base_inputs) != len(self):
            from_base_inputs = [False] * len(self)
        else:
            from_base_inputs = [_depends_on(batch, sample) for batch in base_inputs]
        return _depends_on(self._watched.criterion.scores(outputs), sample), from_base_inputs


def _depends_on(values: Tensor, inputs: Tensor) -> bool:
    """Whether autograd gives `values` a non-zero gradient to `inputs`. Random weights keep terms from cancelling."""
    if not values.requires_grad:
        return False
    total = (values * torch.rand_like(values)).sum()
    (gradient,) = torch.autograd.grad(total, inputs, retain_graph=True, materialize_grads=True)
    return bool(gradient.any())
