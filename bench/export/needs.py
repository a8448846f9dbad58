"""Finds what it takes to check an experiment elsewhere, by loading it as `verify` would and watching."""

import math
import os
import sys
from contextlib import chdir, suppress
from dataclasses import dataclass, field
from importlib import metadata
from pathlib import Path

import torch

from attacks.faults import one_line
from bench.config import imports, registry, suite
from bench.config.experiment import DEMO_MODEL, ModelSpec
from bench.config.hashing import source
from bench.data.split import Split
from bench.errors import PLUGIN_ERRORS, InputError
from bench.execution import restore
from bench.execution.run import Run
from bench.export.file_kinds import is_data_set, is_published, is_users
from bench.export.privacy import may_be_secret
from bench.machine import devices, files_read
from bench.models import loading
from bench.models.loaders import demo
from bench.models.model_and_data import PROBE_IMAGES
from bench.store.manifest import Manifest
from bench.store.notes import FitNote
from bench.store.plan import ModelPlan
from bench.store.store import Store

MAX_TRAINING_VALUES = 2**30
RECORDS = ("experiments", "cells", "fitted", "notes", "probes")
"""The store's own folders."""


@dataclass
class Needs:
    files: set[Path] = field(default_factory=set)
    folders: set[Path] = field(default_factory=set)
    import_roots: set[Path] = field(default_factory=set)
    sources: dict[str, str] = field(default_factory=dict)
    images: dict[str, Split] = field(default_factory=dict)
    training: dict[str, Split] = field(default_factory=dict)
    by_name: set[str] = field(default_factory=set)
    """What the reviewer must fetch or install."""
    secrets: set[Path] = field(default_factory=set)
    problems: dict[str, list[str]] = field(default_factory=dict)
    """By command id: why it can't be checked."""

    def add(self, store: Store, manifest: Manifest, device: torch.device) -> None:
        experiment = manifest.experiment
        folder = Path(experiment.folder)
        self.folders.add(folder)
        loaded = Run.open(store, manifest, device, cores=1)
        modules = set(sys.modules)
        earlier = self.files
        self.files = set()
        sys.path.append(str(folder))
        try:
            with (
                chdir(folder if folder.is_dir() else "."),
                imports.frozen(),
                devices.arithmetic(),
                files_read.recording(with_code=True) as read,
            ):
                for model, plan in enumerate(store.plans(manifest)):
                    try:
                        if plan:
                            self._add_model(loaded, model, plan)
                    except PLUGIN_ERRORS as error:
                        self._add_problem(manifest, f"{experiment.models[model].shown}: {_cause(error)}")
                self._add_plugins(manifest)
                self.files |= set(imports.files_run())
                self._add_modules(set(sys.modules) - modules)
        finally:
            sys.path.remove(str(folder))
        for path in map(Path, read):
            self._add_file(path, store, manifest)
        secrets = {path for path in self.files if may_be_secret(path, folder)}
        self.secrets |= secrets
        self.files = (earlier | self.files) - self.secrets
        for path in sorted(secrets):
            if path.suffix == ".py":
                self._add_problem(manifest, f"{path} is left out. Keep any secret in a file of its own")

    def _add_problem(self, manifest: Manifest, text: str) -> None:
        self.problems.setdefault(manifest.command_id, []).append(text)

    def _add_file(self, path: Path, store: Store, manifest: Manifest) -> None:
        models = manifest.experiment.models
        downloads = Path(manifest.experiment.folder, "data")
        if is_published(path):
            repositories = [part.removeprefix("models--") for part in path.parts if part.startswith("models--")]
            self.by_name |= {name.replace("--", "/") for name in repositories}
        elif (
            is_users(path)
            and not any(path.is_relative_to(store.root / name) for name in (*RECORDS, "locks", "store.json"))
            and not any(is_data_set(path, Path(spec.data or downloads)) for spec in models)
            and not any(path in _zoo_files(spec, manifest) for spec in models)
        ):
            self.files.add(path)

    def _add_model(self, loaded: Run, model: int, plan: ModelPlan) -> None:
        store = loaded.store
        manifest = loaded.manifest
        plugins = loaded.plugins
        spec = manifest.experiment.models[model]
        facts = manifest.models[model]
        if any(named.source.startswith("<") for named in (spec, *manifest.experiment.defenses)):
            raise InputError("it was passed to `evaluate` as an object, so no file holds it")
        model_and_data = loaded.loader.unchanged(model, facts)
        self._add_weights(spec)
        # A stored block may reach past n, and is checked whole.
        cells = [cell for row in plan.rows for cell in row.all_cells()]
        stops = [stop for cell in cells for _, stop in store.cell(cell.key).covering(0, facts.n)]
        # So is the last batch of a defence that depends on it.
        sizes = {row.key.batch_size for row in plan.rows}
        stops += [-(-stop // size) * size for stop in stops for size in sizes if size]
        count = min(len(model_and_data.test), max(PROBE_IMAGES, facts.n, *stops))
        if count > len(self.images.get(facts.data, ())):
            self.images[facts.data] = model_and_data.test.picked(torch.arange(count))
        for row in {row.classifier: row for row in plan.rows if row.columns}.values():
            plugin = plugins.defenses[row.defense]
            try:
                restore.defended_model(loaded, model, plan, row)
                if row.key.defense_code not in ("", plugin.code):
                    raise InputError("its code was edited after the run")
            except PLUGIN_ERRORS as error:
                self._add_problem(manifest, f"{manifest.row_name(model, row.defense)}: {_cause(error)}")
        if "train" in vars(model_and_data) and model_and_data.train is not None:  # a defence had to be fitted again
            if len(model_and_data.train) * math.prod(model_and_data.train.shape) > MAX_TRAINING_VALUES:
                raise InputError("a defence keeps its fit on `self`, and the training set is too large to pack")
            self.training[f"{manifest.id}/{model}"] = model_and_data.train
        for name in plan.files:
            note = store.load(name.removesuffix(".json"), FitNote) if name.startswith("notes/") else None
            for file, digest in note.files.items() if note else ():
                if files_read.digest(file) == digest:
                    self._add_file(Path(file), store, manifest)
        for name in filter(
            None, (stage.declared.source_model for attack in plugins.attacks for stage in attack.stages)
        ):
            model_and_data.source(name)

    def _add_weights(self, spec: ModelSpec) -> None:
        if spec.source == DEMO_MODEL:
            self.sources[DEMO_MODEL] = str(demo.checkpoint())
            self.files.add(demo.checkpoint())
        elif suite.is_from_hub(spec.source) and (folder := Path(spec.source.partition(":")[2])).is_dir():
            # Native code reads these. Its other files are seen as it loads.
            unseen = [
                file for name in ("model*.safetensors", "tokenizer.json", "*.model") for file in folder.glob(name)
            ]
            self.files |= {Path(os.path.abspath(file)) for file in unseen}
        elif suite.is_from_hub(spec.source) or suite.is_from_zoo(spec.source):
            self.by_name.add(spec.source)
        elif Path(spec.source).is_file():
            self.files.add(Path(spec.source))
        elif not spec.source.rpartition(":")[0].endswith(".py"):
            self._add_modules({spec.source.rpartition(":")[0]})

    def _add_plugins(self, manifest: Manifest) -> None:
        """Those that were named as modules, which may have been imported before the watching began."""
        experiment = manifest.experiment
        for names, rows in ((registry.DEFENSES, experiment.defenses), (registry.ATTACKS, experiment.attacks)):
            for name in {registry.split(each)[0] for named in rows for each in named.parts or [named.source]}:
                target = names.entries.get(name, name)
                module = target.rpartition(":")[0]
                if module in sys.modules and name not in names.built_in:
                    self._add_modules({module})
                    if is_users(Path(sys.modules[module].__file__ or "")):
                        self.sources[name] = target
                    else:
                        packages = metadata.packages_distributions().get(module.partition(".")[0], [])
                        self.by_name |= {f"{package}=={metadata.version(package)}" for package in packages}

    def _add_modules(self, names: set[str]) -> None:
        for name in names:
            namespace = getattr(sys.modules.get(name), "__dict__", {})
            file = source.file_of(namespace) if isinstance(namespace.get("__file__"), str) else None
            if file and is_users(file):
                self.files |= set(source.files_of(namespace, skip=source.OUR_PACKAGES))
                self.import_roots.add(file.parents[name.count(".") + (file.name == "__init__.py")])


def _cause(error: BaseException) -> str:
    return str(error).partition("\n")[0].rstrip(".") if isinstance(error, InputError) else one_line(error)


def _zoo_files(spec: ModelSpec, manifest: Manifest) -> list[Path]:
    with suppress(InputError):
        if entry := loading.zoo_entry(spec, manifest.experiment):
            return list(entry.files)
    return []
