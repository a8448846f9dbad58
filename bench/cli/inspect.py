"""The commands that read the store: report, status, sync and ui. None imports torch."""

from pathlib import Path

from bench.cli.mlflow_ui import serve
from bench.cli.outcome import Outcome
from bench.errors import InputError, one_line, say, unknown
from bench.store.manifest import BLOCK, Manifest
from bench.store.store import Store
from bench.views import damage, results
from bench.views import status as progress
from bench.views.tracker import Tracker
from reports.formats import TEXT_FORMATS
from reports.rows import Row

DAMAGED = 2
"""The exit status: a damaged folder is bad input."""
MAX_NAMED = 10


def report(out: Path, format: str) -> Outcome:
    format = format.lower()
    if format not in (*TEXT_FORMATS, "html"):
        raise unknown("format", format, [*TEXT_FORMATS, "html"])
    store = Store(out)
    manifest = store.latest()
    rows = results.load(store, manifest, with_pictures=format == "html")
    text = _page(store, manifest, rows) if format == "html" else TEXT_FORMATS[format](rows)
    return text, DAMAGED if _name_damage(store, manifest) else 0


def status(out: Path) -> Outcome:
    store = Store(out)
    manifest = store.latest()
    survey, experiment = progress.survey(store, manifest), manifest.experiment
    lines = ["".join(f"{state:>8}" for state in progress.STATES) + f"  blocks of up to {BLOCK} images"]
    for model, spec in enumerate(experiment.models):
        for defense, named in enumerate(experiment.defenses):
            counts = survey.counts(model, defense)
            lines.append(
                "".join(f"{counts[state]:>8}" for state in progress.STATES)
                + f"  {spec.dataset} / {spec.label} / {named.label}"
            )
    counts = survey.counts()
    lines.append(", ".join(f"{counts[state]} {state}" for state in progress.STATES) + ".")
    if survey.unfinished:
        workers = max(1, counts["running"])
        seconds = sum(survey.seconds_left.values()) * progress.pace(store, manifest) / workers
        planned = all(plan and plan.baseline.columns for plan in store.plans(manifest))
        unknown_part = "" if planned else ", and the models that are not yet fitted and timed"
        lines.append(f"Time remaining: about {progress.duration(seconds)} with {workers} worker(s){unknown_part}.")
    if counts["failed"]:
        lines.append("`report` gives the cause of each failure. The same `run` command tries them again.")
    return "\n".join(lines) + "\n", DAMAGED if _name_damage(store, manifest) else int(bool(counts["failed"]))


def sync(out: Path, tracking_uri: str | None) -> Outcome:
    store = Store(out)
    manifests, tracker = store.manifests(), Tracker(store, tracking_uri)
    try:
        tracker.connect()
        rows = tracker.publish(manifests)
    except Exception as error:
        say(f"Error: MLflow is out of reach ({one_line(error)[:200]}). Nothing is lost: `sync` again later.")
        return "", 1
    if tracker.embedded and store.read_only:
        say(f"{out} is read-only, so MLflow's database is {tracker.database}. `ui` opens that one.")
    for name in store.unreadable_experiments():
        say(f"Warning: the manifest of experiment {name} can't be read, so its rows are left out.")
    damaged = _name_damage(store, manifests[-1]) or store.unreadable_experiments()
    return f"MLflow holds {rows} finished row(s) from {out}.\n", DAMAGED if damaged else 0


def ui(out: Path, port: int | None, tracking_uri: str | None) -> int:
    store = Store(out)
    manifests, tracker = store.manifests(), Tracker(store, tracking_uri)
    try:
        tracker.connect()
        tracker.publish(manifests)
    except Exception as error:
        raise InputError(f"Can't open MLflow ({one_line(error)[:200]}). Check --tracking-uri.") from None
    return serve(tracker, port)


def _page(store: Store, manifest: Manifest, rows: list[Row]) -> str:
    from reports.page import PAGE  # Matplotlib takes a second to import

    files = results.report_files(store, manifest, rows)
    try:
        say(
            f"The page is also in {results.save_report(files, store.root / 'report')}, beside its plots as PNG and PDF."
        )
    except OSError as error:
        say(f"The page and its plots were not saved in {store.root / 'report'}: {error.strerror}.")
    return files[PAGE].decode()


def _name_damage(store: Store, manifest: Manifest) -> bool:
    """Returns whether there is any."""
    problems = damage.find(store, manifest)
    for problem in problems[:MAX_NAMED]:
        say(f"Error: {problem}.")
    if problems:
        say(f"{len(problems)} record(s) can't be read. The same `run` command makes them again.")
    return bool(problems)
