"""FAB's projection onto a hyperplane inside [0, 1], by Newton's method.

The library sorts every pixel to solve the same equation, which costs more than a small network does.
Every tensor has one flattened image in each row.
"""

import torch
from torch import Tensor


def project_linf(points: Tensor, normals: Tensor, offsets: Tensor) -> Tensor:
    """FAB's projection: each row's move of least Linf norm within [0, 1] onto the hyperplane `normals . x = offsets`.

    Where the plane is out of reach, it is the move that comes nearest.
    """
    towards_plane, room, gap = _face_plane(points, normals, offsets)
    # Every pixel moves toward the plane by the same amount, `level`, or as far as it has `room` in [0, 1].
    level = _solve_level(normals.abs(), room, gap)
    return room.clamp_(max=level).mul_(towards_plane.sign_())


def project_l2(points: Tensor, normals: Tensor, offsets: Tensor) -> Tensor:
    """FAB's projection: each row's move of least L2 norm within [0, 1] onto the hyperplane `normals . x = offsets`.

    Where the plane is out of reach, it is the move that comes nearest.
    """
    towards_plane, room, gap = _face_plane(points, normals, offsets)
    # Every pixel moves by `level` times its entry of the normal. At its limit, it meets the edge of [0, 1].
    limits = room.div_(normals.abs().clamp_min_(1e-12))
    level = _solve_level(normals.square(), limits, gap)
    return limits.clamp_(max=level).mul_(towards_plane)


def _face_plane(points: Tensor, normals: Tensor, offsets: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The first step of FAB's projection of `points` onto the hyperplanes `normals . x = offsets`, in Linf or L2.

    Returns:
        The normals, turned to point at the planes; how far each pixel can move that way within [0, 1]; and by how much
        `normals . points` must change.
    """
    excess = (normals * points).sum(1, keepdim=True) - offsets[:, None]
    towards_plane = normals * torch.where(excess >= 0, -1.0, 1.0)
    box_edge = towards_plane.sign().clamp_min_(0)  # 1 for a pixel that rises, else 0
    return towards_plane, (box_edge - points).abs_(), excess.abs()


def _solve_level(
    weights: Tensor, limits: Tensor, total: Tensor, max_steps: int = 50, gpu_checks: tuple[int, ...] = (8, 24)
) -> Tensor:
    """Solves sum(weights * min(level, limits)) = total for each row's `level`, or failing that gives the highest limit.

    In FAB's projection onto a hyperplane, the level says how far all pixels move, and each stops at its limit, the edge
    of [0, 1]. The sum is concave in the level, so Newton's method never overshoots. On a GPU, convergence is tested
    only at the steps `gpu_checks`: asking makes it wait, which costs more than a few idle steps.
    """
    level = torch.zeros_like(total)
    highest = limits.amax(1, keepdim=True)
    missing = total
    scratch = torch.empty_like(limits)
    for step in range(max_steps):
        is_below_limit = torch.sub(limits, level, out=scratch).sign_().clamp_min_(0)
        slope = is_below_limit.mul_(weights).sum(1, keepdim=True)
        level = torch.minimum(level + missing / slope.clamp_min(1e-30), highest)
        missing = total - torch.minimum(limits, level, out=scratch).mul_(weights).sum(1, keepdim=True)
        # A row is done once it is within float32 rounding of its total, or all its pixels have stopped.
        is_unsolved = (missing > 2e-6 * total) & (level < highest)
        missing = torch.where(is_unsolved, missing, 0)
        if (missing.is_cpu or step in gpu_checks) and not missing.any():
            break
    return level
