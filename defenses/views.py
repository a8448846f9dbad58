"""The random crops on which MTA and R-TPT run a zero-shot model."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from defenses.base import Model


def embedded_views(model: Model, images: Tensor, count: int, chunk_size: int = 16) -> Tensor:
    """The unit embeddings of each image and of `count` - 1 random crops, of shape (images, count, width).

    The backward pass computes each chunk again, as the activations of so many views would fill the memory.
    """
    chunks = random_views(images, count).flatten(0, 1).split(chunk_size * len(images))
    if images.requires_grad and len(chunks) > 1:
        embeddings = [checkpoint(model.features, chunk, use_reentrant=False) for chunk in chunks]
    else:
        embeddings = [model.features(chunk) for chunk in chunks]
    return F.normalize(torch.cat(embeddings)).view(len(images), count, -1)


def random_views(images: Tensor, count: int, min_area: float = 0.08, max_aspect: float = 4 / 3) -> Tensor:
    """Each image followed by `count` - 1 random crops, enlarged to its size, and mirrored half of the time.

    As in torchvision's RandomResizedCrop, the area is uniform from `min_area` up, and the aspect's log is uniform.
    """
    area, aspect, top, left, mirrored = torch.rand(5, len(images), count - 1).to(images)
    area = min_area + (1 - min_area) * area
    aspect = (math.log(max_aspect) * (2 * aspect - 1)).exp()
    rows = _resampling((area / aspect).sqrt().clamp(max=1), top, images.shape[2])
    columns = _resampling((area * aspect).sqrt().clamp(max=1), left, images.shape[3])
    columns = torch.where(mirrored[..., None, None] < 0.5, columns.flip(-2), columns)
    crops = rows[:, :, None] @ images[:, None] @ columns[:, :, None].mT
    return torch.cat([images[:, None], crops], 1)


def _resampling(share: Tensor, place: Tensor, size: int) -> Tensor:
    """The matrices that enlarge a `share` of a line of `size` pixels bilinearly. `place` says where, from 0 to 1.

    Unlike `grid_sample`, a product of matrices has a deterministic backward pass on a GPU.
    """
    pixels = torch.arange(size).to(share)
    start = size * (1 - share) * place
    sources = (start[..., None] + share[..., None] * (pixels + 0.5) - 0.5).clamp(0, size - 1)
    return (1 - (sources[..., None] - pixels).abs()).clamp_min(0)
