"""The routes that a gradient can take from a defence's answer back to its input."""

from collections.abc import Callable

import torch
from torch import Tensor

from attacks import losses
from attacks.base import Context, unit
from attacks.batching import is_out_of_memory
from attacks.faults import spoils_process
from attacks.surrogates.jacobians.dense_map import MAX_INPUTS, paired_views
from attacks.surrogates.jacobians.map_bank import MapBank
from attacks.surrogates.jacobians.traced_map import TracedMap
from attacks.surrogates.uncut import Uncut
from attacks.target import Logits, Target
from attacks.watched import T, Watched

Route = Callable[[Tensor], Tensor]
"""Images -> for each, scores to climb (with a gradient), followed by the defence's own logits (without)."""

SAMPLE = 8
NONLINEAR = 0.25

Routes = Callable[[Logits | None], Route]
"""Gives the route for climbing the scores, or with an argument, for climbing that function of the views."""


def transforms(watched: Watched, images: Tensor, context: Context) -> bool:
    # With noise, as a transformation may leave a blank or symmetric image as it is.
    sample = context.threat.random_start(images[:SAMPLE])
    views = watched.peek(sample)
    return views is not None and not (views.shape[2:] == images.shape[1:] and (views == sample).all())


def unchanged(images: Tensor) -> Tensor:
    return images[None]


def bank_of(watched: Watched, images: Tensor, context: Context) -> MapBank | None:
    amplitude = probe_amplitude(context, images)
    return watched.once(("bank", amplitude), lambda sample: MapBank.learn(watched, sample, amplitude), images)


def traced(watched: Watched, images: Tensor, context: Context) -> TracedMap | None:
    amplitude = probe_amplitude(context, images)
    return watched.once(("traced", amplitude), lambda sample: TracedMap.learn(watched, sample, amplitude), images)


def learned_way_back(watched: Watched, images: Tensor, context: Context) -> Routes | None:
    """Through the bank's maps. Large images whose maps aren't local get one rearrangement and filter for all."""
    if (shared := bank_of(watched, images, context)) is None:
        way = None if watched.randomized or images[0].numel() <= MAX_INPUTS else traced(watched, images, context)
        return None if way is None else around(watched, way)
    bank = shared.copy()
    bank.cover(watched, images)

    def routes(read: Logits | None) -> Route:
        def route(images: Tensor) -> Tensor:
            with watched.one_draw():  # the probes must meet the draw that the images do
                logits, views = watched.look(images)
                slopes = bank(watched, images) if images.requires_grad else None
            if views is None:  # it took another path for these images
                views = images[None]
            elif slopes is not None and slopes.numel() == views.numel():
                views = views + slopes.view_as(views)
            return torch.cat([_mean(read or watched.base, views), logits], 1)

        return route

    return routes


def scores_of(outputs: Tensor, watched: Watched, context: Context) -> Tensor:
    """A route's outputs without the defence's own."""
    return outputs[:, : -(context.classes + watched.criterion.extra_columns)]


def answered_by(watched: Watched, scores: Logits) -> Route:
    """`scores` are climbed, and the defence itself says whether it is fooled."""
    return lambda images: torch.cat([scores(images), watched.look(images)[0]], 1)


def through(watched: Watched, defended: Logits) -> Routes:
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


def around(watched: Watched, way: Logits) -> Routes:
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


def beside(watched: Watched, twin: Logits) -> Routes:
    """The base model at the twin's views. Which draw the defence itself made isn't known, and doesn't matter."""
    return lambda read: answered_by(watched, lambda images: _mean(read or watched.base, twin(images)))


def _mean(read: Logits, views: Tensor) -> Tensor:
    return torch.stack([read(view) for view in views]).mean(0)


def without_cuts(defended: Logits) -> Logits:
    def uncut(images: Tensor) -> Tensor:
        with Uncut():
            return defended(images)

    return uncut


def unless_it_raises(trial: Callable[[], T], otherwise: T) -> T:
    """For a way of calling a defence that it needn't support. Trouble with the device is still raised."""
    try:
        return trial()
    except Exception as error:
        if is_out_of_memory(error) or spoils_process(error):
            raise
        return otherwise


def slopes_of(watched: Watched, routes: Routes, images: Tensor, context: Context) -> Tensor:
    """A route's gradients near a few images, under one draw. Zero where asking for them raises."""
    with watched.seeded(0):
        images = context.threat.random_start(images[:SAMPLE])
    pairs = torch.zeros(len(images), dtype=torch.long, device=images.device)

    def slopes() -> Tensor:
        with watched.seeded(0):
            return Target([routes(None)], SAMPLE).gradient(images, losses.targeted_margin, pairs, pairs + 1)[2]

    return unless_it_raises(slopes, torch.zeros_like(images))


def depends_on_image(watched: Watched, images: Tensor, context: Context) -> bool:
    """Whether one move of the input changes the views in clearly different ways, at two points of the eps ball."""
    sample = images[:SAMPLE]
    changes = []
    move = probe_amplitude(context, images) * signs_like(sample)
    with watched.one_draw():
        for _ in range(2):
            point = context.threat.random_start(sample).clamp(move.abs(), 1 - move.abs())
            above, below = paired_views(watched, point + move, point - move)
            if above is None or below is None or above.shape != below.shape:
                return False
            changes.append(above - below)
    return changes[0].shape == changes[1].shape and bool(
        (changes[0] - changes[1]).norm() > NONLINEAR * changes[0].norm()
    )


def signs_like(images: Tensor) -> Tensor:
    return (2 * torch.randint(2, images.shape) - 1).to(images)


def probe_amplitude(context: Context, images: Tensor) -> float:
    """For probes: as large as an attack's moves, and large enough to step over rounding to bytes."""
    return min(0.25, max(4 / 255, pixel_radius(context, images)))


def likeness(first: Tensor, second: Tensor) -> float:
    return float((unit(first) * unit(second)).flatten(1).sum(1).mean())


def jittered(images: Tensor, radius: float) -> Tensor:
    noise = radius * (2 * torch.rand(images.shape) - 1).to(images.device)
    return images + ((images + noise).clamp(0, 1) - images).detach()


def pixel_radius(context: Context, images: Tensor) -> float:
    """How far every pixel can move at once."""
    return context.threat.eps / context.threat.whole_range(images)
