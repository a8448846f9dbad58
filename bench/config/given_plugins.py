"""The defences or the attacks that `evaluate` is given: names, objects, or a mapping from labels to either."""

import copy
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from attacks.faults import one_line
from bench.config import grammar, registry
from bench.config.experiment import Named
from bench.errors import PLUGIN_ERRORS, InputError

IN_MEMORY = "<in memory>:"
# An attack's label names a column, and these are taken.
COLUMNS = """
clean worst audit stored timing fit dataset model defense norm eps n label model_label seed split baseline setting
variant latency_ms overhead verdict change won lost p p_adjusted flags ties refused poisoned tries poison
"""


class GivenPlugins:
    def __init__(self, given: Any, kind: registry.Registry) -> None:
        self._kind = kind
        self.names: Any = []
        """Where there are only names: those, to be read as a suite's are."""
        self.rows: list[Named] = []
        """Otherwise all that was given, in its order."""
        self.by_source: dict[str, Any] = {}
        if given is None or isinstance(given, str):
            self.names = given
        elif isinstance(given, Mapping):
            for label, item in given.items():
                self._add(label, item)
        else:
            self._add_list(list(given) if isinstance(given, Iterable) and not self._fits(given) else [given])

    def _add_list(self, items: list[Any]) -> None:
        if all(isinstance(item, str) for item in items):
            self.names = items
            return
        classes = [type(item).__name__ for item in items]
        for place, (name, item) in enumerate(zip(classes, items, strict=True), 1):
            if not isinstance(item, str):
                self._add(name if classes.count(name) == 1 else f"{name} {classes[:place].count(name)}", item)
            elif self._kind is registry.DEFENSES:
                self.rows += grammar.defenses([item], Path.cwd())
            elif (named := self._kind.name(item, Path.cwd())) not in self.rows:
                self.rows.append(named)

    def _add(self, label: Any, item: Any) -> None:
        if not isinstance(label, str) or not label.strip():
            raise InputError(f"A label among the {self._kind.kind}s is {label!r:.40}. Give each a name, as text.")
        if self._kind is registry.DEFENSES:
            self._add_defense(label, item)
        else:
            self._add_attack(label, item)

    def _add_defense(self, label: str, item: Any) -> None:
        if label == "none":
            raise InputError('The label "none" is the baseline\'s. Choose another.')
        # A name with a list of values makes several rows, and a chain is loaded part by part.
        rows = grammar.defenses([f"_={item}"], Path.cwd()) if isinstance(item, str) and "+" in item else ()
        if len(rows) > 1 or any(row.parts for row in rows):
            self.rows += [row.model_copy(update={"label": label + row.shown[1:], "title": None}) for row in rows]
        else:
            self._keep(label, self._kind.build(self._source(item)) if isinstance(item, str) else item)

    def _add_attack(self, label: str, item: Any) -> None:
        source = self._source(item) if isinstance(item, str) else None
        # The harness may add a built-in attack, under its own name.
        if label in COLUMNS.split() or (label in self._kind.built_in and label != source):
            raise InputError(f"The label {label!r} is another column's. Give that attack its own.")
        if source:
            self.rows.append(Named(label=label, source=source))
            return
        self._keep(label, item)
        try:
            copy.deepcopy(item)
        except PLUGIN_ERRORS as error:
            raise InputError(f"Each block gets its own copy of {label}, which fails: {one_line(error)}.") from error

    def _keep(self, label: str, item: Any) -> None:
        self._kind.require_interface(item, label)
        if isinstance(item, type):
            raise InputError(f"{item.__name__} is a class. Give an instance: {item.__name__}().")
        self.rows.append(Named(label=label, source=IN_MEMORY + label))
        self.by_source[IN_MEMORY + label] = item

    def _source(self, name: str) -> str:
        return self._kind.name(name, Path.cwd()).source

    def _fits(self, given: object) -> bool:
        return any(all(hasattr(given, method) for method in methods) for methods in self._kind.interfaces)
