"""Finds defences and attacks by name: the built-ins, entry points, and FILE.py:Class."""

import inspect
import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any, get_origin

from pydantic import JsonValue, TypeAdapter, ValidationError

from attacks.faults import one_line
from bench.config import imports
from bench.config.experiment import Named, parse_number
from bench.errors import PLUGIN_ERRORS, InputError, unknown
from bench.machine import crashes

# A path may hold an @ too, so parameters are only the @key=value pairs at the end.
_SPEC = re.compile(r"(?P<name>.*?)(?P<parameters>(?:@\s*[\w-]+\s*=[^@]*)*)", re.DOTALL)


def squash(name: str) -> str:
    """Case and punctuation don't tell names apart: "Anti-adv" is "antiadv"."""
    return re.sub(r"[\s_-]", "", name.lower())


@dataclass
class Registry:
    kind: str
    built_in: dict[str, str]
    interfaces: tuple[tuple[str, ...], ...]
    """An entry has all the methods of one of these."""

    @cached_property
    def entries(self) -> dict[str, str]:
        """Name -> module:Class. A plugin can't replace a built-in."""
        plugins = {point.name: point.value for point in entry_points(group=f"defense_bench.{self.kind}s")}
        taken = {squash(name) for name in self.built_in}
        return self.built_in | {name: target for name, target in plugins.items() if squash(name) not in taken}

    def name(self, text: str, folder: Path) -> Named:
        """`text` in its usual spelling. Imports nothing."""
        name, parameters = split(text)
        suffix = "".join(f"@{key}={value}" for key, value in parameters.items())
        file, colon, attribute = name.rpartition(":")
        if file.endswith(".py"):
            path = (folder / Path(file).expanduser()).resolve()
            return Named(label=name + suffix, source=f"{path}:{attribute}{suffix}")
        if name.endswith(".py"):
            raise InputError(f"Name the class in that file: {name}:Class.")
        if "@" in name:
            raise InputError(f"In {text!r}, write each parameter as @key=value.")
        usual = name if colon else {squash(entry): entry for entry in self.entries}.get(squash(name))
        if usual is None:
            raise unknown(self.kind, name, self.entries)
        if usual in self.built_in and "file" in parameters:
            return Named(
                label=usual + suffix,
                source=f"{usual}@file={(folder / Path(parameters['file']).expanduser()).resolve()}",
            )
        return Named(label=usual + suffix, source=usual + suffix)

    def name_all(self, texts: Iterable[str], folder: Path) -> tuple[Named, ...]:
        distinct: dict[str, Named] = {}
        for named in (self.name(text, folder) for text in texts):
            distinct.setdefault(named.source, named)
        return tuple(distinct.values())

    def load_class(self, name: str) -> Any:
        return imports.load_attribute(self.entries.get(name, name))

    def build(self, source: str) -> Any:
        name = split(source)[0]
        arguments = self.arguments(source)
        try:
            with crashes.step(f"making {source}"):
                instance = self.load_class(name)(**arguments)
        except PLUGIN_ERRORS as error:
            raise InputError(f"Can't make {source}: {one_line(error)}.") from error
        self.require_interface(instance, name)
        return instance

    def arguments(self, source: str) -> dict[str, Any]:
        """Its parameters, as the types that its class declares."""
        name, texts = split(source)
        factory = self.load_class(name)
        if not callable(factory):
            raise InputError(f"{name} is not a class.")
        declared = {squash(key): value for key, value in inspect.signature(factory).parameters.items()}
        arguments = {}
        for key, text in texts.items():
            if squash(key) not in declared:
                raise unknown(f"{name} parameter", key, [parameter.name for parameter in declared.values()])
            parameter = declared[squash(key)]
            arguments[parameter.name] = _convert(text, parameter, factory, source)
        return arguments

    def require_interface(self, instance: object, name: str) -> None:
        if not any(all(hasattr(instance, method) for method in methods) for methods in self.interfaces):
            raise InputError(f"{name} is no {self.kind}: it needs the methods {', '.join(self.interfaces[0])}.")


def parameters_of(instance: object) -> dict[str, JsonValue]:
    """An instance's constructor arguments, as plain JSON values."""
    names = [name for name in inspect.signature(type(instance)).parameters if hasattr(instance, name)]
    values = {name: getattr(instance, name) for name in names}
    plain: dict[str, JsonValue] = TypeAdapter(Any).dump_python(values, mode="json", fallback=repr)
    return plain


def split(text: str) -> tuple[str, dict[str, str]]:
    match = _SPEC.fullmatch(text.strip())
    assert match is not None
    pairs = [pair.split("=", 1) for pair in match["parameters"].split("@")[1:]]
    parameters = {key.strip(): value.strip() for key, value in pairs}
    if len(parameters) < len(pairs):
        raise InputError(f"{text!r} sets a parameter twice.")
    return match["name"].strip(), parameters


