"""The audit's gradient attacks. They share one search, and differ in the route that the gradient takes."""

import math
from dataclasses import dataclass
from functools import partial
from typing import ClassVar

import torch
from torch import Tensor

from attacks.audit import hidden
from attacks.audit.ascent import Climber, RouteTarget
from attacks.base import Context
from attacks.surrogates.jacobians import fresh_maps
from attacks.surrogates.jacobians.dense_map import MAX_INPUTS
from attacks.surrogates.jacobians.feature_steps import Split
from attacks.surrogates.jacobians.map_bank import TRIED_IMAGES, dense_mean
from attacks.surrogates.routes import (
    SAMPLE,
    Route,
    Routes,
    answered_by,
    around,
    bank_of,
    beside,
    depends_on_image,
    jittered,
    learned_way_back,
    likeness,
    pixel_radius,
    probe_amplitude,
    scores_of,
    signs_like,
    slopes_of,
    through,
    traced,
    transforms,
    unchanged,
    unless_it_raises,
    without_cuts,
)
from attacks.target import Logits, Target
from attacks.watched import Watched

RANDOM_DRAWS = 4
SMOOTHING_DRAWS = 8
# Gradients this alike, by their cosine, count as the same.
SAME = 0.999
SMOOTH = 0.8
LOCAL_PROBES = 10


@dataclass(frozen=True)
class Piece:
    """Where it has no route, or none that the pieces before it lack, it says so and returns the images as they are."""

    version: ClassVar = 3
    title: ClassVar[str]
    relies_on: ClassVar = "adapted-gradients"
    gradients: ClassVar = "direct"
    watches_base: ClassVar = True
    cost: ClassVar[tuple[float, float]] = (150, 150)
    draws: ClassVar = 1
    climbs_real_scores: ClassVar = True
    """False where they are a stand-in's, and not what a network inside the defence really gives."""

    def routes(self, watched: Watched, images: Tensor, context: Context) -> Routes | None:
        raise NotImplementedError

    def run(self, model: Target, images: Tensor, labels: Tensor, context: Context) -> Tensor:
        assert context.watched is not None
        is_wanted = context.worthwhile is None or self.title in context.worthwhile(model, images)
        routes = self.routes_for(images, context) if is_wanted else None
        if routes is None:
            context.findings["applied"] = False
            return images
        return self.climber(routes(None), model, context).attack(images, labels)

    def routes_for(self, images: Tensor, context: Context) -> Routes | None:
        """It applies if these images show that, or those of its trial did."""
        watched = context.watched
        assert watched is not None
        routes = self.routes(watched, images, context)
        return routes if routes or watched.sample is None else self.routes(watched, watched.sample, context)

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
        routes = through(watched, watched.defended)
        return routes if slopes_of(watched, routes, images, context).any() else None


@dataclass(frozen=True)
class UncutAscent(Piece):
    """Ascent with gradients let through detach, no_grad, rounding and signs."""

    title: ClassVar = "gradients made whole"

    def routes(self, watched: Watched, images: Tensor, context: Context) -> Routes | None:
        routes = through(watched, without_cuts(watched.defended))
        whole = slopes_of(watched, routes, images, context)
        own = slopes_of(watched, through(watched, watched.defended), images, context)
        return routes if whole.any() and likeness(whole, own) < SAME else None


@dataclass(frozen=True)
class Supplied(Piece):
    """Ascent on the surrogate that the defence's author supplies."""

    title: ClassVar = "its surrogate's gradients"
    climbs_real_scores: ClassVar = False

    def routes(self, watched: Watched, images: Tensor, context: Context) -> Routes | None:
        if watched.surrogate is None:
            return None
        inner = through(watched, watched.surrogate)
        # A copy, as the surrogate may work in place, and the defence gets the same images after it.
        return lambda read: answered_by(
            watched, lambda images: scores_of(inner(read)(images.clone()), watched, context)
        )


@dataclass(frozen=True)
class Inner(Piece):
    """BPDA on the base model's own outputs, over every image that the defence hands it (Croce et al., ICML 2022)."""

    title: ClassVar = "the base model's inner outputs"

    def routes(self, watched: Watched, images: Tensor, context: Context) -> Routes | None:
        _, views = watched.look(images[:SAMPLE])
        if views is None or views.shape[2:] != images.shape[1:]:
            return None
        routes = around(watched, unchanged)
        own = slopes_of(watched, through(watched, watched.defended), images, context)
        return routes if likeness(slopes_of(watched, routes, images, context), own) < SAME else None


@dataclass(frozen=True)
class WayBack(Piece):
    """BPDA through a map, learned by probing each image, from the input to what the base model receives."""

    version: ClassVar = 4
    title: ClassVar = "the learned way back"

    def routes(self, watched: Watched, images: Tensor, context: Context) -> Routes | None:
        return learned_way_back(watched, images, context) if transforms(watched, images, context) else None


@dataclass(frozen=True)
class Twin(Piece):
    """Ascent through a learned imitation of a random defence: its rearrangements of pixels, and one filter."""

    title: ClassVar = "a learned twin"
    climbs_real_scores: ClassVar = False

    def routes(self, watched: Watched, images: Tensor, context: Context) -> Routes | None:
        if not watched.randomized or not transforms(watched, images, context):
            return None
        twin = traced(watched, images, context)
        return None if twin is None else beside(watched, twin)


