"""Replaces the names of the author's folders by neutral ones, wherever a bundle spells them.

Every text gets the same replacement, so the bundle looks as if its author had worked in folders such as
/home/folder-1/folder-2, and the paths in its code still lead to its files.
"""

import builtins
import getpass
import io
import os
import re
import socket
import tokenize
from collections.abc import Collection, Iterable
from contextlib import suppress
from pathlib import Path

import torch

# These say nothing about anyone.
_COMMON_ROOTS = {"home", "Users", "tmp", "var", "mnt", "media", "scratch", "data", "opt", "srv", "work", "workspace"}
_COMMON_NAMES = {
    "root",
    "admin",
    "user",
    "ubuntu",
    "debian",
    "ec2-user",
    "runner",
    "jovyan",
    "localhost",
    "test",
    "dev",
}
# A path that starts with one of these is somebody's, even if it is another machine's.
_PERSONAL_ROOTS = {"home", "Users", "mnt", "media", "scratch", "nfs", "gpfs", "lustre"}
_SYSTEM_ROOTS = {"usr", "etc", "dev", "proc", "sys", "bin", "lib", "run"}
_ABSOLUTE_PATH = re.compile(r"(?<![\w.~}/-])(?:/[\w.+-]+){2,}(?P<is_cut>[{%*])?")


class Anonymiser:
    """The neutral stand-in of each of the author's folders.

    A folder keeps its name if it lies inside a working folder, and so is part of the project's layout, or if the code
    needs it, as the name of a package or a step of a relative path.

    Args:
        working_folders: Where the commands ran.
        folders: Further folders that hold something of the bundle's.
        code: The texts of the user's files, and what each model and plugin is loaded from.
        texts: All other texts, which may spell further folders.

    Attributes:
        names: Matches the names of the user and of the host.
    """

    def __init__(
        self, working_folders: Collection[Path], folders: Iterable[Path], code: list[str], texts: list[str]
    ) -> None:
        """Finds the folders that any text spells, and chooses their stand-ins."""
        self._working_folders = working_folders
        spelled = {folder for text in code + texts for folder in _folders_in(text)}
        private = _with_parents({Path.home(), *working_folders, *spelled})
        known = private | _with_parents(folders)
        # A library finds what lies below a folder that it is given, such as a saved model's.
        given = {folder for text in code for folder in _folders_in(text) if not _is_common(folder)}
        given -= _with_parents({Path.home(), *working_folders})
        self.names = _identifying_names(working_folders)

        unspelled = _any_of(spelling for folder in known for spelling in self._spellings(folder, folder))
        rest_of_code = unspelled.sub(" ", "\n".join(code))
        self._stand_ins: dict[Path, Path] = {}
        for number, folder in enumerate(sorted(known), 1):  # a parent comes before its children
            is_inside = any(working in folder.parents for working in working_folders if not _is_common(working))
            is_below_given = folder not in private and not given.isdisjoint(folder.parents)
            is_needed = is_inside or is_below_given or _as_word([folder.name]).search(rest_of_code)
            name = folder.name if is_needed and not self.names.search(folder.name) else f"folder-{number}"
            self._stand_ins[folder] = self.path(folder.parent) / name
        self._replacements = {
            spelling: replacement
            for folder, stand_in in self._stand_ins.items()
            for spelling, replacement in self._spellings(folder, stand_in).items()
        }
        self._spelled = _any_of(self._replacements)

    def path(self, path: Path) -> Path:
        """The stand-in of an absolute path. A file keeps its own name."""
        if path in self._stand_ins:
            return self._stand_ins[path]
        return path if path == path.parent else self.path(path.parent) / path.name

    def text(self, text: str) -> str:
        """A text with a stand-in for each folder that it spells."""
        return self._spelled.sub(lambda match: self._replacements[match.group()], text)

    def prose(self, text: str) -> str:
        """A text that no program reads, without the folders and also without the names of the user and the host."""
        return self.names.sub("anonymous", self.text(text))

    def python(self, source: str) -> str:
        """Python code without the folders, and with no name of the user or the host in a comment or a docstring."""
        source = self.text(source)
        with suppress(SyntaxError, tokenize.TokenError):
            for token in list(tokenize.generate_tokens(io.StringIO(source).readline)):
                is_docstring = token.type == tokenize.STRING and token.line.lstrip().startswith(('"""', "'''"))
                if (token.type == tokenize.COMMENT or is_docstring) and self.names.search(token.string):
                    source = source.replace(token.string, self.prose(token.string))
        return source

    def binary(self, content: bytes) -> bytes:
        """A binary file, such as a checkpoint with its training options, with each folder crossed out.

        The length stays the same, as such a file stores the length of each text.
        """
        folders = sorted((os.fsencode(folder) for folder in self._stand_ins), key=len, reverse=True)
        for folder in folders:
            if len(folder) >= 8:  # fewer bytes may occur among the weights by chance
                content = content.replace(folder, b"/".ljust(len(folder), b"x"))
        return content

    def _spellings(self, folder: Path, stand_in: Path) -> dict[str, str]:
        """Each way to write a `folder`, with its replacement: whole, from ~, and through .. from a working folder."""
        spellings = {str(folder): str(stand_in)}
        if Path.home() in folder.parents:
            spellings[f"~/{folder.relative_to(Path.home())}"] = str(stand_in)
        for working in self._working_folders:
            steps = Path(os.path.relpath(folder, working)).parts
            ups = steps.count("..")
            if 0 < ups < len(steps):
                spellings["/".join(steps)] = "/".join([*steps[:ups], *stand_in.parts[ups - len(steps) :]])
        return spellings


