"""The report's plots. Each is a grid with a panel for each model, and is left out where there is nothing to draw."""

from typing import Any

import matplotlib

from reports.analysis import curves, pooling, published
from reports.analysis.pooling import PooledResult
from reports.render import tables
from reports.render.columns import TITLES
from reports.render.plots import fonts, grid, labels, rfi, sweeps
from reports.render.plots.grid import Panels
from reports.render.plots.painter import Painter
from reports.result import Result

CAPTIONS = {
    "tradeoff": "Worst-case accuracy against time as a multiple of the undefended model's. Bars are 95% intervals",
    "clean-robust": "Worst-case against clean accuracy. Bars are 95% intervals",
    "param-sweep": "Accuracy against each swept parameter, with the worst case's 95% band. The baseline is grey",
    "stages": "Accuracy after each attack stage, counting all stages before it",
    "published": "Measured against published accuracy: points on the diagonal agree",
    "eps-sweep": "Worst-case accuracy against eps",
    "curve": "Accuracy against eps, with its 95% band. A ring marks each eps at which the audit ran",
    "k-sweep": "RFI's clean and worst-case accuracy against K; dashed lines are the undefended model's",
    "spectrum": "The spectrum of the training features, with the directions that RFI keeps",
}
"""By the name of each plot."""
_STYLE: Any = {
    "pdf.fonttype": 42,  # TrueType, as venues reject Matplotlib's usual Type 3
    "text.parse_math": False,
    "font.size": labels.POINTS,
    **dict.fromkeys(["figure.titlesize", "axes.titlesize", "axes.labelsize", "legend.fontsize"], "medium"),
    **dict.fromkeys(["xtick.labelsize", "ytick.labelsize"], "medium"),
    "axes.formatter.useoffset": False,
    "axes.labelpad": 2,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "lines.linewidth": 1,
    "lines.markersize": 5,
    "legend.frameon": False,
    "legend.borderpad": 0,
    "legend.columnspacing": 1,
    "legend.handlelength": 1.8,
    "legend.handletextpad": 0.5,
    "legend.labelspacing": 0.3,
}


def draw_all(results: list[Result]) -> list[grid.Plot]:
    """Draws the report's plots as PNG and PDF, leaving out each one for which these results have nothing to show."""
    rows = pooling.table_rows(results)
    attacked = [row for row in rows if row.percents("worst")]
    titles = _PanelTitles(attacked)

    # Each of these maps a panel's title to what it shows. A sweep needs several values of eps, or of K, the number of
    # feature directions that the RFI defence keeps.
    by_threat = pooling.grouped(attacked, titles.for_one_eps)
    k_sweeps = {title: group for title, group in by_threat.items() if len(rfi.rows_by_k(group)) > 1}
    by_norm = pooling.grouped(attacked, titles.for_a_sweep)
    eps_sweeps = {title: group for title, group in by_norm.items() if len({row.first.setup.eps for row in group}) > 1}
    curves_by_norm: dict[str, list[curves.RowCurve]] = {}
    for row, curve in curves.of_rows(rows):
        curves_by_norm.setdefault(titles.for_a_sweep(row), []).append((row, curve))
    timed = [row for row in attacked if row.mean(lambda result: result.cost.overhead)]
    timed_by_threat = pooling.grouped(timed, titles.for_one_eps)
    swept = sweeps.find(by_threat)

    # Users' names may be in a script that Matplotlib's own font lacks.
    users_text = "".join(row.name + row.first.names.model + row.first.setup.dataset for row in rows)
    with matplotlib.rc_context(_STYLE), fonts.fallbacks_for(users_text):
        painter = Painter(rows)  # it measures text, and so needs the fonts
        plots: dict[str, Panels[Any]] = {
            "tradeoff": Panels([*timed_by_threat.items()], painter.tradeoff),
            "clean-robust": Panels([*by_threat.items()], painter.clean_and_robust),
            "param-sweep": Panels(swept, sweeps.SweepPainter([sweep for _, sweep in swept]).paint),
            "stages": Panels([*by_threat.items()], painter.stages, painter.stages_inches_high, same_y_ticks=True),
            "published": Panels([*_published_panels(rows).items()], painter.published),
            "eps-sweep": Panels([*eps_sweeps.items()], painter.eps_sweep),
            "curve": Panels([*curves_by_norm.items()], painter.curves),
            "k-sweep": Panels([*k_sweeps.items()], rfi.paint_k_sweep),
            "spectrum": Panels([*_spectrum_panels(results).items()], rfi.paint_spectrum),
        }
        return [grid.draw(name, CAPTIONS[name], panels) for name, panels in plots.items() if panels.contents]


class _PanelTitles:
    """Gives each row the title of its panel. Rows with equal titles share a panel.

    Args:
        attacked: All the rows that have a worst case. A title names n or the attacks only if these differ in them.
    """

    def __init__(self, attacked: list[PooledResult]) -> None:
        """Decides whether the plots' titles must give the number of images, or the attacks, to tell panels apart.

        Each is named only if the results to plot (`attacked`) differ in it. For n, that is within one dataset.
        """
        sizes = {(row.first.setup.dataset, tables.size_of(row.first)) for row in attacked}
        datasets = {dataset for dataset, _ in sizes}
        self._shows_n = len(sizes) > len(datasets)  # some dataset comes with two sizes
        self._shows_attacks = len({row.first.key.attacks for row in attacked}) > 1

    def for_one_eps(self, row: PooledResult) -> str:
        """The title of the plot panel that compares the defences of a row's model at its eps. Equal titles share it."""
        return self._title(row.first, f"{row.first.setup.norm} {row.first.setup.eps}")

    def for_a_sweep(self, row: PooledResult) -> str:
        """The title of a result's panel in a plot of accuracy against eps. Results with equal titles share a panel.

        If the results differ in their attacks it names those, so that a line joins only points that faced the same
        ones.
        """
        title = self._title(row.first, row.first.setup.norm)
        if self._shows_attacks:
            # The start of the attacks' hash tells apart edited attacks of the same name.
            title += f"\nunder {row.first.setup.attacks} ({row.first.key.attacks[:4]})"
        return title

    def _title(self, result: Result, threat: str) -> str:
        """A plot panel's title, on up to three lines: the model, the dataset and `threat`, and any other conditions.

        Those, such as n or the validation split, keep results that can't be compared in separate panels.
        """
        qualifiers = f", {tables.size_of(result)}" if self._shows_n else ""
        qualifiers += tables.qualifiers_of(result)
        lines = [result.names.model, f"{result.setup.dataset}, {threat}"]
        if qualifiers:
            lines.append(qualifiers.removeprefix(", "))
        return "\n".join(lines)


def _published_panels(rows: list[PooledResult]) -> dict[str, tuple[str, list[PooledResult]]]:
    """The panels of the plot of our accuracies against published ones: one for clean images, and one for each attack.

    By its title, each has the name of that accuracy, and the rows that have both a measured and a published value.
    """
    panels = {}
    for column in published.COLUMNS:
        if comparable := [row for row in rows if row.first.accuracy.published and row.percents(column)]:
            panels[TITLES[column]] = (column, comparable)
    return panels


def _spectrum_panels(results: list[Result]) -> dict[str, list[Result]]:
    """The panels of the plot of feature eigenvalues, by title: for each model, the results that have them.

    Only the RFI defence, which projects the features onto some of the eigenvectors, stores them.
    """
    by_id = {result.id: result for result in results}  # each result only once
    with_spectrum = [result for result in by_id.values() if result.further.spectrum]
    return pooling.grouped(with_spectrum, lambda result: f"{result.names.model}\n{result.setup.dataset}")
