"""Turns a suite file and command-line flags into an experiment."""

import reprlib
import tomllib
import zipfile
from collections import Counter
from pathlib import Path
from typing import Annotated, Any, Literal, get_args

from pydantic import BeforeValidator, Field, ValidationError, model_validator

from bench.config import baselines, grammar, prompts, registry, wrappers
from bench.config import experiment as config
from bench.config.experiment import Experiment, ModelSpec, Named, Resources, SlurmOptions, Strict, ThreatSpec
from bench.errors import InputError, unknown

BUILT_IN = Path(__file__).parent / "suites"
MAX_SUITE_BYTES = 2**20
MAX_CELLS = 100_000
MAX_TRIES = 1000
CHECKPOINT_SUFFIX = ".safetensors"

Flags = dict[str, Any]
"""Values as a user typed them, by option, before `Settings` has checked them."""


def _items(value: Any) -> Any:
    """A comma list or a TOML array, without blanks."""
    items = value.split(",") if isinstance(value, str) else value if isinstance(value, list | tuple) else [value]
    items = [str(item).strip() if isinstance(item, str | int | float) else item for item in items]
    return [item for item in items if item != ""]


def _spelling(choices: Any) -> BeforeValidator:
    usual = {registry.squash(choice): choice for choice in get_args(choices)}
    return BeforeValidator(lambda value: usual.get(registry.squash(value), value) if isinstance(value, str) else value)


Items = Annotated[list[str], BeforeValidator(_items)]
Norm = Annotated[config.Norm, _spelling(config.Norm)]
SplitName = Literal["test", "val"]
DatasetName = Literal["cifar10", "cifar100", "digits", "imagenet"]
Dataset = Annotated[DatasetName, _spelling(DatasetName)]
Preprocess = Annotated[config.Preprocess, _spelling(config.Preprocess)]


class SuiteModel(Strict):
    name: str
    label: str | None = None
    dataset: Dataset | None = None
    preprocess: Preprocess | None = None


class SuiteThreat(Strict):
    norm: Norm
    eps: Items


class Settings(Strict):
    """The keys of a suite file, which are also `run`'s flags."""

    models: Annotated[
        list[Annotated[SuiteModel, BeforeValidator(lambda item: {"name": item} if isinstance(item, str) else item)]],
        BeforeValidator(_items),
    ] = []
    dataset: Dataset | None = None
    data: str | None = None
    preprocess: Preprocess | None = None
    prompt: Annotated[list[str], BeforeValidator(lambda value: [value] if isinstance(value, str) else value)] = []
    classes: str | list[str] | None = None
    """A file with a name a line, or the names."""
    model_dir: str = "models"
    defenses: Items = []
    attacks: Items = list(config.DEFAULT_ATTACKS)
    norm: Norm | None = None
    """The first, where the key lists several."""
    norms: list[Norm] = []
    eps: Items | None = None
    threats: list[SuiteThreat] = []
    n: int | None = None
    train_n: int | None = Field(default=None, ge=1)
    seed: int = Field(default=0, ge=0, lt=2**32)
    """The first, where the key lists several."""
    seeds: list[Annotated[int, Field(ge=0, lt=2**32)]] = Field(default=[], max_length=100)
    split: Annotated[SplitName, _spelling(SplitName)] = "test"
    baseline: str = "none"
    precision: Annotated[config.Precision, _spelling(config.Precision)] = "auto"
    tries: int | None = Field(default=None, ge=1, le=MAX_TRIES)
    poison: int | None = Field(default=None, ge=1)
    curve: bool = False
    corruptions: str | None = Field(default=None, min_length=1)
    evidence: bool = True
    audit: bool = True
    audit_all: bool = False
    skip_unsuited: bool = False
    fallback: Literal["demo"] | None = None
    """With no models named, the model, eps and n are that suite's."""
    device: str = "auto"
    batch_size: int | None = Field(default=None, ge=1)
    workers: int | None = Field(default=None, ge=1, le=256)
    compile: bool = False
    timing: bool = True
    budget: Annotated[float, BeforeValidator(config.parse_duration)] | None = None
    executor: Literal["local", "slurm"] = "local"
    slurm: SlurmOptions = SlurmOptions()

    @model_validator(mode="before")
    @classmethod
    def _lists(cls, values: Flags) -> Flags:
        for key, example in {"seed": "[0, 1, 2]", "norm": '["Linf", "L2"]'}.items():
            if f"{key}s" in values:
                raise ValueError(f"write several {key}s as {key} = {example}")
            if isinstance(values.get(key), str | list | tuple):
                items = _items(values[key])
                values = values | {key: items[0] if items else "", f"{key}s": items}
        return values


def built_in_suites() -> dict[str, Path]:
    return {path.stem: path for path in sorted(BUILT_IN.glob("*.toml"))}