def _folders_in(text: str) -> Iterable[Path]:
    """The folder of each absolute path in a text, if that is somebody's or this machine's."""
    for match in _ABSOLUTE_PATH.finditer(text):
        path = Path(os.path.normpath(match.group().rstrip("{%*.")))
        if len(path.parts) > 2 and (path.parts[1] in _PERSONAL_ROOTS or os.path.isdir(Path(*path.parts[:3]))):
            may_be_file = os.path.isfile(path) or path.suffix or match["is_cut"]
            yield path.parent if may_be_file and not os.path.isdir(path) else path


def _with_parents(folders: Iterable[Path]) -> set[Path]:
    """The `folders` and all that lead to them, but for those that say nothing about anyone."""
    return {each for folder in folders for each in (folder, *folder.parents) if not _is_common(each)}


def _is_common(folder: Path) -> bool:
    """Whether a folder is the system's, or one that every machine may have, such as /home."""
    _, *names = folder.parts
    return not names or names[0] in _SYSTEM_ROOTS or (len(names) == 1 and names[0] in _COMMON_ROOTS)


def _identifying_names(working_folders: Iterable[Path]) -> re.Pattern[str]:
    """A pattern for the names of the user and the host, but for those that any code may use, such as root or max."""
    host = socket.gethostname()
    names = {Path.home().name, host, host.partition(".")[0]}
    with suppress(KeyError, OSError):  # a container's user may have no name
        names.add(getpass.getuser())
    # The results may come from another machine.
    names |= {folder.parts[2] for folder in working_folders if folder.parts[1:-1][:1] in [("home",), ("Users",)]}
    common = _COMMON_NAMES | _COMMON_ROOTS | set(dir(builtins)) | set(dir(torch))
    return _as_word([name for name in names if len(name) > 2 and name.lower() not in common], re.IGNORECASE)


def _as_word(names: Collection[str], flags: int = 0) -> re.Pattern[str]:
    """A pattern for any of the `names` where no letter or digit touches it."""
    return re.compile(rf"(?<![^\W_])(?:{_alternatives(names)})(?![^\W_])", flags)


def _any_of(paths: Iterable[str]) -> re.Pattern[str]:
    """A pattern for any of the `paths` where it starts a path, and ends with a whole name."""
    return re.compile(rf"(?<![\w.~}}-])(?:{_alternatives(paths)})(?![\w-]|\.\w)")


def _alternatives(texts: Iterable[str]) -> str:
    """A pattern that matches the longest of the `texts`, or nothing if there is none."""
    return "|".join(map(re.escape, sorted(set(texts), key=len, reverse=True))) or "(?!)"
