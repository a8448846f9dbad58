"""Takes over the results in a store of format 1, which has no probes, where its evidence shows that they still hold.

Nothing there is rewritten. A classifier that has adopted an old one keeps its cells under the old keys.
"""

import platform
from dataclasses import dataclass, replace
from functools import cached_property

from bench.errors import PLUGIN_ERRORS, say
from bench.experiment import imports, registry
from bench.experiment.attack_plugin import Stage
from bench.experiment.config import ModelSpec, ThreatSpec
from bench.experiment.defense_plugin import DefensePlugin
from bench.experiment.identity import content
from bench.experiment.identity.ingredients import Ingredients
from bench.experiment.identity.keys import key_of
from bench.machine import devices
from bench.models.defended import Defended
from bench.models.model_and_data import ModelAndData
from bench.released import format1_hashes
from bench.reuse import evidence
from bench.store import states
from bench.store.cache import Cache
from bench.store.manifest import Manifest, ModelFacts
from bench.store.notes import Token
from bench.store.plan import CLEAN, Cell, RowPlan


@dataclass(frozen=True)
class _OldRow:
    manifest: Manifest
    spec: ModelSpec
    facts: ModelFacts
    plan: RowPlan
    same_python: bool
    """Format 1 hashed tokens, which differ between versions of Python. Under another, the evidence alone decides."""

    @property
    def defense_source(self) -> str:
        return self.manifest.experiment.defenses[self.plan.defense].source

    @property
    def defense_hash(self) -> str:
        return self.manifest.defenses[self.plan.defense]


