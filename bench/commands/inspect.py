"""The commands that read the store: report, status, sync and ui. None imports torch."""

from pathlib import Path

from bench import results
from bench import status as progress
from bench.commands import Outcome
from bench.errors import InputError, one_line, say, unknown
from bench.plan import BLOCK
from bench.store import Store
from bench.tracking import Tracker
from bench.ui import serve
from reports.formats import TEXT_FORMATS


def report(out: Path, format: str) -> Outcome:
    format = format.lower()
    if format not in (*TEXT_FORMATS, "html"):
        raise unknown("format", format, [*TEXT_FORMATS, "html"])
    store = Store(out)
    manifest = store.manifests()[-1]
    rows = results.load(store, manifest, with_pictures=format == "html")
    if format != "html":
        return TEXT_FORMATS[format](rows), 0
    page = results.write_report(store, manifest, rows, store.root / "report")
    say(f"The page is also in {page}, beside its plots as PNG and PDF.")
    return page.read_text("utf-8"), 0


def status(out: Path) -> Outcome:
    store = Store(out)
    manifest = store.manifests()[-1]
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
        unknown_part = "" if all(store.plans(manifest)) else ", and the models that are not yet fitted and timed"
        lines.append(f"Time remaining: about {progress.duration(seconds)} with {workers} worker(s){unknown_part}.")
    if counts["failed"]:
        lines.append("`report` gives the cause of each failure. The same `run` command tries them again.")
    return "\n".join(lines) + "\n", int(bool(counts["failed"]))


def sync(out: Path, tracking_uri: str | None) -> Outcome:
    store = Store(out)
    manifests, tracker = store.manifests(), Tracker(store, tracking_uri)
    try:
        tracker.connect()
        return f"MLflow holds {tracker.publish(manifests)} finished row(s) from {out}.\n", 0
    except Exception as error:
        say(f"Error: MLflow is out of reach ({one_line(error)[:200]}). Nothing is lost: `sync` again later.")
        return "", 1


def ui(out: Path, port: int | None, tracking_uri: str | None) -> int:
    store = Store(out)
    manifests, tracker = store.manifests(), Tracker(store, tracking_uri)
    try:
        tracker.connect()
        tracker.publish(manifests)
    except Exception as error:
        raise InputError(f"Can't open MLflow ({one_line(error)[:200]}). Check --tracking-uri.") from None
    return serve(tracker, port)
