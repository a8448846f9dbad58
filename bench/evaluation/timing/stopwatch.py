"""The wall-clock column: a defended model timed in turn with the undefended one, and whether that timing holds."""

import os
import time
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from attacks.batching import is_out_of_memory
from bench.evaluation.timing import estimates, readings
from bench.evaluation.timing.readings import Reading
from bench.machine import contention, devices
from bench.models.sizing import repeated_to
from bench.store.notes import CallTime, Latency, TimingNote

MIN_REPEATS = 3
"""The fewest pairs of calls in a measurement."""
MAX_REPEATS = 30
"""The most pairs of calls in a measurement."""
LONG_CALL_SECONDS = 0.25
"""A call that takes this long needs no second warm-up, and on a CPU no larger batch."""
MAX_WAITING = 0.1
"""The share of a measurement by the wall clock that our threads may spend waiting for a core that others use."""
MAX_SPREAD = 2.0
"""A measurement is disturbed if the undefended model's batched times have quartiles further apart than this factor."""


class _Turns(NamedTuple):
    """The readings of calls that took turns."""

    defended: list[Reading]
    base: list[Reading]
    batch_size: int
    """The defended model's."""
    share_waited: float
    """How much of their time our threads spent waiting for a core, added up."""
    core_share: float
    """How much of their time the calling thread had a core, or wanted none."""

    @property
    def latency(self) -> Latency:
        """The defended model's time per image and its overhead, with their intervals."""
        defended_seconds = [reading.seconds for reading in self.defended]
        return estimates.latency_of(defended_seconds, [reading.seconds for reading in self.base], self.batch_size)


def measure_latency(
    base: nn.Module,
    model: nn.Module,
    images: Tensor,
    batch_size: int | None,
    hardware: str,
    *,
    own_batch_size: int | None = None,
    attempts: int = 3,
    pause_seconds: float = 0.5,
) -> TimingNote:
    """Times a defended model against the undefended one, and tries again if other work spoiled the measurement.

    Args:
        base: The undefended model.
        model: The defended model, or `base` itself.
        images: A few images, which are repeated to fill a batch.
        batch_size: The batch size for timing throughput. None picks a large one.
        hardware: The machine's description, for the record.
        own_batch_size: The batch size with which the defence is deployed, if it sets one.
        attempts: If this many are all spoiled, the last is returned, marked as noisy.
        pause_seconds: The wait between attempts.
    """
    timing = _attempt(base, model, images, batch_size, own_batch_size, hardware)
    for _ in range(attempts - 1):
        if not timing.noisy:
            break
        time.sleep(pause_seconds)
        if not contention.is_busy():
            timing = _attempt(base, model, images, batch_size, own_batch_size, hardware)
    return timing


@torch.no_grad()
def measure_slow(
    base: nn.Module, model: nn.Module, images: Tensor, batch_size: int | None, hardware: str, *, max_seconds: float = 2
) -> TimingNote:
    """Times a defended `model` that is too slow for large batches against the undefended `base`, in few calls.

    Its batch is as many images as would take `max_seconds` one by one, or one. That is compared with `base`'s time per
    image in a batch of `batch_size`, or a large one. `hardware` describes the machine for the record.
    """
    peak_bytes = _peak_bytes(model, images[:1])  # which also warms the model up
    single = _take_turns(base, model, images[:1], images[:1], budget_seconds=0)
    disturbance = _disturbance_of(single, images.device)
    if model is base:  # the undefended model is itself slow, and gains little from a batch
        return _note_of(single, single, peak_bytes, hardware, disturbance)
    base_batch = repeated_to(images, batch_size or _large_batch_size(base, images))
    readings.take(base, base_batch)  # to warm up
    size = min(len(base_batch), int(1000 * max_seconds / single.latency.median_ms))
    if size > 1:
        peak_bytes = _peak_bytes(model, base_batch[:size])
        batched = _take_turns(base, model, base_batch, base_batch[:size], budget_seconds=0)
    else:
        batched = single._replace(base=[readings.take(base, base_batch) for _ in single.base])
    return _note_of(single, batched, peak_bytes, hardware, disturbance or _disturbance_of(batched, images.device))