def resolve(suite: str | None, flags: Flags) -> tuple[Experiment, Resources]:
    """Flags override the suite. Paths in a user's suite file are relative to that file."""
    flags = {key: value for key, value in flags.items() if value is not None}
    values, suite_folder = _read(suite) if suite is not None else ({}, Path.cwd())
    if validate(values, f"{suite}: ").fallback and "models" not in values | flags:
        values = {key: value for key, value in _read(values["fallback"])[0].items() if key != "defenses"} | values
    slurm = values.get("slurm", {}) | {key: value for key, value in flags.get("slurm", {}).items() if value is not None}
    if flags.get("norm") and validate(flags | {"slurm": {}}).norms != (validate(values).norms or ["Linf"]):
        values.pop("eps", None)  # a radius in one norm means nothing in the other
    settings = validate(values | flags | {"slurm": slurm})
    folders = {key: Path.cwd() if key in flags or key not in values else suite_folder for key in Settings.model_fields}

    settings = settings.model_copy(update={"models": [_labelled(each, folders["models"]) for each in settings.models]})
    threats = threats_of(settings)
    defenses = grammar.defenses(["none", *settings.defenses], folders["defenses"])
    seeds = tuple(dict.fromkeys(settings.seeds))
    cells = max(1, len(seeds)) * len(threats) * len(settings.models) * len(defenses) * max(1, len(settings.attacks))
    if cells > MAX_CELLS:
        raise InputError(f"This experiment has {cells:,} cells; the limit is {MAX_CELLS:,}. Split it.")
    if flags.get("audit_all") and not settings.audit:
        raise InputError("--audit-all and --no-audit contradict each other. Give one.")
    attacks = [name for name in settings.attacks if name.lower() != "none"]
    experiment = Experiment(
        models=_models(settings, folders, filter_by_dataset="dataset" in flags),
        defenses=defenses,
        attacks=registry.ATTACKS.name_all(attacks, folders["attacks"]),
        threats=threats,
        seeds=seeds if len(seeds) > 1 else (),
        baseline=baselines.find(settings.baseline, defenses),
        model_dir=_absolute(settings.model_dir, folders["model_dir"]),
        folder=str(Path.cwd()),
        audit="off" if not settings.audit else "all" if settings.audit_all else "gains",
        **settings.model_dump(include={"n", "train_n", "seed", "split", "precision", "evidence", "skip_unsuited"}),
        **settings.model_dump(include={*config.ATTACKER, "curve"}),
        corruptions=_corruptions(settings.corruptions, folders["corruptions"]),
    )
    return experiment, Resources(**settings.model_dump(include=set(Resources.model_fields)))


def _corruptions(text: str | None, folder: Path) -> str | None:
    if text is None or text.strip().lower() == config.GENERATE:
        return text and config.GENERATE
    return _absolute(text, folder)


def _read(suite: str) -> tuple[Flags, Path]:
    built_in = built_in_suites().get(suite.strip().lower())
    path = built_in or Path(suite).expanduser()
    if not path.is_file():
        raise InputError(f"No suite file {path}.") if path.suffix else unknown("suite", suite, built_in_suites())
    if path.stat().st_size > MAX_SUITE_BYTES:
        raise InputError(f"{path} is over the limit of 1 MiB for a suite file. Split it.")
    try:
        return tomllib.loads(path.read_text("utf-8-sig")), Path.cwd() if built_in else path.absolute().parent
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text, which TOML requires. Save it as UTF-8.") from None
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise InputError(f"{path} is not valid TOML: {error}") from None


def validate(values: Flags, where: str = "") -> Settings:
    try:
        return Settings.model_validate(values)
    except ValidationError as error:
        problem = min(error.errors(), key=lambda problem: problem["type"] != "extra_forbidden")
    keys = [part for part in problem["loc"] if isinstance(part, str)]
    if problem["type"] == "extra_forbidden":
        tables: dict[str, type[Strict]] = {"slurm": SlurmOptions, "models": SuiteModel, "threats": SuiteThreat}
        table = tables[keys[0]] if len(keys) > 1 else Settings
        raise InputError(f"{where}{unknown('key', keys[-1], table.model_fields)}")
    cause = problem["msg"].removeprefix("Value error, ")
    if not keys:
        raise InputError(f"{where}{cause}.")
    raise InputError(f"{where}{'.'.join(keys)} = {reprlib.repr(problem['input']):.80}: {cause}.")


def threats_of(settings: Settings) -> tuple[ThreatSpec, ...]:
    groups = [
        (threat.norm, threat.eps) for threat in settings.threats if threat.norm in (settings.norms or config.NORMS)
    ]
    norms = list(dict.fromkeys(settings.norms)) or [groups[0][0] if groups else "Linf"]
    if settings.eps is not None and len(norms) > 1:
        raise InputError(
            "One eps can't serve several norms. Leave it out for each norm's default, or list `threats` in a suite."
        )
    if settings.eps is not None:
        groups = [(norms[0], settings.eps)]
    groups += [(norm, [_default_eps(settings, norm)]) for norm in norms if norm not in dict(groups)]
    distinct: dict[tuple[int, float], ThreatSpec] = {}
    for norm, radii in groups:
        for threat in (config.parse_threat(norm, eps) for eps in radii or [""]):
            distinct.setdefault((list(config.NORMS).index(norm), threat.radius), threat)
    return tuple(distinct[key] for key in sorted(distinct))


