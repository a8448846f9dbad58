"""Finds out whether a defence's answers depend on earlier calls, and how a query can be kept from leaving a trace."""

import copy
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor, nn

from attacks import losses
from attacks.target import Target
from bench.config.hashing import content
from bench.errors import PLUGIN_ERRORS
from bench.machine import devices, files_read
from bench.models.defended import DefendedModel
from bench.models.tuning import agreement
from bench.store.notes import MemoryKind

# The images that it is asked about are this far from those that it has been shown, towards a mistake.
DISTANCES = (1e-3, 1 / 255, 4 / 255, 8 / 255, 0.1, 0.3)
CALLS = 2
MANY_CALLS = 64


def isolated(defended: DefendedModel) -> DefendedModel:
    """The same classifier, whose calls can teach the original nothing."""
    return replace(defended.anew(), traits=defended.traits.model_copy(update={"memory": "leaks"}))


def kind_of(defended: DefendedModel) -> MemoryKind:
    """Before anything else has called it."""
    trial = _Trial(isolated(defended))
    untouched = trial.defended.as_written()
    declared = defended.declared
    if not defended.traits.effort.probes_in_depth and not declared.remembers and not trial.changes_when_called():
        return ""
    before = content.of_object(untouched)
    with files_read.hashing() as files:
        first = trial.answer([])
        remembers = trial.history_matters(untouched)
        repeats = _same(first, trial.answer([]))
    has_outside_state = before != content.of_object(untouched) or any(
        files_read.digest(path) != digest for path, digest in files.items()
    )
    if not repeats:
        # Without state that outlives it, that is noise which ignores the seed.
        return "leaks" if declared.remembers or (has_outside_state and not declared.randomized) else ""
    if has_outside_state and not remembers and (declared.remembers or trial.repeats_old_answers(first)):
        return "leaks"
    if remembers or declared.remembers:
        return "copied" if trial.copies_leave_no_trace() else "rebuilt"
    return ""


class _Trial:
    def __init__(self, defended: DefendedModel) -> None:
        model_and_data = defended.model_and_data
        rows = slice(defended.traits.effort.repeated_images)
        self.defended = defended
        self.shown = model_and_data.probe[rows]
        self.others = 1 - self.shown[:1].expand_as(self.shown)
        direction = self._towards_mistakes(model_and_data.probe_labels[rows])
        sizes = self.shown.new_tensor(DISTANCES).repeat(len(self.shown))[: len(self.shown)]
        self.asked = (self.shown + sizes.view(-1, 1, 1, 1) * direction).clamp(0, 1)

    def answer(self, history: Sequence[Tensor]) -> Tensor:
        return self._ask(self._taught(history))

    def changes_when_called(self) -> bool:
        module = self.defended.untaught()
        before = content.of_state(module, self.defended.defense)
        self._ask(module)
        return content.of_state(module, self.defended.defense) != before

    def history_matters(self, untouched: nn.Module) -> bool:
        """Two histories of one shape, so that a generator or a counter of its own isn't taken for memory."""
        taught = [self._taught([images] * CALLS) for images in (self.shown, self.others)]
        has_changed = len({content.of_state(module, untouched) for module in taught}) > 1
        answers = [self._ask(module) for module in taught]
        if not _same(*answers):
            # Some of a GPU's kernels round differently in each call, and a sign can turn that into a jump.
            return all(map(_same, answers, (self.answer([images] * CALLS) for images in (self.shown, self.others))))
        if not has_changed:
            return False
        # It keeps something of its inputs. A hard output would hide the effect, and some wait for enough images.
        if len(answers[0].unique()) <= 3:
            return True
        calls = MANY_CALLS if self.defended.traits.effort.probes_in_depth else CALLS
        return not _same(*(self.answer([images] * calls) for images in (self.shown, self.others)))

    def repeats_old_answers(self, first: Tensor) -> bool:
        """Whether a near-duplicate gets the very same logits, as from a cache."""
        again = self._ask(self._taught([]), self.shown)
        return len(first.unique()) > 3 and bool((again == first).all(1).any())

    def copies_leave_no_trace(self) -> bool:
        history = [self.others] * CALLS
        try:
            module = self._taught(history)
            before = content.of_state(module, self.defended.defense)
            self._ask(copy.deepcopy(module), self.shown)
            is_unchanged = content.of_state(module, self.defended.defense) == before
            return is_unchanged and _same(self._ask(copy.deepcopy(module)), self.answer(history))
        except PLUGIN_ERRORS:
            return False

    def _taught(self, history: Sequence[Tensor]) -> nn.Module:
        module = self.defended.untaught()
        for images in history:
            self._ask(module, images)
        return module

    @torch.no_grad()
    def _ask(self, module: nn.Module, images: Tensor | None = None) -> Tensor:
        with devices.seeded(0):
            logits: Tensor = module((self.asked if images is None else images).clone())
        if not isinstance(logits, Tensor) or logits.dim() != 2:
            raise TypeError("the defended model must return one tensor of shape (images, classes)")
        return logits

    def _towards_mistakes(self, labels: Tensor) -> Tensor:
        with devices.seeded(0):
            signs = torch.randn(self.shown.shape).to(self.shown).sign()
            if not self.defended.base_traits.differentiable:
                return signs
            base = Target([self.defended.model_and_data.undefended()], len(labels))
            gradient = base.gradient(self.shown, losses.margin, labels)[2]
        return torch.where(gradient == 0, signs, gradient.sign())


def _same(first: Tensor, second: Tensor) -> bool:
    return first.shape == second.shape and bool(agreement(first, second, 1e-5).all())
