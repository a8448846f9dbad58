from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property

from attacks.base import Attack
from bench.config import baselines, registry
from bench.config.attack_plugin import AttackPlugin, Stage
from bench.config.declarations import Weakness
from bench.config.defense_plugin import DefensePlugin
from bench.config.experiment import Experiment, Named
from bench.machine import devices
from defenses.base import Defense
from defenses.confidence import Confidence


class Plugins:
    """An experiment's defences and attacks, each loaded once."""

    def __init__(
        self,
        experiment: Experiment,
        objects: Mapping[str, Defense] | None = None,
        attack_objects: Mapping[str, Attack] | None = None,
    ) -> None:
        """`objects` are the defences that have no source to load, and `attack_objects` such attacks."""
        self._experiment = experiment
        self._objects = objects or {}
        self._attack_objects = attack_objects or {}
        self._attacks: dict[str, AttackPlugin] = {}

    @cached_property
    def defenses(self) -> list[DefensePlugin]:
        loaded: list[DefensePlugin] = []
        with devices.arithmetic():  # files set TF32 and the like as they are imported
            for named in self._experiment.defenses:
                if (place := baselines.detector_of(named)) is not None:
                    loaded.append(loaded[place].control(named))
                elif named.source in self._objects:
                    loaded.append(DefensePlugin.of(self._objects[named.source], named.label))
                else:
                    loaded.append(DefensePlugin.load(named))
        return loaded

    def add_controls(self) -> Experiment:
        """Gives each detector its `confidence` row, and returns the experiment with those."""
        named = self._experiment.defenses
        for place, plugin in enumerate(self.defenses[: len(named)]):
            control = baselines.control_for(place, named[place])
            if plugin.declared.rejects and not isinstance(plugin.instance, Confidence) and control not in named:
                named += (control,)
                self.defenses.append(plugin.control(control))
        self._experiment = self._experiment.model_copy(update={"defenses": named})
        return self._experiment

    @cached_property
    def attacks(self) -> list[AttackPlugin]:
        """Those that the experiment names."""
        return [replace(self._attack(named.source), label=named.label) for named in self._experiment.attacks]

    @cached_property
    def remedies(self) -> dict[Weakness, AttackPlugin]:
        """For each weakness, the built-in attack that says it is `added_for` it."""
        built_in = [self._attack(name) for name in registry.ATTACKS.built_in]
        return {
            weakness: attack
            for attack in built_in
            if len(attack.stages) == 1 and (weakness := attack.stages[0].declared.added_for)
        }

    @property
    def hints(self) -> Stage:
        return self.first_stage(registry.HINTS)

    def first_stage(self, source: str) -> Stage:
        return self._attack(source).stages[0]

    def stage(self, source: str, name: str) -> Stage:
        return next(stage for stage in self._attack(source).stages if stage.name == name)

    def _attack(self, source: str) -> AttackPlugin:
        if source not in self._attacks:
            with devices.arithmetic():
                self._attacks[source] = AttackPlugin.load(
                    Named(label=source, source=source), self._attack_objects.get(source)
                )
        return self._attacks[source]
