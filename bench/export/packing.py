"""Writes a bundle: a results folder, with all that a reviewer needs to run `report` and `verify` on it."""

import fcntl
import hashlib
import io
import os
import re
import shlex
import textwrap
import time
import zipfile
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from bench.data.split import Split
from bench.errors import InputError, say
from bench.export.bundle import NAME, Contents
from bench.export.file_kinds import is_code_weights_or_data
from bench.export.needs import RECORDS, Needs
from bench.export.privacy import SECRET_IN_TEXT, has_private_name
from bench.machine import files_read
from bench.machine.files import PARTIAL, replacing
from bench.results import reading, selection
from bench.store import damage
from bench.store.manifest import Manifest
from bench.store.store import Store

RECORD_SUFFIXES = ".json", ".parquet", ".safetensors"


class Summary(NamedTuple):
    text: str
    complete: bool
    """Whether the last experiment can be verified from it."""


def write(store: Store, target: Path, device: torch.device) -> Summary:
    target = target.expanduser().absolute()
    started = time.time()
    _require_exportable(store, target)
    commands = store.commands()
    latest = store.with_other_seeds(store.latest())
    needs = Needs()
    manifests = [manifest for seeds in commands for manifest in seeds]
    for manifest in manifests:
        needs.add(store, manifest, device)
    contents = Contents(
        experiments=[manifest.id for manifest in manifests],
        places=_places(needs),
        sources=needs.sources,
        import_roots=sorted(map(str, needs.import_roots)),
        images={whole: f"images/{whole[:12]}.npz" for whole in needs.images},
        training={name: f"images/train-{split.fingerprint[:12]}.npz" for name, split in needs.training.items()},
        caches=_caches(store, manifests),
    )
    text = _describe(store, commands, latest[0], needs, contents)
    _remove_leftovers(target.parent, started)
    with (
        replacing(target) as file,
        zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED, strict_timestamps=False) as archive,
    ):
        with suppress(OSError):  # not every file system has locks
            fcntl.flock(file, fcntl.LOCK_EX)
        _add_results(archive, store, latest, set(contents.caches))
        _add_needs(archive, needs, contents)
        archive.writestr(f"{NAME}.json", contents.to_bytes())
        archive.writestr("README.txt", text)
    for warning in _warnings(manifests, needs):
        say(f"Warning: {warning} Read it before you send the bundle.")
    return Summary(text, latest[0].command_id not in needs.problems)


def _require_exportable(store: Store, target: Path) -> None:
    if target.suffix.lower() != ".zip" or target.is_dir() or not target.parent.is_dir():
        raise InputError(f"{target} must name a .zip file in a folder that exists.")
    if target.exists() and not _is_bundle(target):
        raise InputError(f"{target} exists, and is no bundle. Choose another name.")
    if store.path(NAME).exists():
        raise InputError(f"{store.root} is a bundle already. Pass on the zip that it came from.")
    seeds = store.with_other_seeds(store.latest())
    if problems := [problem for manifest in seeds for problem in damage.find(store, manifest, thorough=True)]:
        raise InputError(f"{problems[0]}.\nThe same `run` command finishes or mends the experiment. Export it then.")


def _is_bundle(path: Path) -> bool:
    if not zipfile.is_zipfile(path):
        return False
    with zipfile.ZipFile(path) as archive:
        return f"{NAME}.json" in archive.namelist()


def _remove_leftovers(folder: Path, before: float) -> None:
    """Those of killed exports. A living one holds a lock on its file."""
    for path in folder.glob(f".{'[0-9a-f]' * 32}{PARTIAL}"):
        with suppress(OSError), path.open("r+b") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if path.stat().st_mtime < before:
                path.unlink()


def _warnings(manifests: list[Manifest], needs: Needs) -> list[str]:
    others = [file for file in sorted(needs.files) if not is_code_weights_or_data(file)]
    settings = {each.command_id: f"{each.command} {each.experiment}" for each in manifests}
    return [
        *(f"{file} is packed, as your code reads it, and isn't plainly code, weights or data." for file in others),
        *(
            f"the command of experiment {name} is packed, and seems to hold a password or a key."
            for name, text in settings.items()
            if re.search(SECRET_IN_TEXT, text)
        ),
    ]


def _places(needs: Needs) -> dict[str, str]:
    """Files keep their places relative to each other and to the working folder, as code may find them that way."""
    root = Path(os.path.commonpath([*(file.parent for file in needs.files), *needs.folders, *needs.import_roots]))
    paths = {each for path in needs.files | needs.folders | needs.import_roots for each in (path, *path.parents)}
    return {str(path): str("files" / path.relative_to(root)) for path in sorted(paths) if path.is_relative_to(root)}


