from dataclasses import dataclass, field

from pydantic import JsonValue

from bench.experiment import registry
from bench.experiment.config import Named
from bench.experiment.declarations import DefenseDeclaration
from bench.experiment.identity import content
from bench.machine import devices
from defenses.base import Defense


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

    @classmethod
    def load(cls, named: Named) -> "DefensePlugin":
        return cls.of(_build(named.source), named.label, named.source)

    @classmethod
    def of(cls, instance: Defense, label: str, source: str | None = None) -> "DefensePlugin":
        declared, params = DefenseDeclaration.read(instance, label), registry.parameters_of(instance)
        return cls(label, source, instance, declared, params, content.of_code(instance), content.of_object(instance))

    @property
    def built_in(self) -> bool:
        return content.is_ours(self.instance)

    def unfitted(self) -> Defense:
        """An instance for one fit, so that what it learns about one model can't reach the next."""
        return self.instance if self.source is None else _build(self.source)


def _build(source: str) -> Defense:
    # Seeded apart, so that random weights come out the same whether or not the file has already been run.
    with devices.seeded(0):
        registry.DEFENSES.load_class(registry.split(source)[0])
    with devices.seeded(0):
        defense: Defense = registry.DEFENSES.build(source)
    return defense
