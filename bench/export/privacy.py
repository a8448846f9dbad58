"""Which files may hold a secret, and so stay out of a bundle."""

import re
from collections.abc import Iterator
from pathlib import Path

from bench.export.file_kinds import is_code_weights_or_data

PRIVATE_FOLDERS = {".ssh", ".aws", ".config", ".gnupg", ".kaggle", ".kube", ".docker", ".azure"}
PRIVATE_FOLDERS |= {"secrets", "credentials"}
PRIVATE_SUFFIXES = {".pem", ".crt", ".key", ".env", ".p8", ".p12", ".pfx", ".ppk", ".jks", ".keystore", ".keytab"}
PRIVATE_SUFFIXES |= {".gpg", ".asc", ".kdbx", ".ovpn"}
PRIVATE_NAME = re.compile(
    r"^id_(rsa|dsa|ecdsa|ed25519)|^kaggle\.json|^stored_tokens"
    r"|(?<![a-z])(secrets?|credentials?|passwords?|passwd|token|netrc|api.?keys?|service.?account)(?![a-z])"
)
PRIVATE_MODULES = {"secret", "secrets", "credentials"}
SYSTEM_FOLDERS = "/proc", "/etc", "/run/secrets"
_KEYS = (
    r"PRIVATE KEY( BLOCK)?-----|PuTTY-User-Key-File|\b(AKIA|ASIA)[A-Z0-9]{16}\b|\b(hf|gh[pousr])_[A-Za-z0-9]{30,}"
    r"|\bgithub_pat_\w{30,}|\bsk-[\w-]{32,}|[a-z]://[\w.-]+:[\w.%~+!-]{4,}@[\w.-]"
)
_SETTING = r"(?i:api.?key|secret.access.key|client.secret|password|(access|auth|api|hf).token)[\"']?\]? *[:=] *"
# In code, what isn't quoted is a variable.
SECRET_IN_CODE, SECRET_IN_TEXT = (rf"{_KEYS}|{_SETTING}[\"']{quoted}[\w/+.!#@%-]{{6}}" for quoted in ("", "?"))
BYTES_SEARCHED = 2**20


def may_be_secret(path: Path, project: Path | None = None) -> bool:
    if has_private_name(path, project):
        return True
    with path.open("rb") as file:
        start = file.read(BYTES_SEARCHED).decode("latin-1")
    return bool(re.search(SECRET_IN_CODE if path.suffix == ".py" else SECRET_IN_TEXT, start))


def has_private_name(path: Path, project: Path | None = None) -> bool:
    """Its folders count too, except those that hold the whole `project`."""
    above = {each for home in (project, project.resolve()) for each in (home, *home.parents)} if project else set()
    return any(_looks_private(name, path, above) for name in _names_of(path))


def _names_of(path: Path) -> Iterator[Path]:
    """Its own, and each on the way to the file that it links to."""
    yield path
    while path.is_symlink():
        yield (path := path.parent.resolve() / path.readlink())
    yield path.resolve()


def _looks_private(path: Path, opened_as: Path, above: set[Path]) -> bool:
    name = path.name.lower()
    parents = set(path.parents) - above
    folders = {each.name.lower() for each in parents} - {"..", ".cache"}
    if name.startswith(".") or not PRIVATE_SUFFIXES.isdisjoint(Path(name).suffixes) or folders & PRIVATE_FOLDERS:
        return True
    if not parents.isdisjoint(map(Path, SYSTEM_FOLDERS)):
        return True
    # token_merging.py is a method, and secret_key.npy a defence's own.
    if is_code_weights_or_data(path):
        return Path(name).stem in PRIVATE_MODULES
    # DVC links weights to a file with no suffix, in a hidden folder.
    is_stored_elsewhere = not path.suffix and is_code_weights_or_data(opened_as)
    is_hidden = any(folder.startswith(".") for folder in folders) and not is_stored_elsewhere
    return is_hidden or bool(PRIVATE_NAME.search(name))
