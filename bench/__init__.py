"""defense-bench: does this test-time defence make this model more robust, and what does it cost?"""

import importlib
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

from bench.package import ROOT, __version__

if TYPE_CHECKING:
    from bench.api import evaluate
    from bench.errors import InputError
    from bench.results.frames import load

__all__ = ["InputError", "__version__", "evaluate", "load"]
_HOMES = {"InputError": "bench.errors", "evaluate": "bench.api", "load": "bench.results.frames"}


def _claim_sibling_packages() -> None:
    """Researchers' folders often hold an attacks.py or defenses/ that would otherwise shadow ours."""
    sys.path.insert(0, str(ROOT))
    try:
        for name in ("attacks", "defenses", "reports"):
            found = importlib.import_module(name).__file__
            if found is None or not Path(found).parent.parent.samefile(ROOT):
                raise ImportError(f"defense-bench needs the name {name!r}, which {found} took first; rename that one")
    finally:
        sys.path.remove(str(ROOT))


def __getattr__(name: str) -> Any:
    # Lazy, so that --help doesn't import torch.
    if name not in _HOMES:
        raise AttributeError(f"module 'bench' has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name]), name)


_claim_sibling_packages()
