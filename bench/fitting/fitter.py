"""Fits defences, and decides when a stored fit still holds."""

import copy
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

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


@dataclass(frozen=True)
class Fit:
    """A defence that has been fitted to one model."""

    defense: Defense
    """The instance to call `wrap` on."""
    fitted: Fitted
    """The state that `fit` returned, and the time that it took."""
    note: FitNote
    """What is stored about the fit, beside its state."""


def run_fit(plugin: DefensePlugin, work: SharedWork, threat: ThreatSpec) -> Fit:
    """Calls a defence's `fit`, whatever is stored, and notes if it read files, changed itself or drew random numbers.

    Args:
        plugin: The defence.
        work: The model to fit it to, with its training images.
        threat: The norm and eps to fit it for.
    """
    defense = plugin.unfitted()
    hash_before = content.of_state(defense)
    random_before = work.random_computations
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
    note = FitNote(
        state=_state_key(fitted),
        files={path: files_read.digest(path) for path in sorted(paths) if not work.is_in_results_folder(path)},
        in_place=content.of_state(defense) != hash_before,
        seedless=work.random_computations == random_before,
    )
    return Fit(defense, fitted, note)


class Fitter:
    """Fits defences to one model, and stores their fits.

    A built-in defence's fit reads only what its cache key covers, so a stored one is used as it is. A user's may read
    anything, so each run fits it again and compares.

    Args:
        cache: Where fits are stored.
        work: The model, with its training images.
        seedless_fits: Collects this command's fits that drew no random number, and so serve every seed.
    """

    def __init__(self, cache: Cache, work: SharedWork, seedless_fits: dict[str, Fit]) -> None:
        self._cache = cache
        self._work = work
        self._seedless_fits = seedless_fits

    def note_name(self, cache_key: CacheKey) -> str:
        """The name of the note that a fit with this key is stored in: one for all seeds, if it draws no number."""
        note = self._cache.store.load(f"notes/{cache_key.seedless_fit}", FitNote)
        return cache_key.seedless_fit if note and note.seedless else cache_key.fit

    def fit(self, plugin: DefensePlugin, threat: ThreatSpec, cache_key: CacheKey) -> Fit:
        """A defence's fit for `threat`: the one stored under `cache_key` if it still holds, or else a new one."""
        note_name = self.note_name(cache_key)
        seedless_name = cache_key.seedless_fit
        if seedless_name in self._seedless_fits:
            fit = self._seedless_fits[seedless_name]
            self._load_state(fit.note)  # so that this seed's plan lists the file too
            return fit
        fit = self._load_or_fit(plugin, threat, note_name)
        if fit.note.seedless:
            self._seedless_fits[seedless_name] = fit
            if note_name != seedless_name:
                self._cache.save(f"notes/{seedless_name}", fit.note)
        return fit

    def fit_afresh(self, plugin: DefensePlugin, compute_state: Callable[[], State]) -> Fit:
        """A fit whose state `compute_state` makes in each run, as a detector's control's: it reads n test images."""
        fitted = self._work.timed(compute_state)
        fit = Fit(plugin.instance, fitted, FitNote(state=_state_key(fitted)))
        self._save_state_if_new(fit)
        return fit

    def stored(self, plugin: DefensePlugin, note_name: str) -> Fit | None:
        """A defence's fit as it is stored under `note_name`, unchecked. None if its note or its state is missing."""
        note = self._cache.load(f"notes/{note_name}", FitNote)
        if note is None:
            return None
        fitted = self._load_state(note)
        if fitted is None:
            return None
        # Equal states share a file, whose time is that of the first fit to give them.
        return Fit(plugin.instance, replace(fitted, seconds=note.seconds or fitted.seconds), note)

    def can_trust(self, plugin: DefensePlugin, stored: Fit) -> bool:
        """Whether a stored fit may be used without fitting again: a built-in's, or a user's that asks to `keep_fit`."""
        is_kept = plugin.declared.keep_fit and not stored.note.in_place and _files_unchanged(stored.note)
        return plugin.built_in or is_kept

    def _load_or_fit(self, plugin: DefensePlugin, threat: ThreatSpec, note_name: str) -> Fit:
        """The fit stored under `note_name` if it can be trusted, or else the result of fitting, which is then noted."""
        with self._cache.lock(f"fit-{note_name}"):
            stored = self.stored(plugin, note_name)
            fit = stored
            if fit is None or not self.can_trust(plugin, fit):
                fit = self._fit_and_compare(plugin, threat, stored)
            if fit.note != self._cache.load(f"notes/{note_name}", FitNote):
                self._cache.save(f"notes/{note_name}", fit.note)
        return fit

    def _fit_and_compare(self, plugin: DefensePlugin, threat: ThreatSpec, stored: Fit | None) -> Fit:
        """Fits a defence, and stores the new state unless the `stored` one still holds.

        If it does, it is kept bit for bit, so that the results that rest on it stay valid.
        """
        may_take_long = plugin.declared.requires("train") or (stored is not None and stored.fitted.seconds > 1)
        if may_take_long:
            purpose = ", to see that its stored fit still holds" if stored else ""
            say(f"Fitting {plugin.label} on {self._work.model_and_data.label}{purpose}")
        fresh = run_fit(plugin, self._work, threat)
        if stored and self._still_holds(stored, fresh, plugin, threat):
            kept = stored
        else:
            kept = fresh
            self._save_state_if_new(fresh)
        note = fresh.note.model_copy(update={"state": kept.note.state, "seconds": kept.fitted.seconds})
        return Fit(fresh.defense, kept.fitted, note)

    def _still_holds(self, stored: Fit, fresh: Fit, plugin: DefensePlugin, threat: ThreatSpec) -> bool:
        """Whether a `stored` fit is still valid, now that fitting again has given `fresh`.

        It is if the two agree. If they don't and no input is seen to have changed, a third fit decides. Where that
        differs again, the fit is just unrepeatable, and the stored one is kept with a warning.
        """
        if _states_agree(stored.fitted.state, fresh.fitted.state):
            return True
        read_other_files = sorted(fresh.note.files.values()) != sorted(stored.note.files.values())
        if fresh.note.in_place or read_other_files:
            return False
        self._work.forget()
        third = run_fit(plugin, self._work, threat)
        if _states_agree(fresh.fitted.state, third.fitted.state):
            return False
        say(
            f"Warning: {plugin.label}'s fit comes out differently each time, so a change in what it reads can't be "
            f"seen. Its stored fit is kept; `--redo {plugin.label}` replaces it."
        )
        return True

    def _load_state(self, note: FitNote) -> Fitted | None:
        """The stored state that a fit's note names, on this run's device. None if it is missing or damaged."""
        return self._cache.load_state(note.state, self._work.runtime.device)

    def _save_state_if_new(self, fit: Fit) -> None:
        """Stores a fit's state, unless an equal one, whose file it shares, is stored already."""
        if self._load_state(fit.note) is None:
            self._cache.save_state(fit.note.state, fit.fitted)


def _state_key(fitted: Fitted) -> str:
    """The name of the file that holds a fitted state. It is made from the tensors, so equal states share one."""
    return key_of("state", fitted.fingerprint)


def _files_unchanged(note: FitNote) -> bool:
    """Whether every file that a fit was seen to read still has the content that it had then."""
    return all(files_read.digest(path) == digest for path, digest in note.files.items())


def _states_agree(first: State, second: State) -> bool:
    """Whether two fitted states have the same tensors, up to rounding."""
    return first.keys() == second.keys() and all(_tensors_agree(first[name], second[name]) for name in first)


def _tensors_agree(first: Tensor, second: Tensor, tolerance: float = 1e-5) -> bool:
    """Whether two tensors are equal, or for floats, within `tolerance` of each value and of the median magnitude."""
    if first.shape != second.shape or first.dtype != second.dtype:
        return False
    if not first.is_floating_point() or not first.numel():
        return torch.equal(first, second)
    typical_magnitude = float(first.nan_to_num(0, 0, 0).abs().median())
    return torch.allclose(first, second, rtol=tolerance, atol=tolerance * typical_magnitude, equal_nan=True)
