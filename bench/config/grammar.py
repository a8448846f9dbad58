"""Reads `LABEL=A@key=1+2+B`: a label, lists of numbers, and one defence around another.

Paths and values may hold `+` and `=` too. So text that reads as one plain defence is one, and only other text is split.
"""

import itertools
import math
import os
import re
from collections.abc import Iterable
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import TypeVar

from bench.config.experiment import Named
from bench.config.registry import DEFENSES, split
from bench.errors import InputError

MAX_ROWS = 1000
MAX_PLUSES = 1000
MAX_PARTS = 8
_BETWEEN_NUMBERS = re.compile(r"(?<![\d.][eE])\+")
_BEFORE_NAME = re.compile(r"\+(?![\s\d./eE+-]*\d\.?\s*(?:[+@]|$))")

N = TypeVar("N", bound=Named)
Part = list[Named]
"""One defence of a chain, once for each value of its lists."""


def defenses(texts: Iterable[str], folder: Path) -> tuple[Named, ...]:
    """Each row once, in the order typed."""
    rows: dict[str, Named] = {}
    for named in (named for text in texts for named in _rows(text, folder)):
        rows[named.source] = merged(rows.get(named.source), named)
    require_distinct([named.shown for named in rows.values()], "defences")
    return tuple(rows.values())


def without_label(text: str, folder: Path) -> tuple[str | None, str]:
    """The label and the rest."""
    label, equals, rest = text.partition("=")
    if not equals or "@" in label or _starts_with_file(text, folder):
        return None, text
    if "/" in label and ".py:" in rest and not _starts_with_file(rest.strip(), folder):
        return None, text  # more likely a misspelt path
    if not label.strip() or not rest.strip():
        raise InputError(f"In {text!r}, write a label as LABEL=NAME.")
    return " ".join(label.split()), rest.strip()


def merged(earlier: N | None, named: N) -> N:
    """For a name that is typed twice."""
    if earlier and earlier.title and named.title and earlier.title != named.title:
        raise InputError(f"{named.label} has two labels, {earlier.title} and {named.title}. Give it one.")
    return earlier.model_copy(update={"title": earlier.title or named.title}) if earlier else named


def require_distinct(names: list[str], kind: str) -> None:
    if len(set(names)) < len(names):
        raise InputError(f"Two {kind} would be called {max(names, key=names.count)!r}. Give each its own label.")


def _rows(text: str, folder: Path) -> list[Named]:
    title, text = without_label(text, folder)
    if text.count("+") > MAX_PLUSES:
        raise InputError(f"A defence has over {MAX_PLUSES:,} plus signs, which is the limit. Split it.")
    parts = _chain(text, folder) if "+" in text else [[DEFENSES.name(text, folder)]]
    _require_few_rows(math.prod(map(len, parts)), text)
    rows = []
    for chosen in itertools.product(*parts):
        label = "+".join(part.label for part in chosen)
        sources = tuple(part.source for part in chosen)
        suffix = "".join(_listed_values(named, part) for named, part in zip(chosen, parts, strict=True))
        rows.append(
            Named(
                label=label,
                source="+".join(sources),
                title=title and title + suffix,
                parts=sources if len(sources) > 1 else (),
            )
        )
    return rows


def _listed_values(named: Named, part: Part) -> str:
    """What tells one row of a list from the others, for their label."""
    values = [split(other.source)[1] for other in part]
    own = split(named.source)[1]
    return "".join(f"@{key}={value}" for key, value in own.items() if any(other[key] != value for other in values))


def _chain(text: str, folder: Path) -> list[Part]:
    """The reading whose first part is longest, and so on."""
    cuts = [match.start() for match in _BEFORE_NAME.finditer(text)]
    if len(cuts) >= 2 * MAX_PARTS:
        cuts = []

    @cache
    def from_here(start: int) -> list[Part] | None:
        for stop in [len(text), *(cut for cut in reversed(cuts) if cut > start)]:
            try:
                part = _part(text[start:stop], folder)
            except InputError:
                continue
            rest = [] if stop == len(text) else from_here(stop + 1)
            if rest is not None:
                return [part, *rest]
        return None

    # With no reading at all, the plainest one gives the clearest error.
    pieces = _BEFORE_NAME.split(text)
    if (parts := from_here(0)) is None and not all(piece.strip() for piece in pieces):
        raise InputError(f"In {text!r}, a + must be followed by a number or a defence.")
    parts = parts or [_part(piece, folder) for piece in pieces]
    if len(parts) > MAX_PARTS:
        raise InputError(f"{text:.80} has {len(parts)} parts; the limit is {MAX_PARTS}.")
    return parts


def _part(text: str, folder: Path) -> Part:
    named = DEFENSES.name(text, folder)
    (label, _) = split(named.label)
    (name, parameters) = split(named.source)
    module = name.rpartition(":")[0]
    if module and not module.endswith(".py") and ("+" in module or not find_spec(module.partition(".")[0] or "-")):
        raise InputError(f"No module {module}.")
    from bench.machine import devices  # it imports torch, which only text with a + has to wait for

    with devices.seeded(0), devices.arithmetic():  # as when the run itself imports it first
        DEFENSES.load_class(name)
    lists = [[f"@{key}={value}" for value in _values(name, key, typed)] for key, typed in parameters.items()]
    _require_few_rows(math.prod(map(len, lists)), text)
    suffixes = map("".join, itertools.product(*lists))
    return [Named(label=label + suffix, source=name + suffix) for suffix in suffixes]


def _values(name: str, key: str, text: str) -> list[str]:
    """`text` alone if the parameter takes it whole, as a tuple or a string does. Else each number of the list."""
    try:
        DEFENSES.arguments(f"{name}@{key}={text}")
        return [text]
    except InputError:
        values = list(dict.fromkeys(value.strip() for value in _BETWEEN_NUMBERS.split(text)))
        read = [each for value in values for each in DEFENSES.arguments(f"{name}@{key}={value}").values()]
        if not all(type(each) in (int, float) for each in read):
            raise
        return values


def _starts_with_file(text: str, folder: Path) -> bool:
    names = [text, *(text[: end.end() - 1] for end in re.finditer(r"\.py:", text))]
    return any(os.path.isfile(folder / os.path.expanduser(name)) for name in names)


def _require_few_rows(count: int, text: str) -> None:
    if count > MAX_ROWS:
        raise InputError(f"{text:.80} makes {count:,} rows; the limit is {MAX_ROWS:,}. Shorten its lists.")
