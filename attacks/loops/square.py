"""One run of the Square attack (Andriushchenko et al., ECCV 2020), draw for draw as the library makes it."""

import math
from dataclasses import dataclass
from functools import cache

import torch
from pyautoattack.autopgd_base import L1_projection
from pyautoattack.square import SquareAttack
from torch import Tensor

from attacks import losses
from attacks.batching import RowsOfTensors
from attacks.target import FLOAT32_TOLERANCE
from attacks.threats.norms import per_image, to_device

# In L2 and L1, Square starts from a grid with this many tiles down the image.
TILES = 5


@dataclass
class _SquareRuns(RowsOfTensors):
    """The state of the Square attack, with one row for each image that is still robust."""

    rows: Tensor
    """Each image's place in the batch that started."""
    images: Tensor
    labels: Tensor
    points: Tensor
    lead: Tensor
    """By how much the label leads at `points`. The search lowers it, and ends once it isn't positive."""


class _SquareLoop(SquareAttack):  # type: ignore[misc]
    """Replaces the inner loop of the library's Square attack. Its `predict` is a `Target`."""

    def attack_single_run(self, images: Tensor, labels: Tensor) -> tuple[None, Tensor]:
        """One run of Square's random search, in place of the AutoAttack library's, which waits more often for the GPU.

        An image leaves the batch as soon as it is misclassified.

        Returns:
            In the library's order: None for the query counts, and each image's best point.
        """
        result = self._start(images)
        rows = torch.arange(len(images), device=images.device)
        runs = _SquareRuns(rows, images, labels, points=result.clone(), lead=self._label_lead(result, labels))
        height, width = images.shape[2:]
        for query in range(self.n_queries):
            # `lead` is the label's logit minus the best other, so an image is robust while it is above 0.
            robust = (runs.lead > 0).nonzero()[:, 0]
            if len(robust) < len(runs.rows):
                result[runs.rows] = runs.points
                runs.keep(robust)
                if not len(robust):
                    break
            share_of_pixels = self.p_selection(query)
            self._try_square(runs, side=round(math.sqrt(share_of_pixels * height * width)))
        # On a detector, unbroken images go back clean, as the library would take a refusal for a success.
        if self.predict.refuses:
            runs.points = torch.where(per_image(runs.lead > 0, runs.points), runs.images, runs.points)
        result[runs.rows] = runs.points
        return None, result

    def _start(self, images: Tensor) -> Tensor:
        """The random points that the Square attack starts from. Each norm's subclass has its own pattern."""
        raise NotImplementedError

    def _try_square(self, runs: _SquareRuns, side: int) -> None:
        """One query of Square: changes a random square of about `side` pixels, and keeps that where the loss falls."""
        raise NotImplementedError

    def _label_lead(self, points: Tensor, labels: Tensor) -> Tensor:
        """The loss that Square lowers: the label's logit minus the best other. At or below 0, the image is broken."""
        model = self.predict
        logits = model(points)
        lead = -losses.margin(model.scores(logits), labels)
        if model.refuses:
            # A detector: only a clear, accepted mistake gets -1. Elsewhere exp(asinh(lead)) stays above zero, so the
            # search goes on, and still falls as a refused mistake grows.
            return torch.where(model.fooled(logits, labels), -1, lead.asinh().exp())
        if model.tolerance > FLOAT32_TOLERANCE:
            # The model is random or runs in reduced precision, so go on until the mistake is clear enough to hold in
            # the final check. Any other search keeps AutoAttack's loss.
            lead = lead + model.tolerance * (logits.amax(1) - logits.amin(1))
        # NaN logits are a mistake; the library would silently stop attacking the image.
        return lead.nan_to_num(-1.0)


