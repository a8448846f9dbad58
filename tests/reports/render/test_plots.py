import re
from dataclasses import replace

import pytest
from fontTools.fontBuilder import FontBuilder
from fontTools.pens.ttGlyphPen import TTGlyphPen
from matplotlib import font_manager
from matplotlib.figure import Figure

from reports.analysis import summary
from reports.render import plots
from tests.reports.sample import synthetic_table3


def draw(*labels):
    base = synthetic_table3()[0]
    rows = [replace(base, id=name, defense=name) for name in ("none", *labels)]
    return plots.draw_all(summary.summarise(rows), rows)


def test_the_legend_names_every_row_and_no_two_alike(monkeypatch):
    legends = []
    monkeypatch.setattr(Figure, "savefig", lambda figure, *_, **__: legends.extend(figure.legends))
    draw("_mine", "jpeg+defences.py:Smooth@sigma=2", "tte+defences.py:Smooth@sigma=2", "x" * 20 + "0123456789")
    assert [text.get_text().replace("\n", "") for text in legends[0].get_texts()] == [
        *("none", "_mine", "jpeg+defences.py:Smooth@sigma=2", "tte+defences.py:Smooth@sigma=2"),
        "...xxxxxxxxxxx0123456789",
    ]


def write_font(path, letters):
    pen = TTGlyphPen(None)
    builder = FontBuilder(1000, isTTF=True)
    pen.moveTo((0, 0))
    pen.lineTo((500, 700))
    pen.lineTo((900, 0))
    pen.closePath()
    builder.setupGlyphOrder(names := [".notdef", "triangle"])
    builder.setupCharacterMap(dict.fromkeys(map(ord, letters), "triangle"))
    builder.setupGlyf(dict.fromkeys(names, pen.glyph()))
    builder.setupHorizontalMetrics(dict.fromkeys(names, (1000, 0)))
    builder.setupHorizontalHeader(ascent=800, descent=-200)
    builder.setupNameTable({"familyName": "Triangles", "styleName": "Regular", "psName": "Triangles"})
    builder.setupOS2()
    builder.setupPost()
    builder.save(path)


@pytest.mark.filterwarnings("error")
def test_a_label_takes_any_installed_font_and_one_line_names_what_none_has(tmp_path, monkeypatch, capsys):
    write_font(tmp_path / "font.ttf", "防御")
    (tmp_path / "broken.ttf").write_text("no font")
    monkeypatch.setattr(font_manager, "findSystemFonts", lambda: [str(file) for file in tmp_path.glob("*.ttf")])
    monkeypatch.setattr(font_manager.fontManager, "ttflist", list(font_manager.fontManager.ttflist))
    assert b"Triangles" in draw("防御 한")[0].pdf
    assert re.fullmatch(r"Warning: no installed font has 한, .*fonts-noto-cjk.*\n", capsys.readouterr().err)
