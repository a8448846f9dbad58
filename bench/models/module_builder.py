"""Calls a fitted defence's `wrap`, and puts around the result what the harness needs to rely on it."""

import copy
from dataclasses import dataclass, replace
from functools import cached_property
from typing import cast

from torch import nn

from bench.config.declarations import DefenseDeclaration
from bench.config.hashing import content
from bench.machine import devices
from bench.models.boundary import Boundary, Remedies, ScaledRefusal, remedies_for_defense
from bench.models.classifier import Classifier, Mode, Passes
from bench.models.copies import copy_if_possible
from bench.models.memory import Forgetting, Memory
from bench.models.model_and_data import ModelAndData
from bench.models.runtime import Runtime
from bench.models.tuning import Tuned
from bench.store.notes import Traits
from defenses.base import Defense, State, WithSurrogate
from defenses.chain import Chain


@dataclass
class ModuleBuilder:
    """Builds the `nn.Module`s of one `DefendedModel`, whose fields these are.

    From the inside out, a module is: the network; `Classifier`, the base model that the defence is given; what `wrap`
    returns; a `Boundary`, if the defence is a user's; and a `ScaledRefusal`, if it is a detector.
    """

    runtime: Runtime
    model_and_data: ModelAndData
    defense: Defense
    state: State
    declared: DefenseDeclaration
    traits: Traits
    passes: Passes
    batch_size: int
    found_remedies: list[Remedies]
    """Empty until `remedies` has tried the defence out. A list, so that copies of a defended model share the result."""

    @cached_property
    def untuned(self) -> Tuned:
        """The network as it was loaded, with weights of its own, so that a careless defence can't affect the next."""
        return Tuned(copy.deepcopy(self.model_and_data.network), Mode())

    def base(self, tuned: Tuned) -> Classifier:
        """A new base model for the defence to wrap, on the weights of `tuned`. It counts in `passes`."""
        return Classifier(tuned.network, self.model_and_data.head, self.passes, tuned.mode)

    def untuned_base(self) -> Classifier:
        """A new base model for the defence to wrap, on the network as it was loaded."""
        return self.base(self.untuned)

    def defended(self, base: Classifier) -> nn.Module:
        """The defence around `base`, ready to call. One with a `memory` answers from that, on the memory's own base."""
        if self.memory:
            return Forgetting(self.memory)
        return self._with_checked_outputs(self._wrap(base, isolate=bool(self.traits.memory)))

    def as_written(self) -> nn.Module:
        """What the defence's `wrap` builds on the untuned network, with nothing of ours around it."""
        return self._wrap(self.untuned_base(), isolate=bool(self.traits.memory))

    def isolated(self) -> nn.Module:
        """The defence around the untuned network, ready to call, and sharing no state with any other module."""
        return self._with_checked_outputs(self._wrap(self.untuned_base(), isolate=True))

    def supplied_surrogate(self, base: Classifier) -> nn.Module:
        """The differentiable surrogate that the defence's own `surrogate` method builds on `base`, ready to call."""
        surrogate = cast(WithSurrogate, self.defense).surrogate(base, self.state)
        surrogate = surrogate.to(self.model_and_data.device).eval()
        return self._with_checked_outputs(surrogate, is_surrogate=True)

    @cached_property
    def memory(self) -> Memory | None:
        """The state of a defence that remembers. None for any other, and where queries can't be kept out of it."""
        if self.traits.memory not in ("copied", "rebuilt"):
            return None
        # A built-in defence leaves the base model alone, so its copies can share one.
        shared_base = self.untuned_base() if self.remedies() is None else None

        def build() -> nn.Module:
            if shared_base is None:
                return self.isolated()
            return self._with_checked_outputs(self._wrap(shared_base, isolate=False))

        return Memory(
            build=build,
            images=lambda rows: self.model_and_data.test.images(rows).to(self.model_and_data.device),
            size=self.batch_size,
            seed=self.runtime.seed,
            passes=self.passes,
            can_copy=self.traits.memory == "copied",
            shared_by_copies=[] if shared_base is None else list(shared_base.modules()),
        )

    def remedies(self) -> Remedies | None:
        """What a user's defence needs while it runs, found once by calling it. None for a built-in defence."""
        parts = self.defense.parts.values() if isinstance(self.defense, Chain) else [self.defense]
        if all(content.is_ours(part) for part in parts):
            return None
        if not self.found_remedies:
            with devices.seeded(0):
                uncounted = replace(self, passes=Passes()).as_written()
                self.found_remedies.append(remedies_for_defense(uncounted, self.model_and_data.probe_images[:1]))
        return self.found_remedies[0]

    def with_boundary(self, module: nn.Module) -> nn.Module:
        """`module` inside a `Boundary`, which makes it give float32 logits. A built-in defence needs none."""
        remedies = self.remedies()
        return module if remedies is None else Boundary(module, remedies)

    def _with_checked_outputs(self, module: nn.Module, is_surrogate: bool = False) -> nn.Module:
        """`module`, made to give float32 logits and, if it is a detector, a refusal on the scale of those logits."""
        module = self.with_boundary(module)
        if self.declared.rejects:
            return ScaledRefusal(module, self.model_and_data.classes, is_surrogate)
        return module

    def _wrap(self, base: Classifier, isolate: bool) -> nn.Module:
        """Calls the defence's `wrap` on `base` with a copy of the fitted state, and returns the module in eval mode.

        With `isolate`, the defence and `base` are copied first: a defence that remembers may keep what it learns in
        the model's weights, or on itself.
        """
        defense = self.defense
        if isolate:
            base = copy.deepcopy(base)
            defense = copy_if_possible(defense)
        # Seeded, so that every copy is the same classifier even if `wrap` draws numbers.
        with devices.seeded(self.runtime.seed), devices.arithmetic():
            state = {name: tensor.clone() for name, tensor in self.state.items()}
            module = defense.wrap(base, state)
        if not isinstance(module, nn.Module):
            raise TypeError(f"wrap returned a {type(module).__name__}, not an nn.Module")
        return module.to(self.model_and_data.device).eval()
