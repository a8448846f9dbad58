"""The wall-clock column: a defended model timed in turn with the undefended one, while nothing else needs the cores."""

import os
import time
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from attacks.batching import is_out_of_memory
from bench.machine import contention, devices
from bench.store.notes import Latency, TimingNote

MIN_REPEATS = 3
"""The fewest pairs of calls in a measurement."""
MAX_REPEATS = 30
"""The most pairs of calls in a measurement."""
LONG_CALL_SECONDS = 0.25
"""A call that takes this long needs no second warm-up, and on a CPU no larger batch."""
MAX_WAITING = 0.1
"""A measurement is disturbed if our threads waited for a core for more than this share of it."""
MAX_SPREAD = 2.0
"""It is also disturbed if the undefended model's batched times have quartiles further apart than this factor."""


class _TimedPair(NamedTuple):
    """The seconds of two neighbouring calls on the same images."""

    defended: float
    base: float


def measure_latency(
    base: nn.Module,
    model: nn.Module,
    images: Tensor,
    batch_size: int | None,
    hardware: str,
    *,
    attempts: int = 3,
    pause_seconds: float = 0.5,
) -> TimingNote:
    """Times a defended model against the undefended one, and tries again if other work disturbed the measurement.

    Args:
        base: The undefended model.
        model: The defended model, or `base` itself.
        images: A few images, which are repeated to fill a batch.
        batch_size: The batch size for timing throughput. None picks a large one.
        hardware: The machine's description, for the record.
        attempts: If this many are all disturbed, the last is returned, marked as noisy.
        pause_seconds: The wait between attempts.
    """
    for _ in range(attempts - 1):
        if not contention.is_busy():
            timing = _attempt(base, model, images, batch_size, hardware)
            if not timing.noisy:
                return timing
        time.sleep(pause_seconds)
    return _attempt(base, model, images, batch_size, hardware)


@torch.no_grad()
def measure_slow(
    base: nn.Module, model: nn.Module, images: Tensor, batch_size: int | None, hardware: str
) -> TimingNote:
    """Times a defended `model` that takes seconds an image, too long for batches, against the undefended `base`.

    Only single images are timed, and they stand for a batch too. They are compared with `base`'s time per image in a
    batch of `batch_size`, or a large one. `hardware` describes the machine for the record. The result is marked `noisy`
    if other work competed for the cores.
    """
    waiting = _WaitingMeter()
    pairs = []
    if model is base:  # the undefended model is itself slow, and its overhead is 1
        for _ in range(MIN_REPEATS):
            seconds = _seconds_of_call(base, images[:1])
            pairs.append(_TimedPair(seconds, seconds))
    else:
        large_batch = _repeated_to(images, batch_size or _large_batch_size(base, images))
        for _ in range(MIN_REPEATS):
            seconds = _seconds_of_call(model, images[:1])
            pairs.append(_TimedPair(seconds, _warm_seconds_per_image(base, large_batch)))
    latency = _latency_of(pairs, batch_size=1)
    share_waited = waiting.share()
    return TimingNote(
        single=latency,
        batched=latency,
        peak_memory_mb=_peak_bytes(model, images[:1]) / 2**20,
        hardware=hardware,
        noisy=bool(contention.is_busy() or share_waited > MAX_WAITING),
    )


def scaled_to_baseline(timing: TimingNote, baseline: TimingNote) -> TimingNote:
    """A defence's timing with its milliseconds set to its overhead times the undefended model's, so that tables agree.

    The overhead, its time as a multiple of that model's, is what was measured well: the two are called in turn, so a
    change in the machine's speed falls on both alike.
    """

    def scaled(own: Latency, base: Latency) -> Latency:
        """`own` with its median set to its measured slowdown times `base`'s, so that a table's figures agree."""
        median = own.overhead * base.median_ms
        return own.model_copy(update={"median_ms": median, "iqr_ms": own.iqr_ms * median / own.median_ms})

    single = scaled(timing.single, baseline.single)
    batched = scaled(timing.batched, baseline.batched)
    if timing.single == timing.batched:  # a slow defence has only one time, which both columns show
        single = batched.model_copy(update={"overhead": batched.median_ms / baseline.single.median_ms})
    return timing.model_copy(update={"single": single, "batched": batched, "noisy": timing.noisy or baseline.noisy})


@torch.no_grad()
def seconds_per_image(model: nn.Module, images: Tensor) -> float:
    """A quick figure for a model's time per image in a large batch, which is good enough to estimate a run's length."""
    return _warm_seconds_per_image(model, _repeated_to(images, _large_batch_size(model, images)))


class _WaitingMeter:
    """Measures how much of the time since its creation this process's threads have spent waiting for a core."""

    def __init__(self) -> None:
        """Starts to measure how long our threads wait for a CPU core, which shows if other work disturbs a timing."""
        self._started = time.perf_counter()
        self._waited_before = contention.seconds_waited()

    def share(self) -> float:
        """The share of the time since this meter was made that our threads spent waiting for a CPU core.

        A large share means that other work has disturbed a timing.
        """
        waited = contention.seconds_waited() - self._waited_before
        return waited / (time.perf_counter() - self._started)


