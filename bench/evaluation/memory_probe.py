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


def isolated(defended: DefendedModel) -> DefendedModel:
    """A copy of a defended model whose calls can teach the original nothing, for use until its memory is known.

    It is marked as leaking, so that each module built from it gets its own copy of the weights and of the defence.
    """
    return replace(defended.with_own_network(), traits=defended.traits.model_copy(update={"memory": "leaks"}))


def memory_kind(defended: DefendedModel) -> MemoryKind:
    """Whether a defence remembers earlier calls, and if so how queries can be kept out of its memory.

    Call it before anything else has called the model.

    Returns:
        "" for no memory; "copied" if a query can go to a deep copy; "rebuilt" if it needs a newly built module;
        "leaks" if the state lies outside the module, as in a global or a file.
    """
    trial = _MemoryTrial(isolated(defended))
    never_called = trial.defended.as_written()
    declared = defended.declared
    is_slow = not defended.traits.effort.probes_in_depth
    if is_slow and not declared.remembers and not trial.state_changes_when_called():
        return ""

    hash_before = content.of_object(never_called)
    with files_read.hashing() as file_hashes:
        first_answer = trial.answer_after([])
        history_matters = trial.history_matters(never_called)
        is_repeatable = _same_logits(first_answer, trial.answer_after([]))
    # A module that was never called can have changed only through something that all modules share.
    has_outside_state = content.of_object(never_called) != hash_before or any(
        files_read.digest(path) != digest for path, digest in file_hashes.items()
    )

    if not is_repeatable:
        # Without state that outlives the module, this is only noise that ignores the seed.
        leaks = declared.remembers or (has_outside_state and not declared.randomized)
        return "leaks" if leaks else ""
    if has_outside_state and not history_matters and (declared.remembers or trial.acts_as_cache(first_answer)):
        return "leaks"
    if history_matters or declared.remembers:
        return "copied" if trial.copies_leave_no_trace() else "rebuilt"
    return ""


