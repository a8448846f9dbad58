"""The report's figures. Each is a grid with one panel per model, and is left out where there is nothing to draw."""

import io
import math
import textwrap
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import NullFormatter, StrMethodFormatter

from reports.analysis import curves, lines
from reports.analysis.lines import Line
from reports.analysis.published import COLUMNS
from reports.records import Record
from reports.render import fonts
from reports.render.colours import COLOURS, colour
from reports.render.tables import TITLES, context, grouped
from reports.rows import AUDIT, BASELINE, STORED, Mask, Row

MARKERS = "os^Dv<>PX*"
CAPTIONS = {
    "tradeoff": "Worst-case accuracy, with its 95% interval, against overhead",
    "stages": "Accuracy after each attack stage, counting all stages before it",
    "published": "Measured against published accuracy: points on the diagonal agree",
    "eps-sweep": "Worst-case accuracy against eps",
    "curve": "Accuracy against eps, with its 95% band. A ring marks each eps at which the audit ran",
    "k-sweep": "RFI's clean and worst-case accuracy against K; dashed lines are the undefended model's",
    "spectrum": "The spectrum of the training features, with the directions that RFI keeps",
}
NAMES = tuple(CAPTIONS)
PANELS_ACROSS = 4
MAX_PANELS = 24
MAX_TICKS = 12
MAX_NAMED_POINTS = 8
LEGEND_LINES_PER_PANEL = 16
MAX_LEGEND_COLUMNS = 3
LEGEND_WIDTH = 24
# Matplotlib leaves out of a legend any label that starts with "_".
GUARD = " "
STYLE: Any = {"text.parse_math": False, "font.size": 9, "axes.spines.top": False, "axes.spines.right": False}

Panels = dict[str, list[Any]]


@dataclass(frozen=True)
class Plot:
    name: str
    caption: str
    png: bytes
    pdf: bytes
    inches_wide: float


def draw_all(records: list[Record], rows: list[Row]) -> list[Plot]:
    painter = _Painter(records, rows)
    names = [*painter.places, *(line.first["model_label"] + line.first["dataset"] for line in painter.lines)]
    with matplotlib.rc_context(STYLE), fonts.covering("".join(names)):
        return list(painter.plots())


