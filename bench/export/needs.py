"""Finds what a bundle needs: it loads each experiment as `verify` would, and watches which files are read."""

import math
import os
import sys
from collections.abc import Iterator
from contextlib import chdir, contextmanager
from dataclasses import dataclass, field
from importlib import metadata
from pathlib import Path

import torch

from attacks.faults import one_line
from bench.config import imports, model_specs, registry, script_imports, secrets
from bench.config.experiment import DEMO_MODEL, Experiment, ModelSpec, Named
from bench.config.hashing import source
from bench.data.split import Split
from bench.errors import PLUGIN_ERRORS, InputError
from bench.evaluation import corruptions
from bench.execution import restore
from bench.execution.run import Run
from bench.export.bundle import corrupted_key, training_key
from bench.export.file_kinds import is_data_set, is_in_hub_cache, is_users_file
from bench.export.private_files import has_private_name
from bench.export.reopening import stored_images, was_given_as_object
from bench.machine import devices, environment, files_read
from bench.models import loading
from bench.models.loaders import demo
from bench.models.model_and_data import PROBE_IMAGES, ModelAndData
from bench.store.manifest import Manifest
from bench.store.notes import FitNote
from bench.store.plan import ModelPlan, RowPlan
from bench.store.store import RECORD_FOLDERS, Store


@dataclass
class Needs:
    """All that a reviewer needs to verify some experiments, besides their results folder."""

    # What the bundle packs.
    files: set[Path] = field(default_factory=set)
    """The user's code and weights, and whatever those read."""
    working_folders: set[Path] = field(default_factory=set)
    import_roots: set[Path] = field(default_factory=set)
    """The folders from which the user's modules were imported."""
    sources: dict[str, str] = field(default_factory=dict)
    """For a model or plugin that went by a name, the file or module that it stood for."""
    test_images: dict[str, Split] = field(default_factory=dict)
    """By the hash of a whole test set: as many of its first images as are needed."""
    training_images: dict[str, Split] = field(default_factory=dict)
    """By `training_key`, for defences that must be fitted again."""
    corrupted_images: dict[str, dict[str, Split]] = field(default_factory=dict)
    """By `corrupted_key`: a sample under each corruption and severity."""

    # What it leaves out.
    published: set[str] = field(default_factory=set)
    """The names of the models and packages that the reviewer must download or install."""
    private_files: set[Path] = field(default_factory=set)
    """The files that were read, but are made to hold secrets."""
    variables: set[str] = field(default_factory=set)
    """The names of the environment variables that the user's code reads."""
    problems: dict[str, list[str]] = field(default_factory=dict)
    """By a command's id: why it can't be verified from the bundle."""


def find_needs(store: Store, manifests: list[Manifest], device: torch.device) -> Needs:
    """Finds the files, images and downloads that a reviewer needs to verify these experiments, for `export` to pack.

    It loads their models, defences and attacks on `device`, and records which files that reads.
    """
    needs = Needs()
    secrets.variables_read.clear()
    for manifest in manifests:
        _NeedsFinder(Run.open(store, manifest, device, cores=1), needs).add_experiment()
    needs.variables |= secrets.variables_read - {environment.ALL_VARIABLES}
    return needs