class _MemoryTrial:
    """Shows new copies of a defended model a history of batches, and then asks each about the same queries."""

    def __init__(
        self,
        defended: DefendedModel,
        *,
        distances: tuple[float, ...] = (1e-3, 1 / 255, 4 / 255, 8 / 255, 0.1, 0.3),
        short_history: int = 2,
        long_history: int = 64,
    ) -> None:
        """Prepares the batches that histories consist of, and the queries.

        Args:
            defended: The model to test, which must be `isolated`.
            distances: How far the queries lie from the clean images, towards a mistake. The images take them in turn.
            short_history: The usual number of calls in a history.
            long_history: The number for a defence that may wait for enough images before it adapts.
        """
        rows = slice(defended.traits.effort.repeated_images)
        self.defended = defended
        self._short_history = short_history
        self._long_history = long_history
        self._clean = defended.model_and_data.probe_images[rows]
        self._unrelated = 1 - self._clean[:1].expand_as(self._clean)
        direction = self._direction_of_mistakes(defended.model_and_data.probe_labels[rows])
        count = len(self._clean)
        sizes = self._clean.new_tensor(distances).repeat(count)[:count]
        self._queries = (self._clean + sizes.view(-1, 1, 1, 1) * direction).clamp(0, 1)

    def answer_after(self, history: Sequence[Tensor]) -> Tensor:
        """The logits for the queries from a new module that has first been called on each batch of `history`."""
        return _seeded_call(self._module_after(history), self._queries)

    def state_changes_when_called(self) -> bool:
        """Whether one call changes anything that a new module holds: a cheap first test for a slow defence."""
        module = self.defended.isolated_module()
        before = self._hash_of(module)
        _seeded_call(module, self._queries)
        return self._hash_of(module) != before

    def history_matters(self, never_called: nn.Module) -> bool:
        """Whether the defence answers the same queries differently after it has seen other images.

        The two histories have one shape, so that a generator or a counter of its own isn't taken for memory.
        `never_called` is a module of the same defence, which tells the hashes whose code is the user's.
        """
        histories = self._two_histories(self._short_history)
        modules = [self._module_after(history) for history in histories]
        states_differ = len({content.of_state(module, never_called) for module in modules}) > 1
        answers = [_seeded_call(module, self._queries) for module in modules]
        after_clean, after_unrelated = answers
        if not _same_logits(after_clean, after_unrelated):
            # The difference must repeat: some of a GPU's kernels round differently in each call, and a sign can turn
            # that into a jump.
            pairs = zip(answers, histories, strict=True)
            return all(_same_logits(answer, self.answer_after(history)) for answer, history in pairs)
        if not states_differ:
            return False
        # It keeps something of its inputs. A hard output would hide the effect, and some wait for enough images.
        if _is_hard_output(after_clean):
            return True
        calls = self._long_history if self.defended.traits.effort.probes_in_depth else self._short_history
        after_clean, after_unrelated = [self.answer_after(history) for history in self._two_histories(calls)]
        return not _same_logits(after_clean, after_unrelated)

    def acts_as_cache(self, query_logits: Tensor) -> bool:
        """Whether some clean image gets the very same logits as the nearby query did, as it would from a cache."""
        clean_logits = _seeded_call(self._module_after([]), self._clean)
        is_identical = (clean_logits == query_logits).all(1)
        return not _is_hard_output(query_logits) and bool(is_identical.any())

    def copies_leave_no_trace(self) -> bool:
        """Whether a deep copy of the module answers as the original would, and can be called without changing that."""
        history = [self._unrelated] * self._short_history
        try:
            module = self._module_after(history)
            before = self._hash_of(module)
            _seeded_call(copy.deepcopy(module), self._clean)
            if self._hash_of(module) != before:
                return False
            answer_of_copy = _seeded_call(copy.deepcopy(module), self._queries)
            return _same_logits(answer_of_copy, self.answer_after(history))
        except PLUGIN_ERRORS:
            return False

    def _two_histories(self, calls: int) -> list[list[Tensor]]:
        """Two histories of `calls` batches: one of the images near the queries, and one of unrelated images."""
        return [[self._clean] * calls, [self._unrelated] * calls]

    def _module_after(self, history: Sequence[Tensor]) -> nn.Module:
        """A new module of the defended model, which has been called on each batch of `history` and on nothing else."""
        module = self.defended.isolated_module()
        for images in history:
            _seeded_call(module, images)
        return module

    def _hash_of(self, module: nn.Module) -> str:
        """A hash of all that a module of this defence holds, which changes if the module remembers anything."""
        return content.of_state(module, self.defended.defense)

    def _direction_of_mistakes(self, labels: Tensor) -> Tensor:
        """The undefended model's FGSM direction at the clean images, with random signs where it has no gradient."""
        with devices.seeded(0):
            random_signs = torch.randn(self._clean.shape).to(self._clean).sign()
            if not self.defended.base_traits.differentiable:
                return random_signs
            base = Target([self.defended.model_and_data.undefended()], len(labels))
            _, _, gradient = base.gradient(self._clean, losses.margin, labels)
        return torch.where(gradient == 0, random_signs, gradient.sign())


@torch.no_grad()
def _seeded_call(module: nn.Module, images: Tensor) -> Tensor:
    """A module's logits for a copy of `images`, under a fixed seed. Raises TypeError if it returns no matrix."""
    with devices.seeded(0):
        logits: Tensor = module(images.clone())
    if not isinstance(logits, Tensor) or logits.dim() != 2:
        raise TypeError("the defended model must return one tensor of shape (images, classes)")
    return logits


def _is_hard_output(logits: Tensor) -> bool:
    """Whether the outputs take so few values that they are decisions, such as one-hots, rather than logits."""
    return len(logits.unique()) <= 3


def _same_logits(first: Tensor, second: Tensor, *, tolerance: float = 1e-5) -> bool:
    """Whether two batches of logits are the same but for rounding."""
    return first.shape == second.shape and bool(agreement(first, second, tolerance).all())
