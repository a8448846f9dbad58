"""Calls a fitted defence's `wrap`, and puts around the result what the harness needs to rely on it."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import cast

from torch import nn

from bench.config.declarations import DefenseDeclaration
from bench.config.hashing import content
from bench.machine import devices
from bench.models.classifier import Classifier, ForgetfulClassifier, Mode, Passes
from bench.models.copies import changes_when_called, copy_if_possible, deep_copy
from bench.models.logits_adapter import GradAndPrecisionFixes, LogitsAdapter, ScaledRefusal, fixes_for_defense
from bench.models.memory import Forgetting, Memory
from bench.models.model_and_data import ModelAndData
from bench.models.runtime import Runtime
from bench.models.train_mode import declares_randomness, refusing_train_mode
from bench.models.tuning import Tuned
from bench.store.notes import Traits
from defenses.base import Defense, State, WithSurrogate
from defenses.chain import Chain


@dataclass
class ModuleBuilder:
    """Builds the `nn.Module`s of one `DefendedModel`, whose fields these are.

    From the inside out, a module is: the network; `Classifier`, the base model that the defence is given; what `wrap`
    returns; a `LogitsAdapter`, if the defence is a user's; and a `ScaledRefusal`, if it is a detector.
    """

    runtime: Runtime
    model_and_data: ModelAndData
    defense: Defense
    state: State
    declared: DefenseDeclaration
    traits: Traits
    passes: Passes
    batch_size: int
    found_fixes: list[GradAndPrecisionFixes]
    """Empty until `fixes` has tried the defence out. A list, so that copies of a defended model share the result."""

    @cached_property
    def untuned(self) -> Tuned:
        """The network as loaded, paired with an empty `Mode`: no speed-ups, such as bf16 or compiling.

        It has its own weights where `protected` gives it those.
        """
        return self.protected(Tuned(self.model_and_data.network, Mode()))

    def protected(self, shared: Tuned) -> Tuned:
        """A network that all defences are offered, or a deep copy if this one might write to it and affect the next."""
        adapts = self.declared.remembers or self.declared.requires("layers")
        may_write = not self._is_built_in or adapts or self._base_may_remember
        return shared.with_own_weights() if may_write else shared

    def base(self, tuned: Tuned) -> Classifier:
        """A new base model for attacks to search on: a network, run with the speed-ups (`mode`) that `tuned` names.

        `head` lets the defence reach its last linear layer, and `passes` counts its calls towards the defence's cost.
        """
        # A defence that remembers doesn't run on this one, which only stand-ins use then.
        kind = ForgetfulClassifier if self.traits.memory and self._base_may_remember else Classifier
        return self.model_and_data.as_base(tuned.network, self.passes, tuned.mode, kind)

    def untuned_base(self) -> Classifier:
        """A new base model for the defence to wrap, which computes just as the network did when it was loaded.

        It has none of the speed-ups that attacks search with, such as bf16 or compiling, as those change the rounding.
        """
        return self.model_and_data.as_base(self.untuned.network, self.passes)

    def defended(self, base: Classifier) -> nn.Module:
        """The defence around the classifier `base`, with its outputs made into the logits that attacks expect.

        If it keeps state between calls, `memory` holds snapshots of it where possible. Each call then goes to a
        throwaway copy of one (`Forgetting`), so that queries leave no trace, and `base` is unused.
        """
        if self.memory:
            return Forgetting(self.memory)
        # Any other stateful defence (`traits.memory`) gets its own weights, so that its state reaches no other copy.
        return self._with_converted_outputs(self._wrap(base, isolate=bool(self.traits.memory)))

    def as_written(self) -> nn.Module:
        """What the defence's `wrap` builds on the network as loaded, with no wrapper of ours, to hash or time."""
        # One that keeps state between calls (`traits.memory`) gets its own weights, so that no other copy is affected.
        return self._wrap(self.untuned_base(), isolate=bool(self.traits.memory))

    def isolated(self) -> nn.Module:
        """The defended model, sharing nothing with other copies, so that no state can leak between them.

        It runs on the network as loaded, with no speed-ups, and gives the logits that attacks expect.
        """
        return self._with_converted_outputs(self._wrap(self.untuned_base(), isolate=True))

    def supplied_surrogate(self, base: Classifier) -> nn.Module:
        """The differentiable stand-in that the defence's own `surrogate` method builds on `base`, for BPDA attacks."""
        surrogate = cast(WithSurrogate, self.defense).surrogate(base, self.state)
        surrogate = surrogate.to(self.model_and_data.device).eval()
        return self._with_converted_outputs(surrogate, is_surrogate=True)

    @cached_property
    def memory(self) -> Memory | None:
        """Snapshots of a defence that keeps state between calls, by which attacks can query it without changing it.

        `traits.memory` says what was found to undo a query: a copy of the module ("copied"), or building it anew
        ("rebuilt"). None is returned if it keeps no state, or if neither works.
        """
        if self.traits.memory not in ("copied", "rebuilt"):
            return None
        # `fixes` gives None only for a built-in defence. That leaves the base model alone, so its copies can share one,
        # which runs with no speed-ups. A user's defence gets a new one each time, as does any on a model with a memory.
        shared_base = self.untuned_base() if self.fixes() is None and not self._base_may_remember else None

        def build() -> nn.Module:
            """A stateful defence that has seen no image yet, from which the clean test batches can be replayed."""
            if shared_base is None:
                return self.isolated()
            return self._with_converted_outputs(self._wrap(shared_base, isolate=False))

        return Memory(
            build=build,
            images=lambda rows: self.model_and_data.test.images(rows).to(self.model_and_data.device),
            size=self.batch_size,
            seed=self.runtime.seed,
            passes=self.passes,
            can_copy=self.traits.memory == "copied",
            shared_by_copies=[] if shared_base is None else list(shared_base.modules()),
        )

    def fixes(self) -> GradAndPrecisionFixes | None:
        """What must be switched or overridden for attacks to run on a user's defence, found once by a trial call.

        It may need gradients on to take some itself, or its log(softmax) kept finite. None for a built-in defence.
        One that runs a layer in train mode by mistake is refused here, as this is its first call.
        """
        if self._is_built_in:
            return None
        # The result is kept in a list, which copies of this defended model share.
        if not self.found_fixes:
            with devices.seeded(0):
                # With a counter of its own, the trial call adds nothing to the defence's reported cost.
                uncounted = replace(self, passes=Passes()).as_written()
                may_draw = self.declared.randomized or declares_randomness(self.model_and_data.network)
                may_adapt = self.declared.remembers or bool(self.declared.predicts_in_batches_of)
                with refusing_train_mode(uncounted, "it", may_draw=may_draw, may_adapt=may_adapt):
                    fixes = fixes_for_defense(uncounted, self.model_and_data.probe_images[:1])
                self.found_fixes.append(fixes)
        return self.found_fixes[0]

    def with_logits_adapter(self, module: nn.Module) -> nn.Module:
        """A user's defended `module`, wrapped to give the float32 logits that attacks expect. A built-in's isn't.

        The wrapper applies `fixes`, such as turning gradients on for a module that takes some. A built-in has None.
        """
        fixes = self.fixes()
        return module if fixes is None else LogitsAdapter(module, fixes)

    @property
    def _is_built_in(self) -> bool:
        """Whether the defence is one of ours. A chain is only if all its parts are."""
        parts = self.defense.parts.values() if isinstance(self.defense, Chain) else [self.defense]
        return all(content.is_ours(part) for part in parts)

    @property
    def _base_may_remember(self) -> bool:
        """Whether calls change the network, so that no two modules may share it."""
        return changes_when_called(self.model_and_data.network)

    def _with_converted_outputs(self, module: nn.Module, is_surrogate: bool = False) -> nn.Module:
        """`module`, wrapped to give the float32 logits that attacks expect.

        A defence that `rejects` inputs adds a score for refusing. That is brought near the logits, as one of ±1e9 would
        swamp a loss. With `is_surrogate`, it is the defence's differentiable stand-in, which may leave that score out.
        """
        module = self.with_logits_adapter(module)
        if self.declared.rejects:
            return ScaledRefusal(module, self.model_and_data.classes, is_surrogate)
        return module

    def _wrap(self, base: Classifier, isolate: bool) -> nn.Module:
        """Builds the defended model: calls the defence's `wrap` on `base` and a copy of the fitted state, then `eval`.

        With `isolate`, the defence and `base` are copied first: a defence that adapts as it is called may keep what it
        learns in the model's weights, or on itself.
        """
        defense = self.defense
        if isolate:
            base = deep_copy(base)
            defense = copy_if_possible(defense)
        # Seeded, so that every copy is the same classifier even if `wrap` draws numbers.
        with devices.seeded(self.runtime.seed), devices.arithmetic():
            state = {name: tensor.clone() for name, tensor in self.state.items()}
            module = defense.wrap(base, state)
        if not isinstance(module, nn.Module):
            raise TypeError(f"wrap returned a {type(module).__name__}, not an nn.Module")
        return module.to(self.model_and_data.device).eval()