@dataclass(frozen=True)
class Hidden(Piece):
    """The way back from each network that the defence runs itself, such as its own copy of the model."""

    version: ClassVar = 4
    title: ClassVar = "a hidden network"
    with_base: ClassVar = False

    def routes(self, watched: Watched, images: Tensor, context: Context) -> Routes | None:
        windows = hidden.windows(watched, context.classes)
        if not windows or (self.with_base and watched.peek(images[:SAMPLE]) is None):
            return None
        found = [
            learned_way_back(each, images, context) if transforms(each, images, context) else around(each, unchanged)
            for each in [*windows, *[watched] * self.with_base]
        ]
        if not (routes := [each(None) for each in found if each]):
            return None
        return lambda read: lambda images: torch.stack([route(images) for route in routes]).mean(0)


@dataclass(frozen=True)
class Ensemble(Hidden):
    """The same, with the base model as one of the networks."""

    title: ClassVar = "all its networks together"
    with_base: ClassVar = True


@dataclass(frozen=True)
class LocalWayBack(Piece):
    """The learned way back, corrected by probes at every step, for filters such as a median that adapt to the image."""

    version: ClassVar = 3
    title: ClassVar = "the way back measured at each step"
    cost: ClassVar = (150 * (2 + LOCAL_PROBES), 150)

    def routes(self, watched: Watched, images: Tensor, context: Context) -> Routes | None:
        if images[0].numel() > MAX_INPUTS or not depends_on_image(watched, images, context):
            return None
        bank = bank_of(watched, images, context)
        mean = dense_mean(watched, images, probe_amplitude(context, images)) if bank and not bank.is_local else None
        support = mean.support() if mean else None
        if mean is None or support is None:
            return None
        # A random defence's gradient is a mean over draws, which share the probes.
        step = pixel_radius(context, images) / 4
        probes = math.ceil(LOCAL_PROBES / (RANDOM_DRAWS if watched.randomized else 1))

        def way(images: Tensor) -> Tensor:
            """Each value depends on few inputs, so random probes of the whole image tell their slopes apart."""
            slopes = mean(images)
            fixed = images.detach()
            views = watched.peek(fixed)
            for _ in range(probes):
                move = (fixed + step * signs_like(fixed)).clamp(0, 1) - fixed
                moved = watched.peek(fixed + move)
                if views is not None and moved is not None and moved.shape == slopes.shape:
                    unexplained = moved - views - mean(move)
                    slopes = slopes + unexplained * support(move * images) / (probes * step**2)
            return slopes

        def route(read: Logits | None, images: Tensor) -> Tensor:
            with watched.one_draw():
                return around(watched, way)(read)(images)

        return lambda read: partial(route, read)


@dataclass(frozen=True)
class ExactWayBack(Piece):
    """BPDA through a new map for each image at every step. It is too slow for the trial, so only the tests use it."""

    title: ClassVar = "the way back learned anew at each step"

    def routes(self, watched: Watched, images: Tensor, context: Context) -> Routes | None:
        if watched.randomized or images[0].numel() > MAX_INPUTS or not depends_on_image(watched, images, context):
            return None
        points = context.threat.random_start(images[:TRIED_IMAGES])
        exact = sum(fresh_maps.is_exact(watched, point) for point in points)
        return around(watched, partial(fresh_maps.way, watched)) if 2 * exact >= len(points) else None


@dataclass(frozen=True)
class Smooth(Piece):
    """Ascent on gradients averaged over small noise, for those that are true but useless."""

    title: ClassVar = "smoothed gradients"
    cost: ClassVar = (150 * SMOOTHING_DRAWS, 150 * SMOOTHING_DRAWS)
    draws: ClassVar = SMOOTHING_DRAWS
    climbs_real_scores: ClassVar = False

    def routes(self, watched: Watched, images: Tensor, context: Context) -> Routes | None:
        radius = pixel_radius(context, images)
        whole = through(watched, without_cuts(watched.defended))
        here, nearby = (slopes_of(watched, whole, each, context) for each in (images, jittered(images, radius / 100)))
        if not here.any() or likeness(here, nearby) > SMOOTH:
            return None

        def scores(read: Logits | None, images: Tensor) -> Tensor:
            return scores_of(whole(read)(jittered(images, radius / 4)), watched, context)

        return lambda read: answered_by(watched, partial(scores, read))


@dataclass(frozen=True)
class FeatureSteps(Piece):
    """Ascent through the measured slopes of what follows the network, for steps that shrink or turn the gradient."""

    title: ClassVar = "the measured slopes of its steps on the features"

    def routes(self, watched: Watched, images: Tensor, context: Context) -> Routes | None:
        def applies(sample: Tensor) -> bool:
            split = Split.at(watched, sample[:SAMPLE]) if watched.intercepting else None
            return split is not None and split.hides_its_gradient()

        if not watched.once("feature steps", lambda sample: unless_it_raises(partial(applies, sample), False), images):
            return None

        def route(images: Tensor) -> Tensor:
            if split := Split.at(watched, images):
                return torch.cat([split.scores(), split.logits], 1)
            return through(watched, watched.defended)(None)(images)  # it took another path for these images

        return lambda read: route if read is None else around(watched, unchanged)(read)


# The cheapest come first, and win a tie.
PIECES = (
    Ascent(),
    UncutAscent(),
    Supplied(),
    Inner(),
    WayBack(),
    LocalWayBack(),
    Twin(),
    Smooth(),
    Hidden(),
    Ensemble(),
    FeatureSteps(),
)
