"""This copy of defense-bench: its version, and where it lies."""

from pathlib import Path

__version__ = "0.4.0"

ROOT = Path(__file__).parent.parent
"""The folder that holds the four packages: a checkout, or site-packages."""
