"""defense-bench: does this test-time defence make this model more robust, and what does it cost?"""

import importlib
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from bench.api import evaluate
    from bench.errors import InputError
    from bench.views.frames import load

__version__ = "0.3.0"
__all__ = ["InputError", "evaluate", "load"]
_HOMES = {"InputError": "bench.errors", "evaluate": "bench.api", "load": "bench.views.frames"}


def _claim_sibling_packages() -> None:
    """Researchers' folders often hold an attacks.py or defenses/ that would otherwise shadow ours."""
    root = Path(__file__).parent.parent
    sys.path.insert(0, str(root))
    try:
        for name in ("attacks", "defenses", "reports"):
            found = importlib.import_module(name).__file__
            if found is None or not Path(found).parent.parent.samefile(root):
                raise ImportError(f"defense-bench needs the name {name!r}, which {found} took first; rename that one")
    finally:
        sys.path.remove(str(root))


def __getattr__(name: str) -> Any:
    # Lazy, so that --help doesn't import torch.
    if name not in __all__:
        raise AttributeError(f"module 'bench' has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name]), name)


_claim_sibling_packages()
importlib.import_module("bench.released").install()
