"""Lays a bundle's files out in a scratch folder: anonymous, and searched for secrets, before anything is zipped."""

import io
import json
import os
import re
import zipfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

from bench.config import secrets
from bench.config.experiment import ZERO_SHOT, SlurmOptions
from bench.data.class_names import CLASSES
from bench.export import scanning
from bench.export.anonymity import Anonymiser
from bench.export.needs import Needs
from bench.export.scanning import Scanner
from bench.machine.files import write_atomically
from bench.store.cell_folder import DamagedError
from bench.store.checksum import FORMAT
from bench.store.manifest import Manifest
from bench.store.plan import Cell, Failures, ModelPlan
from bench.store.record import Record
from bench.store.store import Store, StoreHeader

RecordT = TypeVar("RecordT", bound=Record)

_PROSE_FIELDS = {"command", "error", "errors", "skipped", "messages"}
_OUR_HASH = re.compile(r'"(key|state_key)": "[0-9a-f]+"')


class Staging:
    """Copies some experiments of the store `source`, and what they need, into the store `staged`.

    Attributes:
        names: The files and folders so far, relative to `staged`.
        has_changed_files: Whether any of the user's files had to be changed.
    """

    def __init__(self, source: Store, manifests: list[Manifest], needs: Needs, folder: Path) -> None:
        """Reads the experiments' records and the user's files, to learn which folders and variables they name."""
        self._source = source
        self._needs = needs
        self.staged = Store(folder)
        self.names: list[str] = []
        self.has_changed_files = False
        self._records = dict(_records_of(source, manifests))
        self._plans = [record for record in self._records.values() if isinstance(record, ModelPlan)]

        code = [named.source for each in manifests for named in (*each.experiment.models, *each.experiment.defenses)]
        code += needs.sources.values()
        texts = [text for record in self._records.values() for text in _texts_in(record.model_dump(mode="json"))]
        for file in needs.files:
            content = file.read_bytes()
            if scanning.is_text(content):
                code.append(_decoded(content))
            else:
                for part in scanning.parts_of(content):
                    # Outside a pickle, the byte after a text may pass for a letter. The * marks its end as unknown.
                    texts += scanning.pickled_texts(part) or [f"{text}*" for text in scanning.strings_in(part)]
        texts += [cause for causes in needs.problems.values() for cause in causes]
        folders = {*needs.import_roots, *(file.parent for file in needs.files | needs.private_files)}
        self.anonymiser = Anonymiser(needs.working_folders, folders, code, texts)
        # Code may read a variable only on a path that loading it doesn't take.
        quoted = set(re.findall(r"""["'](\w+)["']""", "\n".join(code)))
        needs.variables |= quoted & {name for name in os.environ if name.isupper()}
        self.scanner = Scanner(secrets.in_environment(needs.variables), self.anonymiser.names)

    def add_records(self, latest: Manifest) -> None:
        """Stages the experiments' records, results and fits. `latest` is the one that `report` shows by default."""
        self.add_record("store", StoreHeader(format=FORMAT, latest=latest.id))
        for name, record in self._records.items():
            content = self.add_record(name, self.anonymous(record))
            # Our own hashes are stored under the name "key".
            self.scanner.scan_text(str(self._source.path(name)), _OUR_HASH.sub("", content.decode()))
        for key in sorted({cell.key for plan in self._plans for cell in _cells_of(plan)}):
            self._add_cell(key)
        for name in sorted({file for plan in self._plans for file in _fits_and_probes(self._source, plan)}):
            self._link(name, self._source.root / name)

    def add_users_files(self) -> dict[str, str]:
        """Stages the user's code, weights and other files under files/. Returns each one's place, by its stand-in.

        Files keep their places relative to each other and to the working folder, as code may find them that way.
        """
        needs = self._needs
        folders = needs.working_folders | needs.import_roots
        common_root = Path(os.path.commonpath([*folders, *(file.parent for file in needs.files)]))
        folders |= {each for path in needs.files | folders for each in path.parents if each.is_relative_to(common_root)}
        places = {}
        for path in sorted(folders | needs.files):
            stand_in = self.anonymiser.path(path)
            place = str("files" / stand_in.relative_to(self.anonymiser.path(common_root)))
            places[str(stand_in)] = place
            if path in folders:  # it must exist even if it is empty, as the working folder may be
                (self.staged.root / place).mkdir(parents=True, exist_ok=True)
                self.names.append(place)
            else:
                self._add_users_file(path, place)
        return places

    def add(self, name: str, content: bytes) -> None:
        """Stages a file of our own making."""
        write_atomically(self.staged.root / name, content)
        self.names.append(name)

    def add_record(self, name: str, record: Record) -> bytes:
        """Stages a record as it is, and returns its content."""
        content = record.to_bytes()
        self.add(f"{name}.json", content)
        return content

    def anonymous(self, record: RecordT) -> RecordT:
        """A record without the author's folders, and without the settings that name their cluster."""
        fields = record.model_dump(mode="json")
        if isinstance(record, Manifest):
            fields["resources"]["slurm"] = SlurmOptions().model_dump()
            fields["command"] = _without_cluster(fields["command"])
            for spec in fields["experiment"]["models"]:
                self._rename_labels(spec)
        if isinstance(record, ModelPlan):
            fields["files"] = _fits_and_probes(self._source, record)
        return type(record).model_validate(self._anonymous_json(fields))

    def _rename_labels(self, spec: dict[str, Any]) -> None:
        """Renames a model's data set, and a zero-shot model, where tables call them by the name of their folder."""
        data = Path(spec["data"] or "")
        if spec["dataset"] == data.name and data.name not in CLASSES:
            spec["dataset"] = self.anonymiser.path(data).name
        hub, _, location = spec["source"].partition(":")
        if hub == ZERO_SHOT and Path(location).is_absolute():
            spec["label"] = f"{hub}:{self.anonymiser.path(Path(location)).name}"

    def _anonymous_json(self, value: Any, is_prose: bool = False) -> Any:
        """A value of JSON without the author's folders, and without their name where it `is_prose`."""
        if isinstance(value, dict):
            return {
                self.anonymiser.text(key): self._anonymous_json(item, is_prose or key in _PROSE_FIELDS)
                for key, item in value.items()
            }
        if isinstance(value, list):
            return [self._anonymous_json(item, is_prose) for item in value]
        if isinstance(value, str):
            return self.anonymiser.prose(value) if is_prose else self.anonymiser.text(value)
        return value

    def _add_cell(self, key: str) -> None:
        """Stages one cell's results. What its attack reported may hold an error's message, and so a path."""
        folder = self._source.cell(key)
        for span in folder.spans():
            try:
                block = folder.read(*span)
            except DamagedError:  # it lies past these experiments' images, or `export` would have refused
                continue
            assert block is not None
            findings = self._anonymous_json(secrets.masked(block.findings, read=self._needs.variables))
            self.scanner.scan_text(str(folder.file(span)), json.dumps(findings))
            if findings == block.findings:
                for file in folder.files(span):
                    self._link(f"cells/{key}/{file.name}", file)
            else:
                self.staged.cell(key).write(span, replace(block, findings=findings), folder.examples(span))
                self.names += [f"cells/{key}/{file.name}" for file in self.staged.cell(key).files(span)]

    def _add_users_file(self, file: Path, place: str) -> None:
        """Stages one of the user's files, without their folders, and searches what is left."""
        original = file.read_bytes()
        self.scanner.scan_name(str(file), place)
        if scanning.is_text(original):
            is_code = file.suffix == ".py"
            text = (self.anonymiser.python if is_code else self.anonymiser.text)(_decoded(original))
            self.scanner.scan_text(str(file), text, is_code)
            content = text.encode(errors="surrogateescape")
        else:
            content = self._anonymous_binary(original)
            self.scanner.scan_binary(str(file), content)
        self.has_changed_files |= content != original
        if content == original and not scanning.is_text(original):
            self._link(place, file)
        else:
            self.add(place, content)

    def _anonymous_binary(self, content: bytes) -> bytes:
        """A binary file with the author's folders crossed out. A zip, such as a checkpoint, is packed again."""
        if all(self.anonymiser.binary(part) == part for part in scanning.parts_of(content)):
            return content
        if not zipfile.is_zipfile(io.BytesIO(content)):
            return self.anonymiser.binary(content)
        changed = io.BytesIO()
        with zipfile.ZipFile(io.BytesIO(content)) as source, zipfile.ZipFile(changed, "w") as target:
            for member in source.infolist():
                part = source.read(member)
                part = part if scanning.is_tensor(member.filename) else self.anonymiser.binary(part)
                target.writestr(zipfile.ZipInfo(member.filename), part, member.compress_type)
        return changed.getvalue()

    def _link(self, name: str, file: Path) -> None:
        """Stages a file as it is. A link spares the scratch folder a copy."""
        link = self.staged.root / name
        link.parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(file)
        self.names.append(name)


