"""Finds defences and attacks by name: the built-ins, entry points, and FILE.py:Class."""

import inspect
import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any, NamedTuple

from attacks.faults import one_line
from bench.config import imports, secrets
from bench.config.experiment import Named
from bench.config.parameters import declared_by, parse_value
from bench.errors import PLUGIN_ERRORS, InputError, unknown_name_error
from bench.machine import crashes

# A path may hold an @ too, so parameters are only the @key=value pairs at the end.
_NAME_AND_PARAMETERS = re.compile(r"(?P<name>.*?)(?P<parameters>(?:@\s*[\w-]+\s*=[^@]*)*)", re.DOTALL)


class NameAndParameters(NamedTuple):
    """The parts of a text such as `rfi@k=20`."""

    name: str
    parameters: dict[str, str]
    """Each value as it was typed."""


def split(text: str) -> NameAndParameters:
    """Splits a typed defence or attack, such as `rfi@k=20`, into its name and its constructor's arguments as text.

    Raises InputError if a key comes twice.
    """
    match = _NAME_AND_PARAMETERS.fullmatch(text.strip())
    assert match is not None
    _, *assignments = match["parameters"].split("@")
    pairs = [assignment.split("=", 1) for assignment in assignments]
    parameters = {key.strip(): value.strip() for key, value in pairs}
    if len(parameters) < len(pairs):
        raise InputError(f"{text!r} sets a parameter twice.")
    return NameAndParameters(match["name"].strip(), parameters)


def normalised_name(name: str) -> str:
    """The form in which names are compared, without case, spaces, hyphens or underscores: Anti-adv is antiadv."""
    return re.sub(r"[\s_-]", "", name.lower())


def without_module(name: str) -> str:
    """The class's name alone, from `FILE.py:Class` or `package.module:Class`, as a short name for a user's plugin.

    A built-in's name is left as it is.
    """
    _, _, class_name = name.rpartition(":")
    return class_name


def absolute_path(path: str, folder: Path) -> Path:
    """A path that a user typed, resolved. It may start with ~, or be relative to `folder`."""
    return (folder / Path(path).expanduser()).resolve()


