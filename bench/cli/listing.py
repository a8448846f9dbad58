"""The list command."""

import ast
import inspect
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from bench.cli.output import Output
from bench.config import registry
from bench.config.suite import built_in_suites
from bench.errors import InputError, unknown
from bench.package import ROOT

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
            summary, parameters = _read(names.built_in[name]) if name in names.built_in else _load(names, name)
        except InputError as error:
            summary = f"Broken: {error}"
            parameters = []
        yield name, summary.strip().partition("\n")[0] + (f" [{', '.join(parameters)}]" if parameters else "")


def _load(names: registry.Registry, name: str) -> tuple[str, list[str]]:
    found = names.load_class(name)
    return found.__doc__ or "", list(inspect.signature(found).parameters)


def _read(target: str) -> tuple[str, list[str]]:
    """A built-in dataclass's docstring and fields, from its source: importing it would wait for torch."""
    module, _, name = target.partition(":")
    tree = ast.parse(ROOT.joinpath(*module.split(".")).with_suffix(".py").read_bytes())
    homes = {each.name: node.module for node in tree.body if isinstance(node, ast.ImportFrom) for each in node.names}
    (found,) = (node for node in tree.body if isinstance(node, ast.ClassDef) and node.name == name)
    fields = [
        field for base in map(ast.unparse, found.bases) for field in _read(f"{homes.get(base, module)}:{base}")[1]
    ]
    for node in found.body:
        if isinstance(node, ast.AnnAssign) and not ast.unparse(node.annotation).startswith("ClassVar"):
            fields.append(ast.unparse(node.target))
    return ast.get_docstring(found) or "", list(dict.fromkeys(fields))


def _suites() -> Entries:
    for name, path in built_in_suites().items():
        yield name, path.read_text("utf-8").partition("\n")[0].removeprefix("# ")


def _experiments(out: Path) -> Entries:
    from bench.store.store import Store

    for seeds in Store(out).commands():
        first = seeds[0]
        experiment = seeds[0].experiment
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