def _records_of(store: Store, manifests: list[Manifest]) -> Iterator[tuple[str, Record]]:
    """The name and the content of each record of these experiments: settings, plans and failures."""
    for manifest in manifests:
        yield store.manifest_name(manifest.id), manifest
        for model_index, plan in enumerate(store.plans(manifest)):
            if plan:
                yield store.plan_name(manifest, model_index), plan
        for job in manifest.jobs():
            if messages := store.failures(manifest, job):
                yield store.failures_name(manifest, job), Failures(messages=messages)


def _cells_of(plan: ModelPlan) -> list[Cell]:
    """Every cell whose results a report on this plan may read."""
    return [cell for row in (*plan.rows, *plan.last_results) for cell in row.all_cells()]


def _fits_and_probes(store: Store, plan: ModelPlan) -> list[str]:
    """The files that rebuild a plan's defended models. Cached features and notes only speed up the author's runs."""
    rows = [*plan.rows, *plan.last_results]
    files = {file for row in rows for file in (store.state_file(row.state_key), store.path(f"probes/{row.classifier}"))}
    return sorted(str(file.relative_to(store.root)) for file in files if file.exists())


def _without_cluster(command: list[str]) -> list[str]:
    """A command without the account and the partition that it asked Slurm for."""
    options = ("--slurm-account", "--slurm-partition")
    pairs = zip(["", *command], command, strict=False)
    return [word for previous, word in pairs if previous not in options and not word.startswith(options)]


def _texts_in(value: Any) -> Iterator[str]:
    """Each text in a value of JSON that may spell a path."""
    if isinstance(value, dict):
        value = [*value, *value.values()]
    if isinstance(value, list):
        for item in value:
            yield from _texts_in(item)
    elif isinstance(value, str) and "/" in value:
        yield value


def _decoded(content: bytes) -> str:
    """A text file's content, in a form that encodes back to the same bytes whatever its encoding."""
    return content.decode(errors="surrogateescape")
