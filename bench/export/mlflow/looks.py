"""Each run's name and colour. They depend on the other runs, so they are made from what MLflow holds."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from reports.render.colours import colour, shade
from reports.rows import BASELINE

Fields = Mapping[str, str]
"""A run's parameters and tags together."""
# Each is part of the names only if the runs differ in it.
SETTINGS = (
    "{dataset}",
    "{norm} {eps}",
    "{attacks}",
    "n {n}",
    "{split}",
    "tries {tries}",
    "poison {poison}",
    "against {baseline}",
)


class Look(NamedTuple):
    name: str
    colour: str


def of(runs: Sequence[Fields]) -> list[Look]:
    """`runs` are oldest first. A defence has one hue, and each setting a lightness."""
    columns = [_if_they_differ(form, runs) for form in SETTINGS]
    settings = [", ".join(filter(None, parts)) for parts in zip(*columns, strict=True)]
    # MLflow shows some twenty letters of a name, and a model that all share would take half.
    names_model = not any(settings) or len({_label(run, "model") for run in runs}) > 1
    rows = [f"{_label(run, 'model')} / " * names_model + _label(run, "defense") for run in runs]
    parts = zip(rows, settings, _if_they_differ("seed {seed}", runs), (run.get("so_far") for run in runs), strict=True)
    names = [", ".join(filter(None, each)) for each in parts]
    uses = Counter(names)
    hues = list(dict.fromkeys([BASELINE, *(run.get("defense", "") for run in runs)]))
    shades = list(dict.fromkeys(settings))
    return [
        Look(
            name if uses[name] == 1 else f"{name}, {run.get('experiment') or run['row']:.8}",
            shade(colour(hues.index(run.get("defense", ""))), shades.index(setting)),
        )
        for run, name, setting in zip(runs, names, settings, strict=True)
    ]


def _label(run: Fields, kind: str) -> str:
    return run.get("label" if kind == "defense" else "model_label") or run.get(kind, "")


def _if_they_differ(form: str, runs: Sequence[Fields]) -> list[str]:
    """Empty for a run that lacks the field, as one from an earlier release may."""

    def text(run: Fields) -> str:
        try:
            return form.format_map(run)
        except KeyError:
            return ""

    texts = list(map(text, runs))
    return texts if len(set(texts)) > 1 else [""] * len(runs)
