"""The audit's gradient attacks. They share one search, and differ in the route that the gradient takes."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import ClassVar

import torch
from torch import Tensor

from attacks import losses
from attacks.audit.ascent import Climber, Route, RouteTarget
from attacks.audit.dense_map import MAX_INPUTS, DenseMap
from attacks.audit.faults import spoils_process
from attacks.audit.traced_map import TracedMap
from attacks.audit.uncut import Uncut
from attacks.base import Context, unit
from attacks.batching import is_out_of_memory
from attacks.target import Logits, Target
from attacks.watched import Watched

RANDOM_DRAWS, SMOOTHING_DRAWS = 8, 8
# Gradients this alike, by their cosine, count as the same.
SAME, SMOOTH = 0.999, 0.8
SAMPLE = 8
LOCAL_PROBES = 10
NONLINEAR = 0.25

Routes = Callable[[Logits | None], Route]
"""Gives the route for climbing the scores, or with an argument, for climbing that function of the views."""


@dataclass(frozen=True)
class Piece:
    """Where it has no route, or none that the pieces before it lack, it says so and returns the images as they are."""

    version: ClassVar = 2
    title: ClassVar[str]
    relies_on: ClassVar = "adapted-gradients"
    gradients: ClassVar = "direct"
    watches_base: ClassVar = True
    cost: ClassVar[tuple[float, float]] = (150, 150)
    draws: ClassVar = 1

    def routes(self, watched: Watched, images: Tensor, context: Context) -> Routes | None:
        raise NotImplementedError

    def run(self, model: Target, images: Tensor, labels: Tensor, context: Context) -> Tensor:
        assert context.watched is not None
        routes = self.routes(context.watched, images, context)
        if routes is None:
            context.findings["applied"] = False
            return images
        return self.climber(routes(None), model, context).attack(images, labels)

    def climber(self, route: Route, model: Target, context: Context) -> Climber:
        randomized = context.watched is not None and context.watched.randomized
        draws = max(self.draws, RANDOM_DRAWS if randomized else 1)
        target = RouteTarget(route, context.classes, like=model, draws=draws)
        return Climber(target, context.threat, context.classes, randomized)


@dataclass(frozen=True)
class Ascent(Piece):
    """Ascent on the defence's own gradients, averaged over draws if it is random."""

    title: ClassVar = "its own gradients"

    def routes(self, watched: Watched, images: Tensor, context: Context) -> Routes | None:
        routes = _through(watched, watched.defended)
        return routes if _slopes(watched, routes, images, context).any() else None


@dataclass(frozen=True)
class UncutAscent(Piece):
    """Ascent with gradients let through detach, no_grad, rounding and signs."""

    title: ClassVar = "gradients made whole"

    def routes(self, watched: Watched, images: Tensor, context: Context) -> Routes | None:
        routes = _through(watched, _uncut(watched.defended))
        whole = _slopes(watched, routes, images, context)
        own = _slopes(watched, _through(watched, watched.defended), images, context)
        return routes if whole.any() and _likeness(whole, own) < SAME else None


@dataclass(frozen=True)
class Supplied(Piece):
    """Ascent on the surrogate that the defence's author supplies."""

    title: ClassVar = "its surrogate's gradients"

    def routes(self, watched: Watched, images: Tensor, context: Context) -> Routes | None:
        if watched.surrogate is None:
            return None
        inner = _through(watched, watched.surrogate)
        # A copy, as the surrogate may work in place, and the defence gets the same images after it.
        return lambda read: _answered_by(
            watched, lambda images: _scores_of(inner(read)(images.clone()), watched, context)
        )