class Adoption:
    """For one model under one seed. The baseline must come first."""

    def __init__(self, cache: Cache, spec: ModelSpec, subject: ModelAndData, seed: int) -> None:
        self._cache, self._store, self._spec, self._subject = cache, cache.store, spec, subject
        self._seed = seed
        self._adopted: dict[str, list[_OldRow]] = {}
        self._trusted_models: set[str] | None = None

    def fit_for(self, plugin: DefensePlugin, threat: ThreatSpec, ingredients: Ingredients) -> str | None:
        """The key of the state that format 1 fitted on the same data, for the same threat."""
        if plugin.built_in and plugin.source is None:
            return None  # only fitting it can show that it is the same
        fitted_for = (threat.norm, threat.radius) if ingredients.fitted_for else None
        for old in self._candidates(plugin, ingredients):
            key = key_of(old.facts.weights, old.defense_hash, ingredients.train or None, self._seed, fitted_for)
            if old.plan.fit_key == key:
                return key
        return None

    def consider(self, plugin: DefensePlugin, classifier: str, ingredients: Ingredients, defended: Defended) -> None:
        """Lets `classifier` adopt each old one that has its ingredients, and whose stored predictions it repeats."""
        candidates = [] if defended.traits.batch_dependent else self._candidates(plugin, ingredients)
        adopted = self._adopted.setdefault(classifier, [])
        for old_id in dict.fromkeys(old.plan.defended for old in candidates):
            rows = [old for old in candidates if old.plan.defended == old_id]
            # Only once: after that, the probe decides.
            name = f"notes/{key_of('adopted', old_id, ingredients.data)}"
            claim = self._store.load(name, Token)
            if claim is None and self._still_holds(plugin, ingredients, defended, rows):
                claim = Token(value=classifier)
                self._cache.save(name, claim)
            if claim and claim.value == classifier:
                self._cache.load(name, Token)
                adopted += rows
        if self._trusted_models is None:
            self._trusted_models = {old.facts.weights for old in adopted}

    def rows_of(self, classifier: str) -> list[RowPlan]:
        """The old rows that it has adopted."""
        return [old.plan for old in self._adopted.get(classifier, [])]

    def rekey(self, row: RowPlan, cell: Cell, stage: Stage | None, hints: str | None) -> str:
        """The old key of this very cell, if there is one. Else its own."""
        assert row.conditions is not None
        for old in self._adopted.get(row.defended, []):
            if old.plan.traits.handling != row.traits.handling:
                continue
            if stage is None:
                return old.plan.columns[CLEAN][0].key
            setting = (old.plan.threat.norm, old.plan.threat.radius), old.manifest.experiment.precision
            if setting != (row.conditions.threat, row.conditions.precision):
                continue
            if row.conditions.precision != "float32" and stage.declared.approach == "queries":
                continue  # Square then stopped at mistakes that the judge rejected
            if key := self._key_of_same_cell(old, cell, stage, hints):
                return key
        return cell.key

    @cached_property
    def _rows(self) -> list[_OldRow]:
        """Those on the same test data, with the same seed, newest first."""
        rows = []
        for manifest in reversed(self._store.whole_manifests()):
            if manifest.format != 1 or manifest.experiment.seed != self._seed:
                continue
            for spec, facts, plan in zip(
                manifest.experiment.models, manifest.models, self._store.plans(manifest), strict=True
            ):
                if plan and facts.data == self._subject.test.fingerprint:
                    same_python = _minor(plan.versions.get("python", "")) == _minor(platform.python_version())
                    rows += [_OldRow(manifest, spec, facts, row, same_python) for row in plan.rows if row.columns]
        return rows

    @cached_property
    def _model_hash(self) -> str:
        code = ""
        if ":" in self._spec.source and not self._spec.source.startswith("<"):
            factory = imports.load_attribute(self._spec.source)
            if not hasattr(factory, "state_dict"):
                code = format1_hashes.of_code(getattr(factory, "func", factory))
        return key_of(code, format1_hashes.of_network(self._subject.network))

    def _candidates(self, plugin: DefensePlugin, ingredients: Ingredients) -> list[_OldRow]:
        if not self._rows or ingredients.redone or not _is_first_version(plugin.instance):
            return []
        rows = [old for old in self._rows if self._is_same_model(old) and self._is_same_defense(old, plugin)]
        return [old for old in rows if not self._was_shared(old)]

    def _is_same_model(self, old: _OldRow) -> bool:
        if self._trusted_models is not None:
            return old.facts.weights in self._trusted_models
        return old.facts.weights == self._model_hash or (not old.same_python and old.spec.label == self._spec.label)

    def _is_same_defense(self, old: _OldRow, plugin: DefensePlugin) -> bool:
        if _without_folder(old.defense_source) != _without_folder(plugin.source or f"<in memory>:{plugin.label}"):
            return False
        if plugin.built_in:
            # A source spells out its arguments; an object's label doesn't. One left at None shows in the fit.
            given = {name: value for name, value in plugin.params.items() if value is not None}
            return plugin.source is not None or old.plan.params.items() >= given.items()
        # Our own source has changed since, and with it the old hash of any subclass of ours.
        comparable = old.same_python and not any(map(content.is_ours, type(plugin.instance).__mro__))
        return not comparable or old.defense_hash == format1_hashes.of_instance(plugin.instance)

    def _was_shared(self, old: _OldRow) -> bool:
        """Format 1 gave one key to plugins that differ in a private attribute. Whose results those are is unknown."""
        names = {_without_folder(row.defense_source) for row in self._rows if row.plan.defended == old.plan.defended}
        return len(names) > 1 and ":" in registry.split(old.defense_source)[0]

    def _still_holds(
        self, plugin: DefensePlugin, ingredients: Ingredients, defended: Defended, rows: list[_OldRow]
    ) -> bool:
        fitted = states.load(self._store.state_file(rows[0].plan.fit_key), defended.runtime.device)
        if fitted is None or fitted.fingerprint != ingredients.state:
            return False
        findings = evidence.Findings()
        try:
            holds = self._replay(defended, rows, findings)
        except PLUGIN_ERRORS:
            holds = False
        # Clean predictions alone say too little about code that could have changed unseen.
        if not holds or (findings.without_evidence and not (plugin.built_in and rows[0].same_python)):
            return False
        say(f"Reusing the earlier results of {self._subject.label} / {plugin.label}: their predictions still hold.")
        return True

    def _replay(self, defended: Defended, rows: list[_OldRow], findings: evidence.Findings) -> bool:
        seen, n = set(), len(self._subject.test)
        for old in rows:
            model = replace(
                defended.anew(), runtime=replace(defended.runtime, batch_size=old.manifest.resources.batch_size)
            )
            for cell in old.plan.cells():
                if cell.key in seen or cell is old.plan.hints:
                    continue
                seen.add(cell.key)
                needs_replay = cell.attack == CLEAN and model.traits.randomized
                if needs_replay and not evidence.repeats_exactly(self._store, model, cell, n):
                    return False
                with devices.seeded(self._seed):
                    if any(evidence.problems_in(self._store, model, old.plan, cell, n, findings)):
                        return False
        return True

    def _key_of_same_cell(self, old: _OldRow, cell: Cell, stage: Stage, hints: str | None) -> str | None:
        attack = stage.build()
        if not _is_first_version(attack):
            return None
        plan, experiment = old.plan, old.manifest.experiment
        if content.is_ours(attack):
            # Only a row that used the hints lists them, and the baseline's row may not have.
            others = [row.plan.hints for row in self._rows if row.plan.hints and _same_setting(row, old)]
            for other in [*plan.cells(), *others] if plan.is_baseline else plan.cells():
                same_inputs = plan.inputs_of(other) == [key for key in (cell.after, hints) if key]
                if same_inputs and _is_same_built_in(other, stage):
                    return other.key
            return None
        threat, code = (plan.threat.norm, plan.threat.radius), format1_hashes.of_instance(attack)
        inputs, handling = (cell.after, hints), plan.traits.handling
        key = key_of(plan.defended, old.facts.data, threat, code, inputs, handling, self._seed, experiment.precision)
        # Two attacks that differ in a private attribute shared one key.
        stored = [each for row in self._rows for stages in row.plan.columns.values() for each in stages]
        users = {_without_folder(each.attack) for each in stored if each.key == key}
        return key if users == {_without_folder(stage.source)} else None


def _same_setting(first: _OldRow, second: _OldRow) -> bool:
    def setting(old: _OldRow) -> object:
        return old.facts.weights, old.plan.threat.norm, old.plan.threat.radius, old.manifest.experiment.precision

    return setting(first) == setting(second)


def _is_same_built_in(old: Cell, stage: Stage) -> bool:
    """A stage of `autoattack` also serves where it is named alone."""
    if old.stage not in (stage.name, stage.source):
        return False
    plain = all(source in registry.ATTACKS.built_in for source in (old.attack, stage.source))
    return plain or old.attack == stage.source


def _is_first_version(plugin: object) -> bool:
    return set(content.keyed_version_of(type(plugin))) <= {1}


def _without_folder(source: str) -> str:
    name, parameters = registry.split(source)
    return f"{name.rpartition('/')[2]} {sorted(parameters.items())}"


def _minor(version: str) -> str:
    return version.rpartition(".")[0]
