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
        """Starts an empty record of how much one phase of PGD raises margins, on the device and in the dtype of `like`.

        The search uses it to predict which (image, target class) pairs that phase could still break.
        """
        self.gains = like.new_empty(0)
        self._largest_lower_bound = like.new_zeros(())
        """The largest gain that the phase is known to have made on an image that it broke."""

    def __len__(self) -> int:
        """How many (image, target class) pairs have had their margin's rise in this stretch of PGD recorded.

        The search runs that stretch on more pairs until there are enough to predict what it would do for the rest.
        """
        return len(self.gains)

    def is_well_measured(self, fewest_pairs: int = 12) -> bool:
        """Whether enough (image, target class) pairs have had this phase of PGD to predict from them what it gains."""
        return len(self) >= fewest_pairs

    def add(self, clean_margins: Tensor, before: Tensor, after: Tensor) -> None:
        """Records what a phase of PGD gained for some (image, target class) pairs, to predict its gain for others.

        A gain is the margin's rise from `before` to `after`, as a share of its earlier rise from `clean_margins`. Pairs
        whose `before` equals their clean margin are left out.
        """
        # Absolute, as in the first phase `before` is only an estimate from one gradient, and may lie above `after`.
        gains = ((after - before) / (before - clean_margins)).abs()
        self.gains = torch.cat([self.gains, gains[gains.isfinite()]])

    def add_lower_bounds(self, least_gains: Tensor) -> None:
        """Records the least that this phase of PGD must have raised margins to break the images that it broke.

        Their runs stop at the first mistake, so the full gain isn't known. Only the largest bound is kept, so that the
        search doesn't expect too little of this phase and give up on images that it could break.
        """
        self._largest_lower_bound = torch.maximum(self._largest_lower_bound, least_gains.max())

    def upper_estimate(self, caution: float, quantile: float = 0.9) -> Tensor:
        """The most that this phase of PGD is expected to raise a margin, as a share of that margin's rise so far.

        The search gives up on (image, target class) pairs that would need more. It is a high quantile of the measured
        gains less half their median, times the safety factor `caution`. So the gain that most pairs make counts half,
        and what only the best add to it counts in full.
        """
        # Runs that broke their image stopped early, so they aren't among the measured gains. The estimate must also
        # cover the largest gain that one of them needed (`_largest_lower_bound`), with half the safety factor.
        from_broken_images = caution / 2 * self._largest_lower_bound
        if not len(self):
            return from_broken_images
        from_gains = caution * (self.gains.quantile(quantile) - self.gains.quantile(0.5) / 2)
        return torch.maximum(from_gains, from_broken_images)
