"""Hashes users' source files. Comments, docstrings, layout, the folder and the version of Python play no part."""

import ast
import contextlib
import importlib.util
from collections.abc import Iterator, Mapping
from functools import cache
from pathlib import Path
from types import CodeType
from typing import Any

from bench.config import imports
from bench.config.hashing.keys import key_of

OUR_PACKAGES = ("attacks", "bench", "defenses", "reports")
INSTALL_FOLDERS = {"site-packages", "dist-packages"}

Namespace = Mapping[str, Any]
"""A module's globals."""


def of_module(namespace: Namespace) -> list[str]:
    """Hashes of a module's file, and of those in its folder or package that it imports."""
    return sorted(of_text(imports.read_source(path)) for path in files_of(namespace, skip=OUR_PACKAGES))


@cache
def of_text(source: bytes) -> str:
    try:
        return key_of(_canonical(ast.parse(source)))
    except SyntaxError:
        return key_of(source.hex())


def of_function(code: CodeType, namespace: Namespace) -> int | str:
    """Which of its file's functions of that name it is, as lambdas share one.

    In a notebook, or after an edit with no reload, no file says what runs. Its bytecode is hashed then.
    """
    file = file_of(namespace)
    digest = _of_bytecode(code)
    namesakes = _bytecode_in(imports.read_source(file)).get(code.co_qualname, []) if file else []
    return namesakes.index(digest) if digest in namesakes else digest


def file_of(namespace: Namespace) -> Path | None:
    file = Path(namespace.get("__file__") or "")
    return file if file.suffix == ".py" and imports.has_source(file) else None


def files_of(namespace: Namespace, skip: tuple[str, ...] = ()) -> list[Path]:
    """A module's file, and those in its folder or package that it imports. None for a notebook."""
    file = file_of(namespace)
    package = namespace.get("__package__") or ""
    if file is None:
        return []
    root = file.parents[package.count(".") + 1 if package else 0]
    # A script's neighbours are its own; those of a package, or of an installed module, are other projects.
    is_script = not package and root.name not in INSTALL_FOLDERS
    found = []
    queue = [file]
    while queue:
        path = queue.pop()
        if path in found:
            continue
        found.append(path)
        for name in _imported_by(imports.read_source(path), ".".join(path.parent.relative_to(root).parts)):
            top = name.partition(".")[0]
            stem = root.joinpath(*name.split("."))
            if top not in skip and (is_script or top == package.partition(".")[0]):
                queue += [each for each in (stem.with_suffix(".py"), stem / "__init__.py") if each.is_file()]
    return found


def nested(code: CodeType) -> Iterator[CodeType]:
    """The code itself, and that of every function and class defined in it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from nested(constant)


def _canonical(node: object) -> object:
    """The syntax tree as JSON, without the empty fields that differ between versions of Python."""
    if isinstance(node, list):
        return [_canonical(item) for item in node if not _is_docstring(item)]
    if not isinstance(node, ast.AST):
        return ascii(node)
    fields = {name: value for name, value in ast.iter_fields(node) if value is not None and value != []}
    if isinstance(node, ast.JoinedStr):
        fields = {"values": [part for part in node.values if getattr(part, "value", None) != ""]}
    return [type(node).__name__, {name: _canonical(value) for name, value in fields.items()}]


def _is_docstring(node: object) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)


@cache
def _imported_by(source: bytes, package: str) -> list[str]:
    try:
        tree = ast.parse(source)
    except SyntaxError:
        return []
    names = []
    depth = len(package.split(".")) if package else 0
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom) and node.level <= depth:
            base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            names += [base, *(f"{base}.{alias.name}" for alias in node.names)]
    return names


@cache
def _bytecode_in(source: bytes) -> dict[str, list[str]]:
    by_name: dict[str, list[str]] = {}
    with contextlib.suppress(SyntaxError):
        for code in nested(compile(source, "", "exec", dont_inherit=True)):
            by_name.setdefault(code.co_qualname, []).append(_of_bytecode(code))
    return by_name


def _of_bytecode(code: CodeType) -> str:
    def describe(constant: object) -> object:
        if isinstance(constant, CodeType):
            return _of_bytecode(constant)
        return sorted(map(ascii, constant)) if isinstance(constant, frozenset) else ascii(constant)

    return key_of(code.co_code.hex(), code.co_names, [describe(constant) for constant in code.co_consts])