@torch.no_grad()
def seconds_per_image(model: nn.Module, images: Tensor) -> float:
    """A quick figure for a model's time per image in a large batch, which is good enough to estimate a run's length."""
    batch = repeated_to(images, _large_batch_size(model, images))
    return min(readings.take(model, batch).seconds for _ in range(2))  # the first finds the cache cold


@torch.no_grad()
def _attempt(
    base: nn.Module, model: nn.Module, images: Tensor, batch_size: int | None, own_batch_size: int | None, hardware: str
) -> TimingNote:
    """Times a defended `model` against the undefended `base` once, on one image and on a large batch.

    The defended model's batch is halved until it fits in memory. The undefended model keeps its own, at which the
    milliseconds of every row are measured.
    """
    single = _warm_up_and_take_turns(base, model, images[:1], images[:1], budget_seconds=0.15)
    disturbance = _disturbance_of(single, images.device)
    base_batch = repeated_to(images, batch_size or _large_batch_size(base, images))
    size = own_batch_size or _affordable_batch_size(model, base_batch, single.latency)
    while True:
        try:
            batch = repeated_to(images, size)
            batched = _warm_up_and_take_turns(base, model, base_batch, batch, budget_seconds=1.0)
            break
        except (RuntimeError, MemoryError) as error:
            if size == 1 or not is_out_of_memory(error):
                raise
            size //= 2
    disturbance = disturbance or _disturbance_of(batched, images.device)
    lower_quartile, upper_quartile = np.percentile([reading.seconds for reading in batched.base], [25, 75])
    if not disturbance and upper_quartile > MAX_SPREAD * lower_quartile:
        disturbance = "the undefended model's times were too unsteady"
    return _note_of(single, batched, _peak_bytes(model, batch), hardware, disturbance)


def _note_of(single: _Turns, batched: _Turns, peak_bytes: int, hardware: str, disturbance: str) -> TimingNote:
    """The record of a timing. It is `noisy` if there was a `disturbance`, which says what spoiled it."""
    # Crowding falls on both models alike. So it concerns only the undefended model's own timing, which gives every row
    # its milliseconds.
    is_baseline = batched.defended is batched.base
    is_crowded = is_baseline and not disturbance and _is_crowded(batched)
    return TimingNote(
        single=single.latency,
        batched=batched.latency,
        peak_memory_mb=peak_bytes / 2**20,
        hardware=hardware,
        noisy=bool(disturbance),
        crowded=is_crowded,
        disturbance="other programs slowed the core itself" if is_crowded else disturbance,
    )


def _disturbance_of(turns: _Turns, device: torch.device, *, idle_cores: float = 0.4) -> str:
    """What spoiled the `turns` that have just ended, in words for the report. Empty if their times hold.

    One thread's CPU time holds on any machine. The wall clock needs a GPU of its own and enough free cores. Other
    programs that use no more than `idle_cores` in all don't count.
    """
    if _is_cpu_time(turns):
        return ""
    if devices.is_gpu_shared(device):
        return "another program was using the GPU"
    in_use, cores = contention.cores_in_use()
    # Threads that only feed a GPU show by their own waits whether they lacked a core. Helpers that come and go don't.
    only_feeds_gpu = device.type == "cuda" and np.mean([reading.has_idled for reading in turns.defended]) < 0.5
    lacked_cores = turns.share_waited > MAX_WAITING or (_is_loaded(in_use, cores) and not only_feeds_gpu)
    # On an idle machine our threads can only have waited for each other, which is part of the defence's cost.
    if contention.is_busy() or (lacked_cores and in_use > idle_cores):
        return "the machine was busy, and this prediction's time is not one thread's CPU time"
    return ""


def _is_crowded(turns: _Turns) -> bool:
    """Whether other work may have made even the CPU time of the `turns` that have just ended a quarter too long.

    A busy hyperthread does that to its neighbour. So do many programs on one core, which empty its caches.
    """
    if not _is_cpu_time(turns):
        return False
    if turns.core_share < contention.MIN_CORE_SHARE / 4:
        return True
    return contention.has_hyperthreads() and _is_loaded(*contention.cores_in_use())


