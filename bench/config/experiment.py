"""What to measure (an experiment) and what with (resources). Neither imports torch."""

import math
import re
from typing import Annotated, Literal, NamedTuple

from pydantic import BaseModel, ConfigDict, Field, StringConstraints

from bench.errors import InputError

Norm = Literal["Linf", "L2", "L1"]
Preprocess = Literal["Res256Crop224", "BicubicRes256Crop224", "Res224", "Crop288"]
Precision = Literal["auto", "float32", "tf32", "bf16"]
ZERO_SHOT = "zero-shot"
DEFAULT_PROMPT = "a photo of a {}."
HUBS = ("timm", "torchvision", "hf", ZERO_SHOT)
IMAGENET_EPS = {"Linf": "4/255"}
DEMO_MODEL = "digits-cnn"
ATTACKER = ("tries", "poison")
LATER_OPTIONS = (*ATTACKER, "curve", "corruptions")
GENERATE = "generate"
DEFAULT_ATTACKS = ("apgd-ce", "apgd-dlr", "autoattack", "transfer")


class NormRules(NamedTuple):
    """What reading the settings needs to know of a norm. Its geometry is in `attacks.norms`, which imports torch."""

    default_eps: str
    covers_everything: float
    """The eps from which any image can become any other."""


NORMS = {"Linf": NormRules("8/255", 1), "L2": NormRules("0.5", math.inf), "L1": NormRules("12", math.inf)}
DEFAULT_EPS = {name: rules.default_eps for name, rules in NORMS.items()}

# These go into a batch script, so they hold nothing that a shell would read.
SlurmWord = Annotated[str, StringConstraints(pattern=r"^[A-Za-z0-9_.,:-]+$")]


class Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, protected_namespaces=())


class Named(Strict):
    label: str
    """As it was typed, in its usual spelling."""
    source: str
    """As any process can load it: a file's path is absolute."""
    title: str | None = None
    """What the user put before `=`. Tables show it in place of the label."""
    parts: tuple[str, ...] = ()
    """For `A+B`, the source of each."""

    @property
    def shown(self) -> str:
        return self.title or self.label


class ModelSpec(Named):
    dataset: str
    data: str | None = None
    """A local folder; without one, the data set's own download."""
    preprocess: Preprocess | None = None
    """For images in files. Default: the model's own."""
    prompts: tuple[str, ...] = ()
    classes: tuple[str, ...] = ()
    """These two are for a zero-shot model. Without names for the classes, it takes the data's."""

    @property
    def is_zero_shot(self) -> bool:
        return self.source.startswith(f"{ZERO_SHOT}:")


class ThreatSpec(Strict):
    norm: Norm
    eps: str

    @property
    def radius(self) -> float:
        return parse_number(self.eps)


class Experiment(Strict):
    models: tuple[ModelSpec, ...]
    defenses: tuple[Named, ...]
    """The first is always `none`."""
    attacks: tuple[Named, ...]
    threats: tuple[ThreatSpec, ...]
    n: int | None = None
    train_n: int | None = None
    """How many training images defences are fitted on. Default: all."""
    seed: int = 0
    precision: Precision = "auto"
    evidence: bool = True
    audit: Literal["gains", "all", "off"] = "gains"
    skip_unsuited: bool = False
    """Whether a defence that doesn't apply to a model is listed with the reason, rather than refused."""
    seeds: tuple[int, ...] = ()
    """Where the command named several: all of them. Each is an experiment of its own, with that `seed`."""
    split: Literal["test", "val"] = "test"
    baseline: str = "none"
    """The label of the defence that verdicts compare with."""
    model_dir: str = "models"
    folder: str = "."
    """The working folder, for modules and downloads that are found from there."""
    tries: int | None = None
    """How often the attacker may send an image. Without it, a random defence is judged by its majority."""
    poison: int | None = None
    """How many images of each batch the attacker chooses."""
    curve: bool = False
    corruptions: str | None = None
    """A folder, or `GENERATE`."""

    @property
    def attacker(self) -> dict[str, int]:
        """What it may do beyond moving an image within eps."""
        return {name: value for name in ATTACKER if (value := getattr(self, name))}

    def for_its_id(self) -> dict[str, object]:
        """Without the options that it doesn't use, so that a new one leaves stored ids as they are."""
        models = [
            spec.model_dump(exclude=None if spec.is_zero_shot else {"prompts", "classes"}) for spec in self.models
        ]
        return self.model_dump(exclude={name for name in LATER_OPTIONS if not getattr(self, name)}) | {"models": models}

    def for_each_seed(self) -> list["Experiment"]:
        return [self.model_copy(update={"seed": seed}) for seed in self.seeds or [self.seed]]

    @property
    def nominal_precision(self) -> Precision:
        """`auto` is float32, in which a GPU may round convolutions to TF32. Each cell says whether it may."""
        return "float32" if self.precision == "auto" else self.precision


class SlurmOptions(Strict):
    partition: SlurmWord | None = None
    account: SlurmWord | None = None
    gpus: int = Field(default=1, ge=0, le=1)
    cpus: int = Field(default=1, ge=1)
    memory_gb: int | None = Field(default=None, ge=1)
    minutes: int = Field(default=240, ge=1)
    array_size: int = Field(default=100, ge=1)


class Resources(Strict):
    device: str = "auto"
    batch_size: int | None = None
    workers: int | None = None
    compile: bool = False
    executor: Literal["local", "slurm"] = "local"
    slurm: SlurmOptions = SlurmOptions()
    timing: bool = True
    """Whether to time each row. It is here as it changes no accuracy, and so not the experiment's id."""
    budget: float | None = None
    """The seconds after which a run stops."""

    @property
    def slurm_gpus(self) -> int:
        return 0 if self.device.strip().lower() == "cpu" else self.slurm.gpus


def parse_number(text: str) -> float:
    """A decimal, or a fraction such as 8/255."""
    numerator, slash, denominator = text.partition("/")
    return float(numerator) / float(denominator if slash else 1)


def parse_duration(text: object) -> float:
    """In seconds. A bare number could be in any unit, so it is refused."""
    units = {"s": 1, "m": 60, "h": 3600, "d": 86400}
    amount = r"(\d*\.?\d+)(s|sec|m|min|h|d)"
    typed = "".join(str(text).lower().split())
    if not re.fullmatch(f"({amount})+", typed):
        raise ValueError("give a time with its unit, s, m, h or d, such as 90m or 2h")
    seconds = sum(float(number) * units[unit[0]] for number, unit in re.findall(amount, typed))
    if not seconds:
        raise ValueError("it must be more than 0")
    return seconds


def parse_threat(norm: Norm, eps: str) -> ThreatSpec:
    eps = "".join(eps.split())
    try:
        radius = parse_number(eps)
    except (ValueError, ZeroDivisionError):
        radius = math.nan
    if not 0 <= radius < math.inf:
        raise InputError(f"eps {eps!r} is not a number from 0 up. Write it like 8/255 or 0.031.")
    if radius >= NORMS[norm].covers_everything:
        raise InputError(f"eps {eps} covers the whole pixel range [0, 1] in {norm}. Did you mean {radius:g}/255?")
    return ThreatSpec(norm=norm, eps=eps)