@dataclass
class _NeedsFinder:
    """Adds what one experiment needs to `needs`."""

    run: Run
    needs: Needs
    files: set[Path] = field(default_factory=set)
    """This experiment's files, until those that may hold a secret have been sorted out."""

    def add_experiment(self) -> None:
        """Lists in `needs` the files and images that `export` must pack for a reviewer to verify this experiment.

        They are found by loading its models and defences, while recording each file read and each module imported.
        """
        run = self.run
        folder = Path(run.experiment.folder)
        self.needs.working_folders.add(folder)
        modules_before = set(sys.modules)
        with (
            _working_in(folder),
            imports.frozen(),  # the user's Python files are run afresh, once each
            devices.arithmetic(),  # the run's float32 settings, as rebuilt models are checked by their outputs
            files_read.recording(with_code=True) as paths_read,
        ):
            for model_index, plan in enumerate(run.store.plans(run.manifest)):
                if plan is None:  # this model has no readable record of its attacks
                    continue
                try:
                    self._add_model(model_index, plan)
                except PLUGIN_ERRORS as error:
                    self._add_problem(f"{run.experiment.models[model_index].shown}: {cause_of(error)}")
            self._add_imported_plugins(registry.DEFENSES, run.experiment.defenses)
            self._add_imported_plugins(registry.ATTACKS, run.experiment.attacks)
            self.files |= set(imports.files_run())  # the user's files that were given as FILE.py:name
            for module_name in set(sys.modules) - modules_before:
                self._add_module(module_name)
        for path in paths_read:
            self._add_file_read(Path(path))
        self._add_files_without_secrets(folder)

    def _add_files_without_secrets(self, working_folder: Path) -> None:
        """Puts the files that this experiment read on the list to export, except any that may hold a password or key.

        A reviewer can't verify the experiment without all its code, so a Python file that is left out is reported.
        """
        private = {path for path in self.files if has_private_name(path, working_folder)}
        self.needs.private_files |= private
        # A file that any experiment has found to be a secret stays out for all of them.
        self.needs.files = (self.needs.files | self.files) - self.needs.private_files
        for path in sorted(private):
            if path.suffix == ".py":
                self._add_problem(f"{path} is left out for its name")

    def _add_problem(self, text: str) -> None:
        """Records a reason why a reviewer can't verify this experiment from the exported zip, for the zip's README."""
        self.needs.problems.setdefault(self.run.manifest.command_id, []).append(text)

    def _add_file_read(self, path: Path) -> None:
        """Lists for export a file that the experiment read, if it is the user's and gets to the reviewer no other way.

        For a file in Hugging Face's cache, the model's name is listed instead, for the reviewer to download.
        """
        if is_in_hub_cache(path):
            for part in path.parts:
                if part.startswith("models--"):  # the folder of ORG/NAME is models--ORG--NAME
                    self.needs.published.add(part.removeprefix("models--").replace("--", "/"))
            return
        if not is_users_file(path):
            return
        experiment = self.run.experiment
        # The results folder's own files are packed in another step, or not needed.
        store_entries = [self.run.store.root / name for name in (*RECORD_FOLDERS, "locks", "store.json")]
        if any(path.is_relative_to(entry) for entry in store_entries):
            return
        # Of a data set only the images that `verify` needs are packed, and RobustBench's weights can be downloaded.
        default_data_folder = Path(experiment.folder, "data")
        if any(is_data_set(path, Path(spec.data or default_data_folder)) for spec in experiment.models):
            return
        if not any(path in _zoo_files(spec, experiment) for spec in experiment.models):
            self.files.add(path)

    def _add_model(self, model_index: int, plan: ModelPlan) -> None:
        """Lists for export a model's weights and images, and loads its defences to record which files they read.

        Raises if the model can't be exported, as when it was a Python object that no file holds.
        """
        experiment = self.run.experiment
        spec = experiment.models[model_index]
        if any(was_given_as_object(named) for named in (spec, *experiment.defenses)):
            if (test := stored_images(self.run.store, self.run.manifest, model_index)) is not None:
                self._add_test_images(model_index, plan, test)
            raise InputError("it was passed to `evaluate` as an object, so no file holds it")
        model_and_data = self.run.model_and_data(model_index)
        self._add_weights(spec)
        self._add_test_images(model_index, plan, model_and_data.test)
        self._add_corrupted_images(model_index, plan, model_and_data)
        # A row is one defence at one eps, and has no `columns` (attacks) if it never ran. Rows with the same
        # `classifier`, the defended model's hash, share a model, which is loaded once.
        one_row_per_classifier = {row.classifier: row for row in plan.rows if row.columns}
        for row in one_row_per_classifier.values():
            self._load_defense(model_index, plan, row)
        self._add_training_images(model_index, model_and_data)
        self._add_files_read_by_fits(plan)
        for attack in self.run.plugins.attacks:
            for stage in attack.stages:
                if stage.declared.source_model:
                    model_and_data.source(stage.declared.source_model)  # loads a transfer attack's source model

    def _add_weights(self, spec: ModelSpec) -> None:
        """Lists what a reviewer needs to load the model `spec`: local files to export, or a name to download."""
        if spec.source == DEMO_MODEL:  # the reviewer's own demo model may have other weights
            self.needs.sources[DEMO_MODEL] = str(demo.checkpoint())
            self.files.add(demo.checkpoint())
        elif model_specs.is_from_hub(spec.source):  # such as hf:ORG/NAME, or hf:FOLDER for a saved model
            _, _, location = spec.source.partition(":")
            if Path(location).is_dir():
                self.files |= _files_read_natively(Path(location))
            else:
                self.needs.published.add(spec.source)
        elif model_specs.is_from_zoo(spec.source):  # a RobustBench ID
            self.needs.published.add(spec.source)
        elif Path(spec.source).is_file():  # a checkpoint
            self.files.add(Path(spec.source))
        else:  # the user's own function, as module:name or FILE.py:name
            module_or_file, _, _ = spec.source.rpartition(":")
            if not module_or_file.endswith(".py"):  # a .py file is recorded anyway when it is run
                self._add_module(module_or_file)

    def _add_test_images(self, model_index: int, plan: ModelPlan, test: Split) -> None:
        """Lists for export the first images of a model's `test` set: to save space, only those that `verify` reads."""
        facts = self.run.manifest.models[model_index]  # `n` images were attacked, of the test set whose hash is `data`
        cells = [cell for row in plan.rows for cell in row.all_cells()]  # each attack stage, on each defence and eps
        # Each attack's results are stored for ranges of images. The last may reach past n, and is checked whole.
        block_ends = [stop for cell in cells for _, stop in self.run.store.cell(cell.key).covering(0, facts.n)]
        # The first `PROBE_IMAGES` are always needed, as a model is recognised by its outputs on them.
        count = min(len(test), max(PROBE_IMAGES, *(plan.with_whole_batches(stop) for stop in (facts.n, *block_ends))))
        already_added = self.needs.test_images.get(facts.data)  # another model may share this test set
        if already_added is None or count > len(already_added):
            self.needs.test_images[facts.data] = test.select(torch.arange(count))

    def _add_corrupted_images(self, model_index: int, plan: ModelPlan, model_and_data: ModelAndData) -> None:
        """Lists for export the sample of each corruption's images that `verify` classifies again."""
        manifest = self.run.manifest
        names = manifest.models[model_index].inputs.get("corrupted", {})
        key = corrupted_key(manifest, model_index)
        if names and key not in self.needs.corrupted_images:
            count = plan.with_whole_batches(corruptions.sample_size(model_and_data, len(names)))
            with files_read.unheard():  # the whole files are far too large
                self.needs.corrupted_images[key] = corruptions.sample(manifest.experiment, model_and_data, names, count)

    def _load_defense(self, model_index: int, plan: ModelPlan, row: RowPlan) -> None:
        """Rebuilds one defended model only so that the files that it reads are recorded, and then exported.

        If that fails, or the defence's code is no longer what ran, a reviewer couldn't verify it either, and the reason
        is kept for the export's README.
        """
        plugin = self.run.plugins.defenses[row.defense]
        try:
            restore.defended_model(self.run, model_index, plan, row)
            if row.key.defense_code and row.key.defense_code != plugin.code:  # the hashes of its source, then and now
                raise InputError("its code was edited after the run")
        except PLUGIN_ERRORS as error:
            self._add_problem(f"{self.run.manifest.row_name(model_index, row.defense)}: {cause_of(error)}")

    def _add_training_images(self, model_index: int, model_and_data: ModelAndData, max_values: int = 2**30) -> None:
        """Lists a model's training set for export, if rebuilding its defences has read it, as the reviewer's will too.

        That happens if a defence's `fit` leaves more behind than the tensors that we store, so that it must be run
        again. Raises InputError if the set has more than `max_values` pixel values.
        """
        was_loaded = "train" in vars(model_and_data)  # a cached property, which is there only once it was read
        train = model_and_data.train if was_loaded else None
        if train is None:
            return
        if len(train) * math.prod(train.shape) > max_values:
            raise InputError("a defence keeps its fit on `self`, and the training set is too large to pack")
        self.needs.training_images[training_key(self.run.manifest, model_index)] = train

    def _add_files_read_by_fits(self, plan: ModelPlan) -> None:
        """Lists for export the files that a model's defences read when they were fitted, if those are unchanged.

        Loading a fitted defence doesn't read them again, so their paths and hashes come from the `FitNote`, a record
        that was written when it was fitted.
        """
        for record_file in plan.files:  # the files in the results folder that this model's results rest on
            if not record_file.startswith("notes/"):
                continue
            note = self.run.store.load(record_file.removesuffix(".json"), FitNote)
            if note is None:  # notes/ also holds records that no fit wrote
                continue
            for file, digest in note.files.items():
                if files_read.digest(file) == digest:
                    self._add_file_read(Path(file))

    def _add_imported_plugins(self, known: registry.Registry, entries: tuple[Named, ...]) -> None:
        """Lists what a reviewer needs for the defences or attacks in `entries` that come from a module other than ours.

        A user's own module is exported, and for an installed one the package and its version are named. It may have
        been imported before we began to record file reads, so it is looked up in the registry `known`.
        """
        # A chain such as jpeg+rfi has a source for each of its `parts`. `split` drops the @parameters of each.
        sources = [part for named in entries for part in named.parts or [named.source]]
        for name in {name for name, _ in map(registry.split, sources)}:
            target = known.entries.get(name, name)  # as module:Class. A name that isn't registered is that already
            module_name, _, _ = target.rpartition(":")
            if module_name not in sys.modules or name in known.built_in:  # given as FILE.py, never loaded, or ours
                continue
            self._add_module(module_name)
            if is_users_file(Path(sys.modules[module_name].__file__ or "")):
                self.needs.sources[name] = target  # the name won't be registered on the reviewer's machine
            else:
                top_level_name, _, _ = module_name.partition(".")
                packages = metadata.packages_distributions().get(top_level_name, [])
                self.needs.published |= {f"{package}=={metadata.version(package)}" for package in packages}

    def _add_module(self, name: str) -> None:
        """Lists for export the files of the imported module `name`, if it is the user's own and not a library's.

        The folder that it was imported from is listed too, for the reviewer's `sys.path`.
        """
        namespace = getattr(sys.modules.get(name), "__dict__", {})
        if not isinstance(namespace.get("__file__"), str):
            return
        file = source.file_of(namespace)
        if file is None or not is_users_file(file):
            return
        self.files |= set(source.files_of(namespace))  # with the user's files that it imports
        self.needs.import_roots.add(script_imports.import_root(namespace))


