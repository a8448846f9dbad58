"""A defended model together with a view of the base model inside it: which images the defence hands that model."""

import math
from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, TypeVar

import torch
from torch import Tensor

from attacks.target import Logits
from attacks.threats.criterion import MISCLASSIFICATION, Misclassification

Learned = TypeVar("Learned")
Interceptor = Callable[[Logits, Tensor], Tensor]
"""Answers a call of the base model, given the function that would have answered it, and its images."""


@dataclass
class Watched:
    """What an attack that sets `watches_base` gets as `context.watched`.

    *Base inputs* are the images that the defence hands the base model. A defence may hand it several for each image,
    such as the image and its mirror, so they have the shape (inputs per image, images, channels, height, width).
    """

    defended: Logits
    """The defended model."""
    base: Logits
    """The base model, without the defence."""
    features: Logits | None
    """Gives the input of the base model's last layer, where it has one."""
    recording: Callable[..., AbstractContextManager[list[Tensor]]]
    """Yields a list, a new one unless it is given one, that fills with each batch that the base model is given."""
    seeded: Callable[[int], AbstractContextManager[None]]
    """Runs a block with the global generators set to a seed."""
    example: Tensor
    """One image."""
    randomized: bool
    """Whether the defence draws random numbers."""
    surrogate: Logits | None = None
    """The differentiable stand-in that the defence's author supplies."""
    criterion: Misclassification = MISCLASSIFICATION
    sample: Tensor | None = None
    """The same few images in every call, to learn on."""
    learned: dict[Hashable, Any] = field(default_factory=dict)
    """The cache behind `once`, which the attacks on one defence share."""
    intercepting: Callable[[Interceptor], AbstractContextManager[None]] | None = None
    """Runs a block in which the given function answers every call of the base model."""
    _draw_seed: int | None = field(default=None, init=False)

    def once(self, key: Hashable, learn: Callable[[Tensor], Learned], images: Tensor, max_images: int = 16) -> Learned:
        """Returns what `learn` finds out about the defence, computing it only the first time that `key` is asked for.

        It caches costly measurements, such as a Jacobian, for all the attacks on this defence. They are made on the
        fixed images `self.sample` under a fixed seed, so the result is the same whichever attack asks first.

        Args:
            key: Names the result in the cache.
            learn: Computes the result from a few images.
            images: The images to learn on if there is no `sample`.
            max_images: How many of `images` are used.
        """
        if key not in self.learned:
            sample = images[:max_images] if self.sample is None else self.sample
            with self.seeded(0):
                self.learned[key] = learn(sample)
        result: Learned = self.learned[key]
        return result

    @contextmanager
    def one_draw(self) -> Iterator[None]:
        """A context in which a random defence gets the same random numbers in every `peek` and `look`.

        The difference between two calls then shows the effect of their inputs alone, as finite differences need. Inside
        another such context, it keeps that one's numbers.
        """
        outer_seed = self._draw_seed
        if self.randomized and outer_seed is None:
            self._draw_seed = int(torch.randint(2**31, ()))
        try:
            yield
        finally:
            self._draw_seed = outer_seed

    @torch.no_grad()
    def peek(self, images: Tensor) -> Tensor | None:
        """Returns the preprocessed images that the defence hands the base model for `images`, as BPDA needs them.

        The shape is (inputs per image, images, ...). It is None if there are none, or they can't be matched with
        `images`. To save time, the defence is stopped at its last input, before the network runs on it.
        """
        # This list raises `_AllInputsSeen` once it holds that many images, which is what stops the defence.
        calls = _StoppingRecord(self._inputs_per_image * len(images))
        with suppress(_AllInputsSeen), self.recording(calls):
            self.call_defense(images)
        return self.views_in(calls, len(images))  # the recorded batches, sorted by the image that each row came from

    @torch.no_grad()
    def look(self, images: Tensor) -> tuple[Tensor, Tensor | None]:
        """Runs the defence without gradients. Returns its logits and, for BPDA, what it handed the base model.

        That has the shape (inputs per image, images, ...). It is None if there was nothing, or it can't be matched
        with `images`.
        """
        with self.recording() as calls:
            logits = self.call_defense(images)
        return logits, self.views_in(calls, len(images))

    def views_in(self, calls: list[Tensor], count: int, max_inputs: int | None = 10) -> Tensor | None:
        """Sorts the batches that a defence handed the base model by the image that each row came from, for BPDA.

        A defence may make several inputs of one image, such as crops, so the shape is (inputs per image, images, ...).
        Returns None where the base model wasn't called, or its inputs can't be matched with the images.

        Args:
            calls: The batches that `recording` collected during one call of the defence.
            count: How many images the defence was given.
            max_inputs: Of more inputs for each image, this many are kept, evenly spaced.
        """
        batch = _join_calls(calls, count)
        if batch is None:
            return None
        base_inputs: Tensor
        if self._groups_inputs_by_image:
            base_inputs = batch.unflatten(0, (count, -1)).transpose(0, 1)
        else:
            base_inputs = batch.unflatten(0, (-1, count))
        if max_inputs and len(base_inputs) > max_inputs:
            evenly_spaced = torch.linspace(0, len(base_inputs) - 1, max_inputs).round().long()
            base_inputs = base_inputs[evenly_spaced]
        return base_inputs

    def call_defense(self, images: Tensor) -> Tensor:
        """Runs the defence on a copy of `images`, as it may work in place.

        While `_draw_seed` is set, every call gets that seed, so that a random defence's outputs differ only by their
        inputs, as finite differences need.
        """
        with nullcontext() if self._draw_seed is None else self.seeded(self._draw_seed):
            return self.defended(images.detach().clone())

    @cached_property
    @torch.no_grad()
    def _inputs_per_image(self) -> int:
        """How many images the defence hands the base model for each one that it gets, counted on a batch of two.

        Where only those images are wanted, this tells when all have come, so that the network's pass can be skipped.
        """
        with self.seeded(0), self.recording() as calls:
            self.defended(torch.stack([self.example] * 2))
        return math.ceil(sum(map(len, calls)) / 2)

    @cached_property
    @torch.no_grad()
    def _groups_inputs_by_image(self) -> bool:
        """Whether a defence that makes several inputs of images a and b orders them a, a, b, b, and not a, b, a, b.

        This is needed to match the base model's inputs with their images. Changing b alone shows which inputs belong to
        it: the second half, or every other one.
        """
        batches = []
        for second_image in (self.example, 1 - self.example):
            with self.seeded(0), self.recording() as calls:
                self.defended(torch.stack([self.example, second_image]))
            batches.append(_join_calls(calls, 2))
        before, after = batches
        # If the two calls can't be compared, the order a, b, a, b is assumed.
        if before is None or after is None or before.shape != after.shape:
            return False
        change = (before - after).flatten(1).abs().sum(1)
        return bool(change[len(change) // 2 :].sum() > change[1::2].sum())


class _AllInputsSeen(BaseException):
    """Stops a defence in mid-call. It is no `Exception`, so that no handler of the defence's catches it."""


class _StoppingRecord(list[Tensor]):
    """A record of the base model's calls that stops the defence once it holds `expected_images` images."""

    def __init__(self, expected_images: int) -> None:
        """An empty list for the base model's input batches, which aborts the defence once it has `expected_images`.

        That saves the network's forward pass where only its inputs are wanted.
        """
        super().__init__()
        self._missing_images = expected_images

    def append(self, call: Tensor) -> None:
        """Records a batch that the base model is about to get, and aborts the defence once all expected images are in.

        The attack wants only these preprocessed images, so the network's forward pass would be wasted.
        """
        super().append(call)
        self._missing_images -= len(call)
        if self._missing_images <= 0:
            raise _AllInputsSeen


def _join_calls(calls: list[Tensor], count: int) -> Tensor | None:
    """Joins the batches that a defence handed the base model, so that their rows can be matched with `count` images.

    Batches of different image sizes can't be joined, so only those with the last one's size are used. If their rows
    don't divide evenly among the images, only the batches of exactly `count` rows are kept. Returns None if no row is
    left.
    """
    usable = [call for call in calls if call.shape[1:] == calls[-1].shape[1:]]
    if sum(map(len, usable)) % count:
        usable = [call for call in usable if len(call) == count]  # the others were on a few images only
    return torch.cat(usable) if sum(map(len, usable)) else None
