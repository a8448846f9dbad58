"""Recognises by their paths the files that are made to hold secrets, and so stay out of a bundle."""

import re
from collections.abc import Iterator
from pathlib import Path

from bench.export.file_kinds import is_code_weights_or_data

PRIVATE_FOLDERS = {".ssh", ".aws", ".config", ".gnupg", ".kaggle", ".kube", ".docker", ".azure"}
PRIVATE_FOLDERS |= {"secrets", "credentials"}
PRIVATE_SYSTEM_FOLDERS = {Path("/proc"), Path("/etc"), Path("/run/secrets")}
PRIVATE_SUFFIXES = {".pem", ".crt", ".key", ".env", ".p8", ".p12", ".pfx", ".ppk", ".jks", ".keystore", ".keytab"}
PRIVATE_SUFFIXES |= {".gpg", ".asc", ".kdbx", ".ovpn"}
PRIVATE_NAME = re.compile(
    r"^id_(rsa|dsa|ecdsa|ed25519)|^kaggle\.json|^stored_tokens"
    r"|(?<![a-z])(secrets?|credentials?|passwords?|passwd|token|netrc|api.?keys?|service.?account)(?![a-z])"
)
PRIVATE_STEMS = {"secret", "secrets", "credentials"}
"""The stems that make a file of code, weights or data private. `PRIVATE_NAME` doesn't apply to such files."""


def has_private_name(path: Path, project: Path) -> bool:
    """Whether the name of a file, of a folder that it lies in, or of anything that it links to, suggests a secret.

    Such a file is never exported. The user's working folder `project` and those above it don't count, so that a whole
    project may lie in a hidden folder.
    """
    real_project = project.resolve()
    ignored_folders = {project, *project.parents, real_project, *real_project.parents}
    return any(_looks_private(step, path, ignored_folders) for step in _chain_of_links(path))


def _chain_of_links(path: Path) -> Iterator[Path]:
    """Every path by which a file is reached: `path` itself, each symbolic link's target in turn, and its real path.

    Each is checked before the file is exported, as a link with a harmless name may lead to a secret.
    """
    yield path
    while path.is_symlink():
        path = path.parent.resolve() / path.readlink()
        yield path
    yield path.resolve()


def _looks_private(path: Path, opened_as: Path, ignored_folders: set[Path]) -> bool:
    """Whether one path suggests a password or a key, by its file's name or its folders, so that `export` omits it.

    Args:
        path: The path to judge.
        opened_as: The path that the user's code opened: `path` itself, or a link that leads to it.
        ignored_folders: The folders whose names don't count.
    """
    name = path.name.lower()
    folders = set(path.parents) - ignored_folders
    # ".." and ".cache" start with a dot, but don't count as hidden below.
    folder_names = {folder.name.lower() for folder in folders} - {"..", ".cache"}
    if name.startswith(".") or any(suffix in PRIVATE_SUFFIXES for suffix in Path(name).suffixes):
        return True
    if folder_names & PRIVATE_FOLDERS or folders & PRIVATE_SYSTEM_FOLDERS:
        return True
    # Other code, weights and data are private only under an exact name such as secrets.py. A word in the name isn't
    # enough: token_merging.py is a method, and secret_key.npy may be a keyed defence's.
    if is_code_weights_or_data(path):
        return Path(name).stem in PRIVATE_STEMS
    if PRIVATE_NAME.search(name):
        return True
    is_in_hidden_folder = any(folder_name.startswith(".") for folder_name in folder_names)
    # A file in a hidden folder is private, except for weights that DVC keeps there, with no suffix, behind a link.
    is_linked_weights = not path.suffix and is_code_weights_or_data(opened_as)
    return is_in_hidden_folder and not is_linked_weights
