"""Looks inside the figures that plots are saved from."""

import contextlib
from typing import NamedTuple
from unittest import mock

from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.text import Text
from matplotlib.transforms import Bbox


class DrawnText(NamedTuple):
    words: str
    points: float
    box: Bbox


@contextlib.contextmanager
def saved_figures():
    """Yields a list that gains each figure that is saved in the block, once."""
    figures = []
    savefig = Figure.savefig

    def record(figure, *arguments, **options):
        if figure not in figures:
            figures.append(figure)
        savefig(figure, *arguments, **options)

    with mock.patch.object(Figure, "savefig", record):
        yield figures


def legend_of(figure):
    (legend,) = figure.legends
    return [text.get_text() for text in legend.get_texts()]


def texts_of(figure):
    """Every text that drawing the figure puts on the page."""
    texts = []

    def record(text, renderer):
        if text.get_visible() and text.get_text():
            texts.append(DrawnText(text.get_text(), text.get_fontsize(), text.get_window_extent(renderer)))

    with mock.patch.object(Text, "draw", record):
        FigureCanvasAgg(figure).draw()
    return texts
