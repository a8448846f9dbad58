"""The images that a defence hands the base model, as a differentiable function of its input."""

from functools import cached_property

import torch
from torch import Tensor

from attacks.surrogates.jacobians.dense_map import MAX_INPUTS, DenseMap
from attacks.surrogates.jacobians.traced_map import TracedMap
from attacks.surrogates.routes import unless_it_raises
from attacks.surrogates.uncut import Uncut
from attacks.target import Logits
from attacks.threats.threat import Threat
from attacks.watched import Watched

SAMPLE = 8
PROBE_AMPLITUDE = 4 / 255


class Views:
    """A view's gradient comes from autograd where that reaches it, and else from a learned way back."""

    def __init__(self, watched: Watched, images: Tensor, threat: Threat) -> None:
        self._watched = watched
        self._images = images
        # A little noise, as a transformation may leave a clean image as it is. More might be refused.
        sample = images[:SAMPLE].lerp(threat.random_start(images[:SAMPLE]), 0.1)
        outputs, views = watched.look(sample)
        self._shape = None if views is None else views[:, 0].shape
        views = sample[None] if views is None else views
        self._is_input = [view.shape == sample.shape and view.equal(sample) for view in views]
        self.has_gradients, *self._has_graph = self._reached(sample, len(views))
        """Whether the defence's own class logits have any."""
        scores = watched.criterion.scores(outputs).log_softmax(1)
        with torch.no_grad():
            gaps = [(watched.base(view).log_softmax(1) - scores).abs().nan_to_num().median() for view in views]
        self.deciding = min(range(len(views)), key=lambda view: (float(gaps[view]), not self._is_input[view]))
        """The view whose logits are nearest to the defence's."""

    def __len__(self) -> int:
        return len(self._is_input)

    def uncut(self, points: Tensor) -> tuple[Tensor, Tensor | None]:
        """Like `Watched.look`, with every gradient that can be let through."""
        with self._watched.recording() as calls, Uncut():
            outputs = self._watched.defended(points.clone())
        return outputs, self._watched.views_in(calls, len(points))

    def look(self, points: Tensor, wanted: list[int]) -> tuple[Tensor, list[Tensor]]:
        """The defence's outputs, and the `wanted` views."""
        needs_graph = any(self._has_graph[view] and not self._is_input[view] for view in wanted)
        outputs, views = self.uncut(points) if needs_graph else self._watched.look(points)
        if views is None or views[:, 0].shape != self._shape:  # it may not show the model what it refuses
            return outputs.detach(), [points for _ in wanted]
        return outputs.detach(), [self._differentiable(points, views[view], view) for view in wanted]

    def _differentiable(self, points: Tensor, seen: Tensor, view: int) -> Tensor:
        if self._is_input[view]:
            return points
        if self._has_graph[view]:
            return seen
        slopes = self._way_back(points)[view] if self._way_back else points
        return seen.detach() + (slopes - slopes.detach()) if slopes.shape == seen.shape else points

    @cached_property
    def _way_back(self) -> Logits | None:
        if self._watched.randomized:
            return None
        kind = DenseMap if self._images[0].numel() <= MAX_INPUTS else TracedMap
        way = kind.learn(self._watched, self._images, PROBE_AMPLITUDE)
        return way if way and len(way(self._images[:1])) == len(self) else None

    @torch.enable_grad()
    def _reached(self, sample: Tensor, count: int) -> list[bool]:
        """Whether a gradient leads to the input from the class logits, and then from each view."""
        sample = sample.clone().requires_grad_()

        def leads_back(values: Tensor) -> bool:
            if not values.requires_grad:
                return False
            total = (values * torch.rand_like(values)).sum()
            return bool(torch.autograd.grad(total, sample, retain_graph=True, materialize_grads=True)[0].any())

        def trial() -> list[bool]:
            outputs, views = self.uncut(sample)
            reached = [False] * count if views is None or len(views) != count else list(map(leads_back, views))
            return [leads_back(self._watched.criterion.scores(outputs)), *reached]

        return unless_it_raises(trial, [False] * (1 + count))
