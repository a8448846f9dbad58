"""Finds fonts for labels in scripts that Matplotlib's own font lacks."""

import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import matplotlib
from matplotlib import font_manager
from matplotlib.ft2font import FT2Font


@contextmanager
def fallbacks_for(text: str) -> Iterator[None]:
    """A context in which plots fall back on installed fonts for the characters of `text` that the usual font lacks.

    One warning names the characters that no font has, in place of Matplotlib's warning for each.
    """
    usual_font = font_manager.get_font(font_manager.findfont(font_manager.FontProperties()))
    printable = {character for character in text if character.isprintable()}
    fallbacks, missing = _register_fallbacks(_missing_from(usual_font, printable))
    if missing:
        print(
            f"Warning: no installed font has {''.join(sorted(missing)[:8])}, so the plots show boxes. Install a Noto "
            "font for that script (Debian: fonts-noto-cjk or fonts-noto-core), and run `report --format html`.",
            file=sys.stderr,
        )
    families = [*matplotlib.rcParams["font.family"], *fallbacks]
    with matplotlib.rc_context({"font.family": families}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        yield


def _register_fallbacks(missing: set[str]) -> tuple[list[str], set[str]]:
    """Adds to Matplotlib the installed fonts that have any of the `missing` characters, so that labels can show them.

    Returns:
        The family names of those fonts, and the characters that no font has.
    """
    families: list[str] = []
    if not missing:
        return families, missing
    # Matplotlib's own list is cached, and so lacks a font that was installed since.
    for path in sorted(font_manager.findSystemFonts(), key=_regular_sans_first):
        with suppress(OSError, RuntimeError):  # unreadable, or made of bitmaps
            font = FT2Font(path)
            still_missing = _missing_from(font, missing)
            if still_missing != missing:
                font_manager.fontManager.addfont(path)
                families.append(font.family_name)
                missing = still_missing
        if not missing:
            break
    return families, missing


def _missing_from(font: FT2Font, characters: set[str]) -> set[str]:
    """Those of `characters` for which the font has no glyph, and which need another font to show in a plot."""
    return {character for character in characters if not font.get_char_index(ord(character))}


def _regular_sans_first(path: str) -> tuple[bool, bool, str]:
    """A sort key for font files that puts regular sans-serif ones first, as they look most like the usual font."""
    return "Sans" not in path, "Regular" not in path, path