@dataclass(frozen=True)
class Inner(Piece):
    """BPDA on the base model's own outputs, over every image that the defence hands it (Croce et al., ICML 2022)."""

    title: ClassVar = "the base model's inner outputs"

    def routes(self, watched: Watched, images: Tensor, context: Context) -> Routes | None:
        _, views = watched.look(images[:SAMPLE])
        if views is None or views.shape[2:] != images.shape[1:]:
            return None
        routes = _around(watched, lambda images: images[None])
        own = _slopes(watched, _through(watched, watched.defended), images, context)
        return routes if _likeness(_slopes(watched, routes, images, context), own) < SAME else None


@dataclass(frozen=True)
class WayBack(Piece):
    """BPDA through a map, learned by probing, from the input to what the base model receives."""

    title: ClassVar = "the learned way back"

    def routes(self, watched: Watched, images: Tensor, context: Context) -> Routes | None:
        # With noise, as a transformation may leave a blank or symmetric image as it is.
        sample = context.threat.random_start(images[:SAMPLE])
        _, views = watched.look(sample)
        if views is None or (views.shape[2:] == images.shape[1:] and (views == sample).all()):
            return None
        amplitude = _amplitude(context, images)
        if watched.randomized:
            twin = TracedMap.learn(watched, images, amplitude)
            return None if twin is None else _beside(watched, twin)
        way = (DenseMap if images[0].numel() <= MAX_INPUTS else TracedMap).learn(watched, images, amplitude)
        return None if way is None else _around(watched, way)


@dataclass(frozen=True)
class LocalWayBack(Piece):
    """The learned way back, corrected by probes at every step, for filters such as a median that adapt to the image."""

    version: ClassVar = 2
    title: ClassVar = "the way back measured at each step"
    cost: ClassVar = (150 * (2 + LOCAL_PROBES), 150)

    def routes(self, watched: Watched, images: Tensor, context: Context) -> Routes | None:
        if watched.randomized or images[0].numel() > MAX_INPUTS or not _depends_on_image(watched, images, context):
            return None
        mean = DenseMap.learn(watched, images, _amplitude(context, images))
        support = mean.support() if mean else None
        if mean is None or support is None:
            return None
        step = _pixel_radius(context, images) / 4

        def way(images: Tensor) -> Tensor:
            """Each value depends on few inputs, so random probes of the whole image tell their slopes apart."""
            slopes, fixed = mean(images), images.detach()
            views = watched.look(fixed)[1]
            for _ in range(LOCAL_PROBES):
                move = (fixed + step * _signs_like(fixed)).clamp(0, 1) - fixed
                moved = watched.look(fixed + move)[1]
                if views is not None and moved is not None and moved.shape == slopes.shape:
                    unexplained = moved - views - mean(move)
                    slopes = slopes + unexplained * support(move * images) / (LOCAL_PROBES * step**2)
            return slopes

        return _around(watched, way)


@dataclass(frozen=True)
class Smooth(Piece):
    """Ascent on gradients averaged over small noise, for those that are true but useless."""

    title: ClassVar = "smoothed gradients"
    cost: ClassVar = (150 * SMOOTHING_DRAWS, 150 * SMOOTHING_DRAWS)
    draws: ClassVar = SMOOTHING_DRAWS

    def routes(self, watched: Watched, images: Tensor, context: Context) -> Routes | None:
        radius, whole = _pixel_radius(context, images), _through(watched, _uncut(watched.defended))
        here, nearby = (_slopes(watched, whole, each, context) for each in (images, _jittered(images, radius / 100)))
        if not here.any() or _likeness(here, nearby) > SMOOTH:
            return None

        def scores(read: Logits | None, images: Tensor) -> Tensor:
            return _scores_of(whole(read)(_jittered(images, radius / 4)), watched, context)

        return lambda read: _answered_by(watched, partial(scores, read))


def _scores_of(outputs: Tensor, watched: Watched, context: Context) -> Tensor:
    """A route's outputs without the defence's own."""
    return outputs[:, : -(context.classes + watched.criterion.extra_columns)]


def _answered_by(watched: Watched, scores: Logits) -> Route:
    """`scores` are climbed, and the defence itself says whether it is fooled."""
    return lambda images: torch.cat([scores(images), watched.look(images)[0]], 1)


