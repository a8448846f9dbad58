import copy
from dataclasses import dataclass, field

from attacks.base import Attack
from bench.config import registry
from bench.config.declarations import AttackDeclaration
from bench.config.experiment import Named
from bench.config.hashing import content
from bench.config.hashing.keys import key_of
from bench.machine import devices


@dataclass(frozen=True)
class Stage:
    """One step of an attack, which runs on the images that the steps before it left standing."""

    source: str
    name: str
    declared: AttackDeclaration
    code: str
    identity: str
    instance: Attack | None = field(default=None, compare=False)
    """For an object that was passed to `evaluate`."""

    def build(self) -> Attack:
        """A new instance each time, so that nothing carries over between blocks."""
        return stages_of(self.source)[self.name] if self.instance is None else copy.deepcopy(self.instance)


@dataclass(frozen=True)
class AttackPlugin:
    """An attack, with what its stages declared and their hashes as they were before anything ran."""

    label: str
    stages: tuple[Stage, ...]
    escalation: tuple[Stage, ...] = ()
    """The stages of the attack that it `escalates_to`."""

    @classmethod
    def load(cls, named: Named, instance: Attack | None = None) -> "AttackPlugin":
        stages = _read_stages(named.source, instance)
        follower = stages[0].declared.escalates_to
        return cls(named.label, stages, _read_stages(follower) if follower else ())

    @property
    def identity(self) -> str:
        return key_of([stage.identity for stage in self.stages])


def stages_of(source: str) -> dict[str, Attack]:
    name = registry.split(source)[0]
    # Seeded apart, so that random values come out the same whether or not the file has already been run.
    with devices.seeded(0):
        registry.ATTACKS.load_class(name)
    with devices.seeded(0):
        return _stages(registry.ATTACKS.build(source), name)


def _stages(attack: Attack, name: str) -> dict[str, Attack]:
    return attack.stages() if hasattr(attack, "stages") else {name.rpartition(":")[2]: attack}


def _read_stages(source: str, instance: Attack | None = None) -> tuple[Stage, ...]:
    stages = stages_of(source) if instance is None else _stages(instance, source)
    # No probe watches an attack, so the environment variables that it names count too.
    return tuple(
        Stage(
            source,
            name,
            AttackDeclaration.read(attack, source),
            content.of_code(attack),
            content.of_object(attack, environment=True),
            None if instance is None else attack,
        )
        for name, attack in stages.items()
    )
