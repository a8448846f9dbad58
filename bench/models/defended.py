"""A model under a fitted defence, in the forms that the judge, the clock and the attacks each need."""

import copy
from collections.abc import Hashable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, cast

import torch
from torch import Tensor, nn

from attacks import adapters
from attacks.fast import EOT_DRAWS
from attacks.target import FLOAT32_TOLERANCE, Logits, Target
from attacks.threats.criterion import ACCEPTED_MISTAKE, MISCLASSIFICATION, Misclassification
from attacks.watched import Watched
from bench.config.declarations import DefenseDeclaration
from bench.config.hashing import content
from bench.machine import devices
from bench.models import trials, tuning
from bench.models.boundary import Boundary, Refusing, Remedies, remedies_for_defense
from bench.models.classifier import Classifier, Mode, Passes
from bench.models.memory import Forgetting, Memory, copy_if_possible
from bench.models.model_and_data import ModelAndData
from bench.models.runtime import Runtime
from bench.store.notes import Traits
from defenses.base import Defense, State, WithCertificate, WithSurrogate
from defenses.chain import Chain
from reports.rows import DRAWS

# How clear a mistake must be, as a share of the logits' range, to hold when the judge computes it again.
TOLERANCE = {"float32": FLOAT32_TOLERANCE, "tf32": 2e-3, "bf16": 2e-2}
RANDOM_TOLERANCE = 0.1
# For a defence that remembers and names no batch. It is fixed, so that the figures are the same on any machine.
STREAM_BATCH = 50
FEWEST_IN_QUERY = 32


