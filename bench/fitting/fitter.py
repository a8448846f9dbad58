"""Fits defences, and decides when a stored fit still holds."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from attacks.batching import is_out_of_memory
from bench.config.defense_plugin import DefensePlugin
from bench.config.experiment import ThreatSpec
from bench.config.hashing import content, inputs
from bench.config.hashing.keys import key_of
from bench.config.hashing.texts import Texts
from bench.errors import say
from bench.fitting.shared_work import SharedWork
from bench.fitting.training_view import TrainingView
from bench.machine import bars, devices, files_read
from bench.models.classifier import Passes
from bench.models.copies import deep_copy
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
    """Calls a defence's `fit`, ignoring any cached result, and records what decides if the new one can be reused.

    That is which files and variables it read, whether it changed the defence object, and whether it was random.

    Args:
        plugin: The defence to fit.
        work: The model to fit it to, with its training images.
        threat: The norm and eps to fit it for.
    """
    defense = plugin.unfitted()
    hash_before = content.of_state(defense)
    # This count rises whenever a fit, or work that it shares with others, draws random numbers.
    random_before = work.random_computations
    # The fit gets its own copy of the network, so that a careless defence can't affect the next.
    model = work.model_and_data.as_base(deep_copy(work.model_and_data.network), Passes())
    title = f"Fitting {plugin.label} on {work.model_and_data.label}"
    shared_before = len(work.read_by_shared_steps)
    owners = [each.instance for each in plugin.parts or [plugin]]
    with (
        bars.showing(title),
        inputs.watching(owners, ["build", "predict"], _named_by_fit(plugin)) as read,
        files_read.recording() as paths,
        devices.arithmetic(),
    ):
        try:
            fitted = work.timed(lambda: defense.fit(model, TrainingView(work, plugin.declared, threat)))
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            raise MemoryError(
                f"its fit ran out of memory on {work.runtime.device}, and chooses its own batches. "
                "Use a device with more memory"
            ) from error
    names = {*read, *work.read_by_shared_steps[shared_before:]}
    variables = set(filter(inputs.is_variable, names))
    paths |= names - variables
    note = FitNote(
        state=_state_key(fitted),
        # Files in the results folder are our own caches, and no input of the fit.
        files={path: inputs.digest(path) for path in sorted(paths) if not work.is_in_results_folder(path)},
        variables={name: inputs.digest(name) for name in sorted(variables)},
        # `in_place`: the fit changed the defence object. `seedless`: it drew no random number.
        in_place=content.of_state(defense) != hash_before,
        seedless=work.random_computations == random_before,
    )
    return Fit(defense, fitted, note)


class Fitter:
    """Fits defences to one model, and stores their fits.

    A built-in defence's fit reads only what its cache key covers, so a stored one is used as it is. A user's may read
    anything, so each run fits it again and compares, unless it declares `keep_fit`.

    Args:
        cache: Where fits are stored.
        work: The model, with its training images.
        seedless_fits: Collects this command's fits that drew no random number, and so serve every seed.
    """

    def __init__(self, cache: Cache, work: SharedWork, seedless_fits: dict[str, Fit]) -> None:
        """Prepares to fit defences to the model in `work`, and to keep their fits in `cache` for later runs.

        `seedless_fits` is shared by all seeds of one command, so that a fit that draws no random number is done once.
        """
        self._cache = cache
        self._work = work
        self._seedless_fits = seedless_fits

    def note_name(self, cache_key: CacheKey) -> str:
        """The name under which the record of a defence's fit is cached.

        It leaves out the seed if an earlier fit is on record as drawing no random number, so that all seeds reuse that.
        """
        note = self._cache.store.load(f"notes/{cache_key.seedless_fit}", FitNote)
        return cache_key.seedless_fit if note and note.seedless else cache_key.fit

    def fit(self, plugin: DefensePlugin, threat: ThreatSpec, cache_key: CacheKey) -> Fit:
        """Fits a defence for `threat`, or reuses the fit cached under `cache_key` if that is still valid.

        A fit that draws no random number (`seedless`) is also reused for this command's other seeds, under a name that
        leaves out the seed.
        """
        note_name = self.note_name(cache_key)
        seedless_name = cache_key.seedless_fit
        if seedless_name in self._seedless_fits:
            fit = self._seedless_fits[seedless_name]
            # The result is unused. Loading lists the file for the `verify` command to check under this seed too.
            self._load_state(fit.note)
            return fit
        fit = self._load_or_fit(plugin, threat, note_name)
        if fit.note.seedless:
            self._seedless_fits[seedless_name] = fit
            # It was recorded under this seed's name. A second record lets other seeds find it in later commands.
            if note_name != seedless_name:
                self._cache.save(f"notes/{seedless_name}", fit.note)
        return fit

    def fit_afresh(self, plugin: DefensePlugin, compute_state: Callable[[], State]) -> Fit:
        """Makes a defence's fitted state with `compute_state` in every run, and saves it for the workers to load.

        It is for the plain confidence threshold that a detector of attacks must beat, which is set to refuse as many
        clean test images as the detector. That depends on the images in use, so an earlier run's can't be reused.
        """
        fitted = self._work.timed(compute_state)
        fit = Fit(plugin.instance, fitted, FitNote(state=_state_key(fitted)))
        self._save_state_if_new(fit)
        return fit

    def stored(self, plugin: DefensePlugin, note_name: str) -> Fit | None:
        """Loads a defence's cached fit by the name of its record, without checking that it is still valid.

        None if the record or its tensors are missing.
        """
        note = self._cache.load(f"notes/{note_name}", FitNote)
        if note is None:
            return None
        fitted = self._load_state(note)
        if fitted is None:
            return None
        # Fits with equal tensors share a file, which has the first one's duration. So this fit's own is used, if noted.
        return Fit(plugin.instance, replace(fitted, seconds=note.seconds or fitted.seconds), note)

    def can_trust(self, plugin: DefensePlugin, stored: Fit) -> bool:
        """Whether a cached fit may be used without fitting again. A built-in defence's always may.

        A user's `fit` may read anything, so it must declare `keep_fit`, have left the defence object as it was, and
        have read only files and variables that are still unchanged.
        """
        if plugin.built_in:
            return True
        # `in_place` means that the fit changed the defence object, which loading its tensors wouldn't repeat.
        return plugin.declared.keep_fit and not stored.note.in_place and _inputs_unchanged(plugin, stored.note)

    def _load_or_fit(self, plugin: DefensePlugin, threat: ThreatSpec, note_name: str) -> Fit:
        """A defence's cached fit if it needs no check, or else the result of fitting, recorded under `note_name`.

        The lock keeps two processes from doing the same fit.
        """
        with self._cache.lock(f"fit-{note_name}"):
            stored = self.stored(plugin, note_name)
            fit = stored
            if fit is None or not self.can_trust(plugin, fit):
                fit = self._fit_and_compare(plugin, threat, stored)
            # The record, or `note`, names the fitted tensors and the files that were read. It is rewritten if it
            # differs.
            if fit.note != self._cache.load(f"notes/{note_name}", FitNote):
                self._cache.save(f"notes/{note_name}", fit.note)
        return fit

    def _fit_and_compare(self, plugin: DefensePlugin, threat: ThreatSpec, stored: Fit | None) -> Fit:
        """Fits a defence, and saves the new tensors (`state`) unless they show the cached fit, `stored`, to be valid.

        A valid one is kept bit for bit, so that the cached attack results that rest on it can be reused. The user is
        told if the defence's `needs` list "train", or if its stored fit took over a second.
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
        # The cache's `note` lists the files that the new fit read, but has the tensors and duration of the kept fit.
        note = fresh.note.model_copy(update={"state": kept.note.state, "seconds": kept.fitted.seconds})
        return Fit(fresh.defense, kept.fitted, note)

    def _still_holds(
        self, stored: Fit, fresh: Fit, plugin: DefensePlugin, threat: ThreatSpec, *, max_fits: int = 8, room: float = 4
    ) -> bool:
        """Whether a `stored` fit is still valid, now that fitting again has given `fresh`.

        It is if the two agree. A fit that ignores the seed never does. The stored one is then as good a draw as any, if
        no input has changed, and it lies within `room` times as far from `fresh` as one of `max_fits` more fits.
        """
        if _states_agree(stored.fitted.state, fresh.fitted.state):
            return True
        # A fit that changes the defence object (`in_place`) can't be paired with another fit's tensors.
        if fresh.note.in_place or input_hashes(fresh.note) != input_hashes(stored.note):
            return False
        unexplained = _distances(fresh.fitted.state, stored.fitted.state)
        for _ in range(max_fits):
            # Intermediate results that fits share in memory are dropped, so that each fit repeats all the work.
            self._work.forget()
            further = run_fit(plugin, self._work, threat).fitted.state
            # The fit is repeatable, so it differs from the stored one because something that it reads has changed.
            if _states_agree(fresh.fitted.state, further):
                return False
            spread = _distances(fresh.fitted.state, further)
            unexplained = {name: far for name, far in unexplained.items() if far > room * spread.get(name, -1)}
            if not unexplained:
                say(f"{plugin.label}'s fit comes out differently each time, as it ignores the seed. The first is kept.")
                return True
        return False

    def _load_state(self, note: FitNote) -> Fitted | None:
        """The cached tensors that a defence's `fit` returned, on this run's device. None if missing or damaged.

        `note`, the record of that fit, names their file. Loading also lists it for the `verify` command to check.
        """
        return self._cache.load_state(note.state, self._work.runtime.device)

    def _save_state_if_new(self, fit: Fit) -> None:
        """Saves a fit's tensors for worker processes and later runs, unless an equal fit has saved them already."""
        if self._load_state(fit.note) is None:
            self._cache.save_state(fit.note.state, fit.fitted)


