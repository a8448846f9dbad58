"""A zero-shot model's prompts and class names, as users give them."""

import unicodedata
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from bench.config.experiment import DEFAULT_PROMPT
from bench.errors import InputError

MAX_FILE_BYTES = 2**20


def of(prompts: Sequence[str], classes: str | Sequence[str] | None, folder: Path) -> dict[str, tuple[str, ...]]:
    """The fields of its `ModelSpec`."""
    for prompt in prompts:
        if "{}" not in prompt:
            raise InputError(f"The prompt {prompt!r} needs {{}} where the class's name goes, as in {DEFAULT_PROMPT!r}")
    lines = _read(folder / Path(classes).expanduser()) if isinstance(classes, str) else classes or ()
    names = tuple(unicodedata.normalize("NFC", " ".join(line.split())) for line in lines if line.strip())
    if classes is not None:
        require_distinct(names)
    return {"prompts": tuple(dict.fromkeys(prompts)) or (DEFAULT_PROMPT,), "classes": names}


def require_distinct(names: Sequence[str]) -> None:
    if len(names) < 2:
        raise InputError(f"Found {len(names)} class name(s). --classes takes a file with at least two, a name a line.")
    name, count = Counter(name.lower() for name in names).most_common(1)[0]
    if count > 1:
        raise InputError(f"{count} classes are named {name!r}, so no prompt tells them apart. Rename one in --classes.")


def _read(path: Path) -> list[str]:
    if not path.is_file():
        raise InputError(f"No file {path}. --classes takes a file with a name a line.")
    if path.stat().st_size > MAX_FILE_BYTES:
        raise InputError(f"{path} is over the limit of 1 MiB for class names.")
    try:
        return path.read_text("utf-8-sig").splitlines()
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
