"""Gives each test image a fixed place in a fixed batch, for defences whose answer depends on where an image stands."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor


class FilledBatch(NamedTuple):
    """A batch of the test set in which some points have taken the places of their clean images."""

    number: int
    """Which of the test set's batches it is."""
    images: Tensor
    members: Tensor
    """Which of the given points it holds."""
    positions: Tensor
    """Where each of those stands in `images`."""


@dataclass(frozen=True)
class CleanBatches:
    """The clean test set, cut into consecutive batches of `size` images."""

    load: Callable[[slice], Tensor]
    """Gives a range of the clean test images."""
    size: int
    images_interact: bool
    """Whether the images of a batch affect each other's outputs."""
    seek: Callable[[int], None] = lambda number: None
    """Puts a defence that remembers in the state in which it meets the batch with this number."""

    def range_of(self, number: int) -> slice:
        """The indices in the test set of the batch with this number. The last batch may end before the slice does."""
        return slice(number * self.size, (number + 1) * self.size)

    def filled_with(self, points: Tensor, indices: Tensor) -> Iterator[FilledBatch]:
        """Yields fixed batches of the clean test set, with each of the `points` swapped in for its own clean image.

        A random or batch-dependent defence then sees an adversarial image at the same position, and among the same
        neighbours, as the clean one. So only the perturbation can change its answer. Each point occurs once.

        Args:
            points: Clean or perturbed images.
            indices: For each point, the index of its image in the test set.
        """
        numbers = indices // self.size
        positions = indices % self.size
        for number in numbers.unique().tolist():
            clean = self.load(self.range_of(number))
            members = (numbers == number).nonzero().flatten()
            groups = [members]
            if self.images_interact:
                # Each perturbed point gets a batch of its own, so that no other candidate helps to break it.
                is_perturbed = (points[members] != clean[positions[members]]).flatten(1).any(1).cpu()
                groups = [members[~is_perturbed], *members[is_perturbed].split(1)]
            for group in groups:
                if len(group):
                    batch = clean.clone()
                    batch[positions[group]] = points[group]
                    yield FilledBatch(number, batch, group, positions[group])
