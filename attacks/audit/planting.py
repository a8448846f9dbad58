"""Plants an adversarial example, and sees whether an attack finds it (Zimmermann et al., NeurIPS 2022)."""

from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from attacks.audit.ascent import FINAL_STEPS, Climber, RouteTarget
from attacks.base import Threat, per_image
from attacks.surrogates.routes import Route, Routes
from attacks.watched import Watched

INNER_DRAWS = 299
EDGE_DRAWS = 16
# The threshold lies this far from the inner draws toward the planted point.
HARDNESS = 0.9
# Without it the readout rests on units that are almost always off, where no gradient leads.
SHRINKAGE = 0.1
# Where chance finds more than this share, the example is the most outlying of many more draws.
MAX_BY_CHANCE = 0.35
MANY_EDGE_DRAWS = 800


class Search(NamedTuple):
    place: str
    planted: int
    found: int
    by_chance: int

    @property
    def is_telling(self) -> bool:
        return self.by_chance <= MAX_BY_CHANCE * self.planted


def search(routes: Routes, climber: Climber, watched: Watched, images: Tensor) -> Search | None:
    """On the base model's features, else on the outputs. None where no readout tells the planted points apart."""
    places = {"outputs": routes(None)}
    if watched.features is not None and watched.look(images)[1] is not None:
        places = {"features": routes(watched.features)} | places
    for place, route in places.items():
        search_with = partial(_search_on, place, _one_draw(route, watched), climber, images)
        if result := search_with(EDGE_DRAWS):
            return result if result.is_telling else search_with(MANY_EDGE_DRAWS) or result
    return None


def _one_draw(route: Route, watched: Watched) -> Route:
    """Each image keeps its place in the batch, so under one seed a random defence is a fixed one."""

    def fixed(images: Tensor) -> Tensor:
        with watched.seeded(0):
            return route(images)

    return fixed if watched.randomized else route


def _search_on(place: str, route: Route, climber: Climber, images: Tensor, draws: int) -> Search | None:
    threat = climber.threat
    single = RouteTarget(route, climber.classes, like=climber.route)

    def read(points: Tensor) -> Tensor:
        return single.scores(single(points)).double().nan_to_num()

    inside = Threat(threat.norm, 0.95 * threat.eps)
    inner = torch.stack([read(images), *(read(_within(inside, images)) for _ in range(INNER_DRAWS))], 1)
    edge = torch.stack([read(_on_edge(threat, images)) for _ in range(draws)], 1)
    weights, floor, peak = _fit_readouts(inner, edge)
    planted = peak > floor + 1e-9
    if 2 * planted.sum() < len(images):
        return None
    threshold = floor + HARDNESS * (peak - floor)

    def height(scores: Tensor, weights: Tensor) -> Tensor:
        return (scores * weights).sum(1)

    # No image leaves the batch: the defence's own mistakes are not what is sought here.
    never_fooled = _NeverFooled(route, climber.classes, like=climber.route, draws=climber.route.draws)
    endless = replace(climber, route=never_fooled, randomized=False)
    labels = torch.zeros(len(images), dtype=torch.long, device=images.device)
    points, _, _ = endless.run(images, images, labels, FINAL_STEPS, height, weights.float())
    found = height(read(points), weights) > threshold
    luckiest = torch.stack([height(read(_on_edge(threat, images)), weights) for _ in range(FINAL_STEPS)]).amax(0)
    return Search(
        place, int(planted.sum()), int((found & planted).sum()), int(((luckiest > threshold) & planted).sum())
    )


class _NeverFooled(RouteTarget):
    def fooled(self, logits: Tensor, labels: Tensor) -> Tensor:
        return torch.zeros_like(labels, dtype=torch.bool)


def _fit_readouts(inner: Tensor, edge: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """For each image: Fisher's direction to its most outlying edge point, and the heights to be told apart."""
    readouts = []
    for draws, outliers in zip(inner, edge, strict=True):
        centre = draws.mean(0)
        covariance = (draws - centre).T @ (draws - centre) / len(draws)
        ridge = (SHRINKAGE * covariance.diagonal().mean()).clamp_min(1e-30) * torch.eye(
            len(centre), device=centre.device
        )
        directions = torch.linalg.solve(covariance + ridge, (outliers - centre).T).T
        best = (directions * (outliers - centre)).sum(1).argmax()
        weight = directions[best] / directions[best].norm().clamp_min(1e-300)
        readouts.append((weight, (draws @ weight).max(), outliers[best] @ weight))
    weights, floor, peak = map(torch.stack, zip(*readouts, strict=True))
    return weights, floor, peak


def _within(threat: Threat, images: Tensor) -> Tensor:
    move = threat.random_start(images) - images
    return images + per_image(torch.rand(len(images)).sqrt().to(images), images) * move


def _on_edge(threat: Threat, images: Tensor) -> Tensor:
    direction = threat.steepest(torch.randn(images.shape).to(images), images)
    return threat.project(images + threat.eps * direction, images)
