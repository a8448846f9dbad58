"""Writes a bundle: a zip of some experiments, with all that a reviewer needs to run `report` and `verify` on them."""

import fcntl
import shutil
import tempfile
import time
import zipfile
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import torch

from bench.data.split import Split
from bench.errors import PLUGIN_ERRORS, InputError, say
from bench.execution import restore
from bench.export import image_arrays, packed_report
from bench.export.bundle import BundleIndex
from bench.export.needs import Needs, cause_of, find_needs
from bench.export.readme import describe_bundle
from bench.export.reopening import reopened
from bench.export.staging import Staging
from bench.machine import devices, files_read
from bench.machine.files import PARTIAL_FILES, replacing
from bench.results import selection
from bench.store import damage
from bench.store.manifest import Manifest
from bench.store.store import BUNDLE_INDEX, Store


class WrittenBundle(NamedTuple):
    """What `export` has to say of the bundle that it wrote."""

    readme: str
    is_complete: bool
    """Whether its last experiment can be verified from it."""


def write(
    store: Store, commands: list[list[Manifest]], target: Path, device: torch.device, allowed: Collection[str] = ()
) -> WrittenBundle:
    """Zips some experiments with the code, weights and images that a reviewer needs to verify them.

    Args:
        store: The results folder.
        commands: The `run` commands to export, oldest first, each as its seeds' experiments.
        target: The zip file to write. It appears only once it is complete.
        device: Where to load the models, to see which files they read.
        allowed: The ids of the scanner's finds that the author has allowed.

    Raises:
        InputError: For any other find. Nothing is written then.
    """
    target = target.expanduser().absolute()
    started = time.time()
    manifests = [manifest for seeds in commands for manifest in seeds]
    latest = commands[-1][0]
    _require_exportable(store, commands, target)
    needs = find_needs(store, manifests, device)
    with tempfile.TemporaryDirectory() as scratch:
        staging = Staging(store, manifests, needs, Path(scratch))
        staging.add_records(latest)
        places = staging.add_users_files()
        _refuse_finds(staging, allowed)
        ids = [manifest.id for manifest in manifests]
        staging.add_record(selection.OTHERS_TRIED, selection.tried_elsewhere(store, ids))
        index = _add_images_and_index(staging, needs, places, ids, latest)
        if staging.has_changed_files or needs.private_files:
            _try_staged_files(staging.staged, needs, device)
        for name, content in packed_report.render(staging.staged, index).items():
            staging.add(f"report/{name}", content)
        readme = describe_bundle(staging.staged, needs, index, staging.anonymiser)
        staging.add("README.txt", readme.encode())
        _remove_abandoned_exports(target.parent, older_than=started)
        _zip(staging, target)
    for file in sorted(needs.files):
        if file.is_symlink():
            say(f"Warning: {file} is packed as a copy of {file.resolve()}, which it links to.")
    return WrittenBundle(readme, is_complete=latest.command_id not in needs.problems)


def _require_exportable(store: Store, commands: list[list[Manifest]], target: Path) -> None:
    """Raises InputError unless the last of the `commands` is finished and undamaged, and nothing would be lost.

    An existing `target` is replaced only if it is a bundle whose experiments are all exported again.
    """
    if target.suffix.lower() != ".zip" or target.is_dir() or not target.parent.is_dir():
        raise InputError(f"{target} must name a .zip file in a folder that exists.")
    if target.exists():
        held = _experiments_in(target)
        if held is None:
            raise InputError(f"{target} exists, and is no bundle. Choose another name.")
        if not held <= {manifest.id for seeds in commands for manifest in seeds}:
            raise InputError(f"{target} is the bundle of another experiment. Choose another name, or delete it.")
    if store.is_bundle:
        raise InputError(f"{store.root} is a bundle already. Pass on the zip that it came from.")
    for manifest in commands[-1]:
        if problems := damage.find(store, manifest, thorough=True):
            raise InputError(
                f"{problems[0]}.\nThe same `run` command finishes or mends the experiment. Export it then."
            )


def _experiments_in(path: Path) -> set[str] | None:
    """The ids of the experiments in a zip that `export` wrote. None for any other file."""
    try:
        with zipfile.ZipFile(path) as archive:
            return set(BundleIndex.model_validate_json(archive.read(f"{BUNDLE_INDEX}.json")).experiments) or None
    except (zipfile.BadZipFile, KeyError, ValueError):
        return None


