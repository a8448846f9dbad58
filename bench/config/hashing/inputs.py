"""Sees which environment variables and files users' code reads while it runs, which no hash of an object covers.

Each input has a name, `$NAME` for a variable and the absolute path for a file or a listed folder, and a hash.
No value is kept, as a variable may hold a secret.
"""

import glob
import hashlib
import inspect
import os
import stat
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, lru_cache
from pathlib import Path
from typing import Literal

from bench.config import script_imports, secrets
from bench.config.hashing import references
from bench.config.hashing.content import Hasher
from bench.config.hashing.keys import key_of
from bench.config.hashing.texts import Texts
from bench.machine import environment, files_read

Inputs = dict[str, str]
"""The hash of each input, by its name. That of a variable which isn't set, or a file that isn't there, is empty."""

Stage = Literal["load", "build", "predict", "attack"]
"""What users' code was called for: to load a plugin, a model or images; to fit or wrap; to classify; or to attack."""

UNSTEADY = "it changed while it was in use"
"""In place of the hash of an input that was seen with two. No hash equals it."""

# By the start of the name of our module that called users' code. The first match counts. A thread has no such caller.
_STAGE_BY_CALLER: dict[tuple[str, ...], Stage] = {
    ("bench.config", "bench.data", "bench.models.loading"): "load",
    ("bench.fitting", "bench.models.module_builder"): "build",
    ("bench.models", "defenses"): "predict",
    script_imports.OUR_PACKAGES: "attack",
}
# What these read on users' behalf is their own set-up and caches.
_TOOLS = ("importlib", "linecache", "subprocess", "tempfile", "torch._dynamo", "torch._inductor", "triton", "numba")
# These describe the shell or the job, and so differ from run to run.
_SESSION_PREFIXES = (*references.JOB_VARIABLE_PREFIXES, "SSH_", "TERM_", "TMUX", "XDG_", "PYTEST_")
_SESSION_VARIABLES = {"_", "COLUMNS", "DISPLAY", "HOSTNAME", "LINES", "OLDPWD", "PWD", "SHLVL", "TERM", "TMPDIR"}

# Compiled libraries open such files where Python can't see it, so a file of these kinds counts if the code names it.
_DATA_SUFFIXES = (".h5", ".hdf5", ".mat", ".nc", ".parquet", ".feather", ".arrow", ".db", ".sqlite", ".mdb")
_MODEL_SUFFIXES = (".onnx", ".pb", ".tflite", ".safetensors", ".xml", ".so")
_PICTURE_SUFFIXES = (".png", ".jpg", ".jpeg", ".bmp", ".tif", ".tiff")


@contextmanager
def watching(owners: Sequence[object], stages: Collection[Stage], named: Collection[str] = ()) -> Iterator[Inputs]:
    """Yields a dict that, once the `with` block ends, has the inputs that users' code read in it, on any thread.

    A file that was written meanwhile is `UNSTEADY`, and one that was made or deleted is left out.

    Args:
        owners: The defence, model or attack at work. Code in their packages is a user's even if it is installed.
        stages: Only what is read for one of these counts.
        named: Further inputs, from `named_in`. A file among these that is written meanwhile is an output, and left out.
    """
    hashers = [Hasher(owner) for owner in owners]
    is_library = cache(lambda module: all(hasher.is_library(module) for hasher in hashers))
    variables = {name for name in named if is_variable(name)}
    named_files = {name: _version(name) for name in named if not is_variable(name)}
    opened_files: dict[str, tuple[int, str] | None] = {}

    def on_variable(name: str) -> None:
        """Notes a variable that is looked up, whether or not it is set."""
        if f"${name}" not in variables and not _is_of_session(name) and _stage_of_read(is_library) in stages:
            variables.add(f"${name}")

    def on_open(path: str) -> None:
        """Notes a file as it is when it is first opened."""
        if path not in opened_files and _stage_of_read(is_library) in stages:
            opened_files[path] = None  # hashing opens the file too, which calls this again
            opened_files[path] = _version(path)

    found: Inputs = {}
    try:
        with files_read.listening(on_open), environment.listening(on_variable):
            yield found
    finally:  # an error's message may hold a value too
        secrets.variables_read.update(name.removeprefix("$") for name in variables)
    # Variables are hashed at the end, as the code may have set them itself.
    found |= {name: digest(name) for name in variables}
    for path, first in (named_files | opened_files).items():
        last = _version(path)
        if last == first:
            _, found[path] = last or (0, "")
        elif first and last and path in opened_files:
            found[path] = UNSTEADY


