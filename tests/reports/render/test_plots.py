import re

import pytest
from fontTools.fontBuilder import FontBuilder
from fontTools.pens.ttGlyphPen import TTGlyphPen
from matplotlib import font_manager
from matplotlib.figure import Figure

from reports.render import plots
from tests.reports.sample import analysed, table3_result


def draw_defenses(*names):
    return plots.draw_all(analysed(*(table3_result(defense=name) for name in ("none", *names))))


def test_the_legend_names_every_row_and_no_two_alike(monkeypatch):
    legends = []
    monkeypatch.setattr(Figure, "savefig", lambda figure, *_, **__: legends.extend(figure.legends))
    ending_alike = ["jpeg+defences.py:Smooth@sigma=2", "tte+defences.py:Smooth@sigma=2"]
    draw_defenses("_mine", *ending_alike, "x" * 20 + "0123456789")
    labels = [text.get_text().replace("\n", "") for text in legends[0].get_texts()]
    assert labels == ["none", "_mine", *ending_alike, "...xxxxxxxxxxx0123456789"]


@pytest.mark.parametrize(("attacks", "is_drawn"), [("pgd", True), ("fast", False)])
def test_the_eps_plot_joins_only_points_that_faced_the_same_attacks(attacks, is_drawn):
    results = analysed(table3_result(attacks="pgd"), table3_result(attacks=attacks, eps="4/255", radius=4 / 255))
    drawn = [plot.name for plot in plots.draw_all(results)]
    assert ("eps-sweep" in drawn) == is_drawn


def write_font(path, letters):
    """Writes a font called Triangles that has these letters and no others."""
    names = [".notdef", "triangle"]
    pen = TTGlyphPen(None)
    builder = FontBuilder(1000, isTTF=True)
    pen.moveTo((0, 0))
    pen.lineTo((500, 700))
    pen.lineTo((900, 0))
    pen.closePath()
    builder.setupGlyphOrder(names)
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
    first_plot, *_ = draw_defenses("防御 한")
    assert b"Triangles" in first_plot.pdf
    assert re.fullmatch(r"Warning: no installed font has 한, .*fonts-noto-cjk.*\n", capsys.readouterr().err)