class _Painter:
    def __init__(self, records: list[Record], rows: list[Row]) -> None:
        self.lines = lines.of(records)
        self.rows = {row.id: row for row in rows}
        self.places = {name: place for place, name in enumerate(dict.fromkeys(line.name for line in self.lines))}

    def plots(self) -> Iterator[Plot]:
        attacked = [line for line in self.lines if line.percents("worst")]
        sizes = {(line.first["dataset"], line.first["n"]) for line in attacked}
        several_sizes = len(sizes) > len({dataset for dataset, _ in sizes})

        def title(line: Line, eps: str) -> str:
            first = line.first
            more = (f", n = {first['n']:,}" if several_sizes else "") + context(first)
            return f"{first['model_label']}\n{first['dataset']}, {first['norm']}{eps}" + more.replace(", ", "\n", 1)

        by_threat = grouped(attacked, lambda line: title(line, f" {line.first['eps']}"))
        mixed = len({lines.key_of(line.first).attacks for line in attacked}) > 1

        def sweep_title(line: Line) -> str:
            """Only points that faced the same attacks are joined."""
            attacks = f"\nunder {line.first.get('attacks')} ({lines.key_of(line.first).attacks[:4]})"
            return title(line, "") + attacks * mixed

        by_norm = grouped(attacked, sweep_title)
        over_eps = {title: group for title, group in by_norm.items() if len({x.first["eps"] for x in group}) > 1}
        over_k = {title: group for title, group in by_threat.items() if len(_by_k(group)) > 1}
        with_figures = [line for line in self.lines if line.first["published"]]
        by_column = {TITLES[c]: pairs for c in COLUMNS if (pairs := [(x, c) for x in with_figures if x.percents(c)])}
        spectra = grouped(
            [row for row in self.rows.values() if row.spectrum],
            lambda row: f"{row.model_title or row.model}\n{row.dataset}",
        )
        figures: list[tuple[str, Panels, Callable[[Axes, list[Any]], None]]] = [
            ("tradeoff", by_threat, self._tradeoff),
            ("stages", by_threat, self._stages),
            ("published", by_column, self._published),
            ("eps-sweep", over_eps, self._eps_sweep),
            ("curve", grouped(curves.of(self.lines), lambda curve: sweep_title(curve.line)), self._curves),
            ("k-sweep", over_k, _k_sweep),
            ("spectrum", spectra, _spectrum),
        ]
        for name, panels, paint in figures:
            if panels:
                yield _grid(name, CAPTIONS[name], panels, paint)

    def _style(self, line: Line) -> dict[str, Any]:
        index = self.places[line.name]
        return {"color": colour(index), "marker": MARKERS[index % len(MARKERS)], "label": GUARD + line.name}

    def _tradeoff(self, axes: Axes, group: list[Line]) -> None:
        timed = [(line, overhead) for line in group if (overhead := line.mean(lambda record: record["overhead"]))]
        for line, overhead in timed:
            worst = _percent(line, "worst")
            (low, high) = line.interval("worst")
            errors = [[max(0, worst - low)], [max(0, high - worst)]]
            axes.errorbar(overhead, worst, errors, capsize=2, linewidth=0.8, linestyle="", **self._style(line))
        if 0 < len(timed) <= MAX_NAMED_POINTS:
            self._name_points(axes, timed)
        overheads = [1, *(overhead for _, overhead in timed)]
        axes.set_xscale("log", base=2 if max(overheads) < 100 else 10)
        axes.set_xlim(0.8 * min(overheads), 1.3 * max(2, *overheads))
        axes.xaxis.set_major_formatter(StrMethodFormatter("{x:g}x"))
        axes.set(xlabel="Overhead", ylabel="Worst-case accuracy (%)")

    def _name_points(self, axes: Axes, timed: list[tuple[Line, float]]) -> None:
        """From the top down. A name moves below any that it would overlap."""
        (bottom, top) = axes.get_ylim()
        placed = list[tuple[float, float]]()
        for line, overhead in sorted(timed, key=lambda each: -_percent(each[0], "worst")):
            below = [height - (top - bottom) / 20 for other, height in placed if 0.4 < other / overhead < 2.5]
            placed.append((overhead, min([_percent(line, "worst"), *below])))
            style = {"fontsize": 7, "va": "center", "color": self._style(line)["color"]}
            axes.annotate(_fitted([line.name])[0], placed[-1], (7, 0), textcoords="offset points", **style)

    def _stages(self, axes: Axes, group: list[Line]) -> None:
        stages = [[_stage_masks(self.rows[record["id"]]) for record in line.records] for line in group]
        names = list(dict.fromkeys(name for seeds in stages for masks in seeds for name in masks))
        names.sort(key=lambda name: name in (STORED, AUDIT))
        for line, seeds in zip(group, stages, strict=True):
            places = [place for place, name in enumerate(names) if any(name in masks for masks in seeds)]
            standing = [
                np.logical_and.accumulate([masks.get(names[place], masks["clean"]) for place in places]).mean(1)
                for masks in seeds
            ]
            axes.plot(places, 100 * np.mean(standing, 0), markersize=4, linewidth=1, **self._style(line))
        axes.set_xticks(range(len(names)), names, rotation=40, ha="right")
        axes.set_ylabel("Accuracy (%)")

    def _published(self, axes: Axes, pairs: list[tuple[Line, str]]) -> None:
        figures = [(line.first["published"] or {})[column] for line, column in pairs]
        for figure, (line, column) in zip(figures, pairs, strict=True):
            axes.plot(figure, _percent(line, column), linestyle="", markersize=4, **self._style(line))
        axes.axline((figures[0], figures[0]), slope=1, color="grey", linewidth=0.6)
        axes.set(xlabel="Published (%)", ylabel="Measured (%)")

    def _eps_sweep(self, axes: Axes, group: list[Line]) -> None:
        for sweep in grouped(sorted(group, key=lambda line: line.first["radius"]), lambda line: line.name).values():
            radii = [line.first["radius"] for line in sweep]
            axes.plot(radii, [_percent(line, "worst") for line in sweep], markersize=4, **self._style(sweep[0]))
        ticks = {line.first["radius"]: line.first["eps"] for line in group}
        if len(ticks) <= MAX_TICKS:
            axes.set_xticks(list(ticks), list(ticks.values()), rotation=40, ha="right")
        axes.set(xlabel="eps", ylabel="Worst-case accuracy (%)")

    def _curves(self, axes: Axes, group: list[curves.Drawn]) -> None:
        radii = {line.first["eps"]: line.first["radius"] for line in self.lines}
        for curve in group:
            style: dict[str, Any] = self._style(curve.line) | {"marker": ""}
            axes.fill_between(curve.eps, curve.low, curve.high, color=style["color"], alpha=0.12, linewidth=0)
            axes.plot(curve.eps, curve.percents, linewidth=1.2, **style)
            audited = [radii[eps] for eps in curve.audited if eps in radii]
            axes.plot(
                audited, np.interp(audited, curve.eps, curve.percents), "o", color=style["color"], fillstyle="none"
            )
        if any(curve.audited for curve in group):
            axes.plot([], [], "o", color="grey", fillstyle="none", label="audited here")
        axes.set(xlabel="eps", ylabel="Accuracy (%)", ylim=(0, None))