@dataclass
class DefendedModel:
    runtime: Runtime
    model_and_data: ModelAndData
    defense: Defense
    state: State
    declared: DefenseDeclaration = field(default_factory=DefenseDeclaration)
    traits: Traits = field(default_factory=Traits)
    base_traits: Traits = field(default_factory=Traits)
    passes: Passes = field(default_factory=Passes)
    tf32_convolutions: bool = False
    """Whether attacks will search with them."""
    learned: dict[Hashable, Any] = field(default_factory=dict)
    """What the audit has found out about it, for its later rounds."""
    _found_remedies: list[Remedies] = field(default_factory=list)
    """Filled at first use. A list, so that copies share it."""

    @property
    def batch_size(self) -> int:
        if self.declared.predicts_in_batches_of:
            return self.declared.predicts_in_batches_of
        limit = self.traits.effort.cpu_batch_size
        if limit and self.model_and_data.device.type == "cpu":
            return self.runtime.batch_size or limit
        if self.traits.memory and not limit:
            return self.runtime.batch_size or STREAM_BATCH
        return self.model_and_data.batch_size(self.runtime)

    @property
    def is_judged_in_place(self) -> bool:
        """Whether an image's output depends on its place in a batch."""
        return self._varies_with_batch or bool(self.traits.memory)

    @property
    def _varies_with_batch(self) -> bool:
        return self.traits.randomized or self.traits.batch_dependent or bool(self.declared.predicts_in_batches_of)

    @property
    def criterion(self) -> Misclassification:
        return ACCEPTED_MISTAKE if self.declared.rejects else MISCLASSIFICATION

    @cached_property
    def memory(self) -> Memory | None:
        """None where the defence has none, or where queries can't be kept from it."""
        if self.traits.memory not in ("copied", "rebuilt"):
            return None
        # A built-in defence leaves the model alone, so its copies can share that.
        base = None if self._remedies else self._classifier(self._original)
        return Memory(
            build=lambda: self._guarded(self._build(base, isolated=False)) if base else self.untaught(),
            images=lambda rows: self.model_and_data.batch(rows)[0],
            size=self.batch_size,
            seed=self.runtime.seed,
            passes=self.passes,
            can_copy=self.traits.memory == "copied",
            unchanging=[base, *base.modules()] if base else [],
        )

    def untaught(self) -> nn.Module:
        """It has seen nothing, and shares neither weights nor attributes with any other."""
        return self._guarded(self._build(self._classifier(self._original), isolated=True))

    @property
    def draws(self) -> int:
        return (self.runtime.tries or DRAWS) if self.traits.randomized else 1

    def anew(self, passes: Passes | None = None) -> "DefendedModel":
        """The same classifier with its own copy of the network, and its own count of passes."""
        return replace(self, passes=passes or Passes())

    @cached_property
    def with_tf32_convolutions(self) -> "DefendedModel":
        return replace(self, tf32_convolutions=True)

    def module(self) -> nn.Module:
        """Untuned, as a user would deploy it."""
        return self._wrap(self._classifier(self._original))

    def as_written(self) -> nn.Module:
        """What `wrap` builds, with nothing of ours around it, and never yet called."""
        return self._build(self._classifier(self._original), isolated=bool(self.traits.memory))

    def timed(self) -> nn.Module:
        """Without our boundary's microseconds, unless it can't run without."""
        return self._bounded(self.as_written()) if self._remedies and self._remedies.grad_mode else self.as_written()

    def deployed(self) -> Target:
        return Target([self.module() for _ in range(self._threads)], self.batch_size, criterion=self.criterion)

    def watched(self) -> Watched:
        base = self._classifier(self._search)
        defended: Logits = self._wrap(base)
        # Its own copy, beyond the reach of any hook that the defence has put on the other.
        inner = self._classifier(self._search)
        return Watched(
            defended=adapters.LogProbabilities(defended) if self.traits.gives_probabilities else defended,
            base=adapters.LogProbabilities(inner) if self.base_traits.gives_probabilities else inner,
            features=None if self.model_and_data.head.path is None else inner.features,
            recording=self.passes.recording,
            intercepting=self.passes.intercepting,
            seeded=devices.seeded,
            example=self.model_and_data.probe[0],
            randomized=self.traits.randomized,
            surrogate=self._surrogate(self._classifier(self._search)) if self.declared.surrogate else None,
            criterion=self.criterion,
            sample=self.model_and_data.probe[: self.traits.effort.preflight_images],
            learned={} if self.traits.memory else self.learned.setdefault(self.tf32_convolutions, {}),
        )

    def surrogate(self) -> nn.Module:
        """The stand-in that the defence supplies."""
        return self._surrogate(self._classifier(self._original))

    def certify(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """The defence's own claims: a class for each image, and the radius within which it gives no other."""
        state = {name: tensor.clone() for name, tensor in self.state.items()}
        claims = cast(WithCertificate, self.defense).certify(self._classifier(self._original), state, images.clone())
        classes, radii = (torch.as_tensor(each).detach() for each in claims)
        if classes.shape != radii.shape or classes.shape != images.shape[:1]:
            raise TypeError("certify must return two tensors with one number for each image: classes and radii")
        return classes, radii

    def target(self, gradients: str | None) -> Target:
        """`gradients` is the attack's request; None gives the defended model as it is."""
        adaptive = gradients in ("averaged", "surrogate")
        precision = "tf32" if self.tf32_convolutions else self.runtime.precision
        tolerance = RANDOM_TOLERANCE if self._varies_with_batch else TOLERANCE[precision]
        return Target(
            [self._attacked(gradients, self._search) for _ in range(self._threads)],
            self.batch_size,
            draws=EOT_DRAWS if adaptive and self.traits.randomized else 1,
            tolerance=tolerance,
            whole=self.declared.predicts_in_batches_of is not None,
            effort=self.traits.effort,
            criterion=self.criterion,
            misleading=self.traits.hides_gradients or self.declared.rejects,
            rough=self._direct(self._rough, self._threads) if gradients == "direct" and self._rough else None,
        )

    def _direct(self, form: tuning.Tuned, threads: int = 1) -> Target:
        return Target([self._attacked("direct", form) for _ in range(threads)], self.batch_size)

    @cached_property
    def _rough(self) -> tuning.Tuned | None:
        """The network in bf16, if the defence on top of it behaves as it does in float32."""
        is_plain = self.traits.effort.runs_trials and not (self.traits.hides_gradients or self.is_judged_in_place)
        if not self.runtime.mixed or not is_plain or self.declared.requires("layers") or self.declared.rejects:
            return None
        model_and_data = self.model_and_data
        if (form := model_and_data.in_bf16(self.runtime, self.tf32_convolutions)) is None:
            return None
        form = copy.deepcopy(form[0]), form[1]
        with devices.seeded(0), devices.arithmetic():
            agrees = trials.agrees(
                self._direct, form, self._search, model_and_data.probe[:8], model_and_data.probe_labels[:8]
            )
        return form if agrees else None

    @property
    def _threads(self) -> int:
        # Threads would draw from the global generator in no fixed order, and compile the model once each.
        return 1 if self.traits.randomized or self.runtime.compile or self.traits.memory else self.runtime.threads

    @cached_property
    def _original(self) -> tuning.Tuned:
        """Its own weights, so that a careless defence can't affect the next."""
        return copy.deepcopy(self.model_and_data.network), Mode()

    @cached_property
    def _search(self) -> tuning.Tuned:
        if self.declared.requires("layers") or self.traits.memory:  # tuning folds some away
            return self._original[0], Mode(bf16=self.runtime.precision == "bf16")
        network, mode = self.model_and_data.fastest(
            self.runtime, self.runtime.precision == "tf32" or self.tf32_convolutions
        )
        network = copy.deepcopy(network)
        if self._behaves_alike((network, replace(mode, bf16=False, compile=False))):
            return network, mode
        return self._original[0], Mode(bf16=mode.bf16)

    @torch.no_grad()
    def _behaves_alike(self, tuned: tuning.Tuned) -> bool:
        """A defence may reach into layers that tuning removed."""
        images = self.model_and_data.probe[: self.traits.effort.probe_images]
        outputs = []
        try:
            for network in (tuned, self._original):
                with devices.seeded(0):
                    outputs.append(self._wrap(self._classifier(network))(images.clone()))
        except Exception:
            return False
        # Not all: a defence that takes signs of gradients turns rounding into a jump.
        return bool(tuning.agreement(outputs[0], outputs[1], 1e-3).float().mean() >= 0.75)

    def _classifier(self, tuned: tuning.Tuned) -> Classifier:
        return Classifier(tuned[0], self.model_and_data.head, self.passes, tuned[1])

    @property
    def _remedies(self) -> Remedies | None:
        """None for a built-in defence, which needs no boundary."""
        parts = self.defense.parts.values() if isinstance(self.defense, Chain) else [self.defense]
        if all(map(content.is_ours, parts)):
            return None
        if not self._found_remedies:
            with devices.seeded(0):
                self._found_remedies.append(
                    remedies_for_defense(self.anew().as_written(), self.model_and_data.probe[:1])
                )
        return self._found_remedies[0]

    def _bounded(self, module: nn.Module) -> nn.Module:
        return Boundary(module, self._remedies) if self._remedies else module

    def _guarded(self, module: nn.Module, is_stand_in: bool = False) -> nn.Module:
        module = self._bounded(module)
        return Refusing(module, self.model_and_data.classes, is_stand_in) if self.declared.rejects else module

    def _wrap(self, base: Classifier) -> nn.Module:
        if self.memory:
            return Forgetting(self.memory)
        return self._guarded(self._build(base, isolated=bool(self.traits.memory)))

    def _build(self, base: Classifier, isolated: bool) -> nn.Module:
        defense = self.defense
        if isolated:  # it may keep what it learns in the model's weights, or on itself
            base = copy.deepcopy(base)
            defense = copy_if_possible(defense)
        # Seeded, so that every copy is the same classifier even if `wrap` draws numbers.
        with devices.seeded(self.runtime.seed), devices.arithmetic():
            module = defense.wrap(base, {name: tensor.clone() for name, tensor in self.state.items()})
        if not isinstance(module, nn.Module):
            raise TypeError(f"wrap returned a {type(module).__name__}, not an nn.Module")
        return module.to(self.model_and_data.device).eval()

    def _surrogate(self, base: Classifier) -> nn.Module:
        supplied: nn.Module = cast(WithSurrogate, self.defense).surrogate(base, self.state)
        return self._guarded(supplied.to(self.model_and_data.device).eval(), is_stand_in=True)

    def _attacked(self, gradients: str | None, form: tuning.Tuned) -> Logits:
        base = self._classifier(form)
        memory = self.memory if self.traits.batch_dependent else None
        model: Logits = Forgetting(memory, FEWEST_IN_QUERY) if memory else self._wrap(base)
        if gradients is not None and self.traits.gives_probabilities:
            model = adapters.LogProbabilities(model)
        if gradients == "surrogate" or (gradients == "averaged" and self.traits.lacks_gradients):
            return adapters.Surrogate(model, self._stand_in(base))
        return model if self.traits.differentiable else adapters.WithoutGradient(model)

    def _stand_in(self, base: Classifier) -> Logits:
        if self.declared.surrogate:
            return self._surrogate(base)
        stand_in: Logits = adapters.IdentityBackward(base)
        if not self.base_traits.differentiable:
            return adapters.WithoutGradient(stand_in)
        return adapters.LogProbabilities(stand_in) if self.base_traits.gives_probabilities else stand_in