class LinfSquare(_SquareLoop):
    """The Square attack in Linf."""

    def _start(self, images: Tensor) -> Tensor:
        """Square's start in Linf: vertical stripes, with each column of each channel moved up or down by eps."""
        count, channels, _, width = images.shape
        return torch.clamp(images + self.eps * _random_signs(images, count, channels, 1, width), 0, 1)

    def _try_square(self, runs: _SquareRuns, side: int) -> None:
        """One query of Square: sets a random square to +eps or -eps in each channel.

        The change is kept for the images where it lowers `runs.lead`, the label's logit minus the best other.
        """
        images = runs.images
        square = _random_square(images, min(max(side, 1), *images.shape[2:]))
        window = runs.points[square]  # a view, so that the whole image is never copied
        clean = images[square]
        before = window.clone()
        # A move of 2 eps reaches the ball's edge from anywhere inside, once it is clamped.
        window.add_(2 * self.eps * _random_signs(images, images.shape[1], 1, 1))
        window.clamp_(clean - self.eps, clean + self.eps).clamp_(0, 1)
        new_lead = self._label_lead(runs.points, runs.labels)
        window.copy_(torch.where(per_image(new_lead < runs.lead, window), window, before))
        runs.lead = torch.minimum(runs.lead, new_lead)


class _BumpSquare(_SquareLoop):
    """What Square shares in L2 and L1: the perturbation is made of bumps, and its mass moves between squares."""

    def _start(self, images: Tensor) -> Tensor:
        """The Square attack's start in L2 and L1: a grid of its two-peaked pattern, with random signs, fitted to eps.

        A tile that overhangs the image's edge is cut off, where the AutoAttack library would fail.
        """
        height, width = images.shape[2:]
        if height < TILES:
            raise ValueError(f"Square in {self.norm} needs images at least {TILES} pixels high")
        side = height // TILES
        delta = torch.zeros_like(images)
        border = (height - TILES * side) // 2
        for top in range(border, border + height // side * side, side):
            for left in range(border, border + width // side * side, side):
                tile = self._random_bumps(images, side)
                window = delta[:, :, top : top + side, left : left + side]
                window += tile[:, :, : window.shape[2], : window.shape[3]]
        return self._onto_ball(delta, images)

    def _try_square(self, runs: _SquareRuns, side: int) -> None:
        """One query of Square in L2 or L1: moves one random square's perturbation, and any unused budget, into another.

        The change is kept for the images where it lowers `runs.lead`, the label's logit minus the best other.
        """
        images = runs.images
        # As in AutoAttack, the side is odd and at least 3, if the image has room.
        odd_side = max(side, 3) | 1
        side = min(odd_side, *images.shape[2:])
        filled = _random_square(images, side)
        emptied = _random_square(images, side)
        in_either = torch.zeros_like(images[:1, :1])
        in_either[filled].fill_(1)
        in_either[emptied].fill_(1)

        delta = runs.points - images
        length = self.lp_norm(delta)
        freed = _channel_lengths(delta * in_either, self.norm)
        # The filled square's new perturbation: Square's two-peaked pattern, plus the direction that it had.
        shape = self._random_bumps(images, side) + _unit_channels(delta[filled], self.norm)
        delta[emptied].zero_()
        delta[filled] = self._scale_to_budget(_unit_channels(shape, self.norm), length, freed)

        proposed = self._onto_ball(delta, images)
        new_lead = self._label_lead(proposed, runs.labels)
        torch.where(per_image(new_lead < runs.lead, proposed), proposed, runs.points, out=runs.points)
        runs.lead = torch.minimum(runs.lead, new_lead)

    def _random_bumps(self, images: Tensor, side: int) -> Tensor:
        """The two-peaked pattern that the Square attack adds to a square of `side` pixels in L2 and L1.

        It is transposed at random, and gets a random sign for each image and channel.
        """
        bump = _bump(side, self.norm)
        if torch.rand(1) > 0.5:
            bump = bump.T.contiguous()
        return to_device(bump, images) * _random_signs(images, *images.shape[:2], 1, 1)

    def _scale_to_budget(self, shape: Tensor, length: Tensor, freed: Tensor) -> Tensor:
        """Scales a square's new perturbation, of unit length in each channel, to the budget that is free for it.

        Args:
            shape: The square's new perturbation, which the Square attack is about to try.
            length: The norm of each image's whole perturbation so far, which may be short of eps.
            freed: For each channel, the norm of the perturbation that is being replaced.
        """
        raise NotImplementedError

    def _onto_ball(self, delta: Tensor, images: Tensor) -> Tensor:
        """The perturbed images, with the perturbation `delta` fitted to the eps ball and to [0, 1]."""
        raise NotImplementedError


class L2Square(_BumpSquare):
    """The Square attack in L2."""

    def _scale_to_budget(self, shape: Tensor, length: Tensor, freed: Tensor) -> Tensor:
        """Scales a square's new perturbation `shape`, of unit length in each channel, so that all of eps is used.

        Each channel gets the L2 norm `freed` by what it replaces, and its share of what the whole perturbation's
        `length` left unused.
        """
        channels = shape.shape[1]
        unused = (torch.full_like(length, self.eps) ** 2 - length**2).clamp_min(0)
        return shape * torch.sqrt(unused / channels + freed**2)

    def _onto_ball(self, delta: Tensor, images: Tensor) -> Tensor:
        """The perturbed images, with `delta` scaled to an L2 norm of eps, and then clamped to [0, 1]."""
        return torch.clamp(images + self.normalize(delta) * self.eps, 0, 1)


class L1Square(_BumpSquare):
    """The Square attack in L1."""

    def _scale_to_budget(self, shape: Tensor, length: Tensor, freed: Tensor) -> Tensor:
        """Scales a square's new perturbation `shape`, of unit length in each channel, so that all of eps is used.

        Each channel gets the L1 norm `freed` by what it replaces, and its share of what the whole perturbation's
        `length` left unused. As in AutoAttack, that is multiplied by the number of channels, and later projected back.
        """
        channels = shape.shape[1]
        unused = (torch.full_like(length, self.eps) - length).clamp_min(0)
        return shape * (unused / channels + freed) * channels

    def _onto_ball(self, delta: Tensor, images: Tensor) -> Tensor:
        """The perturbed images, projected by AutoAttack's own routine onto [0, 1] and an L1 ball just inside eps."""
        # The routine returns a correction to add. The ball is a little smaller, so that rounding can't pass eps.
        points: Tensor = images + delta + L1_projection(images, delta, self.eps * (1 - 1e-6))
        return points


def _random_signs(images: Tensor, *shape: int) -> Tensor:
    """Random values of +1 or -1 on the device of `images`. Drawn as in AutoAttack, so that a seed gives its results."""
    return to_device((2 * torch.rand(shape) - 1).sign(), images)


def _random_square(images: Tensor, side: int) -> tuple[slice, ...]:
    """The index of the random square of `side` pixels that a Square query changes, in every image and channel alike."""
    height, width = images.shape[2:]
    top = int((height - side) * torch.rand(1))
    left = int((width - side) * torch.rand(1))
    return slice(None), slice(None), slice(top, top + side), slice(left, left + side)


def _channel_lengths(delta: Tensor, norm: str) -> Tensor:
    """The L1 or L2 norm of each channel of a perturbation, shaped to broadcast over its pixels."""
    if norm == "L1":
        return delta.abs().sum((-2, -1), keepdim=True)
    return delta.square().sum((-2, -1), keepdim=True).sqrt()


def _unit_channels(delta: Tensor, norm: str) -> Tensor:
    """A perturbation with each channel scaled to an L1 or L2 norm of 1. A channel of zeros stays so."""
    return delta / (1e-12 + _channel_lengths(delta, norm))


@cache
def _bump(side: int, norm: str) -> Tensor:
    """The pattern that the Square attack adds in L2 and L1: a positive peak above a negative one, of norm 1 in all.

    It is cached, as the AutoAttack library builds it ring by ring at every query.
    """
    peak = SquareAttack(None, norm=norm, device="cpu").eta_rectangles
    halves = torch.cat([peak(side // 2, side), -peak(side - side // 2, side)])
    return halves / _channel_lengths(halves, norm)