def _is_cpu_time(turns: _Turns, *, min_share: float = 0.75) -> bool:
    """Whether so many of both models' readings are one thread's CPU time that the rest can't move their medians far."""
    shares = [np.mean([reading.is_cpu_time for reading in side]) for side in (turns.defended, turns.base)]
    return bool(min(shares) >= min_share)


def _is_loaded(cores_in_use: float, cores: int) -> bool:
    """Whether other programs take so much of the `cores` that work which needs them all would be a quarter longer."""
    return cores_in_use > (1 - contention.MIN_CORE_SHARE) * cores


def _warm_up_and_take_turns(
    base: nn.Module, model: nn.Module, base_batch: Tensor, batch: Tensor, *, budget_seconds: float
) -> _Turns:
    """`_take_turns`, after two calls of each model to warm it up, or one if that is long."""
    for module, images in {base: base_batch, model: batch}.items():
        if readings.take(module, images).seconds * len(images) < LONG_CALL_SECONDS:
            readings.take(module, images)
    return _take_turns(base, model, base_batch, batch, budget_seconds=budget_seconds)


def _take_turns(
    base: nn.Module, model: nn.Module, base_batch: Tensor, batch: Tensor, *, budget_seconds: float
) -> _Turns:
    """Times a defended `model` on `batch` and the undefended `base` on its own, in turn, for about `budget_seconds`.

    Taking turns makes a change in the machine's speed fall on both alike, so that their ratio holds.
    """
    calls = list({base: base_batch, model: batch}.items())  # only one, if `model` is `base`
    taken: dict[nn.Module, list[Reading]] = {base: [], model: []}
    started = time.perf_counter()
    waited_before = contention.seconds_waited()
    own_waited_before = contention.seconds_waited("thread-self")
    spent = 0.0
    while len(taken[model]) < MIN_REPEATS or (len(taken[model]) < MAX_REPEATS and spent < budget_seconds):
        calls.reverse()  # so that drift favours neither
        for module, images in calls:
            reading = readings.take(module, images)
            taken[module].append(reading)
            spent += reading.seconds * len(images)
    own_waited = contention.seconds_waited("thread-self") - own_waited_before
    waited = contention.seconds_waited() - waited_before
    elapsed = time.perf_counter() - started
    return _Turns(taken[model], taken[base], len(batch), waited / elapsed, core_share=max(0, 1 - own_waited / elapsed))


def _large_batch_size(model: nn.Module, images: Tensor, *, largest: int = 256) -> int:
    """The batch size for timing throughput: `largest`, halved on a CPU until one call of `model` is short enough."""
    per_image = min(readings.take(model, repeated_to(images, 2)).seconds for _ in range(3))
    size = largest
    while size > 2 and not images.is_cuda and size * per_image > LONG_CALL_SECONDS:
        size //= 2
    return size


def _affordable_batch_size(
    model: nn.Module, batch: Tensor, single: Latency, *, max_seconds: float = 5, min_overhead: float = 20, few: int = 4
) -> int:
    """How much of `batch` to time a defence on: all, unless it is far slower than its model and would take minutes.

    Args:
        model: The defended model.
        batch: The undefended model's batch.
        single: The defended model's time for one image.
        max_seconds: A call may always take this long.
        min_overhead: A defence with a smaller overhead gets the whole batch.
        few: The images of a trial call, which tells the cost of each image from that of a call.
    """
    size = len(batch)
    single_seconds = single.median_ms / 1000
    if size <= few or single.overhead < min_overhead or size * single_seconds < max_seconds:
        return size
    call = CallTime.between(single_seconds, few * readings.take(model, batch[:few]).seconds, few, min_image_share=0)
    # The batch stays so large that what a call costs whatever its size adds at most a tenth to each image.
    while size > few and size * call.per_image > max(max_seconds, 20 * call.per_call):
        size //= 2
    return size


def _peak_bytes(model: nn.Module, images: Tensor) -> int:
    """A model's memory cost for reports: the most bytes of tensors that one call holds, beyond weights and input."""
    images = images.clone()  # a defence may change its input in place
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
