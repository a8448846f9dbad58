"""Decides which rows need timing, and stores their timings for later runs."""

from collections.abc import Mapping
from functools import partial

import torch
from threadpoolctl import threadpool_limits

from attacks.faults import one_line
from bench.config.hashing.keys import key_of
from bench.errors import PLUGIN_ERRORS
from bench.evaluation.timing import estimates, stopwatch
from bench.machine import crashes, devices
from bench.models.defended import DefendedModel
from bench.store.cache import Cache
from bench.store.notes import TimingNote
from bench.store.plan import RowPlan


class Timekeeper:
    """Gives one model's rows their timings. These are kept per hardware and software, and only if undisturbed."""

    def __init__(self, cache: Cache, models: Mapping[str, DefendedModel], baseline: str) -> None:
        """Prepares to measure the latency of one model under each of its defences, or to reuse stored timings.

        Args:
            cache: Where timings are stored.
            models: The defended models, each by the id under which its results are cached.
            baseline: The id of the undefended one.
        """
        self._cache = cache
        self._models = models
        self._baseline = baseline
        self._runtime = models[baseline].runtime
        # On a CPU one thread is timed, as other work can't move its own clock. A pool's threads wait for each other.
        self._threads = 1 if self._runtime.device.type == "cpu" else self._runtime.cores
        self._hardware = devices.describe(self._runtime.device, self._threads)

    def add_to(self, rows: list[RowPlan], redo: bool) -> None:
        """Gives each of the table's `rows`, a defence at one eps, its `timing`, or an `error` if it fails while timed.

        Stored timings are reused unless `redo` is set. The rest are measured, with the device locked against our other
        work.
        """
        timings = {} if redo else self._stored_timings()
        errors: dict[str, str] = {}
        is_complete = timings.keys() == self._models.keys() and not timings[self._baseline].crowded
        if not is_complete and self._cache.writes:  # a dry run's cache is read-only
            # `row.classifier` is the id of a row's defended model, and `row.defense` its defence's place in the list.
            defense_indices = {row.classifier: row.defense for row in rows}
            with (
                devices.device_lock(self._runtime.device, self._cache.store.root, alone=True),
                devices.arithmetic(self._threads),  # plain float32
                threadpool_limits(self._threads, "blas"),  # NumPy gets the same threads as PyTorch
            ):
                errors = self._measure_missing(timings, defense_indices)
        baseline_timing = timings.get(self._baseline)
        for row in rows:
            if baseline_timing and row.classifier in timings:
                # Rows may have been timed on different days. So that they compare, each shows its measured slowdown
                # times the same milliseconds of the undefended model.
                row.timing = estimates.scaled_to_baseline(timings[row.classifier], baseline_timing)
            elif row.classifier in errors:
                row.error = f"timing: {errors[row.classifier]}"

    def _stored_timings(self) -> dict[str, TimingNote]:
        """The timings that earlier runs stored on this hardware, to be reused, by the id of each defended model."""
        found = {classifier: self._cache.load(self._cache_name(classifier), TimingNote) for classifier in self._models}
        return {classifier: timing for classifier, timing in found.items() if timing}

    def _measure_missing(self, timings: dict[str, TimingNote], defense_indices: dict[str, int]) -> dict[str, str]:
        """Times each defended model whose id `timings` lacks, and adds it there and to the cache. Returns errors by id.

        The undefended model (`_baseline`) goes first, as the others are scaled to it. It is timed even if it is stored,
        to learn whether its time still holds. `defense_indices` gives each id (`classifier`) its place among the
        experiment's defences, by which a crash report names it.
        """
        errors = {}
        missing = [classifier for classifier in self._models if classifier not in timings]
        for classifier in dict.fromkeys([self._baseline, *missing]):
            label = self._models[classifier].model_and_data.label
            try:
                with crashes.step(f"timing {label}, defence {defense_indices[classifier]}"):
                    fresh = self._measure(self._models[classifier], timings.get(self._baseline))
            except PLUGIN_ERRORS as error:
                errors[classifier] = one_line(error)
                continue
            if classifier not in timings or _is_outdated(timings[classifier], fresh):
                timings[classifier] = fresh
                self._store(classifier, fresh)
        return errors

    def _measure(self, defended: DefendedModel, baseline_timing: TimingNote | None) -> TimingNote:
        """Measures one defended model's latency and memory against the undefended one, for the report's cost columns.

        Without `--batch-size`, it uses the batch size of the undefended model's `baseline_timing`, so that times
        compare. A defence that sets its own batch size is timed at that, as its accuracy holds for no other.
        """
        defended.model_and_data.announce("timing a row")  # of the results table; printed only for a slow model
        undefended = self._models[self._baseline]
        # Copies of the network are timed, so that the calls leave the run's own models untouched.
        base = undefended.with_own_network().module_to_time()
        model = base if defended is undefended else defended.with_own_network().module_to_time()
        batch_size = self._runtime.batch_size
        if not batch_size and baseline_timing:
            batch_size = baseline_timing.batched.batch
        images = defended.model_and_data.probe_images
        if not defended.traits.effort.runs_trials:  # too slow to time on batches
            return stopwatch.measure_slow(base, model, images, batch_size, self._hardware)
        own_size = defended.declared.predicts_in_batches_of
        measure = partial(stopwatch.measure_latency, base, model, images, batch_size, own_batch_size=own_size)
        if baseline_timing and baseline_timing.noisy:
            # Other work spoiled the undefended model's timing, from which this one's will be scaled. So trying again
            # can't fill its cells.
            return measure(self._hardware, attempts=1)
        return measure(self._hardware)

    def _store(self, classifier: str, timing: TimingNote) -> None:
        """Caches a defended model's timing under its id, `classifier`, for later runs.

        One that other work disturbed (`noisy`) removes the cached one instead, so that the next run measures again.
        """
        if timing.noisy:
            self._cache.discard(self._cache_name(classifier))
        else:
            self._cache.save(self._cache_name(classifier), timing)

    def _cache_name(self, classifier: str) -> str:
        """The name under which the timing of the defended model with the id `classifier` is cached.

        It also depends on the hardware, PyTorch's version and the batch size, as a timing holds only for those.
        """
        batch_size = self._models[classifier].declared.predicts_in_batches_of or self._runtime.batch_size
        setting = (self._hardware, str(torch.__version__), batch_size)
        return f"notes/{key_of('timing with intervals', classifier, setting)}"


def _is_outdated(stored: TimingNote, fresh: TimingNote, *, max_factor: float = 1.5) -> bool:
    """Whether the undefended model's `fresh` timing should replace its `stored` one. A disturbed one never does.

    It should if that lacks its milliseconds (`crowded`), or is so far off that the machine's speed must have changed.
    """
    ratio = fresh.batched.median_ms / stored.batched.median_ms
    return not fresh.disturbance and (stored.crowded or not 1 / max_factor < ratio < max_factor)
