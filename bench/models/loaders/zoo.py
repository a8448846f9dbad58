"""RobustBench's model zoo, in its own cache layout. The only module that imports robustbench."""

import importlib
import sys
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from torch import nn

from attacks.faults import one_line
from bench.data.preprocessing import NAMED, Preprocessing
from bench.errors import InputError, say, unknown
from bench.machine.files import lock_beside
from bench.models.loaders import checkpoints

DATASETS = ("cifar10", "cifar100", "imagenet")


@cache
def _robustbench() -> Any:
    # robustbench imports `autoattack`, but the dependency that it installs is named `pyautoattack`.
    for suffix in ("", ".state"):
        sys.modules.setdefault(f"autoattack{suffix}", importlib.import_module(f"pyautoattack{suffix}"))
    with warnings.catch_warnings(action="ignore"):
        import robustbench

    return robustbench


def catalogue(dataset: str) -> dict[str, dict[str, Any]]:
    """Threat model -> ID -> entry."""
    datasets = {key.value: threats for key, threats in _robustbench().model_zoo.model_dicts.items()}
    return {threat.value: entries for threat, entries in datasets[dataset].items()}


@dataclass(frozen=True)
class ZooModel:
    name: str
    dataset: str
    threat: str
    model_dir: Path

    @classmethod
    def find(cls, name: str, dataset: str, norm: str, model_dir: Path) -> "ZooModel":
        """Prefers the entry that was trained for `norm`."""
        if dataset not in DATASETS:
            raise InputError(f"RobustBench has no models for {dataset}, so {name} must be FILE.py:function.")
        threats = catalogue(dataset)
        for threat in (norm, *threats):
            if name in threats.get(threat, {}):
                return cls(name, dataset, threat, model_dir)
        if others := [each for each in DATASETS if any(name in entries for entries in catalogue(each).values())]:
            raise InputError(f"RobustBench has {name} for {' and '.join(others)} only. Add --dataset {others[0]}.")
        raise unknown(f"{dataset} model", name, [name for entries in threats.values() for name in entries])

    @property
    def files(self) -> dict[Path, str]:
        """Each checkpoint's place in the cache, and its Google Drive ID."""
        path = self.model_dir / self.dataset / self.threat / f"{self.name}.pt"
        drive = catalogue(self.dataset)[self.threat][self.name].get("gdrive_id")
        if isinstance(drive, list):
            return {Path(f"{path}_m{index}.pt"): part for index, part in enumerate(drive)}
        return {path: drive} if drive else {}

    @property
    def preprocessing(self) -> Preprocessing | None:
        if self.dataset != "imagenet":
            return None
        # The three XCiTs have theirs in timm's registry instead.
        name = catalogue(self.dataset)[self.threat][self.name].get("preprocessing")
        return NAMED[name] if name else Preprocessing(224, 224, "bicubic")

    def architecture(self) -> nn.Module:
        """With random weights."""
        model: nn.Module = catalogue(self.dataset)[self.threat][self.name]["model"]()
        return model

    def load(self) -> nn.Module:
        contents = {path: _fetch(path, drive) for path, drive in self.files.items()}
        if len(contents) == 1 and not next(iter(contents)).name.endswith("_m0.pt"):
            # The library's loader strips prefixes wrongly, and for some models ignores missing weights.
            model = self.architecture()
            ((path, content),) = contents.items()
            checkpoints.load_into(model, _in_todays_layout(model, content), path)
            return model
        try:
            # Ensembles and timm's models each have assembly code of their own there.
            assembled: nn.Module = _robustbench().load_model(self.name, self.model_dir, self.dataset, self.threat)
        except Exception as error:
            raise InputError(f"Can't load {self.name}: {one_line(error)}\n`--suite demo` needs no download.") from None
        return assembled


def _in_todays_layout(model: nn.Module, content: Mapping[str, Any]) -> Mapping[str, Any]:
    """timm has moved the Swin transformer's layers since the zoo's checkpoints were saved."""
    from timm.models import swin_transformer

    swin = getattr(model, "model", None)
    if not isinstance(swin, swin_transformer.SwinTransformer):
        return content
    weights = {checkpoints.without_prefixes(key): value for key, value in checkpoints.weights_in(content).items()}
    moved: Mapping[str, Any] = swin_transformer.checkpoint_filter_fn(weights, swin)
    return moved


def _fetch(path: Path, drive: str) -> Mapping[str, Any]:
    link = f"https://drive.google.com/uc?id={drive}"
    if not path.exists():
        try:
            _download(path, drive)
        except Exception as error:
            raise InputError(
                f"{path} is missing, and downloading it failed ({one_line(error)[:80]}).\n"
                f"Save {link} there by hand. `--suite demo` needs no download."
            ) from None
    try:
        return checkpoints.read(path)
    except checkpoints.UnreadableError as error:
        raise InputError(f"{path} {error}.\nDelete it to download it again, or save {link} there by hand.") from None


def _download(path: Path, drive: str) -> None:
    """Only a file that reads as a checkpoint enters the cache, where the library would keep anything for ever."""
    scratch = path.with_suffix(".download")
    with lock_beside(path):
        if path.exists():
            return
        say(f"Downloading {path}")
        try:
            _robustbench().utils.gdown.download(id=drive, output=str(scratch))
            checkpoints.read(scratch)
            scratch.replace(path)
        finally:
            scratch.unlink(missing_ok=True)
