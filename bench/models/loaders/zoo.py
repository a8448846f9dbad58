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
from bench.errors import InputError, say, unknown_name_error
from bench.machine.files import lock_beside
from bench.models.loaders import checkpoints

DATASETS = ("cifar10", "cifar100", "imagenet")


@cache
def import_robustbench() -> Any:
    """The robustbench package, imported at first use and without its warnings."""
    # robustbench imports `autoattack`, but the dependency that it installs is named `pyautoattack`.
    for suffix in ("", ".state"):
        sys.modules.setdefault(f"autoattack{suffix}", importlib.import_module(f"pyautoattack{suffix}"))
    with warnings.catch_warnings(action="ignore"):
        import robustbench

    return robustbench


def catalogue(dataset: str) -> dict[str, dict[str, Any]]:
    """RobustBench's entries for one data set, by threat model (such as "Linf") and then by model ID."""
    datasets = {key.value: threats for key, threats in import_robustbench().model_zoo.model_dicts.items()}
    return {threat.value: entries for threat, entries in datasets[dataset].items()}


def _model_ids(dataset: str) -> list[str]:
    """The IDs of RobustBench's models for one data set, under every threat model, to advise on an unknown ID."""
    return [name for entries in catalogue(dataset).values() for name in entries]


@dataclass(frozen=True)
class ZooModel:
    """One model of RobustBench's zoo, and the folder in which its checkpoint is cached."""

    name: str
    dataset: str
    threat: str
    model_dir: Path

    @classmethod
    def find(cls, name: str, dataset: str, norm: str, model_dir: Path) -> "ZooModel":
        """The zoo's model with this ID. An unknown one is refused.

        Args:
            name: RobustBench's ID.
            dataset: The data set that it is for.
            norm: Where several threat models have that ID, the entry that was trained for this one is taken.
            model_dir: The folder of cached checkpoints.
        """
        if dataset not in DATASETS:
            raise InputError(f"RobustBench has no models for {dataset}, so {name} must be FILE.py:function.")
        threats = catalogue(dataset)
        for threat in (norm, *threats):
            if name in threats.get(threat, {}):
                return cls(name, dataset, threat, model_dir)
        others = [other for other in DATASETS if name in _model_ids(other)]
        if others:
            raise InputError(f"RobustBench has {name} for {' and '.join(others)} only. Add --dataset {others[0]}.")
        raise unknown_name_error(f"{dataset} model", name, _model_ids(dataset))

    @property
    def files(self) -> dict[Path, str]:
        """The Google Drive ID of each of the model's checkpoints, by its cached path. An ensemble has several."""
        path = self.model_dir / self.dataset / self.threat / f"{self.name}.pt"
        if self._is_ensemble:
            return {Path(f"{path}_m{index}.pt"): drive_id for index, drive_id in enumerate(self._entry["gdrive_id"])}
        drive_id = self._entry.get("gdrive_id")
        return {path: drive_id} if drive_id else {}

    @property
    def preprocessing(self) -> Preprocessing | None:
        """How the zoo resizes and crops ImageNet's photographs for this model. None for the other data sets."""
        if self.dataset != "imagenet":
            return None
        name = self._entry.get("preprocessing")
        # The three XCiTs name none here: theirs is in timm's registry.
        return NAMED[name] if name else Preprocessing(224, 224, "bicubic")

    def architecture(self) -> nn.Module:
        """The zoo model's network with random weights: to load a checkpoint into, or to time without a download."""
        model: nn.Module = self._entry["model"]()
        return model

    def load(self) -> nn.Module:
        """The zoo model's network with its trained weights, which are downloaded unless they are cached."""
        contents = {path: _read_or_download(path, drive_id) for path, drive_id in self.files.items()}
        if contents and not self._is_ensemble:
            # Not by the library's loader, which strips prefixes wrongly, and for some models ignores missing weights.
            model = self.architecture()
            ((path, content),) = contents.items()
            checkpoints.load_into(model, _in_current_swin_layout(model, content), path)
            return model
        try:
            # The library has code of its own to assemble ensembles, and timm's models, which list no `files`.
            assembled: nn.Module = import_robustbench().load_model(self.name, self.model_dir, self.dataset, self.threat)
        except Exception as error:
            raise InputError(f"Can't load {self.name}: {one_line(error)}\n`--suite demo` needs no download.") from None
        return assembled

    @property
    def _entry(self) -> dict[str, Any]:
        """RobustBench's record of this model: how to build it, where its weights are, and any preprocessing."""
        entry: dict[str, Any] = catalogue(self.dataset)[self.threat][self.name]
        return entry

    @property
    def _is_ensemble(self) -> bool:
        """Whether the zoo keeps this model as a checkpoint for each member, which only its own loader can assemble."""
        return isinstance(self._entry.get("gdrive_id"), list)


def _in_current_swin_layout(model: nn.Module, content: Mapping[str, Any]) -> Mapping[str, Any]:
    """A checkpoint's `content`, with its weights renamed if `model` is a Swin transformer.

    timm has moved that architecture's layers since the zoo's checkpoints were saved.
    """
    from timm.models import swin_transformer

    swin = getattr(model, "model", None)
    if not isinstance(swin, swin_transformer.SwinTransformer):
        return content
    weights = {checkpoints.without_prefixes(key): value for key, value in checkpoints.weights_in(content).items()}
    moved: Mapping[str, Any] = swin_transformer.checkpoint_filter_fn(weights, swin)
    return moved


def _read_or_download(path: Path, drive_id: str) -> Mapping[str, Any]:
    """The content of the checkpoint at `path`, which is fetched from Google Drive first if it is missing."""
    link = f"https://drive.google.com/uc?id={drive_id}"
    if not path.exists():
        try:
            _download(path, drive_id)
        except Exception as error:
            raise InputError(
                f"{path} is missing, and downloading it failed ({one_line(error)[:80]}).\n"
                f"Save {link} there by hand. `--suite demo` needs no download."
            ) from None
    try:
        return checkpoints.read(path)
    except checkpoints.UnreadableError as error:
        raise InputError(f"{path} {error}.\nDelete it to download it again, or save {link} there by hand.") from None


def _download(path: Path, drive_id: str) -> None:
    """Downloads a checkpoint from Google Drive to `path`, unless another process has just done so.

    It is kept only if it reads as a checkpoint, or else RobustBench's cache would hold an error page for ever.
    """
    scratch = path.with_suffix(".download")
    with lock_beside(path):
        if path.exists():
            return
        say(f"Downloading {path}")
        try:
            import_robustbench().utils.gdown.download(id=drive_id, output=str(scratch))
            checkpoints.read(scratch)
            scratch.replace(path)
        finally:
            scratch.unlink(missing_ok=True)