@torch.no_grad()
def _attempt(base: nn.Module, model: nn.Module, images: Tensor, batch_size: int | None, hardware: str) -> TimingNote:
    """Times a defended `model` against the undefended `base` once, on one image and on a large batch.

    The result is marked `noisy` if other work disturbed it, so that the caller can try again. The batch is halved until
    it fits in memory.
    """
    waiting = _WaitingMeter()
    single = _time_in_turn(base, model, images[:1], budget_seconds=0.15)
    size = batch_size or _large_batch_size(base, images)
    while True:
        try:
            batched = _time_in_turn(base, model, _repeated_to(images, size), budget_seconds=1.0)
            break
        except (RuntimeError, MemoryError) as error:
            if size == 1 or not is_out_of_memory(error):
                raise
            size //= 2
    # Three signs of other work: a busy machine, our threads waiting for a core, and unsteady times. Waiting alone won't
    # do, as a short measurement can slip between other processes' turns, and still be slowed by them.
    is_busy = contention.is_busy()
    has_waited = waiting.share() > MAX_WAITING
    lower_quartile, upper_quartile = np.percentile([pair.base for pair in batched], [25, 75])
    is_unsteady = upper_quartile > MAX_SPREAD * lower_quartile
    return TimingNote(
        single=_latency_of(single, batch_size=1),
        batched=_latency_of(batched, size),
        peak_memory_mb=_peak_bytes(model, _repeated_to(images, size)) / 2**20,
        hardware=hardware,
        noisy=bool(is_busy or has_waited or is_unsteady),
    )


def _time_in_turn(base: nn.Module, model: nn.Module, images: Tensor, *, budget_seconds: float) -> list[_TimedPair]:
    """Warms up a defended `model` and the undefended `base`, and times them in turn for about `budget_seconds`.

    Taking turns makes a change in the machine's speed fall on both alike, so that their ratio holds.
    """
    modules = [base] if model is base else [model, base]
    for module in modules:  # two calls to warm up, or one if it is long
        if _seconds_of_call(module, images) < LONG_CALL_SECONDS:
            _seconds_of_call(module, images)
    pairs: list[_TimedPair] = []
    spent = 0.0
    while len(pairs) < MIN_REPEATS or (len(pairs) < MAX_REPEATS and spent < budget_seconds):
        seconds = {module: _seconds_of_call(module, images) for module in modules}
        pairs.append(_TimedPair(seconds[model], seconds[base]))
        spent += sum(seconds.values())
        modules.reverse()  # so that drift and a warm cache favour neither
    return pairs


def _latency_of(pairs: list[_TimedPair], batch_size: int) -> Latency:
    """Sums up timed calls: the defended model's milliseconds per image, and its median ratio to the undefended one."""
    defended_seconds, base_seconds = np.array(pairs).T
    low, median, high = np.percentile(defended_seconds * 1000 / batch_size, [25, 50, 75])
    overhead = float(np.median(defended_seconds / base_seconds))
    return Latency(batch=batch_size, median_ms=median, iqr_ms=high - low, overhead=overhead, repeats=len(pairs))


def _large_batch_size(model: nn.Module, images: Tensor, *, largest: int = 256) -> int:
    """The batch size for timing throughput: `largest`, halved on a CPU until one call of `model` is short enough."""
    per_image = min(_seconds_of_call(model, _repeated_to(images, 2)) for _ in range(3)) / 2
    size = largest
    while size > 2 and not images.is_cuda and size * per_image > LONG_CALL_SECONDS:
        size //= 2
    return size


def _peak_bytes(model: nn.Module, images: Tensor) -> int:
    """A model's memory cost for reports: the most bytes of tensors that one call holds, beyond weights and input."""
    if images.is_cuda:
        torch.cuda.reset_peak_memory_stats(images.device)
        before = torch.cuda.memory_allocated(images.device)
        model(images)
        return torch.cuda.max_memory_allocated(images.device) - before
    # A CPU has no such counter, so the profiler's allocations and releases are added up.
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or the profiler prints each start and stop
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        model(images)
    events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    bytes_held = np.cumsum([0, *(event.nbytes() for event in events)])  # a release counts as negative
    return int(bytes_held.max())


def _repeated_to(images: Tensor, size: int) -> Tensor:
    """A batch of exactly `size` images to time a model on, made by cycling through the few `images` at hand."""
    return images[torch.arange(size, device=images.device) % len(images)]


def _warm_seconds_per_image(model: nn.Module, batch: Tensor) -> float:
    """A model's time per image in the quicker of two calls on `batch`, as the first finds the cache cold."""
    return min(_seconds_of_call(model, batch) for _ in range(2)) / len(batch)


def _seconds_of_call(model: nn.Module, images: Tensor) -> float:
    """The wall-clock time of one forward pass on a copy of `images`, until a GPU has finished it."""
    images = images.clone()  # a defence may change its input in place
    devices.synchronize(images.device)
    started = time.perf_counter()
    model(images)
    devices.synchronize(images.device)
    return time.perf_counter() - started
