"""Finds passwords and keys in a text, by their shape and by the environment's values, and masks them.

The shapes are those of Yelp's detect-secrets, with a few that it lacks. Its tests of entropy are left out, as they take
every hash for a key. Nothing is sent anywhere to be checked.
"""

import hashlib
import inspect
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager
from functools import cache, lru_cache
from typing import Any, NamedTuple, TypeVar

from bench.config import script_imports
from bench.machine import environment

Value = TypeVar("Value")

variables_read: set[str] = set()
"""The names of the environment variables that users' code has read in this process."""

_SECRET_NAME = re.compile(r"(^|_)(TOKEN|(API)?KEY|SECRET|PASS|PASSWORD|PASSWD|PASSPHRASE|PW|AUTH|CREDENTIALS?)(_|$)")
_ASSIGNED = r"""["']?\]?\s*[:=]\s*"""
_GIVEN_IN_CODE = "|".join(
    [
        _ASSIGNED,
        r"\s*:[^=]{1,40}=",  # with a type annotation
        r".{0,40}?\bdefault\s*=",  # of a dataclass's field or a command's option
        r"""(?<=[A-Z])["']\s*(,|\)\s*or)""",  # the default of an environment variable
    ]
)
_RANDOM_LOOKING = r"(?=[\w+/=-]*?(?=[A-Za-z]*\d)(?=\d*[A-Za-z])[A-Za-z\d]{20})[\w+/=-]+|[\da-f]{8}-[\da-f-]{27}"
_CREDENTIAL = r"(?i:api.?key|secret(.access)?(.key)?|pass(word|wd|phrase)|(access|auth|api|hf|bot).?token)"
_SHAPES = {
    "a private key": r"(?P<value>-----BEGIN[ A-Z]*PRIVATE KEY[\s\S]*)",
    "an access token": r"\b(?P<value>(hf_|github_pat_|wandb_v1_|AIza)[\w-]{30,}|sk-[\w-]{32,})",
    "a bearer token": r"\bBearer (?P<value>[\w.+/=-]{16,})",
    "a key in a URL": r"[?&](?i:[\w-]*(key|token|secret|sig|signature|password|auth))=(?P<value>[\w.%+/=-]{6,})",
    # "key" and "token" also name harmless things, so their value must be long, and mix letters with digits.
    "a key": rf"""(?i:key|token|auth){_ASSIGNED}["']?(?=[\w-]*\d)(?P<value>[A-Za-z0-9+=-]{{16,}})(?![\w.])""",
    "a password or a key": rf"""{_CREDENTIAL}({_GIVEN_IN_CODE})[\s(]*[bfr]?["'](?P<value>[^\s"']{{6,}})["']""",
    # This one needs no syntax, so it holds in a comment, a shell script or any call.
    "a random text after a word such as key": (
        rf"""(?i:key|token|auth|secret|password|login|credential)(?![a-z]).{{0,60}}?(?<=["'\s=:])"""
        rf"(?![/~])(?P<value>{_RANDOM_LOOKING})(?![\w+/=-]|\.\w)"
    ),
}
_UNQUOTED = {"a password or a key": rf"""{_CREDENTIAL}{_ASSIGNED}(?P<value>[^\s"',;&@\\]{{6,}})"""}
"""The shapes that only count outside code, where a value without quotes is no variable."""
# A placeholder, a number, a variable's name, a file of weights or arrays, or what `masked` wrote.
_HARMLESS = re.compile(r"[$<{%*].*|[\d.e+-]+|[A-Z]+(_[A-Z0-9]+)+|.*\.(npy|npz|pt|pth|json|txt)|hidden-[0-9a-f]{4}.*")


class Secret(NamedTuple):
    """A password or a key that was found in a text."""

    value: str
    kind: str
    """What it seems to be, in words for the user."""
    mask: str
    """What is shown in its place."""


def noting_variables() -> AbstractContextManager[None]:
    """A context in which each environment variable that a user's own file looks up is added to `variables_read`."""
    return environment.listening(_note_if_users)


def in_environment(read: Iterable[str] = ()) -> list[Secret]:
    """The environment's values that may be secrets: of the variables that were `read`, and of those named like one.

    A path, or a value that is short or a number, is none.
    """
    read = set(read)
    found = []
    for name, value in dict(os.environ).items():
        if _SECRET_NAME.search(name.upper()):
            may_be_secret = len(value) >= 6
        else:
            may_be_secret = name in read and len(value) >= 8 and not re.fullmatch(r"[\d.,/e+-]+", value)
        if may_be_secret and not os.access(os.path.expanduser(value), os.F_OK):
            found.append(Secret(value, f"the value of ${name}", f"${name}"))
    return sorted(found, key=lambda secret: -len(secret.value))


@lru_cache(maxsize=1024)
def by_shape(text: str, is_code: bool = False) -> tuple[Secret, ...]:
    """What looks like a password or a key in a short `text`. In code, a named value counts only in quotes."""
    found: dict[str, Secret] = {}
    for kind, value in _matches(text, _SHAPES if is_code else _SHAPES | _UNQUOTED):
        if len(value) >= 4 and not _HARMLESS.fullmatch(value):
            # The digits tell two rows apart that differ only in a key.
            mask = f"hidden-{hashlib.sha256(value.encode(errors='replace')).hexdigest()[:4]}"
            found.setdefault(value, Secret(value, kind, mask))
    return tuple(found.values())


def masked(value: Value, name: str = "", read: Iterable[str] = variables_read) -> Value:
    """A text, or the lists and dicts of JSON, with every secret replaced by its mask.

    Args:
        value: What to mask.
        name: What it is the value of, as a parameter called `password` needs no shape to be a secret.
        read: The environment variables whose values count, besides those named like a secret.
    """
    changed: Any = value
    if isinstance(value, dict):
        changed = {key: masked(item, str(key), read) for key, item in value.items()}
    elif isinstance(value, list):
        changed = [masked(item, name, read) for item in value]
    elif isinstance(value, str) and value:
        for secret in in_environment(read):
            changed = changed.replace(secret.value, secret.mask)
        for secret in by_shape(f'{name}="{changed}"' if name else changed):
            changed = changed.replace(secret.value.rstrip('"'), secret.mask)
    return changed  # type: ignore[no-any-return]


def _matches(text: str, shapes: dict[str, str]) -> Iterator[tuple[str, str]]:
    """The kind and the value of each match in `text`, of our own `shapes` and then of the scanner's."""
    for kind, shape in shapes.items():
        yield from ((kind, match["value"]) for match in re.finditer(shape, text))
    for detector in _detectors():
        for start in detector.analyze_string(text):
            # Some detectors give only how a token begins.
            for value in re.findall(re.escape(start.strip(" =:\"'")) + r"[\w.+=-]*", text):
                yield f'what detect-secrets calls "{detector.secret_type}"', value


@cache
def _detectors() -> list[Any]:
    """The scanner's detectors, but for those of entropy and of IP addresses, which take a version for one."""
    from detect_secrets.core.plugins.util import get_mapping_from_secret_type_to_class

    kinds: dict[str, Any] = get_mapping_from_secret_type_to_class()
    return [kind() for title, kind in sorted(kinds.items()) if "Entropy" not in title and "Public IP" not in title]


def _note_if_users(name: str) -> None:
    """Adds a variable that is being looked up to `variables_read`, if the code that asks is in a user's own file."""
    frame = inspect.currentframe()
    while frame and frame.f_globals.get("__name__") in (__name__, environment.__name__, "os", "collections.abc"):
        frame = frame.f_back
    if frame and script_imports.is_users(frame.f_code.co_filename):
        variables_read.add(name)
