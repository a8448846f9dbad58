"""FAB's projection onto a hyperplane inside [0, 1], by Newton's method.

The library sorts every pixel to solve the same equation, which costs more than a small network does.
"""

import torch
from torch import Tensor

MAX_NEWTON_STEPS = 50
# Asking a GPU whether every row is solved makes it wait, which costs more than a few idle steps.
GPU_CHECKS = (8, 24)


def project_linf(points: Tensor, normals: Tensor, offsets: Tensor) -> Tensor:
    """For each row, the move of least Linf norm that brings `normals . points` to `offsets`, or nearest to it."""
    downhill, room, excess = _orient(points, normals, offsets)
    level = _fill(normals.abs(), room, excess)
    return room.clamp_(max=level).mul_(downhill.sign_())


def project_l2(points: Tensor, normals: Tensor, offsets: Tensor) -> Tensor:
    """The same for the L2 norm."""
    downhill, room, excess = _orient(points, normals, offsets)
    limits = room.div_(normals.abs().clamp_min_(1e-12))
    level = _fill(normals.square(), limits, excess)
    return limits.clamp_(max=level).mul_(downhill)


def _orient(points: Tensor, normals: Tensor, offsets: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The direction to the plane, how far each pixel can move that way, and what must be made up."""
    excess = (normals * points).sum(1, keepdim=True) - offsets[:, None]
    downhill = normals * torch.where(excess >= 0, -1.0, 1.0)
    return downhill, (downhill.sign().clamp_min_(0) - points).abs_(), excess.abs()


def _fill(weights: Tensor, limits: Tensor, total: Tensor) -> Tensor:
    """Solves sum(weights * min(level, limits)) = total. The sum is concave, so Newton never overshoots."""
    level = torch.zeros_like(total)
    highest = limits.amax(1, keepdim=True)
    missing = total
    scratch = torch.empty_like(limits)
    for step in range(MAX_NEWTON_STEPS):
        slope = torch.sub(limits, level, out=scratch).sign_().clamp_min_(0).mul_(weights).sum(1, keepdim=True)
        level = torch.minimum(level + missing / slope.clamp_min(1e-30), highest)
        missing = total - torch.minimum(limits, level, out=scratch).mul_(weights).sum(1, keepdim=True)
        missing = torch.where((missing > 2e-6 * total) & (level < highest), missing, 0)
        if (missing.is_cpu or step in GPU_CHECKS) and not missing.any():
            break
    return level
