"""The wall-clock column: a defended model timed in turn with the undefended one, while nothing else needs the cores."""

import os
import time

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from attacks.batching import is_out_of_memory
from bench.machine import contention, devices
from bench.store.notes import Latency, TimingNote

LARGE_BATCH = 256
# A large batch shrinks until the undefended model takes no longer than this on it.
MAX_CALL_SECONDS = 0.25
SECONDS_PER_MODEL = {"single": 0.15, "batched": 1.0}
MIN_REPEATS = 3
MAX_REPEATS = 30
ATTEMPTS = 3
PAUSE_SECONDS = 0.5
# A measurement is disturbed if our threads waited for a core for more than this share of it,
MAX_WAITING = 0.1
# or if the undefended model's own batched times have quartiles further apart than this factor.
MAX_SPREAD = 2.0


def measure_one(
    base: nn.Module, model: nn.Module, images: Tensor, batch: int | None, hardware: str, attempts: int = ATTEMPTS
) -> TimingNote:
    """Repeats a measurement that was disturbed. If the last one is too, it is marked noisy."""
    for _ in range(attempts - 1):
        if not contention.is_busy() and not (timing := _attempt(base, model, images, batch, hardware)).noisy:
            return timing
        time.sleep(PAUSE_SECONDS)
    return _attempt(base, model, images, batch, hardware)


@torch.no_grad()
def measure_slow(base: nn.Module, model: nn.Module, images: Tensor, batch: int | None, hardware: str) -> TimingNote:
    """For a defence that takes seconds an image. Its calls on one image stand for a batch too."""
    started = time.perf_counter()
    waited = contention.seconds_waited()
    if model is base:
        pairs = [[_clock(base, images[:1])] * 2 for _ in range(MIN_REPEATS)]
    else:
        large = _filled(images, batch or _large_batch(base, images))
        # The model's quicker call of two, as the first finds the cache cold.
        pairs = [
            [_clock(model, images[:1]), min(_clock(base, large) for _ in range(2)) / len(large)]
            for _ in range(MIN_REPEATS)
        ]
    latency = _summarise(np.array(pairs), 1)
    waiting = (contention.seconds_waited() - waited) / (time.perf_counter() - started)
    return TimingNote(
        single=latency,
        batched=latency,
        peak_memory_mb=peak_memory(model, images[:1]) / 2**20,
        hardware=hardware,
        noisy=bool(contention.is_busy() or waiting > MAX_WAITING),
    )


def anchored(timing: TimingNote, anchor: TimingNote) -> TimingNote:
    """Its milliseconds become its overhead times the undefended row's, so the two columns can't disagree.

    The ratio is what was measured well: within a pair, a change in the machine's speed falls on both alike.
    """

    def scaled(own: Latency, base: Latency) -> Latency:
        median = own.overhead * base.median_ms
        return own.model_copy(update={"median_ms": median, "iqr_ms": own.iqr_ms * median / own.median_ms})

    latencies = {"single": scaled(timing.single, anchor.single), "batched": scaled(timing.batched, anchor.batched)}
    if timing.single == timing.batched:  # from `measure_slow`: one time, so the same milliseconds in both columns
        overhead = latencies["batched"].median_ms / anchor.single.median_ms
        latencies["single"] = latencies["batched"].model_copy(update={"overhead": overhead})
    return timing.model_copy(update={**latencies, "noisy": timing.noisy or anchor.noisy})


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


@torch.no_grad()
def _attempt(base: nn.Module, model: nn.Module, images: Tensor, batch: int | None, hardware: str) -> TimingNote:
    started = time.perf_counter()
    waited = contention.seconds_waited()
    single = _pairs(base, model, images[:1], SECONDS_PER_MODEL["single"])
    size = batch or _large_batch(base, images)
    while True:
        try:
            batched = _pairs(base, model, _filled(images, size), SECONDS_PER_MODEL["batched"])
            break
        except (RuntimeError, MemoryError) as error:
            if size == 1 or not is_out_of_memory(error):
                raise
            size //= 2
    # A short measurement can slip between other processes' turns, and still be slowed by them.
    busy = contention.is_busy()
    waiting = (contention.seconds_waited() - waited) / (time.perf_counter() - started)
    low, high = np.percentile(batched[:, 1], [25, 75])
    return TimingNote(
        single=_summarise(single, 1),
        batched=_summarise(batched, size),
        peak_memory_mb=peak_memory(model, _filled(images, size)) / 2**20,
        hardware=hardware,
        noisy=bool(busy or waiting > MAX_WAITING or high > MAX_SPREAD * low),
    )


def _large_batch(base: nn.Module, images: Tensor) -> int:
    per_image = min(_clock(base, _filled(images, 2)) for _ in range(3)) / 2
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


def _pairs(base: nn.Module, model: nn.Module, images: Tensor, seconds: float) -> NDArray[np.float64]:
    """Rows of the model's time and the base's."""
    for each in {base, model}:
        if _clock(each, images) < MAX_CALL_SECONDS:
            _clock(each, images)
    pairs: list[tuple[float, float]] = []
    spent = 0.0
    while len(pairs) < MIN_REPEATS or (len(pairs) < MAX_REPEATS and spent < seconds):
        # The order alternates, so that drift and a warm cache favour neither.
        order = (base, model) if len(pairs) % 2 else (model, base)
        times = {each: _clock(each, images) for each in dict.fromkeys(order)}
        pairs.append((times[model], times[base]))
        spent += sum(times.values())
    return np.array(pairs)


def _summarise(pairs: NDArray[np.float64], batch: int) -> Latency:
    low, median, high = np.percentile(pairs[:, 0] * 1000 / batch, [25, 50, 75])
    overhead = float(np.median(pairs[:, 0] / pairs[:, 1]))
    return Latency(batch=batch, median_ms=median, iqr_ms=high - low, overhead=overhead, repeats=len(pairs))
