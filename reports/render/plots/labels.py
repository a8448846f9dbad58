"""Makes a plot's text fit: wraps names by their measured width, and drops tick labels that would overprint."""

import re

from matplotlib.axis import Axis
from matplotlib.font_manager import FontProperties
from matplotlib.textpath import text_to_path
from matplotlib.ticker import AutoLocator, MaxNLocator

POINTS = 8
"""The size of all the text in a plot. Venues ask for 7 or more, and this leaves room to scale a plot down a little."""
LINE_INCHES = 1.25 * POINTS / 72
"""The height of a line of that text, with its spacing."""
_BREAKS = (r"(?<=[ _+:-])", r"(?<=[a-z\d])(?=[A-Z])", "")
"""Where a line may end, best first: after a space or punctuation, before a capital, and anywhere."""


def inches_wide(text: str) -> float:
    """How wide a label is drawn, which is the width of its longest line."""
    font = FontProperties(size=POINTS)
    widths = [text_to_path.get_text_width_height_descent(line, font, False)[0] for line in text.splitlines() if line]
    return float(max(widths, default=0)) / 72


def wrap(text: str, inches: float) -> str:
    """Breaks a label into lines of at most this width. Nothing is cut, so different labels stay different."""
    lines = []
    for paragraph in text.splitlines():
        line = ""
        for piece in _unbreakable_pieces(paragraph, inches):
            if line and inches_wide((line + piece).rstrip()) > inches:
                lines.append(line.rstrip())
                line = ""
            line += piece
        lines.append(line.rstrip())
    return "\n".join(lines)


def _unbreakable_pieces(text: str, inches: float, breaks: tuple[str, ...] = _BREAKS) -> list[str]:
    """Splits a text into pieces that each fit a line, at the best of the `breaks` that makes them fit."""
    if not breaks or inches_wide(text.rstrip()) <= inches:
        return [text]
    parts = re.split(breaks[0], text)
    return [piece for part in parts for piece in _unbreakable_pieces(part, inches, breaks[1:])]


def steady_ticks(axis: Axis) -> None:
    """Makes automatic ticks independent of the panel's size, so that the room measured for their labels stays right."""
    if isinstance(axis.get_major_locator(), AutoLocator):
        axis.set_major_locator(MaxNLocator(nbins=5, steps=[1, 2, 5, 10]))


def thin_ticks(axis: Axis, gap_pixels: float = 3) -> None:
    """Hides each tick label that would touch the one before it. The figure must have its final layout."""
    low, high = sorted(axis.get_view_interval())
    slack = 1e-9 * (high - low)
    previous = None
    for position, label in zip(axis.get_majorticklocs(), axis.get_majorticklabels(), strict=False):
        if not low - slack <= position <= high + slack:
            continue
        box = label.get_window_extent()
        if previous and box.padded(gap_pixels).overlaps(previous):
            label.set_visible(False)
        else:
            previous = box