@dataclass
class Registry:
    """The defences or the attacks that can be named, and the way from a name to an instance."""

    kind: str
    """Which of the two it holds: `defense` or `attack`."""
    built_in: dict[str, str]
    """For each built-in's name, its `module:Class`."""
    interfaces: tuple[tuple[str, ...], ...]
    """An instance must have all the methods of one of these."""
    requirement: str
    """That rule, for a user whose object breaks it."""
    adapters: str
    """The module whose `adapt` and `build` give users' code those methods. It is loaded late, as it needs torch."""

    @cached_property
    def entries(self) -> dict[str, str]:
        """The `module:Class` of every defence, or attack, that users can ask for by a short name.

        They are the built-in ones, and those of installed packages' entry points, which can't replace a built-in.
        """
        taken = {normalised_name(name) for name in self.built_in}
        installed = entry_points(group=f"defense_bench.{self.kind}s")
        return self.built_in | {
            point.name: point.value for point in installed if normalised_name(point.name) not in taken
        }

    def name(self, text: str, folder: Path) -> Named:
        """Turns a typed defence or attack into a label for tables, and a source from which any process can build it.

        Names get their registered spelling, and the source's paths are absolute. Imports nothing.

        Args:
            text: A registered name, `FILE.py:Class` or `package.module:Class`, with any `@key=value` after it.
            folder: What relative paths in it start from.
        """
        name, parameters = split(text)
        suffix = "".join(f"@{key}={value}" for key, value in parameters.items())
        shown = secrets.masked(suffix, read=())  # a label is the same whatever code has run before
        location, colon, class_name = name.rpartition(":")
        if location.endswith(".py"):
            return Named(label=name + shown, source=f"{absolute_path(location, folder)}:{class_name}{suffix}")
        if name.endswith(".py"):
            raise InputError(f"Name the class in that file: {name}:Class.")
        if "@" in name:
            raise InputError(f"In {text!r}, write each parameter as @key=value.")
        if not colon:
            name = self._usual_spelling(name)
        # `examples@file=F.npz` attacks with the user's own images. Its path is made absolute, for workers elsewhere.
        if name in self.built_in and "file" in parameters:
            return Named(label=name + shown, source=f"{name}@file={absolute_path(parameters['file'], folder)}")
        return Named(label=name + shown, source=name + suffix)

    def name_all(self, texts: Iterable[str], folder: Path) -> tuple[Named, ...]:
        """Turns a typed list, such as `--attacks`, into labels and loadable names, in order and without repeats."""
        by_source: dict[str, Named] = {}
        for text in texts:
            named = self.name(text, folder)
            by_source.setdefault(named.source, named)
        return tuple(by_source.values())

    def load_class(self, name: str) -> Any:
        """Imports a defence's or attack's class, given its short name, `FILE.py:Class` or `package.module:Class`."""
        reference = self.entries.get(name, name)
        return imports.load_attribute(re.sub("^foolbox:", "foolbox.attacks:", reference))

    def build(self, source: str) -> Any:
        """Makes the defence or attack that a source such as `rfi@k=20` names. Raises InputError if that fails."""
        name = split(source).name
        arguments = self.arguments(source)
        try:
            # The step is named so that, if the constructor kills the process, the error can blame it.
            with crashes.step(f"making {source}"):
                instance = self.load_class(f"{self.adapters}:build")(self.load_class(name), arguments)
        except PLUGIN_ERRORS as error:
            raise InputError(f"Can't make {source}: {one_line(error)}.") from error
        self.require_interface(instance, name)
        return instance

    def adapt(self, given: Any) -> Any:
        """A user's object with the methods of its kind, if it can do without: a transform serves as a defence."""
        return self.load_class(f"{self.adapters}:adapt")(given)

    def arguments(self, source: str) -> dict[str, Any]:
        """The keyword arguments for the constructor of the defence or attack that a text such as `rfi@k=20` names.

        Each value is converted to its parameter's type. Raises InputError for an unknown key or a bad value.
        """
        name, typed_values = split(source)
        factory = self.load_class(name)
        if not callable(factory) and not self.has_interface(factory):
            raise InputError(f"{name} is not a class.")
        parameters = declared_by(factory)
        if parameters is None and typed_values:
            raise InputError(f"{name} is an object, which takes no parameters. Name its class to set them.")
        declared = {normalised_name(key): parameter for key, parameter in (parameters or {}).items()}
        takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in declared.values())
        arguments = {}
        for key, text in typed_values.items():
            if takes_any and key.isidentifier():
                declared.setdefault(normalised_name(key), inspect.Parameter(key, inspect.Parameter.KEYWORD_ONLY))
            if normalised_name(key) not in declared:
                raise unknown_name_error(f"{name} parameter", key, [parameter.name for parameter in declared.values()])
            parameter = declared[normalised_name(key)]
            arguments[parameter.name] = parse_value(text, parameter, factory, source)
        return arguments

    def has_interface(self, instance: object) -> bool:
        """Whether an object can serve as a defence, or an attack: it has all the methods of one of `interfaces`.

        A defence needs `fit` and `wrap`, and an attack either `run` or `stages`.
        """
        return any(all(hasattr(instance, method) for method in methods) for methods in self.interfaces)

    def require_interface(self, instance: object, name: str) -> None:
        """Raises InputError if a user's object, called `name`, lacks the methods that a defence or an attack needs."""
        if not self.has_interface(instance):
            raise InputError(f"{name} is no {self.kind}: {self.requirement}.")

    def _usual_spelling(self, typed_name: str) -> str:
        """The registered name that a user meant, whatever its case, spaces, - and _. Raises InputError if none is."""
        spellings = {normalised_name(name): name for name in self.entries}
        if normalised_name(typed_name) not in spellings:
            raise unknown_name_error(self.kind, typed_name, self.entries)
        return spellings[normalised_name(typed_name)]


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
        "meansparse": "defenses.meansparse:MeanSparse",
        "mixednuts": "defenses.mixednuts:MixedNuts",
        "mta": "defenses.mta:Mta",
        "r-tpt": "defenses.r_tpt:RTpt",
        "confidence": "defenses.confidence:Confidence",
        "squeeze": "defenses.squeeze:Squeeze",
        "mahalanobis": "defenses.mahalanobis:Mahalanobis",
        "logit-scale": "defenses.logit_scale:LogitScale",
        "random-subspace": "defenses.random_subspace:RandomSubspace",
    },
    interfaces=(("fit", "wrap"),),
    requirement="it must map images to images, take the model as a first argument `model`, or have the method wrap",
    adapters="defenses.adapters",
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
        "eot": "attacks.eot:Eot",
        "bpda": "attacks.fast:Bpda",
        "evade": "attacks.evasion.search:Evade",
        "resend": "attacks.eot:Resend",
        "pgd": "attacks.pgd:Pgd",
        "examples": "bench.evaluation.given_examples:GivenExamples",
        "ascent": "attacks.audit.adaptive:Ascent",
        "uncut": "attacks.audit.adaptive:UncutAscent",
        "supplied": "attacks.audit.adaptive:Supplied",
        "inner": "attacks.audit.adaptive:Inner",
        "way-back": "attacks.audit.adaptive:WayBack",
        "local-way-back": "attacks.audit.adaptive:LocalWayBack",
        "hidden": "attacks.audit.adaptive:Hidden",
        "feature-matching": "attacks.audit.feature_matching:FeatureMatching",
        "gate": "attacks.audit.gates:Gate",
        "rays": "attacks.audit.rays:RayS",
        **dict.fromkeys(["smooth", "twin", "ensemble", "feature-steps"], "attacks.audit.ranking:BestPiece"),
    },
    interfaces=(("run",), ("stages",)),
    requirement="it needs the methods run",
    adapters="attacks.other_libraries",
)
AUDIT_ATTACKS = (
    "ascent",
    "uncut",
    "supplied",
    "inner",
    "way-back",
    "local-way-back",
    "hidden",
    "feature-matching",
    "gate",
    "rays",
)
"""The adaptive attacks that the audit runs, the cheapest first."""
AUDIT_TESTS = "attacks.audit.checks:Checks"
"""The audit's tests of whether those attacks work on a row."""
AUDIT_LONGER_RUNS = "attacks.audit.checks:Longer"
"""The audit's longer runs, for a row where the tests found that they break more images."""
CURVE_SEARCH = "attacks.curve:Smallest"
"""The search for each image's smallest breaking radius, for `--curve`."""
RANDOM_CURVE_POINT = "attacks.expected_curve:CurvePoint"
"""The attack at each eps of a random defence's curve."""
TRANSFER_ATTACK = "attacks.transfer:HighestLoss"
"""The attack on the undefended model that makes the transfer examples, which other attacks get as `context.hints`."""
