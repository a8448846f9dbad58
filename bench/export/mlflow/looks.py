"""Each MLflow run's name and colour. They depend on the other runs, so they are made from what MLflow holds."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from reports.constants import BASELINE
from reports.render.colours import colour, shade

RunFields = Mapping[str, str]
"""A run's parameters and tags together."""
# Each of these is part of the names only if the runs differ in it.
_SETTING_TEMPLATES = (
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
    """How MLflow shows a run."""

    name: str
    colour: str


def choose(runs: Sequence[RunFields]) -> list[Look]:
    """A name and a colour for each MLflow run, given oldest first, by which to tell them apart in MLflow's charts.

    Each defence has one hue, and each setting (such as an eps) one lightness.
    """
    # Each run's setting is a text such as "Linf 8/255, n 500", of only those parts in which the runs differ.
    parts_of_settings = [_where_runs_differ(template, runs) for template in _SETTING_TEMPLATES]
    settings = [_join(*parts) for parts in zip(*parts_of_settings, strict=True)]
    # The undefended model comes first, so that it always gets the same hue.
    defenses = list(dict.fromkeys([BASELINE, *(run.get("defense", "") for run in runs)]))
    distinct_settings = list(dict.fromkeys(settings))
    looks = []
    for run, name, setting in zip(runs, _names(runs, settings), settings, strict=True):
        hue = colour(defenses.index(run.get("defense", "")))
        looks.append(Look(name, shade(hue, distinct_settings.index(setting))))
    return looks


def _names(runs: Sequence[RunFields], settings: list[str]) -> list[str]:
    """A short, distinct name for each MLflow run in the UI: its defence, and whatever tells it from the other runs.

    `settings` has each run's text for the settings in which the runs differ, such as "Linf 8/255". Names that are still
    equal get the start of an id.
    """
    models = [run.get("model_label") or run.get("model", "") for run in runs]
    # MLflow shows some twenty letters of a name, and a model that all the runs share would take half.
    with_model = not any(settings) or len(set(models)) > 1
    seeds = _where_runs_differ("seed {seed}", runs)
    names = []
    for run, model, setting, seed in zip(runs, models, settings, seeds, strict=True):
        defense = run.get("label") or run.get("defense", "")  # the user's own name for it, if any
        # `so_far` marks an unfinished run, as in "the first 500 of 10000 images".
        names.append(_join(f"{model} / {defense}" if with_model else defense, setting, seed, run.get("so_far", "")))
    uses = Counter(names)
    return [
        # The id is that of the `run` command (the tag `experiment`), or else the result's own (`row`).
        name if uses[name] == 1 else f"{name}, {(run.get('experiment') or run['row'])[:8]}"
        for run, name in zip(runs, names, strict=True)
    ]


def _where_runs_differ(template: str, runs: Sequence[RunFields]) -> list[str]:
    """One part of each MLflow run's name: a `template` such as "seed {seed}", filled in from its parameters and tags.

    If it is the same for all runs, all get an empty text, to keep the names short. So does a run that lacks a field.
    """
    texts = []
    for run in runs:
        try:
            texts.append(template.format_map(run))
        except KeyError:
            texts.append("")
    return texts if len(set(texts)) > 1 else [""] * len(runs)


def _join(*parts: str) -> str:
    """Joins the parts of an MLflow run's name with commas, and skips the empty ones."""
    return ", ".join(part for part in parts if part)
