"""The list command."""

import inspect
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from bench.cli.output import Output
from bench.errors import InputError, unknown
from bench.experiment import registry
from bench.experiment.suite import built_in_suites

Entries = Iterator[tuple[str, str]]


def show(kind: str | None, out: Path = Path("results")) -> Output:
    kinds: dict[str, Callable[[], Entries]] = {
        "defenses": lambda: _registered(registry.DEFENSES),
        "attacks": lambda: _registered(registry.ATTACKS),
        "suites": _suites,
        "models": _models,
        "experiments": lambda: _experiments(out),
    }
    if kind is not None and kind not in kinds:
        raise unknown("list", kind, kinds)
    sections = []
    for name in [kind] if kind else ["defenses", "attacks", "suites"]:
        entries = list(kinds[name]())
        width = max(len(entry) for entry, _ in entries)
        sections.append("\n".join([f"{name}:", *(f"  {entry:{width}}  {text}" for entry, text in entries)]))
    if kind is None:
        sections.append("`list models` shows RobustBench's IDs, and `list experiments` what a results folder holds.")
    return "\n\n".join(sections) + "\n", 0


def _registered(names: registry.Registry) -> Entries:
    for name in names.entries:
        try:
            found = names.load_class(name)
        except InputError as error:
            yield name, f"Broken: {error}"
            continue
        parameters = ", ".join(inspect.signature(found).parameters)
        yield name, (found.__doc__ or "").strip().partition("\n")[0] + (f" [{parameters}]" if parameters else "")


def _suites() -> Entries:
    for name, path in built_in_suites().items():
        yield name, path.read_text("utf-8").partition("\n")[0].removeprefix("# ")


def _experiments(out: Path) -> Entries:
    from bench.store.store import Store

    for seeds in Store(out).commands():
        first, experiment = seeds[0], seeds[0].experiment
        parts: dict[str, list[str]] = {
            "models": [spec.shown for spec in experiment.models],
            "defences": [named.shown for named in experiment.defenses],
            "attacks": [named.label for named in experiment.attacks] or ["none"],
            "eps": [f"{threat.norm} {threat.eps}" for threat in experiment.threats],
            "n": list(dict.fromkeys(str(facts.n) for facts in first.models)),
            "seeds": [str(each.experiment.seed) for each in seeds],
            "split": [experiment.split],
        }
        text = "; ".join(
            f"{name} {', '.join(items[:6])}{', ...' if items[6:] else ''}" for name, items in parts.items()
        )
        yield first.command_id, f"{time.strftime('%Y-%m-%d %H:%M', time.localtime(first.started))}  {text}"


def _models() -> Entries:
    from bench.models.loaders import zoo

    for dataset in zoo.DATASETS:
        for threat, entries in zoo.catalogue(dataset).items():
            yield from ((name, f"{dataset}, {threat}") for name in entries)
