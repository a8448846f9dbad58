"""What a defence or an attack may say about itself in attributes. They are read once, here, with their defaults."""

from typing import Annotated, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, NonNegativeFloat, PositiveInt, ValidationError

from bench.errors import InputError
from reports.constants import Approach

Need = Literal["head", "train", "threat", "layers"]
"""What a defence may ask for: the last linear layer, the training split, the threat model, or untuned layers."""
Weakness = Literal[
    "doubtful-gradients", "randomness", "missing-gradients", "baseline-without-gradients", "refusals", "resubmission"
]
"""Reasons why the named attacks may not be enough for a row, in the order in which the attacks added for them run."""
Gradients = Literal["direct", "averaged", "surrogate"]
"""The gradients that an attack may ask for: the defended model's own, their mean over draws, or a surrogate's."""

_FalseIsNone = BeforeValidator(lambda value: None if value is False else value)
_OneOrMany = BeforeValidator(lambda value: [value] if isinstance(value, str) else value)
_HasMethod = Annotated[bool, BeforeValidator(callable)]
"""Whether the plugin has a method with this field's name."""


class _Declaration(BaseModel):
    """Some optional attributes of a plugin, checked and with their defaults filled in."""

    model_config = ConfigDict(frozen=True)

    @classmethod
    def read(cls, plugin: object, name: str) -> Self:
        """Collects the optional attributes by which a defence or attack describes itself, such as `randomized = True`.

        Each field is read from `plugin`'s attribute of that name, or gets its default. A bad value raises an InputError
        that calls the plugin `name`.
        """
        declared = {field: getattr(plugin, field) for field in cls.model_fields if hasattr(plugin, field)}
        try:
            return cls.model_validate(declared)
        except ValidationError as error:
            problem = error.errors()[0]
            field = str(problem["loc"][0])
            raise InputError(f"{name} declares {field} = {declared[field]!r:.80}: {problem['msg']}.") from None


class DefenseDeclaration(_Declaration):
    """What a defence says about itself, and which optional methods it has."""

    needs: Annotated[frozenset[Need] | None, _OneOrMany] = None
    """None where it declares nothing. It may then read the training split, but isn't refused for lack of one."""
    randomized: bool = False
    keep_fit: bool = False
    """Whether a stored fit may be used without fitting again to see if it still comes out the same."""
    surrogate: _HasMethod = False
    unsuited: _HasMethod = False
    certify: _HasMethod = False
    certified_norm: Literal["Linf", "L2", "L1"] = "L2"
    certificate_alpha: float = Field(default=0, ge=0, lt=0.5)
    """The chance that one of its certificates is wrong."""
    predicts_in_batches_of: PositiveInt | None = None
    """For a defence whose unit is a batch. Each image is then judged among the same neighbours."""
    rejects: bool = False
    """Whether it has a column more than the model, which refuses an input where it is the largest."""
    remembers: bool = False
    """Whether its answers depend on earlier calls."""
    source_model: str | None = None
    """A second model that it loads with `model.source`."""

    def requires(self, need: Need) -> bool:
        """Whether the defence says that it can't run without an input, such as "train" for the training split.

        If a model lacks that input, this is found before any long work.
        """
        return self.needs is not None and need in self.needs

    def may_use(self, need: Need) -> bool:
        """Whether the defence is allowed an input, the training split or the threat model, when it is fitted.

        It gets those that it lists in `needs`. One without that attribute gets the training split alone.
        """
        if self.needs is None:
            return need == "train"
        return need in self.needs


class ChainDeclaration(DefenseDeclaration):
    """The declaration of a chain of defences, `A+B`, which follows from those of its parts."""

    parts: tuple[DefenseDeclaration, ...]

    @classmethod
    def of(cls, parts: list[DefenseDeclaration], name: str) -> Self:
        """Combines what each defence in the chain `name`, such as `jpeg+rfi`, says of itself, so that they run as one.

        Raises InputError if the `parts` ask for different batch sizes.
        """
        batch_sizes = {part.predicts_in_batches_of for part in parts} - {None}
        if len(batch_sizes) > 1:
            raise InputError(f"The parts of {name} predict in batches of different sizes. Give them the same.")
        # Not validated again: the parts were, and the validators of `surrogate` and the like expect methods.
        return cls.model_construct(
            parts=tuple(parts),
            needs=frozenset(need for part in parts for need in part.needs or ()),
            randomized=any(part.randomized for part in parts),
            rejects=any(part.rejects for part in parts),
            remembers=any(part.remembers for part in parts),
            # A cached fit is used without fitting again only if every part allows that.
            keep_fit=all(part.keep_fit for part in parts),
            surrogate=any(part.surrogate for part in parts),
            predicts_in_batches_of=batch_sizes.pop() if batch_sizes else None,
        )

    def may_use(self, need: Need) -> bool:
        """Whether any defence in the chain is allowed an input, such as the training split, when it is fitted."""
        return any(part.may_use(need) for part in self.parts)


class AttackDeclaration(_Declaration):
    """What an attack says about itself: how it works, what it costs, and what it must be given."""

    relies_on: Approach | None = None
    """What it works from, where that doesn't follow from `gradients`."""
    cost: tuple[NonNegativeFloat, NonNegativeFloat] = (1, 0)
    """Forward and backward passes for a robust image."""
    noisy_cost: tuple[NonNegativeFloat, NonNegativeFloat] | None = None
    """The same on a random defence, where that differs."""
    calls_per_block: NonNegativeFloat | None = None
    """Calls to the model. Default: one for each pass of `cost`."""
    fewest_images: NonNegativeFloat = 0
    """A block with fewer robust images costs as much as one with this many."""
    gradients: Annotated[Gradients | None, _FalseIsNone] = None
    """Whose gradients its `model` gives. Any of these also turns probabilities into logits."""
    uses_hints: Annotated[Literal["always", "defended"] | None, _FalseIsNone] = None
    """On which rows it gets the undefended model's transfer examples, as `context.hints`."""
    min_classes: int = 2
    """With fewer it departs from its published form, and the row is flagged."""
    watches_base: bool = False
    """Whether it gets `context.watched`."""
    source_model: str | None = None
    """A model, named as in --models, that it gets as `context.source`."""
    title: Annotated[str, BeforeValidator(str)] = ""
    """How the audit's account names it."""
    added_for: Weakness | None = None
    """A built-in attack joins every row that has this weakness."""
    stops_after_trial: bool = False
    """Whether it may stop after a few images, on a defence that only seems to hide the undefended model."""
    shares_transfer_search: bool = False
    """Whether, on the undefended model, the first transfer example is all that it would find."""
    escalates_to: str | None = None
    """The attack that follows it where gradients can't be trusted. One that escalates tries hard enough that, in a
    list of eps, it can skip the images that were broken at a smaller one."""

    @property
    def approach(self) -> Approach | None:
        """What guides the attack, such as plain gradients, or ones adapted to the defence by EOT or BPDA.

        It is the attack's `relies_on`, or else follows from the gradients that it asks for. Reports compare attacks by
        it, to spot gradient masking.
        """
        if self.relies_on is None and self.gradients is not None:
            return "gradients" if self.gradients == "direct" else "adapted-gradients"
        return self.relies_on
