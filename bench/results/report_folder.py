"""Makes and saves the files of a report: the HTML page with its provenance, the plots and the tables."""

import hashlib
import shlex
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from bench.config import secrets
from bench.config.hashing.keys import key_of
from bench.machine.files import write_atomically
from bench.store.manifest import Manifest
from bench.store.record import Record
from bench.store.store import Store
from reports.result import Result

_LEDGER = ".written"


class _Ledger(Record):
    """Which files of a report's folder we wrote, and for which experiment."""

    subject: str = "unknown"
    checksums: dict[str, str] = {}


def render(
    store: Store, manifest: Manifest | None, results: list[Result], columns: Sequence[str] | None = None
) -> dict[str, bytes]:
    """Makes a report's files in memory, by name: the HTML page, plots and tables, for `save`, a zip file or MLflow.

    Args:
        store: The results folder.
        manifest: The experiment that the results come from. None if they are those of the whole folder.
        results: The results, with their verdicts and their adversarial examples to picture.
        columns: The columns to show, as names from `tables.choices`. By default, all that were measured.
    """
    from reports.render import page  # Matplotlib takes a second to import

    provenance = _provenance(store, manifest) if manifest else _provenance_of_folder(store)
    return page.report_files(results, provenance, columns)


def save(files: dict[str, bytes], folder: Path, subject: str) -> Path:
    """Writes a report's files into `folder`, so that nothing there is lost, and returns the folder that got them.

    The report of another `subject`, which is an experiment's id, moves into `earlier/`, and so does one that the user
    has edited. Where a file of the user's own is in the way, the report goes into a subfolder instead.
    """
    ledger = _ledger_of(folder)
    if any((folder / name).exists() for name in files.keys() - ledger.checksums.keys()):
        return save(files, folder / subject, subject)
    present = {name: _checksum((folder / name).read_bytes()) for name in ledger.checksums if (folder / name).is_file()}
    is_edited = any(checksum != ledger.checksums[name] for name, checksum in present.items())
    if present and (ledger.subject != subject or is_edited):
        aside = folder / "earlier" / f"{Path(ledger.subject).name}-{key_of(present)[:6]}"
        aside.mkdir(parents=True, exist_ok=True)
        for name in present:
            (folder / name).replace(aside / name)
    for name in present.keys() - files.keys():
        (folder / name).unlink(missing_ok=True)
    # The ledger comes first, so that the files of a report that is cut short are known to be ours.
    checksums = {name: _checksum(content) for name, content in files.items()}
    Store(folder).save(_LEDGER, _Ledger(subject=subject, checksums=checksums))
    write(files, folder)
    return folder


def write(files: dict[str, bytes], folder: Path) -> None:
    """Writes a report's files into a folder that holds nothing but our own."""
    for name, content in files.items():
        write_atomically(folder / name, content)


def _ledger_of(folder: Path) -> _Ledger:
    """What we wrote into `folder`. Where it has no ledger, but has our page, each file with a report's name counts."""
    from reports.render import page  # Matplotlib takes a second to import

    if ledger := Store(folder).load(_LEDGER, _Ledger):
        ledger.checksums = {name: checksum for name, checksum in ledger.checksums.items() if name in page.FILES}
        return ledger
    has_our_page = (folder / page.PAGE).is_file() and b"defense-bench" in (folder / page.PAGE).read_bytes()
    return _Ledger(checksums=dict.fromkeys(page.FILES if has_our_page else (), ""))


def _checksum(content: bytes) -> str:
    """The SHA-256 of a file's content."""
    return hashlib.sha256(content).hexdigest()


def _provenance(store: Store, manifest: Manifest) -> dict[str, object]:
    """The facts that one experiment's HTML report lists at its end, so that a reader can reproduce it.

    They are its command and settings, the libraries' versions, and hashes of its weights and data.
    """
    experiment = manifest.experiment
    provenance: dict[str, object] = {"experiment": manifest.command_id}
    if manifest.command:
        provenance["command"] = shlex.join(secrets.masked(manifest.command))
    provenance |= {
        "started": f"{np.datetime64(int(manifest.started), 's')} UTC",
        "attacks": ", ".join(attack.label for attack in experiment.attacks) or "none",
        "training images for fits": experiment.train_n or "all",
        "seed": ", ".join(map(str, experiment.seeds or [experiment.seed])),
        "search precision": experiment.precision,
    }
    # The libraries' versions are stored in each model's plan, so the first that exists gives them.
    provenance |= next((plan.versions for plan in store.plans(manifest) if plan), {})
    for spec, facts in zip(experiment.models, manifest.models, strict=True):
        hashes = f"weights {facts.weights[:12]}, {experiment.split} data {facts.data[:12]}"
        provenance[f"{spec.dataset} / {spec.label}"] = hashes
    return provenance


def _provenance_of_folder(store: Store) -> dict[str, object]:
    """The facts that end the HTML report of a whole results folder, so that a reader can reproduce each run.

    By each `run` command's id, one line gives its settings, versions and the hashes of its inputs.
    """
    lines: dict[str, object] = {}
    # A command has a manifest for each seed, and the first one lists all the seeds.
    for first_seed, *_ in store.commands():
        facts = _provenance(store, first_seed)
        lines[first_seed.command_id] = "; ".join(f"{name}: {value}" for name, value in facts.items())
    return lines
