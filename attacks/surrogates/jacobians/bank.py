"""A Jacobian for each branch of a defence that chooses its transformation by the image, or by chance.

The bank keeps the matrices that it has learned. At every step, one fixed probe tells which of them holds at each point:
the probe's real effect there (the *response*) is compared with the effect that each matrix predicts (its *signature*).
Where none holds on a deterministic defence, the bank learns a new one, up to a limit.
"""

from dataclasses import dataclass, field, replace
from functools import partial
from typing import ClassVar, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from attacks.surrogates.jacobians.dense import DenseJacobian, is_small, mean_jacobian
from attacks.surrogates.jacobians.interface import LearnedJacobian
from attacks.surrogates.jacobians.local import learn_local_matrices
from attacks.surrogates.jacobians.probes import EXACT_COSINE, TINY_AMPLITUDE, if_comparable, peek_at_both, random_signs
from attacks.surrogates.jacobians.transpose import Transpose, through_matrices
from attacks.watched import Watched

TRIAL_IMAGES = 4
"""On how many images local Jacobians are tried, to see whether they are exact. Image i gets the seed i."""
MAX_FUTILE = 3
"""After this many expensive attempts that didn't help, the bank stops making them."""


@dataclass
class MatrixBank:
    """The Jacobians learned so far for one defence, and the probe that tells them apart."""

    probe: Tensor
    """A move of every pixel by the same amplitude, with random signs."""
    min_cosine: float
    """A matrix holds at a point if its signature has this cosine with the response there."""
    is_local: bool = True
    """Whether the matrices are sparse and local, which are cheap to learn. Otherwise they are dense."""
    transposes: list[Transpose] = field(default_factory=list)
    signatures: list[Tensor] = field(default_factory=list)
    """The effect of the probe that each matrix predicts, at unit length."""
    futile: int = 0
    """How many matrices were no better than the others, even where they were learned."""
    has_branches: bool = True
    """False if the mean Jacobian serves all images, so that there is nothing to choose."""

    @classmethod
    def learn(cls, watched: Watched, images: Tensor, amplitude: float, min_cosine: float = 0.85) -> Self | None:
        """Estimates a Jacobian for each transformation that a defence's preprocessing picks among, for BPDA.

        It first tries cheap sparse ones, in which each output depends only on nearby pixels. If those predict poorly,
        small images get full matrices. Returns None if neither works.

        Args:
            watched: The defence.
            images: The images to learn the first matrices at.
            amplitude: The step of the finite differences, where tiny ones are lost to rounding.
            min_cosine: A sparse Jacobian suits an image if its predicted and the real effect have this cosine.
        """
        signs = random_signs(images.shape[1:], like=images)
        # Points about an attack's step away, at which a useful Jacobian must still predict well.
        moved = (images + amplitude / 2 * torch.randn(images.shape).to(images).sign()).clamp(0, 1)
        # Tiny steps give the true slopes, unless the defence rounds them away.
        for local_amplitude in (TINY_AMPLITUDE, amplitude):
            # The first argument is a fixed move of the pixels, whose effect later shows which matrix suits an image.
            bank = cls(local_amplitude * signs, min_cosine)
            if bank._try_local_matrices(watched, images[:TRIAL_IMAGES], moved[:TRIAL_IMAGES]):
                if watched.randomized:
                    bank._learn_draws(watched, images)
                else:
                    bank.choose(watched, images)  # for its side effect: it adds the matrices that these images lack
                return bank
        return cls._learn_dense(watched, images, moved, signs, amplitude) if is_small(images) else None

    @classmethod
    def _learn_dense(
        cls,
        watched: Watched,
        images: Tensor,
        moved: Tensor,
        signs: Tensor,
        amplitude: float,
        share_of_repeatable: float = 0.8,
    ) -> Self | None:
        """Starts a set of full Jacobians of the defence's preprocessing, for BPDA where sparse ones predict poorly.

        It begins with the mean Jacobian. One fixed small move, the probe, later shows which matrix suits an image.
        Returns None if that move's effect on the base model's inputs doesn't repeat at nearby points, so that no matrix
        could predict it.

        Args:
            watched: The defence.
            images: The images to learn at.
            moved: The same images, moved at random by about one PGD step.
            signs: The probe's direction: -1 or 1 for each pixel.
            amplitude: How far a probe moves each pixel.
            share_of_repeatable: Under rounding, as in JPEG, even the best matrix predicts only the part of the effect
                that repeats between `images` and `moved`. To suit an image, a matrix must reach this share of that.
        """
        bank = cls(amplitude * signs, min_cosine=0, is_local=False)
        both = if_comparable(bank._responses(watched, images, seed=0), bank._responses(watched, moved, seed=0))
        if both is None:
            return None
        here, there = both
        # If two noisy effects have the cosine c, the part that they share has the cosine sqrt(c) with each.
        best_possible_cosine = float((here * there).sum(2).median().clamp_min(0).sqrt())
        bank.min_cosine = share_of_repeatable * best_possible_cosine
        if not bank.min_cosine:
            return None
        mean = mean_jacobian(watched, images, amplitude)
        if mean is None:
            return None
        bank._add(mean.matrices, skip_duplicates=False)
        # Only a deterministic defence that seems to pick among transformations gets more matrices than the mean.
        bank.has_branches = not watched.randomized and _fall_into_branches(here)
        bank.choose(watched, images)  # for its side effect: it adds the matrices that these images lack
        return bank

    def copy(self) -> Self:
        """A copy of these Jacobians of a defence's preprocessing, for one BPDA attack to add its own to.

        No attack's result then depends on which others ran first. The two lists have an entry for each Jacobian.
        """
        return replace(self, transposes=list(self.transposes), signatures=list(self.signatures))

    def learn_missing_branches(self, watched: Watched, images: Tensor, draws: int = 4) -> None:
        """For a random defence whose transformation also depends on the image: adds the Jacobians that `images` lack.

        An image lacks one if no stored matrix predicts the effect of a small move there, under any of several `draws`.
        This is done before an attack starts, as a random defence gets no new Jacobians during the attack.
        """
        # Only sparse (local) matrices are estimated for single draws. A full one stays the mean over the draws.
        if not (watched.randomized and self.is_local):
            return
        by_draw = [self._responses(watched, images, seed) for seed in range(draws)]
        usable = [responses for responses in by_draw if responses is not None and responses.shape[2] == self.input_size]
        if not usable:
            return

        def lacks_matrix(image_index: int) -> bool:
            """Whether this image needs a new Jacobian: no stored one predicts a small move's effect, in any draw."""
            return max(self._agreement(responses[:, image_index]) for responses in usable) < self.min_cosine

        # Each attempt costs many calls of the defence, so after `MAX_FUTILE` that didn't help, no more are made.
        futile = 0
        for image_index, image in enumerate(images):
            if futile < MAX_FUTILE and self._may_grow() and lacks_matrix(image_index):
                self._learn_draws(watched, image[None])
                if lacks_matrix(image_index):
                    futile += 1

    def choose(self, watched: Watched, images: Tensor) -> Tensor | None:
        """Picks the stored Jacobian for BPDA at each image: the one that best predicts a small move's effect.

        Returns indices of shape (inputs per image, images), as a defence may make several of one, such as crops. It is
        None if the effect can't be measured. For a deterministic defence, it first estimates a new matrix at each image
        where none predicts well, up to a limit.
        """
        # With nothing to choose between, `transposes` holds just the mean Jacobian for each of an image's inputs.
        if not self.has_branches:
            return torch.arange(len(self.transposes), device=images.device)[:, None].expand(-1, len(images))
        responses = self._responses(watched, images, seed=None)
        if responses is None or responses.shape[2] != self.input_size:
            return None
        cosines = self._cosines(responses)
        if watched.randomized:
            return cosines.argmax(2)
        # A small move that had no effect says nothing against the matrices.
        is_unexplained = (cosines.amax(2) < self.min_cosine) & responses.any(2)
        lacking = is_unexplained.any(0).nonzero()[:, 0].tolist()
        for image_index in lacking:
            # A matrix that was learned for an earlier image may serve this one too.
            if self._may_grow() and self._agreement(responses[:, image_index]) < self.min_cosine:
                self._learn_at(watched, images[image_index], responses[:, image_index])
        if lacking:
            cosines = self._cosines(responses)
        return cosines.argmax(2)

    @property
    def input_size(self) -> int:
        """How many values the base model's input has, which is what the defence's preprocessing outputs.

        Callers check that new measurements have this shape too. Each of `signatures`, by which a learned Jacobian is
        recognised, is that Jacobian times a fixed vector, and so has this length.
        """
        return len(self.signatures[0])

    @property
    def _amplitude(self) -> float:
        """The step of the finite differences that estimate a defence's Jacobians.

        It is read off `probe`, the fixed move that tests them, which shifts every pixel by that much.
        """
        return float(self.probe.abs().max())

    def _may_grow(self, max_dense: int = 12, max_local: int = 400, max_entries: int = 2**25) -> bool:
        """Whether to estimate another Jacobian of a defence's preprocessing, which costs memory and many calls of it.

        Not once too many are stored (in `transposes`), or too many new ones (`futile`) predicted no better than the
        old. Sparse (local) matrices are cheap, so their limits are higher.
        """
        if not self.is_local:
            return len(self.transposes) < max_dense and self.futile < MAX_FUTILE
        entries = sum(len(transpose.weights) for transpose in self.transposes)
        has_room = len(self.transposes) < max_local and entries < max_entries
        return has_room and self.futile < max_local // 2

    def _learn_at(self, watched: Watched, image: Tensor, responses: Tensor, min_improvement: float = 1.15) -> None:
        """Estimates and stores the preprocessing's Jacobians at an image where the stored ones predict poorly.

        They are sparse if `is_local`, and otherwise full. `responses` are the measured effects of a fixed small move on
        the preprocessed image. If those are still predicted poorly, and not `min_improvement` times as well as before,
        the attempt counts as futile. Too many of those end the learning.
        """
        if self.is_local:
            matrices = learn_local_matrices(watched.peek, image, self._amplitude)
        else:
            dense = DenseJacobian.learn(watched, image[None], self._amplitude)
            matrices = [] if dense is None else dense.matrices
        agreement_before = self._agreement(responses)
        self._add(matrices)
        if self._agreement(responses) < min(self.min_cosine, min_improvement * agreement_before):
            self.futile += 1

    def _cosines(self, responses: Tensor) -> Tensor:
        """How well each stored Jacobian predicts `responses`, the real effects of a fixed move on preprocessed images.

        `signatures` holds each one's prediction, and all have unit length. The cosines lie along a new last dimension.
        The highest shows which Jacobian BPDA should use for an image.
        """
        return responses @ torch.stack(self.signatures).T

    def _agreement(self, responses: Tensor) -> float:
        """How well the stored Jacobians predict `responses`, the measured effects of a small test move on one image.

        It is the best matrix's cosine, for the worst of the inputs, such as crops, that the defence makes of the image.
        A low one means that the image needs a Jacobian of its own.
        """
        return float(self._cosines(responses).amax(-1).min())

    def _try_local_matrices(self, watched: Watched, images: Tensor, moved: Tensor) -> bool:
        """Tests whether cheap sparse Jacobians, with each output depending on nearby pixels, suit this defence.

        It estimates them at `images`, and stores those that still predict a small move's effect at `moved`, about one
        PGD step away. Returns whether at least half do. Half is enough, as a defence that picks its transformation by
        the image may have picked another at some of `moved`.
        """
        exact = 0
        for seed, (image, moved_image) in enumerate(zip(images, moved, strict=True)):
            matrices = self._local_matrices_under(watched, image, seed)
            responses = self._responses(watched, moved_image[None], seed)
            if responses is not None and len(responses) == len(matrices):
                predicted = torch.stack([self._signature(matrix) for matrix in matrices])
                # The predicted and the measured effects have unit length, so this is their cosine.
                if (predicted * responses[:, 0]).sum(1).mean() >= EXACT_COSINE:
                    exact += 1
                    self._add(matrices)
            if 2 * exact >= len(images):
                return True
        return False

    def _learn_draws(self, watched: Watched, images: Tensor, max_seeds: int = 64, patience: int = 12) -> None:
        """Collects the Jacobians of a random defence's transformations, so that BPDA has one for whichever is drawn.

        It tries seed after seed, and estimates a matrix wherever the stored ones predict poorly. It stops at
        `max_seeds`, or once more seeds in a row have added nothing than `patience` plus the number of stored matrices.
        """
        fruitless = 0
        # The lower seeds belong to the first test of sparse Jacobians, which has one for each of its images.
        for seed in range(TRIAL_IMAGES, max_seeds):
            image = images[seed % len(images)]
            fruitless += 1
            responses = self._responses(watched, image[None], seed)
            if responses is not None and self._agreement(responses) < self.min_cosine:
                self._add(self._local_matrices_under(watched, image, seed))
                fruitless = 0
            if fruitless > patience + len(self.signatures):  # there is a signature for each stored matrix
                break

    def _local_matrices_under(self, watched: Watched, image: Tensor, seed: int) -> list[Tensor]:
        """Estimates sparse Jacobians of the defence's preprocessing at `image`, by finite differences, for BPDA.

        There is one for each input that it makes of the image, such as each crop. A random defence gets each moved
        image alone and under `seed`, so that all get the same transformation.
        """
        peek = partial(_peek_one_by_one, watched, seed) if watched.randomized else watched.peek
        return learn_local_matrices(peek, image, self._amplitude)

    def _add(self, matrices: list[Tensor], skip_duplicates: bool = True, same_cosine: float = 0.99) -> None:
        """Stores Jacobians of a defence's preprocessing, transposed for BPDA's backward pass.

        Each has a signature, the effect that it predicts for one fixed move of the pixels. Comparing that with the real
        effect later shows which matrix suits an image. A duplicate is one whose signature has `same_cosine` with a
        stored one's.
        """
        for matrix in matrices:
            signature = self._signature(matrix)
            is_new = all(
                known.shape == signature.shape and known @ signature < same_cosine for known in self.signatures
            )
            if is_new or not skip_duplicates:
                self.signatures.append(signature)
                self.transposes.append(Transpose(matrix))

    def _signature(self, matrix: Tensor) -> Tensor:
        """How the Jacobian `matrix` predicts that `probe`, a fixed move of the pixels, changes a preprocessed image.

        It has unit length. BPDA uses the matrix whose prediction has the highest cosine with the measured change.
        """
        return F.normalize((matrix @ self.probe.view(-1, 1))[:, 0], dim=0, eps=1e-30)

    def _responses(self, watched: Watched, images: Tensor, seed: int | None) -> Tensor | None:
        """Measures how `probe`, a fixed move of the pixels, changes the defence's preprocessed `images`.

        BPDA uses the stored Jacobian that best predicts this. The changes have unit length and the shape (inputs per
        image, images, values), as a defence may make several of one, such as crops. It is None if they can't be seen,
        or change shape. A random defence draws from `seed`. With None it keeps any random numbers that the caller has
        fixed, or else draws new ones.
        """
        centres = images.clamp(self._amplitude, 1 - self._amplitude)  # leaves room for the move inside [0, 1]
        if seed is None or not watched.randomized:
            both = peek_at_both(watched, centres, centres + self.probe)
        else:
            both = if_comparable(_peek_under(watched, seed, centres), _peek_under(watched, seed, centres + self.probe))
        if both is None:
            return None
        before, after = both
        return F.normalize((after - before).flatten(2).nan_to_num(), dim=2, eps=1e-30)


