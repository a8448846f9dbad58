"""The wall-clock column: each defended model timed in turn with the undefended one."""

import os
import time
from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from attacks.batching import is_out_of_memory
from bench import devices
from bench.plan import Latency, Timing

LARGE_BATCH = 256
# A large batch shrinks until the undefended model takes no longer than this on it.
MAX_CALL_SECONDS = 0.25
SECONDS_PER_MODEL = {"single": 0.15, "batched": 1.0}
MIN_REPEATS, MAX_REPEATS = 3, 300


@torch.no_grad()
def measure(
    base: nn.Module, models: Sequence[nn.Module], images: Tensor, batch: int | None, hardware: str
) -> list[Timing]:
    """A model that is `base` itself has an overhead of exactly 1."""
    single = _interleave(base, models, images[:1], SECONDS_PER_MODEL["single"])
    size = batch or _large_batch(base, images)
    while True:
        try:
            large = _filled(images, size)
            batched = _interleave(base, models, large, SECONDS_PER_MODEL["batched"])
            return [
                Timing(single=one, batched=many, peak_memory_mb=peak_memory(model, large) / 2**20, hardware=hardware)
                for model, one, many in zip(models, single, batched, strict=True)
            ]
        except (RuntimeError, MemoryError) as error:
            if size == 1 or not is_out_of_memory(error):
                raise
            size //= 2


@torch.no_grad()
def seconds_per_image(model: nn.Module, images: Tensor) -> float:
    """A quick figure for estimates."""
    large = _filled(images, _large_batch(model, images))
    return min(_clock(model, large) for _ in range(2)) / len(large)


def peak_memory(model: nn.Module, images: Tensor) -> int:
    """The most bytes of tensors that one prediction holds at once, beyond the weights and the input."""
    if images.is_cuda:
        torch.cuda.reset_peak_memory_stats(images.device)
        before = torch.cuda.memory_allocated(images.device)
        model(images)
        return torch.cuda.max_memory_allocated(images.device) - before
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # the profiler announces each start and stop
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        model(images)
    events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    return int(np.cumsum([0, *(event.nbytes() for event in sorted(events, key=lambda event: event.start_ns()))]).max())


def _large_batch(base: nn.Module, images: Tensor) -> int:
    per_image = min(_clock(base, _filled(images, 2)) for _ in range(2)) / 2
    size = LARGE_BATCH
    while size > 2 and not images.is_cuda and size * per_image > MAX_CALL_SECONDS:
        size //= 2
    return size


def _filled(images: Tensor, size: int) -> Tensor:
    return images[torch.arange(size, device=images.device) % len(images)]


def _clock(model: nn.Module, images: Tensor) -> float:
    images = images.clone()
    devices.synchronize(images.device)
    started = time.perf_counter()
    model(images)
    devices.synchronize(images.device)
    return time.perf_counter() - started


def _interleave(base: nn.Module, models: Sequence[nn.Module], images: Tensor, seconds: float) -> list[Latency]:
    for model in {base, *models}:
        if _clock(model, images) < MAX_CALL_SECONDS:
            _clock(model, images)
    pairs: list[list[tuple[float, float]]] = [[] for _ in models]
    spent = [0.0] * len(models)
    while waiting := [
        index
        for index, done in enumerate(pairs)
        if len(done) < MIN_REPEATS or (len(done) < MAX_REPEATS and spent[index] < seconds)
    ]:
        # The least timed goes next, and the order in a pair alternates, so that drift falls on all alike.
        index = min(waiting, key=lambda index: spent[index])
        order = (base, models[index]) if len(pairs[index]) % 2 else (models[index], base)
        times = {model: _clock(model, images) for model in dict.fromkeys(order)}
        pairs[index].append((times[models[index]], times[base]))
        spent[index] += sum(times.values())
    return [_summarise(np.array(done), len(images)) for done in pairs]


def _summarise(pairs: NDArray[np.float64], batch: int) -> Latency:
    low, median, high = np.percentile(pairs[:, 0] * 1000 / batch, [25, 50, 75])
    overhead = float(np.median(pairs[:, 0] / pairs[:, 1]))
    return Latency(batch=batch, median_ms=median, iqr_ms=high - low, overhead=overhead, repeats=len(pairs))