@contextmanager
def _working_in(folder: Path) -> Iterator[None]:
    """Lets an experiment's code find relative paths and local modules as it did when it ran in `folder`.

    Inside the `with` block that is on `sys.path`, and is the working folder if it still exists.
    """
    sys.path.append(str(folder))
    try:
        with chdir(folder if folder.is_dir() else "."):
            yield
    finally:
        sys.path.remove(str(folder))


def _files_read_natively(model_folder: Path) -> set[Path]:
    """The weights and tokenizer in a saved Hugging Face model's folder, which `export` must pack.

    Native code reads them, so they are missing from our record of the files that Python opens.
    """
    patterns = ("model*.safetensors", "tokenizer.json", "*.model")
    return {Path(os.path.abspath(file)) for pattern in patterns for file in model_folder.glob(pattern)}


def cause_of(error: BaseException) -> str:
    """An error as one clause, for the sentence in an export's README that says why an experiment can't be verified."""
    if isinstance(error, InputError):
        first_line, _, _ = str(error).partition("\n")
        return first_line.rstrip(".")
    return one_line(error)


def _zoo_files(spec: ModelSpec, experiment: Experiment) -> list[Path]:
    """The files of a RobustBench model's weights, which `export` leaves out, as a reviewer can download them.

    Empty if `spec` is any other model.
    """
    try:
        zoo_entry = loading.zoo_entry(spec, experiment)
    except InputError:
        return []
    return list(zoo_entry.files) if zoo_entry else []
