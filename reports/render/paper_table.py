"""Arranges a table as papers have it: a column for each swept parameter, and the models side by side."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from reports.analysis import naming, pooling
from reports.analysis.pooling import PooledResult
from reports.render.columns import DEFENSE, FLAGS, Column, fitted_k
from reports.render.tables import GAP, Table
from reports.result import Result

LONGEST_NAME = 32
"""The characters of a defence's or a model's name that stand on one line."""


@dataclass(frozen=True)
class Line:
    """One defence, on each of the models that stand side by side."""

    name: str
    """Without the parameters that have columns."""
    values: dict[str, str]
    """By the name of each of those parameters."""
    rows: list[PooledResult | None]
    """One for each model. None where the defence didn't run on it."""


@dataclass(frozen=True)
class Band:
    """The lines of some models that stand side by side."""

    setting: str
    """What the models share, such as the data and the threat."""
    rows_by_model: list[list[PooledResult]]
    lines: list[Line]

    @property
    def models(self) -> list[str]:
        """The models' names, from left to right."""
        return [rows[0].first.names.model for rows in self.rows_by_model]


@dataclass(frozen=True)
class PaperTable:
    """Bands of lines, one below the other. A line has a name, the `parameters`, and the `columns` for each model."""

    parameters: list[str]
    columns: list[Column]
    bands: list[Band]

    @property
    def models_across(self) -> int:
        """How many models stand side by side in the widest band."""
        return max((len(band.models) for band in self.bands), default=1)

    @property
    def column_count(self) -> int:
        """How many columns the table has in all."""
        return 1 + len(self.parameters) + self.models_across * len(self.columns)

    @property
    def shared_models(self) -> list[str]:
        """The models' names if every band has the same, and otherwise none."""
        distinct = {tuple(band.models) for band in self.bands}
        return list(distinct.pop()) if len(distinct) == 1 else []

    @property
    def shared_setting(self) -> str:
        """The setting if every band has the same, and otherwise nothing."""
        distinct = {band.setting for band in self.bands}
        return distinct.pop() if len(distinct) == 1 else ""


def decimals_for(rows: list[PooledResult]) -> int:
    """The fewest decimals, up to two, with which one more correct image changes a percentage in these rows."""
    predictions = max((row.first.setup.n * len(row.seeds) for row in rows), default=0)
    if predictions <= 100:
        return 0
    return 1 if predictions <= 1000 else 2


def arrange(table: Table, setting_of: Callable[[Result], str], max_characters: int = 100) -> PaperTable:
    """Puts the models of each setting side by side, as far as they fit. The others follow in further bands.

    Args:
        table: The columns and the rows to arrange. Its column of flags is left out.
        setting_of: Describes what models must share to stand side by side.
        max_characters: How wide a table may be, and still be legible across a page.
    """
    columns = [column for column in table.columns if column not in (DEFENSE, FLAGS)]
    sections = list(table.sections.values())
    rows = [row for section in sections for row in section]
    swept = naming.swept_parameters(rows)
    parameters = list(dict.fromkeys(key for keys in swept.values() for key in keys))

    lines = [_line([row], swept) for row in rows]
    left_width = _name_width([line.name for line in lines])
    left_width += sum(GAP + _name_width([key, *(line.values.get(key, "") for line in lines)]) for key in parameters)
    figures_width = sum(GAP + table.width(column) for column in columns)
    model_width = max(figures_width, GAP + _name_width([row.first.names.model for row in rows]))
    room_for = max(1, (max_characters - left_width) // model_width) if columns else 1

    bands = []
    for setting, models in pooling.grouped(sections, lambda section: setting_of(section[0].first)).items():
        # Four models with room for three stand two and two.
        across = math.ceil(len(models) / math.ceil(len(models) / room_for))
        bands += [_band(setting, models[start : start + across], swept) for start in range(0, len(models), across)]
    return PaperTable(parameters, columns, bands)


def _name_width(names: list[str]) -> int:
    """How many characters wide a column of these names is, once the long ones are wrapped."""
    return min(LONGEST_NAME, max(map(len, names), default=0))


def _band(setting: str, rows_by_model: list[list[PooledResult]], swept: dict[str, list[str]]) -> Band:
    """Lines up the rows of some models by their defences' names."""
    # A failed rerun stands beside the earlier result of the same name, so a name may come twice.
    by_name = [pooling.grouped(rows, lambda row: row.name) for rows in rows_by_model]
    lines = []
    for name in dict.fromkeys(row.name for rows in rows_by_model for row in rows):
        namesakes = [model.get(name, []) for model in by_name]
        for turn in range(max(map(len, namesakes))):
            lines.append(_line([rows[turn] if turn < len(rows) else None for rows in namesakes], swept))
    return Band(setting, rows_by_model, lines)


def _line(rows: list[PooledResult | None], swept: dict[str, list[str]]) -> Line:
    """The line of one defence's `rows`, one for each model. `swept` is as `naming.swept_parameters` gives it."""
    present = [row for row in rows if row]
    split = naming.split_name(present[0])
    keys = swept[split.stem]
    name = split.in_words(without=keys)
    if any(ks := [fitted_k(row) for row in present]):
        name += f" (k={_for_each_model(ks)})"
    values = {key: _for_each_model([naming.parameter_value(row, key) for row in present]) for key in keys}
    return Line(name, values, rows)


def _for_each_model(values: list[str]) -> str:
    """A default or a fitted value: once if the models agree on it, and otherwise that of each in turn."""
    return values[0] if len(set(values)) == 1 else "; ".join(values)
