"""Reads what `--defenses` takes, such as `LABEL=A@key=1+2+B`: a label, lists of numbers, and a chain of defences.

That example makes two rows: A with key=1 around B, and A with key=2 around B. Paths and values may hold `+` and `=`
too. So text that reads as one plain defence is one, and only other text is split.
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

# A plus that is not in an exponent, as that of 1e+3 is.
_PLUS_BETWEEN_NUMBERS = re.compile(r"(?<![\d.][eE])\+")
# A plus that is not followed by a number.
_PLUS_BEFORE_NAME = re.compile(r"\+(?![\s\d./eE+-]*\d\.?\s*(?:[+@]|$))")

NamedT = TypeVar("NamedT", bound=Named)
Variants = list[Named]
"""One defence of a chain, once for each combination of the values that are listed for its parameters."""


def defenses(texts: Iterable[str], folder: Path) -> tuple[Named, ...]:
    """Parses the entries of `--defenses` into the defences to evaluate, each once and in the order typed.

    One entry may give several, as `rfi@k=10+20` does. Paths are relative to `folder`.
    """
    by_source: dict[str, Named] = {}
    for text in texts:
        for named in _expand(text, folder):
            # A defence that is named twice keeps its first place, and the title that either mention gave it.
            by_source[named.source] = merged(by_source.get(named.source), named)
    require_distinct([named.shown for named in by_source.values()], "defences")
    return tuple(by_source.values())


def split_label(text: str, folder: Path) -> tuple[str | None, str]:
    """Splits a typed `LABEL=NAME` into the label for tables, or else None, and the name of the model or defence.

    An `=` also occurs in a parameter, `@key=value`, and may in the path of a file, which is looked for from `folder`.
    """
    label, equals, name = text.partition("=")
    if not equals or "@" in label or _starts_with_file(text, folder):
        return None, text
    if "/" in label and ".py:" in name and not _starts_with_file(name.strip(), folder):
        return None, text  # likely a misspelt path with an = in it, as in `runs/lr=0.1/net.py:model`
    if not label.strip() or not name.strip():
        raise InputError(f"In {text!r}, write a label as LABEL=NAME.")
    return " ".join(label.split()), name.strip()


def merged(earlier: NamedT | None, named: NamedT) -> NamedT:
    """Merges two mentions of one model or defence, so that it is evaluated once. `earlier` is None at the first.

    It keeps the title for tables that either gave it. Raises InputError if they gave it two different titles.
    """
    if earlier is None:
        return named
    if earlier.title and named.title and earlier.title != named.title:
        raise InputError(f"{named.label} has two labels, {earlier.title} and {named.title}. Give it one.")
    return earlier.model_copy(update={"title": earlier.title or named.title})


def require_distinct(names: list[str], kind: str) -> None:
    """Raises InputError if tables would show two things under one name. `kind` is what they are, such as "models"."""
    if len(set(names)) < len(names):
        raise InputError(f"Two {kind} would be called {max(names, key=names.count)!r}. Give each its own label.")


def _expand(text: str, folder: Path, *, max_pluses: int = 1000) -> list[Named]:
    """The defences to evaluate for one entry of `--defenses`: one for each combination of the values that it lists.

    So `jpeg+rfi@k=10+20` gives `jpeg+rfi@k=10` and `jpeg+rfi@k=20`, each a chain of two stacked defences. A `label`
    is the name as typed, a `source` the same with absolute paths, to load it by, and a `title` what came before `=`.
    """
    title, text = split_label(text, folder)
    if text.count("+") > max_pluses:
        raise InputError(f"A defence has over {max_pluses:,} plus signs, which is the limit. Split it.")
    # For each defence of the chain, a list of its variants. Text without a plus is one defence with one variant.
    chain = _read_chain(text, folder) if "+" in text else [[DEFENSES.name(text, folder)]]
    _require_few_rows(math.prod(map(len, chain)), text)
    rows = []
    for parts in itertools.product(*chain):
        sources = tuple(part.source for part in parts)
        suffixes = [_distinguishing_values(part, variants) for part, variants in zip(parts, chain, strict=True)]
        row = Named(
            label="+".join(part.label for part in parts),
            source="+".join(sources),
            title=title + "".join(suffixes) if title else None,
            parts=sources if len(sources) > 1 else (),
        )
        rows.append(row)
    return rows


def _distinguishing_values(variant: Named, variants: Variants) -> str:
    """The `@key=value` text for the parameters in which one variant of a defence differs from the other `variants`.

    It is added to the user's title, so that tables can tell apart the two defences of `Ours=rfi@k=10+20`.
    """
    all_parameters = [split(other.source).parameters for other in variants]
    suffix = ""
    for key, value in split(variant.source).parameters.items():
        if any(parameters[key] != value for parameters in all_parameters):
            suffix += f"@{key}={value}"
    return suffix


def _read_chain(text: str, folder: Path, *, max_parts: int = 8) -> list[Variants]:
    """Parses text such as `jpeg+rfi@k=10+20` into a chain of one or more defences, each with its listed variants.

    A plus may also belong to a path or a value. Of the ways to cut the text into valid defences, the one is taken whose
    first part is longest, then whose second is, and so on.
    """
    cuts = [match.start() for match in _PLUS_BEFORE_NAME.finditer(text)]
    if len(cuts) >= 2 * max_parts:  # too many ways to try, so only the whole text and the fallback below are
        cuts = []

    @cache
    def read_from(start: int) -> list[Variants] | None:
        """Parses the text from `start` on as a chain of defences, trying the longest first part first.

        Returns None if no way of cutting it at plus signs gives valid defences, so that the caller tries another cut.
        """
        later_cuts = [cut for cut in cuts if cut > start]
        for stop in [len(text), *reversed(later_cuts)]:
            try:
                first = _read_variants(text[start:stop], folder)
            except InputError:
                continue
            rest = [] if stop == len(text) else read_from(stop + 1)
            if rest is not None:
                return [first, *rest]
        return None

    chain = read_from(0)
    if chain is None:
        # Cutting at every plus is the plainest reading, and gives the clearest error.
        texts = _PLUS_BEFORE_NAME.split(text)
        if not all(part.strip() for part in texts):
            raise InputError(f"In {text!r}, a + must be followed by a number or a defence.")
        chain = [_read_variants(part, folder) for part in texts]
    if len(chain) > max_parts:
        raise InputError(f"{text:.80} has {len(chain)} parts; the limit is {max_parts}.")
    return chain


def _read_variants(text: str, folder: Path) -> Variants:
    """Reads one defence whose parameters may list values: `rfi@k=10+20` gives `rfi@k=10` and `rfi@k=20`.

    Its class is imported, as only a parameter's type tells a list from a single value. Raises InputError if the text
    is no valid defence.
    """
    named = DEFENSES.name(text, folder)  # its `label` is as typed, and its `source` has absolute paths, to load it by
    label = split(named.label).name
    name, parameters = split(named.source)
    _require_module_exists(name)
    from bench.machine import devices  # late, as it imports torch, which is slow and which most parsing doesn't need

    # A user's file runs at its first import. As in the run itself, it is seeded, and any change that it makes to
    # PyTorch's settings, such as TF32, is undone.
    with devices.seeded(0), devices.arithmetic():
        DEFENSES.load_class(name)
    choices = []
    for key, typed in parameters.items():
        choices.append([f"@{key}={value}" for value in _listed_values(name, key, typed)])
    _require_few_rows(math.prod(map(len, choices)), text)
    suffixes = ["".join(chosen) for chosen in itertools.product(*choices)]
    return [Named(label=label + suffix, source=name + suffix) for suffix in suffixes]


def _require_module_exists(name: str) -> None:
    """Raises InputError if `name` has the form `package.module:Class` and no such package exists.

    A + may join two stacked defences, so the parser tries `jpeg+my.module:Class` both whole and in parts. This check
    imports nothing.
    """
    module, _, _ = name.rpartition(":")
    if not module or module.endswith(".py"):
        return
    package, _, _ = module.partition(".")
    if "+" in module or not package or not find_spec(package):
        raise InputError(f"No module {module}.")


def _listed_values(name: str, key: str, text: str) -> list[str]:
    """The values that `text`, such as "10+20", lists for the parameter `key` of the defence `name`, to try in turn.

    That is `text` alone if the parameter takes it whole, as a tuple or a string does. Otherwise it must be numbers with
    plus signs between them.
    """
    try:
        # This raises if the text doesn't convert to the parameter's type.
        DEFENSES.arguments(f"{name}@{key}={text}")
        return [text]
    except InputError:
        values = list(dict.fromkeys(value.strip() for value in _PLUS_BETWEEN_NUMBERS.split(text)))
        parsed: list[object] = []
        for value in values:
            parsed += DEFENSES.arguments(f"{name}@{key}={value}").values()
        if not all(type(value) in (int, float) for value in parsed):  # by `type`, as a bool is an int too
            raise
        return values


def _starts_with_file(text: str, folder: Path) -> bool:
    """Whether `text` is an existing file, or starts with one as `FILE.py:Class` does, relative to `folder`.

    An `=` in such text belongs to the path, and isn't that of `LABEL=NAME`.
    """
    python_files = [text[: match.start()] + ".py" for match in re.finditer(r"\.py:", text)]
    return any(os.path.isfile(folder / os.path.expanduser(path)) for path in [text, *python_files])


def _require_few_rows(count: int, text: str, *, max_rows: int = 1000) -> None:
    """Raises InputError if the values listed in `text`, as in `rfi@k=10+20`, multiply to too many defences to run."""
    if count > max_rows:
        raise InputError(f"{text:.80} makes {count:,} rows; the limit is {max_rows:,}. Shorten its lists.")