@dataclass(frozen=True)
class BankJacobian(LearnedJacobian):
    """At each point, the matrix of a bank that holds there."""

    watched: Watched
    bank: MatrixBank

    probes_defense: ClassVar[bool] = True

    def linearize(self, inputs: Tensor) -> Tensor:
        """Returns zeros whose gradient to each image is the stored Jacobian that best predicts the preprocessing there.

        Adding them to the real preprocessed images gives BPDA. The shape is (inputs per image, images, values). The
        tensor is empty if no Jacobian can be chosen.
        """
        chosen = self.bank.choose(self.watched, inputs.detach())
        if chosen is None:
            return inputs.new_zeros(0)
        return through_matrices(inputs, chosen, self.bank.transposes, self.bank.input_size)

    def attach(self, inputs: Tensor, outputs: Tensor | None) -> Tensor:
        """BPDA: the preprocessed images `outputs`, with gradients to `inputs` through the best stored Jacobians.

        Outputs of a size that no stored matrix has get no gradient. Where they couldn't be observed, and are None, the
        images themselves take their place.
        """
        # Zeros that carry the Jacobians' gradient. They cost calls of the defence, so they are made only if wanted.
        zeros = self.linearize(inputs) if inputs.requires_grad else None
        if outputs is None:
            return inputs[None]
        if zeros is None or zeros.numel() != outputs.numel():
            return outputs
        return outputs + zeros.view_as(outputs)


