"""The Jacobian of a transformation of small images, as a full matrix that is fitted by least squares."""

from typing import Self

import torch
from torch import Tensor

from attacks.surrogates.jacobians.interface import LearnedJacobian
from attacks.surrogates.jacobians.probes import hadamard, noise_floor, peek_at_both, random_signs, zero_branch_jumps
from attacks.watched import Watched


def is_small(images: Tensor, max_values: int = 3900) -> bool:
    """Whether the images are small enough for a full Jacobian, which takes a finite difference for each value."""
    return images[0].numel() <= max_values


class DenseJacobian(LearnedJacobian):
    """One matrix for each base input, which serves all images.

    Args:
        matrices: Each has a row for each value of its base input, and a column for each value of the image.
        shape: The shape of one base input.
        max_density: A matrix with a smaller share of non-zeros is kept sparse. Most are, and are far quicker so.
    """

    def __init__(self, matrices: list[Tensor], shape: torch.Size, max_density: float = 0.03) -> None:
        """Holds the Jacobian of a defence's preprocessing, for BPDA: a matrix for each image that it makes of one.

        Each maps a flat image to a flat preprocessed one of this `shape`. Those under `max_density` are kept sparse,
        for speed.
        """
        self.matrices = [
            matrix.to_sparse() if matrix.count_nonzero() < max_density * matrix.numel() else matrix
            for matrix in matrices
        ]
        self._shape = shape

    @classmethod
    def learn(
        cls, watched: Watched, images: Tensor, amplitude: float, spare_columns: int = 64, batch_size: int = 128
    ) -> Self | None:
        """Estimates the mean Jacobian of a defence's preprocessing around `images` by central differences, for BPDA.

        The moves (probes) are rows of a Hadamard matrix, which makes least squares a single product. Returns None if
        the base model's inputs can't be seen, or vary in shape or number.

        Args:
            watched: The defence.
            images: The images to probe around.
            amplitude: How far a probe moves each pixel.
            spare_columns: Columns of the Hadamard matrix that move no pixel. What they seem to explain is noise.
            batch_size: How many probes the defence gets at a time.
        """
        image_size = images[0].numel()
        probes = _shuffled_probes(image_size + spare_columns, images.device)
        centres = images.clamp(amplitude, 1 - amplitude)
        estimate: Tensor | None = None
        for rows in torch.arange(len(probes), device=images.device).split(batch_size):
            # Each probe gets a random image: images taken in turn would line up with the probes, and leave false
            # entries.
            centre = centres[torch.randint(len(images), (len(rows),))]
            moves = amplitude * probes[rows, :image_size].view(-1, *images.shape[1:])
            both = peek_at_both(watched, centre + moves, centre - moves)
            if both is None:
                return None
            above, below = both
            changes = (above - below).flatten(2).nan_to_num() / (2 * amplitude * len(probes))
            # At a single image, a probe that makes the defence switch to another transformation gives no slope.
            if len(images) == 1:
                changes = zero_branch_jumps(changes)
            if estimate is None:
                estimate = changes.new_zeros(len(changes), probes.shape[1], changes.shape[2])
                input_shape = above.shape[2:]
            if len(changes) != len(estimate):
                return None
            # Each image that the defence makes of one has an estimate of its own: the sum of the probes' outer products
            # with their effects.
            for transposed, change in zip(estimate, changes, strict=True):
                transposed.addmm_(probes[rows].T, change)
        assert estimate is not None
        return cls(_denoised_matrices(estimate, image_size), input_shape)

    def linearize(self, inputs: Tensor) -> Tensor:
        """Multiplies the images by each matrix: a linear stand-in for the preprocessing, whose gradient BPDA uses."""
        columns = inputs.flatten(1).T.contiguous()
        products = torch.stack([(matrix @ columns).T for matrix in self.matrices])
        return products.view(-1, len(inputs), *self._shape)

    def support(self, max_sources: int = 90, max_dominance: float = 0.9) -> "DenseJacobian | None":
        """The Jacobian's sparsity pattern: a 1 for each pixel that an output value depends on.

        With it, a few random finite differences can correct the Jacobian at a new image. Returns None where they can't,
        by either of the limits below.

        Args:
            max_sources: If output values depend on more pixels than this on average, a few differences can't tell those
                apart.
            max_dominance: If the output values' largest entries hold more than this share of all squared entries, each
                value is taken to have one source pixel, so that there is nothing to choose between.
        """
        squares = [matrix.to_dense().square() for matrix in self.matrices]
        in_largest = sum(square.amax(1).sum() for square in squares)
        in_all = sum(square.sum() for square in squares)
        if in_largest > max_dominance * in_all:
            return None
        patterns = [(square != 0).float() for square in squares]
        if all(pattern.sum(1).mean() <= max_sources for pattern in patterns):
            return DenseJacobian(patterns, self._shape)
        return None


def mean_jacobian(watched: Watched, images: Tensor, amplitude: float) -> DenseJacobian | None:
    """The Jacobian of the defence's preprocessing as a full matrix, averaged over a few images, for BPDA, or None.

    It takes hundreds or thousands of finite differences of size `amplitude`, so it is cached for all attacks.
    """
    return watched.once(("dense", amplitude), lambda sample: DenseJacobian.learn(watched, sample, amplitude), images)


def _shuffled_probes(columns: int, device: torch.device, min_probes: int = 512) -> Tensor:
    """A matrix of signs, each row of which moves all pixels for one finite difference in the estimate of a Jacobian.

    Its `columns` are those of a Hadamard matrix, randomly chosen and negated. They are orthogonal, so least squares is
    a single product.
    """
    matrix = hadamard(max(min_probes, columns)).to(device)
    signs = random_signs([len(matrix)], like=matrix)
    shuffled = matrix[:, torch.randperm(len(matrix))] * signs
    return shuffled[:, :columns]


def _denoised_matrices(estimate: Tensor, image_size: int) -> list[Tensor]:
    """Turns a least-squares estimate into Jacobians of a defence's preprocessing, one for each image it makes of one.

    Entries within the measurement's noise are zeroed, which leaves most matrices sparse and their gradients clean.

    Args:
        estimate: Slopes from finite differences, of shape (images made of one, columns, output values). The columns are
            those of the matrix of signs by which the pixels were moved. The tensor is changed in place.
        image_size: How many of the columns moved a pixel. The rest moved none, and so measure the noise.
    """
    transposes = estimate[:, :image_size]
    noise_levels = estimate[:, image_size:].square().mean(1, keepdim=True).sqrt()
    for transposed, noise in zip(transposes, noise_levels, strict=True):
        sizes = transposed.abs()
        transposed.masked_fill_(sizes <= noise_floor(noise, sizes.amax(0)), 0)
    return [transposed.T for transposed in transposes]
