"""Loads code named as FILE.py:name or package.module:name, and lists the source that it depends on."""

import ast
import hashlib
import importlib
import importlib.util
import io
import sys
import tokenize
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

from bench.errors import InputError, one_line, unknown


def load_attribute(reference: str) -> Any:
    """Runs the file or imports the module, as Python would."""
    place, _, name = reference.rpartition(":")
    if place.endswith(".py") and not Path(place).is_file():
        raise InputError(f"No such file: {place}.")
    try:
        is_file = place.endswith(".py")
        module = _run_file(Path(place), Path(place).read_bytes()) if is_file else importlib.import_module(place)
    except (Exception, SystemExit) as error:
        raise InputError(f"Can't import {place}: {one_line(error)}") from error
    if not hasattr(module, name):
        raise unknown(f"name in {Path(place).name}:", name, [key for key in vars(module) if not key.startswith("_")])
    return getattr(module, name)


@cache
def _run_file(path: Path, source: bytes) -> ModuleType:
    # Compiled from the bytes: cached bytecode misses an edit made within the same second.
    module = ModuleType("bench_plugin_" + hashlib.sha256(source).hexdigest()[:12])
    module.__file__ = str(path)
    sys.modules[module.__name__] = module
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))
    exec(compile(source, path, "exec", dont_inherit=True), vars(module))
    return module


def sources_of(definition: Any) -> list[str] | None:
    """Hashes of the file that defines a class or function, and of those in its folder or package that it imports.

    Comments are left out, so they don't invalidate results. None where there is no file, as in a notebook.
    """
    module = sys.modules.get(getattr(definition, "__module__", ""))
    file = getattr(module, "__file__", None)
    if module is None or not file or not file.endswith(".py"):
        return None
    package = module.__package__ or ""
    root = Path(file).parents[package.count(".") + 1 if package else 0]
    # A script's neighbours are its own; those of a package, or of an installed module, are other projects.
    script = not package and root.name not in ("site-packages", "dist-packages")
    found: dict[Path, str] = {}
    queue = [Path(file)]
    while queue:
        path = queue.pop()
        if path not in found:
            found[path], names = _parse(path.read_bytes(), ".".join(path.parent.relative_to(root).parts))
            own = [name for name in names if script or name.split(".")[0] == package.split(".")[0]]
            stems = [root.joinpath(*name.split(".")) for name in own]
            queue += [
                file for stem in stems for file in (stem.with_suffix(".py"), stem / "__init__.py") if file.is_file()
            ]
    return sorted(found.values())


@cache
def _parse(source: bytes, package: str) -> tuple[str, list[str]]:
    """A hash of the code, and the modules that it imports."""
    names = []
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom) and node.level <= len(package.split(".")) * bool(package):
            base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            names += [base, *(f"{base}.{alias.name}" for alias in node.names)]
    tokens = tokenize.tokenize(io.BytesIO(source).readline)
    kept = [
        (tokenize.tok_name[token.type], token.string.strip("\r\n"))
        for token in tokens
        if token.type not in (tokenize.COMMENT, tokenize.NL)
    ]
    return hashlib.sha256(repr(kept).encode()).hexdigest(), names
