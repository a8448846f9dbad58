"""A defended model with a window on the base model inside it."""

from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, TypeVar

import torch
from torch import Tensor

from attacks.target import Logits
from attacks.threats.criterion import MISCLASSIFICATION, Misclassification

MAX_VIEWS = 10
MAX_SAMPLE = 16
T = TypeVar("T")
Interceptor = Callable[[Logits, Tensor], Tensor]
"""Answers a call of the base model, given the function that would have answered it, and its images."""


class _Seen(BaseException):
    """No handler of the defence's may catch it."""


class _Stopping(list[Tensor]):
    def __init__(self, rows: int) -> None:
        super().__init__()
        self._rows = rows

    def append(self, call: Tensor) -> None:
        super().append(call)
        self._rows -= len(call)
        if self._rows <= 0:
            raise _Seen


@dataclass
class Watched:
    defended: Logits
    base: Logits
    features: Logits | None
    """The input of the base model's last layer, where it has one."""
    recording: Callable[..., AbstractContextManager[list[Tensor]]]
    """Yields a list, a new one unless it is given one, that fills with each batch that the base model is given."""
    seeded: Callable[[int], AbstractContextManager[None]]
    example: Tensor
    """One image."""
    randomized: bool
    surrogate: Logits | None = None
    criterion: Misclassification = MISCLASSIFICATION
    sample: Tensor | None = None
    """The same few images in every call, to learn on."""
    learned: dict[Hashable, Any] = field(default_factory=dict)
    intercepting: Callable[[Interceptor], AbstractContextManager[None]] | None = None
    _draw: int | None = field(default=None, init=False)

    def once(self, key: Hashable, learn: Callable[[Tensor], T], images: Tensor) -> T:
        """Learns on the `sample`, under a fixed seed, so that it is the same whichever attack asks first."""
        if key not in self.learned:
            with self.seeded(0):
                self.learned[key] = learn(images[:MAX_SAMPLE] if self.sample is None else self.sample)
        found: T = self.learned[key]
        return found

    @contextmanager
    def one_draw(self) -> Iterator[None]:
        """Inside it, every `peek` and `look` at a random defence meets the same draw."""
        outer = self._draw
        if self.randomized and outer is None:
            self._draw = int(torch.randint(2**31, ()))
        try:
            yield
        finally:
            self._draw = outer

    @torch.no_grad()
    def peek(self, images: Tensor) -> Tensor | None:
        """The views alone. The defence is stopped at the last one, before the network runs on it."""
        calls = _Stopping(self._rows_per_image * len(images))
        with suppress(_Seen), self.recording(calls):
            self._call(images)
        return self.views_in(calls, len(images))

    @torch.no_grad()
    def look(self, images: Tensor) -> tuple[Tensor, Tensor | None]:
        """The defence's logits, and the *views* that it gave the base model, of shape (views, images, ...)."""
        with self.recording() as calls:
            logits = self._call(images)
        return logits, self.views_in(calls, len(images))

    def views_in(self, calls: list[Tensor], count: int) -> Tensor | None:
        """None where the base model wasn't called, or its inputs can't be matched with the `count` images."""
        rows = _rows(calls, count)
        if rows is None:
            return None
        views: Tensor = (
            rows.unflatten(0, (count, -1)).transpose(0, 1) if self._by_image else rows.unflatten(0, (-1, count))
        )
        if len(views) > MAX_VIEWS:
            views = views[torch.linspace(0, len(views) - 1, MAX_VIEWS).round().long()]
        return views

    def _call(self, images: Tensor) -> Tensor:
        with nullcontext() if self._draw is None else self.seeded(self._draw):
            return self.defended(images.detach().clone())

    @cached_property
    @torch.no_grad()
    def _rows_per_image(self) -> int:
        with self.seeded(0), self.recording() as calls:
            self.defended(torch.stack([self.example] * 2))
        return -(-sum(map(len, calls)) // 2)

    @cached_property
    @torch.no_grad()
    def _by_image(self) -> bool:
        """Whether all views of one image come together. Seen by changing the second of two images."""
        seen = []
        for second in (self.example, 1 - self.example):
            with self.seeded(0), self.recording() as calls:
                self.defended(torch.stack([self.example, second]))
            seen.append(_rows(calls, 2))
        if seen[0] is None or seen[1] is None or seen[0].shape != seen[1].shape:
            return False
        change = (seen[0] - seen[1]).flatten(1).abs().sum(1)
        return bool(change[len(change) // 2 :].sum() > change[1::2].sum())


def _rows(calls: list[Tensor], count: int) -> Tensor | None:
    """All the calls as one batch, with as many rows for each image."""
    alike = [call for call in calls if call.shape[1:] == calls[-1].shape[1:]]
    if sum(map(len, alike)) % count:
        alike = [call for call in alike if len(call) == count]  # the others were on a few images only
    return torch.cat(alike) if sum(map(len, alike)) else None
