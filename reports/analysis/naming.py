"""Finds the words that tell results apart: their settings, their versions, and the parameters that were swept."""

import re
from collections import defaultdict
from collections.abc import Collection
from typing import NamedTuple

from reports.analysis.pooling import PooledResult, grouped
from reports.result import Result


class SplitName(NamedTuple):
    """A row's name in parts, so that a table can give a parameter a column, and a plot can give it an axis."""

    stem: str
    """The name without its parameters, such as "Ours" or "jpeg+rfi"."""
    parameters: dict[str, str]
    """Each value as it was typed."""

    def in_words(self, without: Collection[str] = ()) -> str:
        """The name as a paper writes it, such as "Ours (sigma=0.05, drop=0.2)", `without` some of its parameters."""
        listed = ", ".join(f"{key}={value}" for key, value in self.parameters.items() if key not in without)
        return f"{self.stem} ({listed})" if listed else self.stem


def split_name(row: PooledResult) -> SplitName:
    """Splits a row's name, such as `Ours@sigma=0.05@drop=0.2`. A name that can't be split safely is kept whole."""
    label = row.first.names.defense
    stem, *assignments = re.split(r"@([\w-]+)=", label)
    keys = assignments[::2]
    # A chain may have one key twice, and the parameters in a control's name are its detector's.
    if len(set(keys)) < len(keys) or row.first.comparison.control_for:
        return SplitName(row.name, {})
    parameters = {}
    for key, value in zip(keys, assignments[1::2], strict=True):
        # A plus before a name starts the next defence of a chain, unless the value is a string with a plus in it.
        next_defense = re.search(r"\+[A-Za-z_./~].*", value)
        if next_defense and value not in row.first.setup.params.values():
            stem += next_defense[0]
            parameters[key] = value[: next_defense.start()]
        else:
            parameters[key] = value
    return SplitName(stem + row.name.removeprefix(label), parameters)


def swept_parameters(rows: list[PooledResult]) -> dict[str, list[str]]:
    """By the stem of each defence's name, the parameters in which its `rows` differ."""
    swept = {}
    for stem, names in grouped(map(split_name, rows), lambda name: name.stem).items():
        keys = dict.fromkeys(key for name in names for key in name.parameters)
        swept[stem] = [key for key in keys if len({name.parameters.get(key) for name in names}) > 1]
    return swept


def parameter_value(row: PooledResult, key: str) -> str:
    """The value that a row gives the parameter `key`: as it was typed, or else the defence's default."""
    default = row.first.setup.params.get(key)
    return split_name(row).parameters.get(key, "default" if default is None else str(default))


def settings_of(representatives: list[Result]) -> list[str]:
    """The words to add to each section's heading in a table, so that no two sections have the same heading.

    A section is a group of results that may be compared. Two may share a model name, eps and n, and yet differ in their
    data, weights, attacks or precision (`names.conditions`).

    Args:
        representatives: One result of each group.

    Returns:
        A text for each group, such as "attacks pgd, precision bf16". It is empty where the heading says enough.
    """
    values_among_peers: dict[object, set[str]] = defaultdict(set)
    for result in representatives:
        for condition, value in result.names.conditions.items():
            values_among_peers[_lookalike_key(result, condition)].add(value)
    settings = []
    for result in representatives:
        differing = [
            f"{condition} {value}"
            for condition, value in result.names.conditions.items()
            if len(values_among_peers[_lookalike_key(result, condition)]) > 1
        ]
        settings.append(", ".join(differing))
    return settings


def _lookalike_key(result: Result, condition: str) -> object:
    """A key that is equal for the sections of a table that a reader could confuse, unless told this `condition`.

    A condition is a fact such as "attacks" or "precision". Such sections have the same heading, and agree on all the
    conditions before this one. The caller adds the condition to their headings if their values of it differ.
    """
    setup = result.setup
    conditions = result.names.conditions
    earlier_conditions = tuple(conditions.items())[: list(conditions).index(condition)]
    heading: tuple[object, ...] = (setup.dataset, result.names.model, setup.split)
    # The conditions "data" and "model" are hashes. Two models that are both named "net" must be told apart even if
    # their sections differ in eps or n, so for these the key leaves such settings out.
    if condition not in ("data", "model"):
        heading += (setup.norm, setup.radius, setup.margin or setup.n, setup.tries, setup.poison)
    return condition, heading, earlier_conditions


def variant_of(result: Result, group: list[Result]) -> str:
    """A suffix for a defence's name in a table, where its `group` has different defences of that name. Else empty.

    That happens when runs differ in the defence's code or training images. The suffix is the number of training images
    where that is enough to tell them apart, and otherwise a version number.
    """
    # An entry for each different defence of this name, with its number of training images.
    train_sizes = {
        other.key.without_seed: other.setup.train_n for other in group if other.setup.defense == result.setup.defense
    }
    if len(train_sizes) == 1:
        return ""
    own_size = train_sizes[result.key.without_seed]
    if list(train_sizes.values()).count(own_size) == 1:
        return f"train-n {own_size or 'all'}"
    version = list(train_sizes).index(result.key.without_seed) + 1
    return f"version {version}"
