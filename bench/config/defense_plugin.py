"""Loads a defence, and notes what it declares and hashes to before anything runs."""

from dataclasses import dataclass, field, replace

from pydantic import JsonValue

from bench.config import baselines, parameters, registry
from bench.config.declarations import ChainDeclaration, DefenseDeclaration
from bench.config.experiment import Named
from bench.config.hashing import content
from bench.config.hashing.keys import key_of
from bench.machine import devices
from defenses.base import Defense
from defenses.chain import Chain
from defenses.confidence import Confidence


@dataclass(frozen=True)
class DefensePlugin:
    """A defence, with what it declared and its hashes as they were before anything ran."""

    label: str
    source: str | None
    """As the registry loads it. None for an object that was passed to `evaluate`."""
    instance: Defense
    declared: DefenseDeclaration
    params: dict[str, JsonValue]
    """Its constructor's arguments, for reports."""
    code: str
    """A hash of the user's source files behind it."""
    identity: str
    """A hash of all that it holds, which goes into its results' cache keys."""
    fitted_instances: dict[str, Defense] = field(default_factory=dict)
    """By classifier, where `fit` keeps what it learns on `self`."""
    parts: tuple["DefensePlugin", ...] = ()
    """For a chain, `A+B`."""
    detector: "DefensePlugin | None" = None
    """For a control: the defence whose refusals it matches."""

    @classmethod
    def load(cls, named: Named) -> "DefensePlugin":
        """Builds the defence or the chain (`jpeg+rfi`) that an experiment names, and notes its attributes and hashes.

        A chain's hashes are made from its parts', so that a change to any part keeps cached results from being reused.
        """
        if not named.parts:
            return cls.of(_build(named.source), named.label, named.source)
        parts = tuple(cls.of(_build(source), label=source, source=source) for source in named.parts)
        chain = _chain(parts, [part.instance for part in parts])
        # Reports list the parts' parameters, each as in `rfi.k`.
        params: dict[str, JsonValue] = {}
        for part_name, part in zip(chain.parts, parts, strict=True):
            params |= {f"{part_name}.{key}": value for key, value in part.params.items()}
        return cls(
            label=named.label,
            source=named.source,
            instance=chain,
            declared=ChainDeclaration.of([part.declared for part in parts], named.label),
            params=params,
            code=key_of([part.code for part in parts]),
            identity=key_of(Chain.version, [part.identity for part in parts]),
            parts=parts,
        )

    @classmethod
    def of(cls, instance: Defense, label: str, source: str | None = None) -> "DefensePlugin":
        """Notes a built defence's attributes, parameters and hashes, before fitting or running can change them.

        `source` is the text that it can be built from again, such as `rfi@k=20`. An object that a user passed has none.
        """
        return cls(
            label=label,
            source=source,
            instance=instance,
            declared=DefenseDeclaration.read(instance, label),
            params=parameters.held_by(instance),
            code=content.of_code(instance),  # shows an edit to the user's source files
            identity=content.of_object(instance),  # covers all that it holds, for cache keys
        )

    def control(self, named: Named) -> "DefensePlugin":
        """The defence that this detector is compared with: a confidence threshold that refuses as many clean images.

        It gets the label of `named`. Its threshold is set later from the detector's refusals, so it has no parameters
        and needs no training split, and its hash includes the detector's. It depends on the threat model only if the
        detector does.
        """
        # `CONTROL` is the name under which that built-in defence is registered.
        confidence = DefensePlugin.of(Confidence(), named.label, baselines.CONTROL)
        needs = frozenset({"threat"} if self.declared.requires("threat") else ())
        return replace(
            confidence,
            declared=confidence.declared.model_copy(update={"needs": needs}),
            params={},
            identity=key_of(confidence.identity, self.identity),
            detector=self,
        )

    @property
    def built_in(self) -> bool:
        """Whether the defence, or every part of a chain, is this project's own, and not a user's.

        Only a user's is checked for changes by hashing what it builds, as ours has a version number.
        """
        if self.parts:
            return all(part.built_in for part in self.parts)
        return content.is_ours(self.instance)

    @property
    def source_models(self) -> list[str]:
        """The names of the second models that the defence, or the parts of a chain, load."""
        return [part.declared.source_model for part in self.parts or [self] if part.declared.source_model]

    def unfitted(self) -> Defense:
        """A new instance of the defence for one fit, so that what it learns about one model can't reach the next.

        An object that was passed to `evaluate` can't be built again, and is returned itself.
        """
        if self.parts:
            return _chain(self.parts, [part.unfitted() for part in self.parts])
        return self.instance if self.source is None else _build(self.source)


def _chain(parts: tuple[DefensePlugin, ...], instances: list[Defense]) -> Chain:
    """Joins `instances`, one for each of the `parts`, into a single defence, as `jpeg+rfi` asks for.

    The chain tells its parts apart by name. Each goes by its class's name, with `#place` where two share one.
    """
    names = [registry.without_module(registry.split(part.label).name) for part in parts]
    unique_names = [f"{name}#{place}" if names.count(name) > 1 else name for place, name in enumerate(names, 1)]
    return Chain(dict(zip(unique_names, instances, strict=True)))


def _build(source: str) -> Defense:
    """Builds the defence that `source` names under a fixed seed, so that every process gets the same one."""
    # A file runs only at its first import, and may draw random numbers then. So the constructor is seeded anew.
    with devices.seeded(0):
        registry.DEFENSES.load_class(registry.split(source).name)
    with devices.seeded(0):
        defense: Defense = registry.DEFENSES.build(source)
    return defense
