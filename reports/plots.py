"""The report's figures. Each is a grid with one panel per model, and is left out where there is nothing to draw."""

import io
import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import NullFormatter, StrMethodFormatter

from reports.published import COLUMNS
from reports.records import Record
from reports.rows import AUDIT, BASELINE, STORED, Mask, Row
from reports.tables import TITLES

# Okabe and Ito's palette, which colour-blind readers can tell apart.
COLOURS = ("#000000", "#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9")
MARKERS = "os^Dv<>PX*"
NAMES = ("tradeoff", "stages", "published", "eps-sweep", "k-sweep", "spectrum")
PANELS_ACROSS = 4
MAX_PANELS = 24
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
    with matplotlib.rc_context(STYLE):
        return list(_Painter(records, rows).plots())


class _Painter:
    def __init__(self, records: list[Record], rows: list[Row]) -> None:
        self.records, self.rows = records, {row.id: row for row in rows}
        self.defenses = list(dict.fromkeys(record["defense"] for record in records))

    def plots(self) -> Iterator[Plot]:
        attacked = [record for record in self.records if "worst" in record["correct"]]
        by_threat = _grouped(attacked, lambda r: f"{r['model']}\n{r['dataset']}, {r['norm']} {r['eps']}")
        by_norm = _grouped(attacked, lambda r: f"{r['model']}\n{r['dataset']}, {r['norm']}")
        with_figures = [record for record in self.records if record["published"] and record["correct"]]
        spectra = _grouped(
            [row for row in self.rows.values() if row.spectrum], lambda row: f"{row.model}\n{row.dataset}"
        )
        figures: list[tuple[str, str, Panels, Callable[[Axes, list[Any]], None]]] = [
            ("tradeoff", "Worst-case accuracy, with its 95% interval, against overhead", by_threat, self._tradeoff),
            ("stages", "Accuracy after each attack stage, counting all stages before it", by_threat, self._stages),
            (
                "published",
                "Measured against published accuracy: points on the diagonal agree",
                {TITLES[c]: pairs for c in COLUMNS if (pairs := [(r, c) for r in with_figures if c in r["correct"]])},
                self._published,
            ),
            (
                "eps-sweep",
                "Worst-case accuracy against eps",
                {title: group for title, group in by_norm.items() if len({r["eps"] for r in group}) > 1},
                self._eps_sweep,
            ),
            (
                "k-sweep",
                "RFI's clean and worst-case accuracy against K; dashed lines are the undefended model's",
                {title: group for title, group in by_threat.items() if len(_by_k(group)) > 1},
                _k_sweep,
            ),
            (
                "spectrum",
                "The spectrum of the training features, with the directions that RFI keeps",
                spectra,
                _spectrum,
            ),
        ]
        for name, caption, panels, paint in figures:
            if panels:
                yield _grid(name, caption, panels, paint)

    def _style(self, record: Record) -> dict[str, Any]:
        index = self.defenses.index(record["defense"])
        return {
            "color": COLOURS[index % len(COLOURS)],
            "marker": MARKERS[index % len(MARKERS)],
            "label": record["defense"],
        }

    def _tradeoff(self, axes: Axes, records: list[Record]) -> None:
        timed = [(record, record["overhead"]) for record in records if record["overhead"]]
        for record, overhead in timed:
            worst, (low, high) = _percent(record, "worst"), record["intervals"]["worst"]
            errors = [[worst - 100 * low], [100 * high - worst]]
            axes.errorbar(overhead, worst, errors, capsize=2, linewidth=0.8, linestyle="", **self._style(record))
        overheads = [1, *(overhead for _, overhead in timed)]
        axes.set_xscale("log", base=2)
        axes.set_xlim(0.8 * min(overheads), 1.3 * max(2, *overheads))
        axes.xaxis.set_major_formatter(StrMethodFormatter("{x:g}x"))
        axes.set(xlabel="Overhead", ylabel="Worst-case accuracy (%)")

    def _stages(self, axes: Axes, records: list[Record]) -> None:
        stages = [_stage_masks(self.rows[record["id"]]) for record in records]
        names = list(dict.fromkeys(name for masks in stages for name in masks))
        for record, masks in zip(records, stages, strict=True):
            places = [place for place, name in enumerate(names) if name in masks]
            standing = np.logical_and.accumulate([masks[names[place]] for place in places])
            axes.plot(places, 100 * standing.mean(1), markersize=4, linewidth=1, **self._style(record))
        axes.set_xticks(range(len(names)), names, rotation=40, ha="right")
        axes.set_ylabel("Accuracy (%)")

    def _published(self, axes: Axes, pairs: list[tuple[Record, str]]) -> None:
        figures = [(record["published"] or {})[column] for record, column in pairs]
        for figure, (record, column) in zip(figures, pairs, strict=True):
            axes.plot(figure, _percent(record, column), linestyle="", markersize=4, **self._style(record))
        axes.axline((figures[0], figures[0]), slope=1, color="grey", linewidth=0.6)
        axes.set(xlabel="Published (%)", ylabel="Measured (%)")

    def _eps_sweep(self, axes: Axes, records: list[Record]) -> None:
        for line in _grouped(records, lambda record: record["defense"]).values():
            axes.plot(
                [r["radius"] for r in line], [_percent(r, "worst") for r in line], markersize=4, **self._style(line[0])
            )
        ticks = {record["radius"]: record["eps"] for record in records}
        axes.set_xticks(list(ticks), list(ticks.values()), rotation=40, ha="right")
        axes.set(xlabel="eps", ylabel="Worst-case accuracy (%)")


