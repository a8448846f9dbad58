"""A zero-shot model's prompts and class names, as users give them."""

import unicodedata
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from bench.config.experiment import DEFAULT_PROMPT
from bench.errors import InputError


def checked_prompts(prompts: Sequence[str]) -> tuple[str, ...]:
    """A zero-shot model's prompts: the distinct ones that a user gave, or else the default.

    Raises InputError if one lacks the `{}` where the class's name goes.
    """
    for prompt in prompts:
        if "{}" not in prompt:
            raise InputError(f"The prompt {prompt!r} needs {{}} where the class's name goes, as in {DEFAULT_PROMPT!r}")
    return tuple(dict.fromkeys(prompts)) if prompts else (DEFAULT_PROMPT,)


def class_names(classes: str | Sequence[str] | None, folder: Path) -> tuple[str, ...]:
    """A zero-shot model's class names, with their spaces and accents in one form, so that equal names hash alike.

    Args:
        classes: The names, or the path of a file with a name a line. None gives no names.
        folder: What a relative path starts from.
    """
    if classes is None:
        return ()
    lines = _read_lines(folder / Path(classes).expanduser()) if isinstance(classes, str) else classes
    single_spaced = [" ".join(line.split()) for line in lines if line.strip()]
    names = tuple(unicodedata.normalize("NFC", name) for name in single_spaced)
    require_distinct(names)
    return names


def require_distinct(names: Sequence[str]) -> None:
    """Raises InputError unless a zero-shot model has two or more class names, which differ by more than case.

    Classes of one name would get the same prompt, and could never be told apart.
    """
    if len(names) < 2:
        raise InputError(f"Found {len(names)} class name(s). --classes takes a file with at least two, a name a line.")
    [(name, count)] = Counter(name.lower() for name in names).most_common(1)
    if count > 1:
        raise InputError(f"{count} classes are named {name!r}, so no prompt tells them apart. Rename one in --classes.")


def _read_lines(path: Path) -> list[str]:
    """The lines of a file of class names. Raises InputError if it is missing, too large, or not UTF-8."""
    if not path.is_file():
        raise InputError(f"No file {path}. --classes takes a file with a name a line.")
    if path.stat().st_size > 2**20:
        raise InputError(f"{path} is over the limit of 1 MiB for class names.")
    try:
        return path.read_text("utf-8-sig").splitlines()
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