def _stage_masks(row: Row) -> dict[str, Mask]:
    masks: dict[str, Mask] = {}
    for attack, stages in row.stages.items():
        # The attack's own column also counts examples found at a smaller eps.
        for name, mask in (stages | {list(stages)[-1]: row.correct[attack]}).items():
            masks[name] = masks.get(name, mask) & mask
    return masks | {name: row.correct[name] for name in (STORED, AUDIT) if name in row.predictions}


def _by_k(group: list[Line]) -> dict[int, Line]:
    rfi = [line for line in group if line.first["defense"].partition("@")[0] == "rfi"]
    return dict(sorted({k: line for line in rfi if isinstance(k := line.first["params"].get("k"), int)}.items()))


def _k_sweep(axes: Axes, group: list[Line]) -> None:
    sweep = _by_k(group)
    for column, shade in (("clean", COLOURS[1]), ("worst", COLOURS[2])):
        axes.plot(list(sweep), [_percent(x, column) for x in sweep.values()], "o-", color=shade, label=TITLES[column])
        for line in group:
            if line.first["defense"] == BASELINE:
                axes.axhline(_percent(line, column), color=shade, linestyle="--", linewidth=0.8)
    axes.set(xscale="log", xlabel="K", ylabel="Accuracy (%)")
    axes.xaxis.set_major_formatter(StrMethodFormatter("{x:g}"))
    axes.xaxis.set_minor_formatter(NullFormatter())


def _spectrum(axes: Axes, rows: list[Row]) -> None:
    def distance_from_default(row: Row) -> float:
        k = row.params.get("k")
        return abs(k - row.classes) if isinstance(k, int) else math.inf

    row = min(rows, key=distance_from_default)
    assert row.spectrum is not None
    values, kept = row.spectrum
    # Dead features leave eigenvalues that are only rounding.
    shown = np.maximum(values, max(values.max(), 1e-30) * 1e-9)
    axes.plot(shown, color="grey", linewidth=1, label="eigenvalues")
    axes.plot(np.flatnonzero(kept), shown[kept], ".", color=COLOURS[2], label=f"kept by {row.title or row.defense}")
    axes.set(yscale="log", xlabel="Direction, ascending", ylabel="Eigenvalue")
    axes.yaxis.set_major_formatter(StrMethodFormatter("{x:g}"))
    axes.yaxis.set_minor_formatter(NullFormatter())


def _percent(line: Line, column: str) -> float:
    return line.percent(column) or 0


def _fitted(labels: list[str]) -> list[str]:
    """Each long one by its end, or on several lines if it is in words or another ends alike."""
    short = [label if len(label) <= LEGEND_WIDTH else "..." + label[3 - LEGEND_WIDTH :] for label in labels]
    counts = Counter(short)
    return [
        end if counts[end] == 1 and " " not in label[: 2 * LEGEND_WIDTH] else textwrap.fill(label, LEGEND_WIDTH)
        for label, end in zip(labels, short, strict=True)
    ]


def _grid(name: str, caption: str, panels: Panels, paint: Callable[[Axes, list[Any]], None]) -> Plot:
    if len(panels) > MAX_PANELS:
        caption += f" (the first {MAX_PANELS} of {len(panels)} panels)"
    shown = list(panels.items())[:MAX_PANELS]
    across = min(len(shown), PANELS_ACROSS)
    down = math.ceil(len(shown) / across)
    figure = Figure(layout="constrained")
    legend: dict[str, Any] = {}
    for place, (title, items) in enumerate(shown, 1):
        axes = figure.add_subplot(down, across, place)
        axes.set_title(title, fontsize=9)
        paint(axes, items)
        legend |= {label: handle for handle, label in zip(*axes.get_legend_handles_labels(), strict=True)}
    columns = min(max(1, math.ceil(len(legend) / (LEGEND_LINES_PER_PANEL * down))), MAX_LEGEND_COLUMNS)
    figure.set_size_inches(2.8 * across + 1.9 * columns, 3.0 * down)
    named = list(legend)[: columns * LEGEND_LINES_PER_PANEL * down]
    if len(named) < len(legend):
        caption += f" (the legend has the first {len(named)} of {len(legend)} rows)"
    if legend:
        handles = [legend[label] for label in named]
        box = figure.legend(handles, named, loc="outside right upper", frameon=False, fontsize=8, ncols=columns)
        for text, label in zip(box.get_texts(), _fitted([label.removeprefix(GUARD) for label in named]), strict=True):
            text.set_text(label)
    png = io.BytesIO()
    pdf = io.BytesIO()
    figure.savefig(png, format="png", dpi=140)
    figure.savefig(pdf, format="pdf", metadata={"CreationDate": None})
    return Plot(name, caption, png.getvalue(), pdf.getvalue(), figure.get_figwidth())