def _stage_masks(row: Row) -> dict[str, Mask]:
    masks: dict[str, Mask] = {}
    for attack, stages in row.stages.items():
        # The attack's own column also counts examples found at a smaller eps.
        for name, mask in (stages | {list(stages)[-1]: row.correct[attack]}).items():
            masks[name] = masks.get(name, mask) & mask
    return masks | {name: row.correct[name] for name in (STORED, AUDIT) if name in row.predictions}


def _by_k(records: list[Record]) -> dict[int, Record]:
    rfi = [record for record in records if record["defense"].partition("@")[0] == "rfi"]
    return dict(sorted({k: record for record in rfi if isinstance(k := record["params"].get("k"), int)}.items()))


def _k_sweep(axes: Axes, records: list[Record]) -> None:
    sweep = _by_k(records)
    for column, colour in (("clean", COLOURS[1]), ("worst", COLOURS[2])):
        axes.plot(list(sweep), [_percent(r, column) for r in sweep.values()], "o-", color=colour, label=TITLES[column])
        for record in records:
            if record["defense"] == BASELINE:
                axes.axhline(_percent(record, column), color=colour, linestyle="--", linewidth=0.8)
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
    axes.plot(np.flatnonzero(kept), shown[kept], ".", color=COLOURS[2], label=f"kept by {row.defense}")
    axes.set(yscale="log", xlabel="Direction, ascending", ylabel="Eigenvalue")
    axes.yaxis.set_major_formatter(StrMethodFormatter("{x:g}"))
    axes.yaxis.set_minor_formatter(NullFormatter())


def _percent(record: Record, column: str) -> float:
    return float(100 * record["correct"][column] / record["n"])


def _grouped(items: list[Any], key: Callable[[Any], str]) -> Panels:
    groups: Panels = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return groups


def _grid(name: str, caption: str, panels: Panels, paint: Callable[[Axes, list[Any]], None]) -> Plot:
    if len(panels) > MAX_PANELS:
        caption += f" (the first {MAX_PANELS} of {len(panels)} panels)"
    shown = list(panels.items())[:MAX_PANELS]
    across = min(len(shown), PANELS_ACROSS)
    down = math.ceil(len(shown) / across)
    figure = Figure((2.8 * across + 1.9, 3.0 * down), layout="constrained")
    legend: dict[str, Any] = {}
    for place, (title, items) in enumerate(shown, 1):
        axes = figure.add_subplot(down, across, place)
        axes.set_title(title, fontsize=9)
        paint(axes, items)
        legend |= {label: handle for handle, label in zip(*axes.get_legend_handles_labels(), strict=True)}
    if legend:
        labels = [label if len(label) <= 24 else "..." + label[-21:] for label in legend]
        figure.legend(legend.values(), labels, loc="outside right upper", frameon=False, fontsize=8)
    png, pdf = io.BytesIO(), io.BytesIO()
    figure.savefig(png, format="png", dpi=140)
    figure.savefig(pdf, format="pdf", metadata={"CreationDate": None})
    return Plot(name, caption, png.getvalue(), pdf.getvalue(), figure.get_figwidth())