def _default_eps(settings: Settings, norm: str) -> str:
    on_imagenet = {_dataset_of(entry, settings) == "imagenet" for entry in settings.models}
    if True not in on_imagenet:
        return config.DEFAULT_EPS[norm]
    if False in on_imagenet or norm not in config.IMAGENET_EPS:
        raise InputError(f"Give --eps: no one radius is standard in {norm} for these models.")
    return config.IMAGENET_EPS[norm]


def _dataset_of(entry: SuiteModel, settings: Settings) -> str | None:
    is_for_imagenet = is_from_hub(entry.name) and not entry.name.startswith(config.ZERO_SHOT)
    return entry.dataset or settings.dataset or ("imagenet" if is_for_imagenet else None)


def is_from_zoo(source: str) -> bool:
    return ":" not in source and source != config.DEMO_MODEL and not Path(source).is_absolute()


def is_from_hub(name: str) -> bool:
    return ":" in name and name.partition(":")[0] in config.HUBS


def _labelled(entry: SuiteModel, folder: Path) -> SuiteModel:
    label, name = grammar.without_label(entry.name, folder)
    return entry.model_copy(update={"name": name, "label": entry.label or label})


def _models(settings: Settings, folders: dict[str, Path], filter_by_dataset: bool) -> tuple[ModelSpec, ...]:
    entries = [entry for entry in settings.models if not filter_by_dataset or entry.dataset in (None, settings.dataset)]
    if not entries:
        raise InputError("No models to run. Give --models, or a --suite that has some for this --dataset.")
    datasets = {_dataset_of(entry, settings) for entry in entries}
    specs: dict[tuple[str, str], ModelSpec] = {}
    for entry in entries:
        named = name_model(entry.name, folders["models"])
        dataset, data = _data(entry, named.source, settings, folders["data"], several=len(datasets) > 1)
        named = named.model_copy(update={"title": entry.label})
        spec = ModelSpec(**dict(named), dataset=dataset, data=data, preprocess=entry.preprocess or settings.preprocess)
        if spec.is_zero_shot:
            spec = spec.model_copy(update=prompts.of(settings.prompt, settings.classes, folders["classes"]))
        specs[named.source, dataset] = grammar.merged(specs.get((named.source, dataset)), spec)
    if (settings.prompt or settings.classes) and not any(spec.is_zero_shot for spec in specs.values()):
        raise InputError("--prompt and --classes are for a model such as zero-shot:ORG/NAME, and this run has none.")
    for dataset in {spec.dataset for spec in specs.values()}:
        grammar.require_distinct([s.title for s in specs.values() if s.title and s.dataset == dataset], "models")
    labels = Counter((spec.label, spec.dataset) for spec in specs.values())
    return tuple(
        spec.model_copy(update={"label": spec.source}) if labels[spec.label, spec.dataset] > 1 else spec
        for spec in specs.values()
    )


def name_model(name: str, folder: Path) -> Named:
    file, _, function = name.rpartition(":")
    if file == config.ZERO_SHOT and Path(_absolute(function, folder)).is_dir():
        return Named(
            label=f"{file}:{Path(_absolute(function, folder)).name}", source=f"{file}:{_absolute(function, folder)}"
        )
    if file.endswith(".py"):
        return Named(label=f"{Path(file).name}:{function}", source=f"{_absolute(file, folder)}:{function}")
    if name.endswith(CHECKPOINT_SUFFIX) or is_torchscript(Path(_absolute(name, folder))):
        return Named(label=Path(name).name, source=_absolute(name, folder))
    if not is_from_hub(name) and (cure := wrappers.FOR_FILES.get(Path(name).suffix.lower())):
        raise InputError(
            f"{name} doesn't say how to build a model. Use FILE.py:function, returning an nn.Module:\n"
            + cure.format(path=repr(name))
        )
    return Named(label=name, source=name)


def is_torchscript(path: Path) -> bool:
    if not path.is_file() or not zipfile.is_zipfile(path):
        return False
    with zipfile.ZipFile(path) as archive:
        return any(name.endswith("/constants.pkl") for name in archive.namelist())


def _data(entry: SuiteModel, source: str, settings: Settings, folder: Path, several: bool) -> tuple[str, str | None]:
    """The data set's name, and its folder if it is local."""
    dataset = _dataset_of(entry, settings)
    if entry.name == config.DEMO_MODEL:
        if dataset not in (None, "digits") or settings.data:
            raise InputError("The demo model has its own data. Give --models to go with --data or --dataset.")
        return "digits", None
    if settings.data is None:
        return dataset or "cifar10", None
    data = Path(_absolute(settings.data, folder))
    subfolder = dataset or "cifar10"
    if (data / subfolder).is_dir() and not any(data.glob("test*")):
        data /= subfolder
    elif several:
        raise InputError(f"These models need two data sets. Pick one with --dataset, or put {subfolder}/ in {data}.")
    return dataset or ("cifar10" if is_from_zoo(source) else data.name), str(data)


def _absolute(path: str, folder: Path) -> str:
    return str((folder / Path(path).expanduser()).resolve())