def _convert(text: str, parameter: inspect.Parameter, factory: Any, source: str) -> Any:
    kind = parameter.annotation
    if isinstance(kind, str):
        kind = inspect.signature(factory, eval_str=True).parameters[parameter.name].annotation
    if kind is parameter.empty:
        kind = str if parameter.default in (None, parameter.empty) else type(parameter.default)
    try:
        value: Any = text.split("+") if get_origin(kind) in (tuple, list) else text
        if "/" in text and kind in (float, float | None):
            value = parse_number(text)
        return TypeAdapter(kind).validate_python(value)
    except (ValueError, ZeroDivisionError) as error:
        reason = error.errors()[0]["msg"] if isinstance(error, ValidationError) else "it is not a number"
        raise InputError(f"In {source}, {parameter.name} can't be {text!r}: {reason}.") from None


DEFENSES = Registry(
    "defense",
    {
        "none": "defenses.none:NoDefense",
        "rfi": "defenses.rfi:Rfi",
        "rfi-opt": "defenses.rfi_opt:RfiOpt",
        "rfi-classwise": "defenses.rfi_classwise:RfiClasswise",
        "antiadv": "defenses.antiadv:AntiAdv",
        "sodef": "defenses.sodef:Sodef",
        "hedge": "defenses.hedge:Hedge",
        "tte": "defenses.tte:Tte",
        "jpeg": "defenses.jpeg:Jpeg",
        "bit-depth": "defenses.bit_depth:BitDepth",
        "resize-pad": "defenses.resize_pad:ResizePad",
        "noise": "defenses.noise:Noise",
        "ig-defense": "defenses.ig_defense:IgDefense",
        "dent": "defenses.dent:Dent",
        "soap": "defenses.soap:Soap",
        "aid": "defenses.aid:Aid",
        "diffpure": "defenses.diffpure:DiffPure",
        "tent": "defenses.tent:Tent",
        "smoothing": "defenses.smoothing:Smoothing",
        "ttc": "defenses.ttc:Ttc",
        "clipure": "defenses.clipure:CliPure",
        "confidence": "defenses.confidence:Confidence",
        "squeeze": "defenses.squeeze:Squeeze",
        "mahalanobis": "defenses.mahalanobis:Mahalanobis",
        "logit-scale": "defenses.logit_scale:LogitScale",
        "random-subspace": "defenses.random_subspace:RandomSubspace",
    },
    interfaces=(("fit", "wrap"),),
)
ATTACKS = Registry(
    "attack",
    {
        "apgd-ce": "attacks.library:ApgdCe",
        "apgd-dlr": "attacks.library:ApgdDlr",
        "autoattack": "attacks.library:AutoAttack",
        "square": "attacks.library:Square",
        "transfer": "attacks.transfer:Transfer",
        "fast": "attacks.fast:Fast",
        "eot": "attacks.fast:Eot",
        "bpda": "attacks.fast:Bpda",
        "evade": "attacks.evasion.search:Evade",
        "resend": "attacks.resend:Resend",
        "pgd": "attacks.pgd:Pgd",
        "examples": "bench.evaluation.given_examples:GivenExamples",
        "ascent": "attacks.audit.pieces:Ascent",
        "uncut": "attacks.audit.pieces:UncutAscent",
        "supplied": "attacks.audit.pieces:Supplied",
        "inner": "attacks.audit.pieces:Inner",
        "way-back": "attacks.audit.pieces:WayBack",
        "local-way-back": "attacks.audit.pieces:LocalWayBack",
        "twin": "attacks.audit.pieces:Twin",
        "hidden": "attacks.audit.pieces:Hidden",
        "ensemble": "attacks.audit.pieces:Ensemble",
        "smooth": "attacks.audit.pieces:Smooth",
        "feature-steps": "attacks.audit.pieces:FeatureSteps",
        "gate": "attacks.audit.gates:Gate",
        "rays": "attacks.audit.rays:RayS",
    },
    interfaces=(("run",), ("stages",)),
)
AUDIT = (
    "ascent",
    "uncut",
    "supplied",
    "inner",
    "way-back",
    "local-way-back",
    "twin",
    "smooth",
    "hidden",
    "ensemble",
    "feature-steps",
    "gate",
    "rays",
)
"""The audit's pieces, the cheapest first."""
CHECKS = "attacks.audit.checks:Checks"
LONGER = "attacks.audit.checks:Longer"
CURVE = "attacks.curve:Smallest"
HINTS = "attacks.transfer:HighestLoss"
"""The attack on the undefended model whose points other attacks get as `context.hints`."""
