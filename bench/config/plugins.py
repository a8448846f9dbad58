"""Holds the defences and attacks of one experiment."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property

from attacks.base import Attack
from bench.config import baselines, registry
from bench.config.attack_plugin import AttackPlugin, Stage
from bench.config.declarations import Weakness
from bench.config.defense_plugin import DefensePlugin
from bench.config.experiment import Experiment
from bench.machine import devices
from defenses.base import Defense
from defenses.confidence import Confidence


class Plugins:
    """An experiment's defences and attacks, each loaded once, at first use."""

    def __init__(
        self,
        experiment: Experiment,
        defense_objects: Mapping[str, Defense] | None = None,
        attack_objects: Mapping[str, Attack] | None = None,
    ) -> None:
        """Prepares to load an experiment's defences and attacks, each once and only when it is first needed.

        Args:
            experiment: Names the defences and attacks.
            defense_objects: The defences that were passed to `evaluate` as objects, by their source in the experiment.
            attack_objects: The attacks that were passed as objects, by their source too.
        """
        self._experiment = experiment
        self._defense_objects = defense_objects or {}
        self._attack_objects = attack_objects or {}
        self._attacks_by_source: dict[str, AttackPlugin] = {}

    @cached_property
    def defenses(self) -> list[DefensePlugin]:
        """The experiment's defences, built and hashed, in its order.

        They include the confidence threshold that each detector is compared with, which is made from that detector.
        """
        loaded: list[DefensePlugin] = []
        with devices.arithmetic():  # undoes any change to TF32 and the like that a file makes as it is imported
            for named in self._experiment.defenses:
                detector_index = baselines.detector_of(named)
                # This entry is such a threshold. Its detector comes earlier in the list.
                if detector_index is not None:
                    loaded.append(loaded[detector_index].control(named))
                elif named.source in self._defense_objects:
                    loaded.append(DefensePlugin.of(self._defense_objects[named.source], named.label))
                else:
                    loaded.append(DefensePlugin.load(named))
        return loaded

    def add_controls(self) -> Experiment:
        """Adds, for each detector, a plain threshold on confidence that refuses as many clean images, to compare with.

        Returns the experiment with these controls among its defences, each once.
        """
        names = list(self._experiment.defenses)
        for index, plugin in enumerate(list(self.defenses)):
            # A detector is a defence that may refuse inputs. The threshold is one too, but isn't compared with itself.
            is_detector = plugin.declared.rejects and not isinstance(plugin.instance, Confidence)
            control = baselines.control_for(index, names[index])
            if is_detector and control not in names:
                names.append(control)
                self.defenses.append(plugin.control(control))
        self._experiment = self._experiment.model_copy(update={"defenses": tuple(names)})
        return self._experiment

    @cached_property
    def attacks(self) -> list[AttackPlugin]:
        """The attacks that the user asked for, built and hashed, each under the label that tables show for it."""
        return [replace(self._attack(named.source), label=named.label) for named in self._experiment.attacks]

    @cached_property
    def attacks_by_weakness(self) -> dict[Weakness, AttackPlugin]:
        """For each trait of a defence that may defeat the user's attacks, the built-in attack that is added for it.

        A random defence, for one, gets EOT.
        """
        by_weakness = {}
        for name in registry.ATTACKS.built_in:
            attack = self._attack(name)
            weakness = attack.stages[0].declared.added_for  # the trait that it is meant for, or None
            # A sequence of attacks, such as AutoAttack, is passed over.
            if weakness and len(attack.stages) == 1:
                by_weakness[weakness] = attack
        return by_weakness

    @property
    def transfer_attack(self) -> Stage:
        """The attack on the undefended model that makes the transfer examples, which some attacks start from."""
        return self.first_stage(registry.TRANSFER_ATTACK)

    def first_stage(self, source: str) -> Stage:
        """The first step of the attack that `source` names, for planning a built-in attack that has only one."""
        return self._attack(source).stages[0]

    def stage(self, source: str, name: str) -> Stage:
        """The step called `name` of the attack that `source` names, such as one of AutoAttack's four.

        A stored plan holds only these two names, and this turns them back into something that can be run.
        """
        return next(stage for stage in self._attack(source).stages if stage.name == name)

    def _attack(self, source: str) -> AttackPlugin:
        """The attack that `source` names, which is loaded and hashed only the first time."""
        if source not in self._attacks_by_source:
            with devices.arithmetic():  # undoes any change to TF32 and the like that a file makes as it is imported
                self._attacks_by_source[source] = AttackPlugin.load(source, self._attack_objects.get(source))
        return self._attacks_by_source[source]
