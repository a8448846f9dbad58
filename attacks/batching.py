"""Runs a function over a batch in pieces that fit the device."""

import math
import re
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Self

import torch
from torch import Tensor

# The CPU's allocator, cuBLAS and cuDNN raise a plain RuntimeError. cuDNN finds no algorithm when none has room.
_OUT_OF_MEMORY = re.compile(
    "out of memory|allocate memory|_ALLOC_FAILED|_ALLOCATION_FAILED|unable to find (an engine|a valid cuDNN algorithm)",
    re.IGNORECASE,
)


class Batcher:
    """Splits work into pieces of at most `size` images, and halves `size` when memory runs out.

    A kernel's rounding depends on its thread count. So on the CPU every kernel gets one thread, and
    `threads` pieces run side by side: results are then the same on any number of cores.
    """

    def __init__(self, size: int, threads: int = 1, whole: bool = False) -> None:
        self.size = size
        self.threads = threads
        self.whole = whole

    def map(self, function: Callable[..., tuple[Tensor, ...]], *inputs: Tensor) -> tuple[Tensor, ...]:
        while True:
            count = self._count_pieces(inputs[0])
            try:
                if count == 1:
                    return function(*inputs)
                pieces = [each.split(self.size) if self.whole else each.tensor_split(count) for each in inputs]
                outputs: Iterator[tuple[Tensor, ...]] = (
                    _pool(self.threads).map(function, *pieces) if self.threads > 1 else map(function, *pieces)
                )
                return tuple(torch.cat(parts) for parts in zip(*outputs, strict=True))
            except (RuntimeError, MemoryError) as error:
                largest = math.ceil(len(inputs[0]) / count)
                if largest <= 1 or not is_out_of_memory(error):
                    raise
                if self.whole:
                    raise MemoryError(
                        f"out of memory on a batch of {min(self.size, len(inputs[0]))}, and a smaller one would change "
                        "this defence. Lower its own batch, as in dent@batch=32, or else --batch-size"
                    ) from error
                self.size = largest // 2

    def _count_pieces(self, batch: Tensor) -> int:
        count = max(1, math.ceil(len(batch) / self.size))
        worth_sharing = self.size // 4 if self.size >= 32 else 16
        if batch.device.type == "cpu" and len(batch) >= worth_sharing and not self.whole:
            count += count % 2  # an even count keeps two cores equally busy
        return min(count, max(1, len(batch)))


class RowsOfTensors:
    """A base for dataclasses whose fields are all tensors, with one row for each run of an attack."""

    def keep(self, kept: Tensor) -> None:
        """Drops rows from every tensor, leaving those that `kept` selects. It is a boolean mask, or indices."""
        if kept.dtype == torch.bool:
            kept = kept.nonzero()[:, 0]  # once, as each use of a mask waits for the GPU
        for name, tensor in vars(self).items():
            setattr(self, name, tensor[kept])

    def only(self, kept: Tensor) -> Self:
        return type(self)(**{name: tensor[kept] for name, tensor in vars(self).items()})


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or bool(_OUT_OF_MEMORY.search(str(error)))


@cache
def _pool(threads: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(threads, initializer=torch.set_num_threads, initargs=(1,))