def _state_key(fitted: Fitted) -> str:
    """The name of the file that holds a fitted state. It is made from the tensors, so equal states share one."""
    return key_of("state", fitted.fingerprint)


def input_hashes(note: FitNote) -> list[str]:
    """The hashes of the files that a fit read, without their paths so that they may move, and of the set variables."""
    return sorted(filter(None, (note.files | (note.variables or {})).values()))


def _named_by_fit(plugin: DefensePlugin) -> list[str]:
    """The variables and files that a user's defence names, other than in `wrap`, as its fit may read them unseen."""
    return [] if plugin.built_in else inputs.named_in(Texts(plugin.instance, skipping=["wrap"]))


def _inputs_unchanged(plugin: DefensePlugin, note: FitNote) -> bool:
    """Whether every file and variable that a defence's `fit` read is as it was then. If not, its fit may be stale."""
    if note.variables is None:
        return False
    noted = note.files | note.variables
    names_more = any(inputs.is_variable(name) and name not in noted for name in _named_by_fit(plugin))
    return not names_more and all(inputs.digest(name) == digest for name, digest in noted.items())


def _distances(first: State, second: State) -> dict[str, float]:
    """By name, how far apart the tensors of two fits lie, where they disagree. Infinite if their shapes differ."""
    distances = {}
    for name in first.keys() | second.keys():
        if name not in first or name not in second or first[name].shape != second[name].shape:
            distances[name] = math.inf
        elif not _tensors_agree(first[name], second[name]):
            distances[name] = float((first[name].double() - second[name].double()).nan_to_num(0).norm())
    return distances


def _states_agree(first: State, second: State) -> bool:
    """Whether two fits of a defence gave the same tensors up to rounding, so that the one can stand for the other."""
    return not _distances(first, second)


def _tensors_agree(first: Tensor, second: Tensor, tolerance: float = 1e-5) -> bool:
    """Whether a tensor came out the same in two fits of a defence, allowing for rounding in floats.

    Each value may differ by `tolerance` times the sum of its own magnitude and the median one, which spares those near
    0.
    """
    if first.shape != second.shape or first.dtype != second.dtype:
        return False
    if not first.is_floating_point() or not first.numel():
        return torch.equal(first, second)
    typical_magnitude = float(first.nan_to_num(0, 0, 0).abs().median())
    return torch.allclose(first, second, rtol=tolerance, atol=tolerance * typical_magnitude, equal_nan=True)
