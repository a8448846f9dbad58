from collections.abc import Mapping

import torch

from attacks.faults import one_line
from bench.config.hashing.keys import key_of
from bench.errors import PLUGIN_ERRORS
from bench.evaluation.timing import stopwatch
from bench.machine import crashes, devices
from bench.models.defended import DefendedModel
from bench.store.cache import Cache
from bench.store.notes import TimingNote
from bench.store.plan import RowPlan

# A stored time of the undefended model that is off by more than this factor today is replaced.
MAX_DRIFT = 1.5


class Timekeeper:
    """Gives one model's rows their timings. These are kept per hardware and software, and only if undisturbed."""

    def __init__(self, cache: Cache, models: Mapping[str, DefendedModel], baseline: str) -> None:
        self._cache = cache
        self._models = models
        self._baseline = baseline
        self._runtime = models[baseline].runtime
        self._hardware = devices.describe(self._runtime.device, self._runtime.cores)

    def add_to(self, rows: list[RowPlan], redo: bool) -> None:
        """A row whose model fails while it is timed gets an error instead."""
        timings = {} if redo else self._stored()
        errors: dict[str, str] = {}
        if timings.keys() != self._models.keys() and self._cache.writes:
            runtime = self._runtime
            with (
                devices.using(runtime.device, self._cache.store.root, alone=True),
                devices.arithmetic(runtime.cores),
            ):
                self._measure_missing(timings, errors, {row.classifier: row.defense for row in rows})
        anchor = timings.get(self._baseline)
        for row in rows:
            if anchor and row.classifier in timings:
                row.timing = stopwatch.anchored(timings[row.classifier], anchor)
            elif row.classifier in errors:
                row.error = f"timing: {errors[row.classifier]}"

    def _stored(self) -> dict[str, TimingNote]:
        found = {classifier: self._cache.load(self._name(classifier), TimingNote) for classifier in self._models}
        return {classifier: stored for classifier, stored in found.items() if stored}

    def _measure_missing(self, timings: dict[str, TimingNote], errors: dict[str, str], places: dict[str, int]) -> None:
        # The baseline again even if it is stored, to learn whether its time still holds.
        for classifier in dict.fromkeys([self._baseline, *(each for each in self._models if each not in timings)]):
            try:
                with crashes.step(
                    f"timing {self._models[classifier].model_and_data.label}, defence {places[classifier]}"
                ):
                    fresh = self._measure(classifier, timings.get(self._baseline))
            except PLUGIN_ERRORS as error:
                errors[classifier] = one_line(error)
                continue
            if classifier not in timings or _has_drifted(timings[classifier], fresh):
                timings[classifier] = fresh
                self._keep(classifier, fresh)

    def _measure(self, classifier: str, anchor: TimingNote | None) -> TimingNote:
        self._models[classifier].model_and_data.announce("timing a row")
        base = self._models[self._baseline].anew().timed()
        model = base if classifier == self._baseline else self._models[classifier].anew().timed()
        batch = self._runtime.batch_size or (anchor.batched.batch if anchor else None)
        images = self._models[classifier].model_and_data.probe
        if not self._models[classifier].traits.effort.runs_trials:
            return stopwatch.measure_slow(base, model, images, batch, self._hardware)
        if anchor and anchor.noisy:
            # Its milliseconds rest on the baseline's, so no further attempt could mend it.
            return stopwatch.measure_one(base, model, images, batch, self._hardware, 1).model_copy(
                update={"noisy": True}
            )
        return stopwatch.measure_one(base, model, images, batch, self._hardware)

    def _keep(self, classifier: str, measured: TimingNote) -> None:
        if measured.noisy:
            self._cache.discard(self._name(classifier))
        else:
            self._cache.save(self._name(classifier), measured)

    def _name(self, classifier: str) -> str:
        setting = self._hardware, str(torch.__version__), self._runtime.batch_size
        return f"notes/{key_of('timing', classifier, setting)}"


def _has_drifted(stored: TimingNote, fresh: TimingNote) -> bool:
    return not fresh.noisy and not 1 / MAX_DRIFT < fresh.batched.median_ms / stored.batched.median_ms < MAX_DRIFT