def _fall_into_branches(responses: Tensor, min_ratio: float = 2.5) -> bool:
    """Whether a defence seems to pick among a few transformations by the image, so that each needs its own Jacobian.

    `responses` are the unit effects of one small move on the preprocessed images, of shape (inputs per image, images,
    values). Images with the same transformation respond alike, so the answer is yes if the most alike pairs have
    `min_ratio` times the cosine of the least alike. A filter that adapts to each pixel, such as a median, makes all
    pairs equally unlike.
    """
    count = responses.shape[1]
    firsts, seconds = torch.triu_indices(count, count, 1)
    cosines = (responses[:, firsts] * responses[:, seconds]).sum(2).mean(0)
    # Without the floor, any cosine would pass where the least alike pairs have one of 0 or less.
    return len(cosines) > 0 and bool(cosines.quantile(0.95) > min_ratio * cosines.quantile(0.1).clamp_min(0.02))


def _peek_under(watched: Watched, seed: int, images: Tensor) -> Tensor | None:
    """The preprocessed images that a random defence hands its network for `images`, or None if they can't be seen.

    The `seed` fixes its random choices, so that a finite difference of two calls shows only the effect of the input.
    """
    with watched.seeded(seed):
        return watched.peek(images)


def _peek_one_by_one(watched: Watched, seed: int, images: Tensor) -> Tensor | None:
    """What a random defence hands the base model for `images`, or None if that can't be seen for all of them.

    Each image is run alone under `seed`, so that all get the same transformation, as finite differences need.
    """
    by_image = [_peek_under(watched, seed, image[None]) for image in images]
    seen = [base_inputs for base_inputs in by_image if base_inputs is not None]
    return torch.cat(seen, 1) if len(seen) == len(images) else None