def _caches(store: Store, manifests: list[Manifest]) -> list[str]:
    """The training features: every stored state that is no row's fit."""
    plans = [plan for manifest in manifests for plan in store.plans(manifest) if plan]
    fits = {store.state_file(row.state_key) for plan in plans for row in plan.rows}
    listed = {store.root / file for plan in plans for file in plan.files if file.startswith("fitted/")}
    return sorted(str(file.relative_to(store.root)) for file in (listed | {*store.root.glob("fitted/*")}) - fits)


def _add_results(archive: zipfile.ZipFile, store: Store, latest: list[Manifest], caches: set[str]) -> None:
    for path in [store.path("store"), *(path for name in RECORDS for path in sorted((store.root / name).rglob("*")))]:
        name = str(path.relative_to(store.root))
        # A user's own file may have strayed in among the records.
        is_record = path.is_file() and path.suffix in RECORD_SUFFIXES and not has_private_name(path, store.root)
        if is_record and name not in caches:
            archive.write(path, name)
    rows = selection.load(store, [latest], with_pictures=True)
    for name, content in reading.report_files(store, latest[0], rows).items():
        archive.writestr(f"report/{name}", content)


def _add_needs(archive: zipfile.ZipFile, needs: Needs, contents: Contents) -> None:
    for path, place in contents.places.items():
        if Path(path) in needs.files:
            archive.write(path, place)
            contents.checksums[place] = files_read.digest(path)
        else:
            archive.mkdir(place)
    splits = {contents.images[whole]: split for whole, split in needs.images.items()}
    for place, split in (splits | {contents.training[name]: split for name, split in needs.training.items()}).items():
        archive.writestr(place, content := _as_npz(split))
        contents.checksums[place] = hashlib.sha256(content).hexdigest()


def _as_npz(split: Split) -> bytes:
    file = io.BytesIO()
    np.savez(file, images=split.pixels.numpy(), labels=split.labels.numpy())
    return file.getvalue()


def _link(file: Path) -> str:
    return f": a copy of {file.resolve()}, which it links to." if file.is_symlink() else ""


def _describe(store: Store, commands: list[list[Manifest]], latest: Manifest, needs: Needs, contents: Contents) -> str:
    versions = next((plan.versions for plan in store.plans(latest) if plan), {})
    holds = [
        f"The results of {len(commands)} experiment(s), image by image, with the adversarial images that were kept:",
        f"  store.json, {NAME}.json, {', '.join(f'{name}/' for name in RECORDS)}",
        "report/report.html: the last experiment's tables and plots, which are also beside it.",
        *(
            f"{contents.images[whole]}: the {len(split):,} clean images that were attacked, with their labels."
            for whole, split in needs.images.items()
        ),
        *(
            f"{place}: training images, for a defence that must be fitted again."
            for place in {*contents.training.values()}
        ),
        *(contents.places[str(file)] + _link(file) for file in sorted(needs.files)),
    ]
    left_out = [
        *(f"{name}: published. `verify` needs it downloaded or installed." for name in sorted(needs.by_name)),
        *(f"{file}: it may hold a secret." for file in sorted(needs.secrets)),
        *(
            f"What it takes to verify experiment {name}: {'; '.join(dict.fromkeys(causes))}."
            for name, causes in needs.problems.items()
        ),
        *(
            f"The adversarial images of experiment {seeds[0].command_id}: it ran with --no-evidence."
            for seeds in commands
            if not seeds[0].experiment.evidence
        ),
        "The rest of the data sets, the cached training features, and MLflow's database, which `ui` rebuilds.",
    ]
    sections = {
        "Unpack it anywhere, install defense-bench, and in that folder run": [
            "python -m bench report --out .",
            "python -m bench verify --out .    (this runs the code under files/: read it first)",
            "Both take the last experiment. Add --all for every one.",
        ],
        "It holds": holds,
        "It leaves out": left_out,
        "The commands, whose records name the author's folders": [
            f"{seeds[0].command_id}: {shlex.join(seeds[0].command) or 'not recorded'}" for seeds in commands
        ],
        "The last one ran with": [", ".join(f"{name} {version}" for name, version in versions.items())],
    }
    return (
        "\n\n".join(f"{title}:\n" + textwrap.indent("\n".join(lines), "  ") for title, lines in sections.items()) + "\n"
    )