def _refuse_finds(staging: Staging, allowed: Collection[str]) -> None:
    """Raises InputError, after listing them, if the scanner has found anything that isn't `allowed`."""
    finds = [find for find in staging.scanner.finds.values() if find.id not in allowed]
    for find in finds:
        say(str(find))
    if finds:
        raise InputError(
            f"Nothing was written, as the bundle would give away what is listed above: {len(finds)} find(s).\n"
            "Take each out, and let your code read any key from the environment. Or add the --allow of a harmless one."
        )


def _add_images_and_index(
    staging: Staging, needs: Needs, places: dict[str, str], ids: list[str], latest: Manifest
) -> BundleIndex:
    """Stages the images, so that a reviewer needs no data set, and then the table of contents, which it returns."""
    anonymiser = staging.anonymiser
    index = BundleIndex(
        experiments=ids,
        reported=latest.id,
        drawn_with=packed_report.versions(),
        places=places,
        home=str(anonymiser.path(Path.home())),
        sources={name: anonymiser.text(source) for name, source in needs.sources.items()},
        import_roots=sorted(str(anonymiser.path(root)) for root in needs.import_roots),
        images={test_hash: image_arrays.place_of(test_hash) for test_hash in needs.test_images},
        training={key: f"images/train-{split.fingerprint[:12]}.npz" for key, split in needs.training_images.items()},
        corrupted={key: f"images/corrupted-{key[:12]}.npz" for key in needs.corrupted_images},
    )
    # Models with the same images share one file.
    arrays: dict[str, dict[str, Split]] = {index.corrupted[key]: each for key, each in needs.corrupted_images.items()}
    arrays |= {index.images[key]: {"images": split} for key, split in needs.test_images.items()}
    arrays |= {index.training[key]: {"images": split} for key, split in needs.training_images.items()}
    for place, splits in arrays.items():
        staging.add(place, image_arrays.to_bytes(splits))
    files = [staging.staged.root / place for place in (*places.values(), *arrays)]
    index.checksums = {
        str(file.relative_to(staging.staged.root)): files_read.digest(str(file)) for file in files if file.is_file()
    }
    staging.add_record(BUNDLE_INDEX, index)
    return index


def _try_staged_files(staged: Store, needs: Needs, device: torch.device) -> None:
    """Rebuilds every defended model as the reviewer will, and notes in `needs` any that fails on the packed files."""
    for manifest in staged.manifests():
        if manifest.command_id in needs.problems:
            continue
        try:
            with reopened(staged, manifest, device, is_trusted=True) as run, devices.arithmetic():
                for model_index, plan in enumerate(staged.plans(manifest)):
                    for row in plan.rows if plan else ():
                        if plan and row.columns:
                            restore.defended_model(run, model_index, plan, row)
        except PLUGIN_ERRORS as error:
            cause = f"its code needs a file that is left out, or a folder that is renamed ({cause_of(error)})"
            needs.problems[manifest.command_id] = [cause]


def _remove_abandoned_exports(folder: Path, older_than: float) -> None:
    """Frees the space of half-written zips that killed exports left in `folder` before the time `older_than`.

    An export that is still running holds a lock on its file, which is then spared.
    """
    for path in folder.glob(PARTIAL_FILES):
        with suppress(OSError), path.open("r+b") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)  # raises OSError if another process holds the lock
            if path.stat().st_mtime < older_than:
                path.unlink()


def _zip(staging: Staging, target: Path) -> None:
    """Zips the staged files without their times, which would tell the author's time zone."""
    with replacing(target) as file, zipfile.ZipFile(file, "w") as archive:
        # The lock tells other exports that this file isn't abandoned. Not every file system has locks.
        with suppress(OSError):
            fcntl.flock(file, fcntl.LOCK_EX)
        for name in staging.names:
            path = staging.staged.root / name
            if path.is_dir():
                archive.mkdir(name)
                continue
            member = zipfile.ZipInfo(name)
            member.compress_type = zipfile.ZIP_DEFLATED
            member.file_size = path.stat().st_size
            member.external_attr = 0o644 << 16
            with path.open("rb") as source, archive.open(member, "w") as packed:
                shutil.copyfileobj(source, packed)
