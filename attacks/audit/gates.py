"""For a defence that compares a score with a threshold, and treats the inputs on either side of it differently."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

import torch
from torch import Tensor

from attacks.audit.ascent import Climber, RouteTarget, log_odds, spread_of
from attacks.base import Context
from attacks.effort import FULL_EFFORT
from attacks.surrogates.routes import unless_it_raises
from attacks.surrogates.uncut import Uncut
from attacks.target import Target
from attacks.watched import Watched

COMPARISONS = {"lt", "le", "gt", "ge", "less", "greater", "less_equal", "greater_equal"}
# A defence that makes more comparisons is searching, as for the lowest of many losses.
MAX_GATES = 3
# In units of a clean image's typical distance from the threshold.
SLACK = 0.1
STEEPNESS = 10


class _Comparisons(Uncut):
    """Collects the difference behind each comparison that has one answer for each image."""

    def __init__(self, count: int) -> None:
        super().__init__()
        self._count = count
        self.differences = list[Tensor]()

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if getattr(func, "__name__", "").strip("_") in COMPARISONS and len(args) == 2:
            with torch.enable_grad():
                if any(getattr(each, "requires_grad", False) for each in args):
                    difference = args[0] - args[1]
                    self.differences += [difference.flatten()] * (difference.numel() == self._count)
        return super().__torch_function__(func, types, args, kwargs)


@dataclass(frozen=True)
class Gate:
    """Fools the base model while it keeps a gate's score on the clean image's side, and then on the other."""

    version: ClassVar = 1
    title: ClassVar = "steering its gate"
    relies_on: ClassVar = "adapted-gradients"
    gradients: ClassVar = "direct"
    watches_base: ClassVar = True
    cost: ClassVar = (2 * FULL_EFFORT.gate_steps, 2 * FULL_EFFORT.gate_steps)

    def run(self, model: Target, images: Tensor, labels: Tensor, context: Context) -> Tensor:
        watched = context.watched
        assert watched is not None
        count = partial(_count_gates, watched, context)
        # `evade` steers a detector's.
        gates = (
            0
            if model.refuses
            else watched.once("gates", lambda sample: unless_it_raises(partial(count, sample), 0), images)
        )
        if not 0 < gates <= MAX_GATES:
            context.findings["applied"] = False
            return images
        route = RouteTarget(partial(_route, watched, gates), context.classes, like=model)
        climber = Climber(route, context.threat, context.classes, watched.randomized)
        clean = route.scores(route(images))
        spread = spread_of(clean[:, :-gates])
        leads = clean[:, -gates:]
        scale = leads.sign() / leads.abs().median(0).values.clamp_min(1e-12)
        candidates = []
        rows = torch.arange(len(images), device=images.device)
        for side in (1, -1):
            if len(rows):
                arguments = labels[rows], spread[rows], side * scale[rows]
                steps = model.effort.gate_steps
                points, _, fooled = climber.run(images[rows], images[rows], labels[rows], steps, _both, *arguments)
                candidates.append(images.index_copy(0, rows, points))
                rows = rows[~fooled]
        return torch.stack(candidates)


def _both(scores: Tensor, labels: Tensor, spread: Tensor, scale: Tensor) -> Tensor:
    """Each step serves whichever is further from being met (Bryniarski et al. 2022)."""
    logits = scores[:, : -scale.shape[1]]
    leads = scores[:, -scale.shape[1] :]
    return torch.minimum(log_odds(logits, labels, spread), STEEPNESS * ((scale * leads).amin(1) - SLACK))


def _trace(watched: Watched, images: Tensor) -> tuple[Tensor, list[Tensor], Tensor]:
    """The last images that the base model was handed, each gate's lead, and the defence's logits."""
    with watched.recording() as calls, _Comparisons(len(images)) as seen:
        logits = watched.defended(images.clone())
    view = calls[-1] if calls and calls[-1].shape == images.shape else images
    return view.detach() + (images - images.detach()), seen.differences, logits.detach()


def _route(watched: Watched, gates: int, images: Tensor) -> Tensor:
    with torch.enable_grad():
        view, leads, logits = _trace(watched, images if images.requires_grad else images.detach().requires_grad_())
    leads += [logits.new_zeros(len(images))] * gates  # on another path it may make fewer
    return torch.cat([watched.base(view), torch.stack(leads[:gates], 1), logits], 1)


@torch.enable_grad()
def _count_gates(watched: Watched, context: Context, sample: Tensor) -> int:
    images = context.threat.random_start(sample[:3]).requires_grad_()
    leads = _trace(watched, images)[1]
    return len(leads) if leads and torch.autograd.grad(torch.cat(leads).sum(), images)[0].any() else 0
