"""Fits defences, and decides when a stored fit still holds."""

import copy
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch

from attacks.batching import is_out_of_memory
from bench.config.defense_plugin import DefensePlugin
from bench.config.experiment import ThreatSpec
from bench.config.hashing import content
from bench.config.hashing.keys import key_of
from bench.errors import say
from bench.fitting.shared_work import SharedWork
from bench.fitting.training_view import TrainingView
from bench.machine import bars, devices, files_read
from bench.models.classifier import Classifier, Passes
from bench.store.cache import Cache
from bench.store.cache_key import CacheKey
from bench.store.notes import FitNote
from bench.store.states import Fitted
from defenses.base import Defense, State

# As a share of a value's size.
ROUNDING = 1e-5


@dataclass(frozen=True)
class Fit:
    defense: Defense
    """The instance to call `wrap` on."""
    fitted: Fitted
    note: FitNote


def run_fit(plugin: DefensePlugin, work: SharedWork, threat: ThreatSpec) -> Fit:
    """Calls `fit`, whatever is stored."""
    defense = plugin.unfitted()
    before = content.of_state(defense)
    draws = work.draws
    # Its own copy, so that a careless defence can't affect the next.
    model = Classifier(copy.deepcopy(work.model_and_data.network), work.model_and_data.head, Passes())
    title = f"Fitting {plugin.label} on {work.model_and_data.label}"
    with bars.showing(title), files_read.recording() as paths, devices.arithmetic():
        try:
            fitted = work.timed(lambda: defense.fit(model, TrainingView(work, plugin.declared, threat)))
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            raise MemoryError(
                f"its fit ran out of memory on {work.runtime.device}, and chooses its own batches. "
                "Use a device with more memory"
            ) from error
    files = {path: files_read.digest(path) for path in sorted(paths) if not work.is_ours(path)}
    note = FitNote(state=key_of("state", fitted.fingerprint), files=files, in_place=content.of_state(defense) != before)
    return Fit(defense, fitted, note.model_copy(update={"seedless": work.draws == draws}))


class Fitter:
    """A built-in's fit reads only what its key covers. A user's may read anything, so each run fits it again."""

    def __init__(self, cache: Cache, work: SharedWork, earlier_seeds: dict[str, Fit]) -> None:
        """`earlier_seeds` collects the fits of this command that serve every seed."""
        self._cache = cache
        self._work = work
        self._earlier_seeds = earlier_seeds

    def note_name(self, cache_key: CacheKey) -> str:
        """The name of the note that a fit with this key is stored in: one for all seeds, if it draws no number."""
        note = self._cache.store.load(f"notes/{cache_key.seedless_fit}", FitNote)
        return cache_key.seedless_fit if note and note.seedless else cache_key.fit

    def fit(self, plugin: DefensePlugin, threat: ThreatSpec, cache_key: CacheKey) -> Fit:
        """The stored fit if it still holds, or else a new one, which is then stored."""
        key = self.note_name(cache_key)
        shared = cache_key.seedless_fit
        if shared in self._earlier_seeds:
            fit = self._earlier_seeds[shared]
            self._cache.load_state(fit.note.state, self._work.runtime.device)  # so that this plan lists it too
            return fit
        fit = self._fit(plugin, threat, key)
        if fit.note.seedless:
            self._earlier_seeds[shared] = fit
            if key != shared:
                self._cache.save(f"notes/{shared}", fit.note)
        return fit

    def fit_afresh(self, plugin: DefensePlugin, compute_state: Callable[[], State]) -> Fit:
        """A fit whose state is computed in each run, as a detector's control is: it reads the first n test images."""
        fitted = self._work.timed(compute_state)
        note = FitNote(state=key_of("state", fitted.fingerprint))
        if self._cache.load_state(note.state, self._work.runtime.device) is None:
            self._cache.save_state(note.state, fitted)
        return Fit(plugin.instance, fitted, note)

    def _fit(self, plugin: DefensePlugin, threat: ThreatSpec, key: str) -> Fit:
        with self._cache.lock(f"fit-{key}"):
            stored = self.stored(plugin, key)
            if stored and self.can_trust(plugin, stored):
                fit = stored
            else:
                if plugin.declared.requires("train") or (stored and stored.fitted.seconds > 1):
                    purpose = ", to see that its stored fit still holds" if stored else ""
                    say(f"Fitting {plugin.label} on {self._work.model_and_data.label}{purpose}")
                fit = run_fit(plugin, self._work, threat)
                if stored and self._still_holds(stored, fit, plugin, threat):
                    # The stored one, bit for bit, so that the results that rest on it stay valid.
                    fit = Fit(fit.defense, stored.fitted, fit.note.model_copy(update={"state": stored.note.state}))
                elif self._cache.load_state(fit.note.state, self._work.runtime.device) is None:
                    self._cache.save_state(fit.note.state, fit.fitted)
                fit = replace(fit, note=fit.note.model_copy(update={"seconds": fit.fitted.seconds}))
            if fit.note != self._cache.load(f"notes/{key}", FitNote):
                self._cache.save(f"notes/{key}", fit.note)
        return fit

    def stored(self, plugin: DefensePlugin, key: str) -> Fit | None:
        note = self._cache.load(f"notes/{key}", FitNote)
        fitted = self._cache.load_state(note.state, self._work.runtime.device) if note else None
        if note is None or fitted is None:
            return None
        # Equal states share a file, whose time is that of the first fit to give them.
        return Fit(plugin.instance, replace(fitted, seconds=note.seconds or fitted.seconds), note)

    def can_trust(self, plugin: DefensePlugin, stored: Fit) -> bool:
        """Whether a stored fit may be used without fitting again."""
        kept = plugin.declared.keep_fit and not stored.note.in_place and _files_unchanged(stored.note)
        return plugin.built_in or kept

    def _still_holds(self, stored: Fit, fresh: Fit, plugin: DefensePlugin, threat: ThreatSpec) -> bool:
        if _agree(stored.fitted, fresh.fitted):
            return True
        if fresh.note.in_place or sorted(fresh.note.files.values()) != sorted(stored.note.files.values()):
            return False
        self._work.forget()
        if _agree(fresh.fitted, run_fit(plugin, self._work, threat).fitted):
            return False
        say(
            f"Warning: {plugin.label}'s fit comes out differently each time, so a change in what it reads can't be "
            f"seen. Its stored fit is kept; `--redo {plugin.label}` replaces it."
        )
        return True


def _files_unchanged(note: FitNote) -> bool:
    return all(files_read.digest(path) == digest for path, digest in note.files.items())


def _agree(first: Fitted, second: Fitted) -> bool:
    def close(one: torch.Tensor, other: torch.Tensor) -> bool:
        if (one.shape, one.dtype) != (other.shape, other.dtype):
            return False
        if not one.is_floating_point() or not one.numel():
            return torch.equal(one, other)
        size = float(one.nan_to_num(0, 0, 0).abs().median())
        return torch.allclose(one, other, rtol=ROUNDING, atol=ROUNDING * size, equal_nan=True)

    same_names = first.state.keys() == second.state.keys()
    return same_names and all(close(tensor, second.state[name]) for name, tensor in first.state.items())