def _through(watched: Watched, defended: Logits) -> Routes:
    """Autograd through the defence itself."""

    def routes(read: Logits | None) -> Route:
        def route(images: Tensor) -> Tensor:
            with watched.recording() as calls:
                logits = defended(images)
            views = None if read is None else watched.views_in(calls, len(images))
            scores = watched.criterion.scores(logits) if read is None or views is None else _mean(read, views)
            return torch.cat([scores, logits.detach()], 1)

        return route

    return routes


def _around(watched: Watched, way: Logits) -> Routes:
    """The base model at the very views that the defence gave it, with `way` carrying their gradients back."""

    def routes(read: Logits | None) -> Route:
        def route(images: Tensor) -> Tensor:
            logits, views = watched.look(images)
            if views is None:  # it took another path for these images
                views = way(images).detach()
            if images.requires_grad:
                slopes = way(images)
                views = views + (slopes - slopes.detach())
            return torch.cat([_mean(read or watched.base, views), logits], 1)

        return route

    return routes


def _beside(watched: Watched, twin: Logits) -> Routes:
    """The base model at the twin's views. Which draw the defence itself made isn't known, and doesn't matter."""
    return lambda read: _answered_by(watched, lambda images: _mean(read or watched.base, twin(images)))


def _mean(read: Logits, views: Tensor) -> Tensor:
    return torch.stack([read(view) for view in views]).mean(0)


def _uncut(defended: Logits) -> Logits:
    def uncut(images: Tensor) -> Tensor:
        with Uncut():
            return defended(images)

    return uncut


def _slopes(watched: Watched, routes: Routes, images: Tensor, context: Context) -> Tensor:
    """A route's gradients near a few images, under one draw. Zero where asking for them raises."""
    with watched.seeded(0):
        images = context.threat.random_start(images[:SAMPLE])
    pairs = torch.zeros(len(images), dtype=torch.long, device=images.device)
    try:
        with watched.seeded(0):
            return Target([routes(None)], SAMPLE).gradient(images, losses.targeted_margin, pairs, pairs + 1)[2]
    except Exception as error:
        if is_out_of_memory(error) or spoils_process(error):
            raise
        return torch.zeros_like(images)


def _depends_on_image(watched: Watched, images: Tensor, context: Context) -> bool:
    """Whether one move of the input changes the views in clearly different ways, at two points of the eps ball."""
    sample, changes = images[:SAMPLE], []
    move = _amplitude(context, images) * _signs_like(sample)
    for _ in range(2):
        point = context.threat.random_start(sample).clamp(move.abs(), 1 - move.abs())
        above, below = watched.look(point + move)[1], watched.look(point - move)[1]
        if above is None or below is None or above.shape != below.shape:
            return False
        changes.append(above - below)
    return changes[0].shape == changes[1].shape and bool(
        (changes[0] - changes[1]).norm() > NONLINEAR * changes[0].norm()
    )


def _signs_like(images: Tensor) -> Tensor:
    return (2 * torch.randint(2, images.shape) - 1).to(images)


def _amplitude(context: Context, images: Tensor) -> float:
    """For probes: as large as an attack's moves, and large enough to step over rounding to bytes."""
    return min(0.25, max(4 / 255, _pixel_radius(context, images)))


def _likeness(first: Tensor, second: Tensor) -> float:
    return float((unit(first) * unit(second)).flatten(1).sum(1).mean())


def _jittered(images: Tensor, radius: float) -> Tensor:
    noise = radius * (2 * torch.rand(images.shape) - 1).to(images.device)
    return images + ((images + noise).clamp(0, 1) - images).detach()


def _pixel_radius(context: Context, images: Tensor) -> float:
    """How far every pixel can move at once."""
    return context.threat.eps / float(context.threat.geometry.length(torch.ones_like(images[:1])))
