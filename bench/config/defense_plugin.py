from dataclasses import dataclass, field, replace

from pydantic import JsonValue

from bench.config import baselines, registry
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
    """None for an object that was passed to `evaluate`."""
    instance: Defense
    declared: DefenseDeclaration
    params: dict[str, JsonValue]
    code: str
    identity: str
    fitted_instances: dict[str, Defense] = field(default_factory=dict)
    """By classifier, where `fit` keeps what it learns on `self`."""
    parts: tuple["DefensePlugin", ...] = ()
    """For `A+B`."""
    detector: "DefensePlugin | None" = None
    """For a control: the defence whose refusals it matches."""

    @classmethod
    def load(cls, named: Named) -> "DefensePlugin":
        if not named.parts:
            return cls.of(_build(named.source), named.label, named.source)
        parts = tuple(cls.of(_build(source), source, source) for source in named.parts)
        chain = _chain(parts, [part.instance for part in parts])
        return cls(
            named.label,
            named.source,
            chain,
            ChainDeclaration.of([part.declared for part in parts], named.label),
            {
                f"{name}.{key}": value
                for name, part in zip(chain.parts, parts, strict=True)
                for key, value in part.params.items()
            },
            key_of([part.code for part in parts]),
            key_of(Chain.version, [part.identity for part in parts]),
            parts=parts,
        )

    @classmethod
    def of(cls, instance: Defense, label: str, source: str | None = None) -> "DefensePlugin":
        declared = DefenseDeclaration.read(instance, label)
        params = registry.parameters_of(instance)
        return cls(label, source, instance, declared, params, content.of_code(instance), content.of_object(instance))

    def control(self, named: Named) -> "DefensePlugin":
        """`confidence`, with this detector's refusals in place of a `rate` and a training split."""
        plain = DefensePlugin.of(Confidence(), named.label, baselines.CONTROL)
        declared = plain.declared.model_copy(update={"needs": frozenset({"threat"}) & (self.declared.needs or set())})
        return replace(
            plain, declared=declared, params={}, identity=key_of(plain.identity, self.identity), detector=self
        )

    @property
    def built_in(self) -> bool:
        return all(content.is_ours(part.instance) for part in self.parts or [self])

    def unfitted(self) -> Defense:
        """An instance for one fit, so that what it learns about one model can't reach the next."""
        if self.parts:
            return _chain(self.parts, [part.unfitted() for part in self.parts])
        return self.instance if self.source is None else _build(self.source)


def _chain(parts: tuple[DefensePlugin, ...], instances: list[Defense]) -> Chain:
    """A part goes by its name without a folder, and by its place too where two share a name."""
    names = [registry.split(part.label)[0].rpartition(":")[2] for part in parts]
    unique = [f"{name}#{place}" if names.count(name) > 1 else name for place, name in enumerate(names, 1)]
    return Chain(dict(zip(unique, instances, strict=True)))


def _build(source: str) -> Defense:
    # Seeded apart, so that random weights come out the same whether or not the file has already been run.
    with devices.seeded(0):
        registry.DEFENSES.load_class(registry.split(source)[0])
    with devices.seeded(0):
        defense: Defense = registry.DEFENSES.build(source)
    return defense
