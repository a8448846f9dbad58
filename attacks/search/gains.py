"""Measures what each phase of a search adds, so that pairs which no phase could finish get no more steps."""

import torch
from torch import Tensor


class PhaseGains:
    """The gains that one phase of PGD has brought to (image, target class) pairs.

    A gain is the rise in a pair's margin, as a share of the progress that it had made from the clean margin before.

    Args:
        like: A tensor whose device and dtype to use.
    """

    def __init__(self, like: Tensor) -> None:
        self.gains = like.new_empty(0)
        self._largest_need_met = like.new_zeros(())

    def __len__(self) -> int:
        return len(self.gains)

    def is_well_measured(self, fewest_pairs: int = 12) -> bool:
        """Whether enough pairs have been through the phase to trust the distribution of their gains."""
        return len(self) >= fewest_pairs

    def add(self, clean_margins: Tensor, before: Tensor, after: Tensor) -> None:
        """Records the gains of pairs whose margins went from `before` to `after`, if they had made any progress."""
        gains = ((after - before) / (before - clean_margins)).abs()
        self.gains = torch.cat([self.gains, gains[gains.isfinite()]])

    def add_needs_met(self, needs: Tensor) -> None:
        """Records the gains that broken images needed. Their runs stop early, so only this lower bound is known."""
        self._largest_need_met = torch.maximum(self._largest_need_met, needs.max())

    def upper_estimate(self, caution: float, quantile: float = 0.9) -> Tensor:
        """The most that the phase is taken to gain for any pair: a high quantile of its gains, times `caution`.

        Half of the median is taken off, as what every pair gains needs less caution than what only some do. The
        estimate also covers the largest gain that has broken an image.
        """
        from_broken_images = caution / 2 * self._largest_need_met
        if not len(self):
            return from_broken_images
        from_gains = caution * (self.gains.quantile(quantile) - self.gains.quantile(0.5) / 2)
        return torch.maximum(from_gains, from_broken_images)
