"""Lists the images of a split that has a folder for each class."""

import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from bench.data import class_names, preprocessing
from bench.data.image_files import Files, FileSplit, size_and_mode
from bench.data.preprocessing import Preprocessing
from bench.errors import InputError, say

IMAGE_SUFFIXES = {".png", ".jpg", ".jpeg", ".jpe", ".jfif", ".pjpeg", ".bmp", ".ppm", ".pgm", ".pbm", ".pnm"}
IMAGE_SUFFIXES |= {".tif", ".tiff", ".webp", ".gif", ".avif", ".jp2", ".tga"}
CLUTTER = {"thumbs.db", "desktop.ini"}


def subfolders(split: Path) -> list[Path]:
    return [path for path in split.glob("*") if path.is_dir() and not path.name.startswith((".", "__MACOSX"))]


def holds_a_split(folder: Path) -> bool:
    return bool(subfolders(folder) or _robustbench_list(folder))


def read(folder: Path, other_splits: Sequence[Path], wanted: Preprocessing | None) -> FileSplit:
    entries = _robustbench_list(folder) or _interleaved(folder)
    if not entries:
        raise InputError(f"{folder} holds no images in class folders, such as {folder.name}/cat/1.png.")
    names = {path.name for split in (folder, *other_splits) for path in subfolders(split)}
    class_folders, paths = zip(*entries, strict=True)
    mode = "RGB"
    if wanted is None:
        examples = {size_and_mode(folder / path): path for path in paths}
        sizes = {size: path for (size, _), path in examples.items()}
        if len(sizes) == 1:
            mode = "RGB" if (*sizes, "RGB") in examples else "L"
        else:
            some = ", ".join(f"{path} is {width}x{height}" for (width, height), path in list(sizes.items())[:2])
            usual = preprocessing.USUAL
            say(f"{folder} has images of {len(sizes):,} sizes ({some}), so they get {usual}. See --preprocess.")
            wanted = preprocessing.NAMED[preprocessing.USUAL]
    return FileSplit(Files(folder, paths, class_folders, sorted(names | set(class_folders)), wanted, mode))


def _robustbench_list(folder: Path) -> list[tuple[str, str]]:
    """Its 5,000 ImageNet images, if they are all there: in folders by wnid, or loose as the archive has them."""
    listed = class_names.robustbench_images()
    for pattern in ("{0}/{1}", "{1}"):
        if all((folder / pattern.format(*entry)).is_file() for entry in listed):
            return [(entry[0], pattern.format(*entry)) for entry in listed]
    return []


def _interleaved(folder: Path) -> list[tuple[str, str]]:
    """Class folders and paths, in an order whose first n images hold every class in proportion."""
    classes = sorted(subfolders(folder))
    if all(path.name.isdecimal() for path in classes):
        classes.sort(key=lambda path: int(path.name))
    entries = []
    skipped = [path for path in folder.glob("[!.]*") if path.suffix.lower() in IMAGE_SUFFIXES or not path.exists()]
    for order, class_folder in enumerate(classes):
        found = list(_files_under(class_folder, [class_folder.resolve()]))
        images = sorted((file for file in found if file.suffix.lower() in IMAGE_SUFFIXES), key=_natural)
        skipped += [file for file in set(found) - set(images) if file.name.lower() not in CLUTTER]
        for rank, file in enumerate(images):
            entries.append((rank / len(images), order, class_folder.name, str(file.relative_to(folder))))
    if skipped and entries:
        say(f"Warning: {len(skipped):,} file(s) are not images in class folders, and are left out: {min(skipped)}")
    return [entry[2:] for entry in sorted(entries)]


def _files_under(folder: Path, listed: list[Path]) -> Iterator[Path]:
    """Through links too. `listed` are the real folders so far: a link into one, or above it, is passed over."""
    found = [path for path in folder.rglob("[!.]*") if "/." not in f"/{path.relative_to(folder)}"]
    for path in sorted([folder, *found], key=Path.is_dir):
        if not path.is_dir():
            yield path
        elif not os.access(path, os.R_OK | os.X_OK):
            raise InputError(f"{path} can't be read. Change its permissions, or move it out.")
        elif path.is_symlink():
            target = path.resolve()
            if not any(target.is_relative_to(each) or each.is_relative_to(target) for each in listed):
                listed.append(target)
                yield from _files_under(path, listed)


def _natural(path: Path) -> list[Any]:
    return [int(part) if part.isdecimal() else part for part in re.split(r"(\d+)", path.name)]
