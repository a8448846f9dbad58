from dataclasses import dataclass

from attacks.base import Attack
from bench.experiment import registry
from bench.experiment.config import Named
from bench.experiment.declarations import AttackDeclaration
from bench.experiment.identity import content
from bench.experiment.identity.keys import key_of
from bench.machine import devices


@dataclass(frozen=True)
class Stage:
    """One step of an attack, which runs on the images that the steps before it left standing."""

    source: str
    name: str
    declared: AttackDeclaration
    code: str
    identity: str

    def build(self) -> Attack:
        """A new instance each time, so that nothing carries over between blocks."""
        return stages_of(self.source)[self.name]


@dataclass(frozen=True)
class AttackPlugin:
    """An attack, with what its stages declared and their hashes as they were before anything ran."""

    label: str
    stages: tuple[Stage, ...]
    escalation: tuple[Stage, ...] = ()
    """The stages of the attack that it `escalates_to`."""

    @classmethod
    def load(cls, named: Named) -> "AttackPlugin":
        stages = _read_stages(named.source)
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
        attack = registry.ATTACKS.build(source)
        stages: dict[str, Attack] = attack.stages() if hasattr(attack, "stages") else {name.rpartition(":")[2]: attack}
    return stages


def _read_stages(source: str) -> tuple[Stage, ...]:
    # No probe watches an attack, so the environment variables that it names count too.
    return tuple(
        Stage(
            source,
            name,
            AttackDeclaration.read(attack, source),
            content.of_code(attack),
            content.of_object(attack, environment=True),
        )
        for name, attack in stages_of(source).items()
    )
