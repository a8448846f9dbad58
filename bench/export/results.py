"""`Results`: all that can be had from finished experiments, for a notebook and for the command `explain`."""

import base64
import html
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, Self

import pandas as pd
import torch
from torch import Tensor

from bench.config import baselines
from bench.config.experiment import parse_number
from bench.data.split import Split
from bench.errors import InputError, unknown_name_error
from bench.execution.run import Run
from bench.export import examples, image_arrays, trust
from bench.export.mlflow.tracker import Tracker
from bench.export.reopening import load_test_images, was_given_as_object
from bench.export.verification.experiments import verify_all
from bench.export.verification.outcome import Verification
from bench.machine import devices
from bench.results import frames, report_folder, row_keys, selection
from bench.results.columns import parse_columns
from bench.store.manifest import Manifest
from bench.store.plan import ModelPlan, RowPlan
from bench.store.store import Store
from reports.analysis import pooling
from reports.render import answers, explanation, notes, spreadsheet
from reports.render.formats import WITH_COLUMNS
from reports.render.terminal import to_terminal
from reports.result import Result

if TYPE_CHECKING:
    from reports.render.plots.grid import Plot


class Examples(NamedTuple):
    """The adversarial images of one row: one for each image that an attack broke."""

    images: Tensor
    labels: Tensor
    """Their true classes."""
    indices: Tensor
    """The index of each one's clean image in your data."""


@dataclass(frozen=True, repr=False)
class Explanation:
    """A text, which may come with a picture. A notebook shows both."""

    text: str
    png: bytes | None = None

    def __repr__(self) -> str:
        """The text."""
        return self.text

    def _repr_html_(self) -> str:
        """The text and the picture, for a notebook."""
        paragraphs = "".join(f"<p>{html.escape(line)}</p>" for line in self.text.splitlines())
        if self.png is None:
            return paragraphs
        return f'{paragraphs}<img alt="The image" src="data:image/png;base64,{base64.b64encode(self.png).decode()}">'


class _Place(NamedTuple):
    """Where a result's examples are stored."""

    manifest: Manifest
    model_index: int
    plan: ModelPlan
    row: RowPlan


