"""A new local map at every point: the true slopes of a filter that adapts to the image, in whatever branch it is."""

import torch
from torch import Tensor

from attacks.surrogates.jacobians import local_map
from attacks.surrogates.jacobians.map_bank import EXACT, TINY, ThroughMaps
from attacks.surrogates.jacobians.transpose import Transpose
from attacks.watched import Watched


def is_exact(watched: Watched, point: Tensor) -> bool:
    """Whether the map predicts a probe that it wasn't learned from. Behind rounding it doesn't."""
    point, move = point.clamp(TINY, 1 - TINY), TINY * (2 * torch.randint(2, point.shape) - 1).to(point)
    matrices = local_map.learn(watched.peek, point, TINY)
    views = watched.peek(torch.stack([point, point + move]))
    if not matrices or views is None or len(views) != len(matrices):
        return False
    predicted = torch.cat([matrix @ move.view(-1, 1) for matrix in matrices]).flatten()
    real = (views[:, 1] - views[:, 0]).flatten()
    return bool(torch.cosine_similarity(predicted / TINY, real / TINY, 0) >= EXACT)


def way(watched: Watched, images: Tensor) -> Tensor:
    """In the shape of the views. Only its gradient counts."""
    views = watched.peek(images)
    maps = [local_map.learn(watched.peek, image, TINY) or [] for image in images.detach()]
    if views is None or any(len(each) != len(views) for each in maps):  # it took another path for these images
        return images[None] if views is None else views
    transposes = [Transpose(matrix) for each in maps for matrix in each]
    chosen = torch.arange(len(transposes), device=images.device).view(len(images), -1).T
    slopes: Tensor = ThroughMaps.apply(images, chosen, transposes, views[0, 0].numel())
    return slopes.view_as(views)
