"""Fonts for labels in scripts that Matplotlib's own lacks."""

import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import matplotlib
from matplotlib import font_manager
from matplotlib.ft2font import FT2Font


@contextmanager
def covering(text: str) -> Iterator[None]:
    """Inside, plots fall back on installed fonts. One line names the characters that none has."""
    families = list(matplotlib.rcParams["font.family"])
    usual = font_manager.get_font(font_manager.findfont(font_manager.FontProperties()))
    missing = _lacking(usual, {letter for letter in text if letter.isprintable()})
    # Matplotlib's own list is cached, and so lacks a font that was installed since.
    for path in sorted(font_manager.findSystemFonts(), key=_regular_sans_first) if missing else ():
        with suppress(OSError, RuntimeError):  # unreadable, or made of bitmaps
            if missing and (left := _lacking(font := FT2Font(path), missing)) != missing:
                font_manager.fontManager.addfont(path)
                families = [*families, font.family_name]
                missing = left
    if missing:
        print(
            f"Warning: no installed font has {''.join(sorted(missing)[:8])}, so the plots show boxes. Install a Noto "
            "font for that script (Debian: fonts-noto-cjk or fonts-noto-core), and run `report --format html`.",
            file=sys.stderr,
        )
    with matplotlib.rc_context({"font.family": families}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        yield


def _lacking(font: FT2Font, letters: set[str]) -> set[str]:
    return {letter for letter in letters if not font.get_char_index(ord(letter))}


def _regular_sans_first(path: str) -> tuple[bool, bool, str]:
    return "Sans" not in path, "Regular" not in path, path