class Results:
    """The results of `bench.compare`, or those that `Results.load` reads from a folder.

    A row is named by its defence's label or name. Where that has several rows, `model`, `eps` and `seed` choose one.
    """

    def __init__(
        self,
        store: Store,
        manifests: Sequence[Manifest],
        results: list[Result],
        runs: Sequence[Run] = (),
        is_temporary: bool = False,
        trust_code: bool = False,
    ) -> None:
        """Wraps the analysed `results` of the experiments `manifests` in `store`.

        `runs` still hold the images that were passed to `compare`. `is_temporary` says that the store's folder
        is deleted with this object. `trust_code` lets a bundle's code run.
        """
        self._store = store
        self._manifests = manifests
        self._results = results
        self._runs = runs
        self._is_temporary = is_temporary
        self._trust_code = trust_code

    @classmethod
    def load(
        cls,
        out: str | Path = "results",
        *,
        all: bool = False,
        experiment: str | None = None,
        baseline: str | None = None,
        so_far: bool = False,
        trust_code: bool = False,
    ) -> Self:
        """Reads a results folder. `trust_code` lets a bundle's code run, and the other arguments are `bench.load`'s."""
        store = Store(Path(out))
        commands = frames.undamaged_commands(store, experiment, all)
        results = selection.load(store, commands, baseline, with_examples=True, everything=all, so_far=so_far)
        return cls(store, [manifest for command in commands for manifest in command], results, trust_code=trust_code)

    @cached_property
    def table(self) -> pd.DataFrame:
        """A line for each model, eps, defence and seed, with the columns of `report --format csv`."""
        return frames.frame(self._results)

    @cached_property
    def samples(self) -> pd.DataFrame:
        """A line for each image and attack, with the columns of `report --format samples`."""
        header, lines = spreadsheet.sample_table(self._results)
        return pd.DataFrame(lines, columns=header)

    @property
    def failures(self) -> list[str]:
        """The cause of each row's failure, if any."""
        return notes.on_failures([result for result in self._results if result.failed])

    def examples(
        self, defense: str, *, model: str | None = None, eps: float | str | None = None, seed: int | None = None
    ) -> Examples:
        """The adversarial images that broke a row."""
        place = self._place_of(self._only(self._matching(defense, model, eps, seed)))
        examples.require_evidence(place.manifest)
        return self._examples_at(place, self._test_images(place))

    def verify(self, *, attack: bool = False, device: str = "auto") -> Verification:
        """Checks every stored figure again, as the command `verify` does. `attack` is its `--attack`."""
        manifests = list(self._manifests)
        return verify_all(self._store, manifests, devices.pick(device), self._is_trusted(), attack, self._runs)

    def explain(
        self,
        defense: str,
        index: int | None = None,
        *,
        model: str | None = None,
        eps: float | str | None = None,
        seed: int | None = None,
    ) -> Explanation:
        """Why a defence has its verdict; or, given the `index` of an image in your data, what became of that image."""
        matching = self._matching(defense, model, eps, seed)
        if index is not None:
            return self._explain_image(self._only(matching), index)
        return Explanation("\n\n".join(explanation.of_verdict(result, self._results) for result in matching))

    def to_text(self, *, details: bool = False) -> str:
        """The table and the answer as `report` prints them. `details` is its `--details`."""
        return to_terminal(self._results, details=details)

    def to_latex(self, columns: str | Sequence[str] | None = None) -> str:
        """The table as `report --format latex` prints it. `columns` are as in `--columns`."""
        return self._with_columns("latex", columns)

    def to_markdown(self, columns: str | Sequence[str] | None = None) -> str:
        """The table as `report --format markdown` prints it."""
        return self._with_columns("markdown", columns)

    def to_html(self) -> str:
        """The whole report as one page, as `report --format html` prints it."""
        from reports.render.page import PAGE  # Matplotlib takes a second to import

        is_one_command = len({manifest.command_id for manifest in self._manifests}) == 1
        files = report_folder.render(self._store, self._manifests[0] if is_one_command else None, self._results)
        return files[PAGE].decode()

    def plot(self, name: str = "tradeoff") -> "Plot":
        """One of the report's plots. A notebook shows it, and its `save` writes a PDF or a PNG."""
        from reports.render import plots  # Matplotlib takes a second to import

        drawn = {plot.name: plot for plot in plots.draw_all(self._results)}
        if name in plots.CAPTIONS and name not in drawn:
            raise InputError(f"These results have nothing for the plot {name}. Try: {', '.join(drawn) or 'none'}.")
        if name not in drawn:
            raise unknown_name_error("plot", name, drawn)
        return drawn[name]

    def log_to_mlflow(self, tracking_uri: str | None = None) -> str:
        """Logs every row to MLflow, as `sync` does, and returns the tracking URI.

        By default that is MLFLOW_TRACKING_URI, or else `mlflow.db` in the results folder. Results that were kept in no
        folder go to `results/mlflow.db`.
        """
        tracker = Tracker(self._store, tracking_uri, folder=Path("results").absolute() if self._is_temporary else None)
        try:
            tracker.publish(list(self._manifests))
        except Exception as error:
            raise InputError(tracker.explain(error)) from error
        return tracker.uri

    def __repr__(self) -> str:
        """The table and the answer, as the terminal shows them."""
        return self.to_text()

    def _repr_html_(self) -> str:
        """The main columns and the answer, for a notebook."""
        names = ["model_label", "label", "eps", "n", "clean", "worst", "overhead", "change", "verdict", "flags"]
        table: str = self.table.filter(names).to_html(index=False, na_rep="", float_format="{:.2f}".format)
        for heading, rows in answers.by_heading(self._results).items():
            items = "".join(f"<li><b>{html.escape(row.name)}</b> {html.escape(text)}</li>" for row, text in rows)
            table += f"<p>The answer for {html.escape(heading)}:</p><ul>{items}</ul>"
        return table + "".join(f"<p>{html.escape(failure)}</p>" for failure in self.failures)

    def _with_columns(self, format: str, columns: str | Sequence[str] | None) -> str:
        """The table in one of the formats that take a choice of columns."""
        return WITH_COLUMNS[format](self._results, None if columns is None else parse_columns(columns, self._results))

    def _matching(self, defense: str, model: str | None, eps: float | str | None, seed: int | None) -> list[Result]:
        """The results of a defence, of which there is at least one."""
        defenses = [named for manifest in self._manifests for named in manifest.experiment.defenses]
        label = baselines.find(defense, defenses, kind="defence")
        try:
            radius = None if eps is None else parse_number(str(eps))
        except (ValueError, ZeroDivisionError):
            raise InputError(f"eps can't be {eps!r}. Give a number, or a fraction such as 8/255.") from None
        own = [result for result in pooling.in_table_order(self._results) if result.setup.defense == label]
        matching = [
            result
            for result in own
            if model in (None, result.setup.model, result.names.model)
            and radius in (None, result.setup.radius)
            and seed in (None, result.setup.seed)
        ]
        if not matching:
            raise InputError(f"{defense} has no such row. It has: {_described(own) or 'none'}.")
        return matching

    @staticmethod
    def _only(matching: list[Result]) -> Result:
        """The one result that was chosen."""
        if len(matching) > 1:
            raise InputError(f"Choose one row by its model, eps or seed: {_described(matching)}.")
        return matching[0]

    def _place_of(self, result: Result) -> _Place:
        """The latest experiment that has the cells of `result`, and its row there."""
        for manifest in reversed(self._manifests):
            for model_index, plan in enumerate(self._store.plans(manifest)):
                for row in plan.rows if plan else ():
                    if plan and row.columns and row_keys.id_of(manifest, model_index, plan, row) == result.id:
                        return _Place(manifest, model_index, plan, row)
        raise InputError(f"{result.names.defense} has no stored images, as it wasn't attacked.")

    def _test_images(self, place: _Place) -> Split:
        """A row's clean images, which are loaded again unless they are still in memory."""
        if self._runs:
            return self._runs[0].model_and_data(place.model_index).test
        return load_test_images(self._store, place.manifest, place.model_index, self._is_trusted)

    def _is_trusted(self) -> bool:
        """Whether the experiments' code may run, which a bundle's may not unasked."""
        return trust.is_given(self._store, list(self._manifests), self._trust_code)

    def _examples_at(self, place: _Place, test: Split, only: int | None = None) -> Examples:
        """The adversarial images of a row, or of its image at the position `only`."""
        facts = place.manifest.models[place.model_index]
        return Examples(*examples.rebuild(self._store, place.plan, place.row, facts, test, only))

    def _explain_image(self, result: Result, index: int) -> Explanation:
        """What became of the image `index` under the defence of `result` and under its baseline, with a picture."""
        indices = list(result.setup.indices or range(result.setup.n))
        if index not in indices or result.accuracy.labels is None:
            raise InputError(f"Image {index} isn't among the {result.setup.n:,} that {result.names.defense} has met.")
        position = indices.index(index)
        same_group = [other for other in self._results if other.key.group == result.key.group]
        baseline = [
            other
            for other in same_group
            if other is not result
            and (other.setup.defense, other.setup.seed) == (result.comparison.baseline, result.setup.seed)
        ]
        label = explanation.class_name(result, int(result.accuracy.labels[position]))
        lines = [f"Image {index} shows {label}."]
        lines += [explanation.of_image(each, position) for each in (result, *baseline)]
        # An image that the defence has won is pictured with the example that broke the baseline.
        pictured = next((each for each in (result, *baseline) if position in each.further.breaks), result)
        return Explanation("\n".join(lines), self._picture(pictured, position))

    def _picture(self, result: Result, position: int) -> bytes | None:
        """One image and its adversarial example, if any, as a PNG. None if no file holds the clean image."""
        from reports.render.plots import example  # Matplotlib takes a second to import

        place = self._place_of(result)
        is_in_files = not was_given_as_object(place.manifest.experiment.models[place.model_index])
        copy = self._store.root / image_arrays.place_of(place.manifest.models[place.model_index].data)
        if not (self._runs or is_in_files or copy.exists()):
            return None
        test = self._test_images(place)
        clean = test.images(torch.tensor([position]))[0]
        images = self._examples_at(place, test, only=position).images
        return example.to_png(clean.numpy(), images[0].numpy() if len(images) else None, result.names.defense)


def _described(results: list[Result]) -> str:
    """The model, eps and seed of each of a defence's rows, for a message."""
    return "; ".join(f"{each.names.model}, eps {each.setup.eps}, seed {each.setup.seed}" for each in results)
