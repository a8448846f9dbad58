"""The commands that read the store: report, status, sync and ui. None imports torch."""

from pathlib import Path

from bench.cli.mlflow_ui import serve
from bench.cli.output import Output
from bench.config.registry import squash
from bench.errors import InputError, say, unknown
from bench.export.mlflow.tracker import Tracker
from bench.results import reading, selection
from bench.store import damage
from bench.store import status as progress
from bench.store.manifest import Manifest
from bench.store.store import Store
from reports.analysis import summary
from reports.render import tables
from reports.render.formats import TEXT_FORMATS, WITH_COLUMNS
from reports.rows import BLOCK, Row

DAMAGED = 2
"""The exit status: a damaged folder is bad input."""
MAX_NAMED = 10


def report(
    out: Path,
    format: str,
    everything: bool = False,
    experiment: str | None = None,
    baseline: str | None = None,
    columns: str | None = None,
    so_far: bool = False,
) -> Output:
    format = format.lower()
    if format in ("pdf", "png"):
        raise InputError(f"--format html also writes each plot as PDF and PNG, in {out / 'report'}. Use that.")
    if format not in (*TEXT_FORMATS, "html"):
        raise unknown("format", format, [*TEXT_FORMATS, "html", "examples"])
    if columns is not None and format not in (*WITH_COLUMNS, "html"):
        raise InputError(f"--format {format} always has every column. Leave out --columns.")
    store = Store(out)
    commands = store.chosen(experiment, everything)
    rows = selection.load(
        store, commands, baseline, with_pictures=format == "html", everything=everything, so_far=so_far
    )
    if format == "radii" and not any(manifest.experiment.curve for seeds in commands for manifest in seeds):
        raise InputError("This experiment has no radii. Run the same command with --curve.")
    chosen = None if columns is None else _columns(columns, rows)
    if format == "html":
        text = _page(store, None if everything else commands[0][0], rows, chosen)
    else:
        text = WITH_COLUMNS[format](rows, chosen) if chosen else TEXT_FORMATS[format](rows)
    lost = everything and _name_lost_experiments(store)
    return text, DAMAGED if _name_damage(store, [each for seeds in commands for each in seeds]) or lost else 0


def status(out: Path) -> Output:
    store = Store(out)
    (seeds,) = store.chosen()
    lines = []
    failed = False
    for manifest in seeds:
        survey = progress.survey(store, manifest)
        lines += [f"Seed {manifest.experiment.seed}:"] if len(seeds) > 1 else []
        lines += _describe_progress(store, manifest, survey)
        failed |= bool(survey.counts()["failed"])
    if failed:
        lines.append("`report` gives the cause of each failure. The same `run` command tries them again.")
    return "\n".join(lines) + "\n", DAMAGED if _name_damage(store, seeds) else int(failed)


def sync(out: Path, tracking_uri: str | None) -> Output:
    store = Store(out)
    manifests = store.manifests()
    tracker = Tracker(store, tracking_uri)
    try:
        rows = tracker.publish(manifests)
    except Exception as error:
        say(f"Error: {tracker.explain(error)} Nothing is lost: `sync` again later.")
        return "", 1
    if tracker.embedded and store.read_only:
        say(f"{out} is read-only, so MLflow's database is {tracker.database}. `ui` opens that one.")
    lost = _name_lost_experiments(store)
    damaged = _name_damage(store, store.with_other_seeds(manifests[-1])) or lost
    return f"MLflow holds {rows} finished row(s) from {out}.\n", DAMAGED if damaged else 0


def ui(out: Path, port: int | None, tracking_uri: str | None) -> int:
    store = Store(out)
    manifests = store.manifests()
    tracker = Tracker(store, tracking_uri)
    try:
        tracker.publish(manifests)
    except Exception as error:
        raise InputError(f"Can't open MLflow. Check --tracking-uri.\n{tracker.explain(error)}") from None
    return serve(tracker, port)


def _columns(text: str, rows: list[Row]) -> list[str]:
    """Each goes by its name or its title."""
    available = tables.choices(summary.summarise(rows))
    usual = {squash(column.title.partition(" [")[0]): name for name, column in available.items()}
    usual |= {"latencyms": "ms"} | {squash(name): name for name in available}
    typed = [name.strip() for name in text.split(",") if name.strip()]
    for name in typed or [text]:
        if squash(name) not in usual:
            raise unknown("column", name, available)
    return list(dict.fromkeys(usual[squash(name)] for name in typed))


def _describe_progress(store: Store, manifest: Manifest, survey: progress.Progress) -> list[str]:
    experiment = manifest.experiment
    lines = ["".join(f"{state:>8}" for state in progress.STATES) + f"  blocks of up to {BLOCK} images"]
    for model, spec in enumerate(experiment.models):
        for defense, named in enumerate(experiment.defenses):
            counts = survey.counts(model, defense)
            lines.append(
                "".join(f"{counts[state]:>8}" for state in progress.STATES)
                + f"  {spec.dataset} / {spec.shown} / {named.shown}"
            )
    counts = survey.counts()
    lines.append(", ".join(f"{counts[state]} {state}" for state in progress.STATES) + ".")
    if survey.unfinished:
        workers = max(1, counts["running"])
        seconds = progress.time_remaining(store, manifest, survey, workers)
        planned = all(plan and plan.baseline.columns for plan in store.plans(manifest))
        unknown_part = "" if planned else ", and the models that are not yet fitted and timed"
        lines.append(f"Time remaining: about {progress.duration(seconds)} with {workers} worker(s){unknown_part}.")
    return lines


def _page(store: Store, manifest: Manifest | None, rows: list[Row], columns: list[str] | None) -> str:
    from reports.render.page import PAGE  # Matplotlib takes a second to import

    files = reading.report_files(store, manifest, rows, columns)
    try:
        say(
            f"The page is also in {reading.save_report(files, store.root / 'report')}, beside its plots as PNG and PDF."
        )
    except OSError as error:
        say(f"The page and its plots were not saved in {store.root / 'report'}: {error.strerror}.")
    return files[PAGE].decode()


def _name_lost_experiments(store: Store) -> bool:
    for name in (lost := store.unreadable_experiments()):
        say(f"Warning: the manifest of experiment {name} can't be read, so its rows may be left out.")
    return bool(lost)


def _name_damage(store: Store, manifests: list[Manifest]) -> bool:
    """Returns whether there is any."""
    problems = list(dict.fromkeys(problem for manifest in manifests for problem in damage.find(store, manifest)))
    for problem in problems[:MAX_NAMED]:
        say(f"Error: {problem}.")
    if problems:
        say(f"{len(problems)} record(s) can't be read. The same `run` command makes them again.")
    return bool(problems)
