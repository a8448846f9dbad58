"""One run of the Square attack (Andriushchenko et al., ECCV 2020), draw for draw as the library makes it."""

import math
from functools import cache

import torch
from pyautoattack.autopgd_base import L1_projection
from pyautoattack.square import SquareAttack
from torch import Tensor

from attacks import losses
from attacks.target import FLOAT32_TOLERANCE
from attacks.threats.norms import per_image, to_device

TILES = 5


class _Loop(SquareAttack):  # type: ignore[misc]
    def attack_single_run(self, images: Tensor, labels: Tensor) -> tuple[None, Tensor]:
        result = self._start(images)
        rows = torch.arange(len(images), device=images.device)
        lead = self._lead(result, labels)
        points = result.clone()
        for query in range(self.n_queries):
            standing = (lead > 0).nonzero()[:, 0]
            if len(standing) < len(rows):
                result[rows] = points
                rows, lead, points, images, labels = (each[standing] for each in (rows, lead, points, images, labels))
                if not len(rows):
                    break
            side = round(math.sqrt(self.p_selection(query) * images.shape[2] * images.shape[3]))
            lead = self._try_square(points, images, labels, lead, side)
        if self.predict.refuses:  # the library would take a refusal for a success
            points = torch.where(per_image(lead > 0, points), images, points)
        result[rows] = points
        return None, result

    def _start(self, images: Tensor) -> Tensor:
        raise NotImplementedError

    def _try_square(self, points: Tensor, images: Tensor, labels: Tensor, lead: Tensor, side: int) -> Tensor:
        """Changes `points` where that lowers the label's lead, and returns the new lead."""
        raise NotImplementedError

    def _lead(self, points: Tensor, labels: Tensor) -> Tensor:
        logits = self.predict(points)
        lead = -losses.margin(self.predict.scores(logits), labels)
        if self.predict.refuses:
            # It stays above zero while a mistake is refused, and goes on falling as the mistake grows.
            return torch.where(self.predict.fooled(logits, labels), -1, lead.asinh().exp())
        if self.predict.tolerance > FLOAT32_TOLERANCE:
            # It goes on until the mistake is clear enough to survive the judge. In float32 it stays the library's.
            lead = lead + self.predict.tolerance * (logits.amax(1) - logits.amin(1))
        # NaN logits are a mistake; the library would silently stop attacking the image.
        return lead.nan_to_num(-1.0)


class LinfSquare(_Loop):
    def _start(self, images: Tensor) -> Tensor:
        count, channels, _, width = images.shape
        return torch.clamp(images + self.eps * _signs(images, count, channels, 1, width), 0, 1)

    def _try_square(self, points: Tensor, images: Tensor, labels: Tensor, lead: Tensor, side: int) -> Tensor:
        where = _random_window(images, min(max(side, 1), *images.shape[2:]))
        window = points[where]
        clean = images[where]
        before = window.clone()
        window.add_(2 * self.eps * _signs(images, images.shape[1], 1, 1))
        window.clamp_(clean - self.eps, clean + self.eps).clamp_(0, 1)
        tried = self._lead(points, labels)
        window.copy_(torch.where(per_image(tried < lead, window), window, before))
        return torch.minimum(lead, tried)


class _Bumps(_Loop):
    """What L2 and L1 share: the perturbation is made of bumps, and mass moves between windows."""

    def _start(self, images: Tensor) -> Tensor:
        """A grid of bumps. One that overhangs the edge is cut off, where the library fails."""
        height, width = images.shape[2:]
        if height < TILES:
            raise ValueError(f"Square in {self.norm} needs images at least {TILES} pixels high")
        side = height // TILES
        delta = torch.zeros_like(images)
        border = (height - TILES * side) // 2
        for top in range(border, border + height // side * side, side):
            for left in range(border, border + width // side * side, side):
                tile = self._signed_bumps(images, side)
                window = delta[:, :, top : top + side, left : left + side]
                window += tile[:, :, : window.shape[2], : window.shape[3]]
        return self._onto_ball(delta, images)

    def _try_square(self, points: Tensor, images: Tensor, labels: Tensor, lead: Tensor, side: int) -> Tensor:
        """Moves the mass of one window, and any that the box has cut off, into a bump in another."""
        side = min(max(side, 3) | 1, *images.shape[2:])
        filled = _random_window(images, side)
        emptied = _random_window(images, side)
        delta = points - images
        both = torch.zeros_like(images[:1, :1])
        both[filled].fill_(1)
        both[emptied].fill_(1)
        length = self.lp_norm(delta)
        freed = _channel_lengths(delta * both, self.norm)
        shape = self._signed_bumps(images, side) + delta[filled] / (1e-12 + _channel_lengths(delta[filled], self.norm))
        delta[emptied].zero_()
        delta[filled] = self._with_mass(shape / (1e-12 + _channel_lengths(shape, self.norm)), length, freed)
        proposed = self._onto_ball(delta, images)
        tried = self._lead(proposed, labels)
        torch.where(per_image(tried < lead, points), proposed, points, out=points)
        return torch.minimum(lead, tried)

    def _signed_bumps(self, images: Tensor, side: int) -> Tensor:
        bump = _bump(side, self.norm).T.contiguous() if torch.rand(1) > 0.5 else _bump(side, self.norm)
        return to_device(bump, images) * _signs(images, *images.shape[:2], 1, 1)

    def _with_mass(self, shape: Tensor, length: Tensor, freed: Tensor) -> Tensor:
        raise NotImplementedError

    def _onto_ball(self, delta: Tensor, images: Tensor) -> Tensor:
        raise NotImplementedError


class L2Square(_Bumps):
    def _with_mass(self, shape: Tensor, length: Tensor, freed: Tensor) -> Tensor:
        spare = (torch.full_like(length, self.eps) ** 2 - length**2).clamp_min(0)
        return shape * torch.sqrt(spare / shape.shape[1] + freed**2)

    def _onto_ball(self, delta: Tensor, images: Tensor) -> Tensor:
        return torch.clamp(images + self.normalize(delta) * self.eps, 0, 1)


class L1Square(_Bumps):
    def _with_mass(self, shape: Tensor, length: Tensor, freed: Tensor) -> Tensor:
        spare = (torch.full_like(length, self.eps) - length).clamp_min(0)
        return shape * (spare / shape.shape[1] + freed) * shape.shape[1]

    def _onto_ball(self, delta: Tensor, images: Tensor) -> Tensor:
        points: Tensor = images + delta + L1_projection(images, delta, self.eps * (1 - 1e-6))
        return points


def _signs(images: Tensor, *shape: int) -> Tensor:
    return to_device((2 * torch.rand(shape) - 1).sign(), images)


def _random_window(images: Tensor, side: int) -> tuple[slice, ...]:
    top, left = (int((size - side) * torch.rand(1)) for size in images.shape[2:])
    return slice(None), slice(None), slice(top, top + side), slice(left, left + side)


def _channel_lengths(delta: Tensor, norm: str) -> Tensor:
    if norm == "L1":
        return delta.abs().sum((-2, -1), keepdim=True)
    return delta.square().sum((-2, -1), keepdim=True).sqrt()


@cache
def _bump(side: int, norm: str) -> Tensor:
    """A hill above a hollow, of unit length. The library builds it ring by ring at every query."""
    hill = SquareAttack(None, norm=norm, device="cpu").eta_rectangles
    halves = torch.cat([hill(side // 2, side), -hill(side - side // 2, side)])
    return halves / _channel_lengths(halves, norm)