def named_in(code: Texts) -> list[str]:
    """The inputs that a user's `code` names, in case it reads them where `watching` can't see.

    Those are the variables that are set, which it may have read once and kept, and the files of compiled readers.
    """
    variables = {name for name in os.environ if name in code.found and not _is_of_session(name)}
    texts = code.found | {os.environ[name] for name in variables}
    roots = {os.getcwd(), *map(str, code.folders)}
    suffixes = (*_DATA_SUFFIXES, *_MODEL_SUFFIXES, *_PICTURE_SUFFIXES)
    file_names = [text for text in texts if text.lower().endswith(suffixes)]
    # A path may be joined from several texts.
    places = {os.path.join(root, text) for root in roots for text in texts} if file_names else set()
    folders = roots | set(filter(os.path.isdir, places))
    files = {file for name in file_names for file in _files_called(name, folders)}
    return sorted(files | {f"${name}" for name in variables})


def digest(name: str) -> str:
    """The hash of the input `name` as it is now. Empty for a variable that isn't set, or a file that isn't there."""
    if not is_variable(name):
        _, file_hash = _version(name) or (0, "")
        return file_hash
    variable = name.removeprefix("$")
    value = os.environ.get(variable)
    if variable == environment.ALL_VARIABLES:
        value = " ".join(sorted(each for each in os.environ if not _is_of_session(each)))
    if value is None:
        return ""
    # A path in the working folder counts as relative, so that the project can move.
    if Path(value).is_relative_to(Path.cwd()):
        value = os.path.relpath(value)
    return hashlib.sha256(os.fsencode(f"{variable}={value}")).hexdigest()


def is_variable(name: str) -> bool:
    """Whether the input `name` is an environment variable, and not a file."""
    return name.startswith("$")


def _is_of_session(variable: str) -> bool:
    """Whether an environment variable describes the shell or the job, and so is no input."""
    return variable in _SESSION_VARIABLES or variable.startswith(_SESSION_PREFIXES)


def _stage_of_read(is_library: Callable[[str], bool]) -> Stage | None:
    """What users' code was called for, by the call stack of a read that is under way. None if the read isn't theirs.

    It is theirs if they make it themselves or through a library, but not through our code or one of the `_TOOLS`.
    """
    is_users = False
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        module = str(frame.f_globals.get("__name__"))
        if module in (__name__, environment.__name__, files_read.__name__, script_imports.__name__):
            continue
        if module.partition(".")[0] in script_imports.OUR_PACKAGES:
            stage = next(stage for callers, stage in _STAGE_BY_CALLER.items() if module.startswith(callers))
            return stage if is_users else None
        if not is_users and is_library(module) and module.startswith(_TOOLS):
            return None
        is_users = is_users or not is_library(module)
    return "predict" if is_users else None


def _files_called(name: str, folders: Collection[str]) -> list[str]:
    """The absolute paths of the files in `folders` that the text `name` in a user's code may stand for.

    Where none has that name, it may be the end of a computed one, as in f"{size}.h5". Not so for pictures, of which a
    folder holds thousands.
    """
    paths = [os.path.join(folder, name) for folder in folders]
    if not any(map(os.path.isfile, paths)) and not name.lower().endswith(_PICTURE_SUFFIXES):
        ending = glob.escape(os.path.basename(name).rpartition("}")[2].lstrip("*"))
        paths = [path for folder in folders for path in glob.glob(f"{glob.escape(folder)}/*{ending}")]
    return [os.path.abspath(path) for path in paths if os.path.isfile(path)]


def _version(path: str, *, large: int = 2**20) -> tuple[int, str] | None:
    """When a file was last written, and the hash of its content, or of the names in a folder. None if it isn't there.

    A file of over `large` bytes is hashed once for each time that it is written, as every task may open it.
    """
    try:
        status = os.stat(path)
        if stat.S_ISDIR(status.st_mode):
            return 0, key_of(sorted(set(os.listdir(path)) - {"__pycache__"}))
    except (OSError, ValueError):
        return None
    if not stat.S_ISREG(status.st_mode):  # to read a pipe would take its content away
        return None
    if status.st_size > large:
        return status.st_mtime_ns, _digest_as_of(path, status.st_ctime_ns, status.st_size)
    return status.st_mtime_ns, files_read.digest(path)


@lru_cache(maxsize=256)
def _digest_as_of(path: str, changed_at: int, size: int) -> str:
    """The hash of a file's content, cached for as long as its time of change and its size stay the same."""
    return files_read.digest(path)
