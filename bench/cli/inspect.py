"""The commands that work from the stored results alone: `report`, `status`, `sync` and `ui`. None imports torch."""

from pathlib import Path

from bench.cli.mlflow_ui import serve
from bench.cli.output import Output
from bench.errors import InputError, say, unknown_name_error
from bench.export.mlflow.tracker import Tracker
from bench.results import report_folder, selection
from bench.results.columns import parse_columns
from bench.store import damage
from bench.store.manifest import Manifest
from bench.store.status import STATES, Progress, duration, read_progress, time_remaining
from bench.store.store import Store
from reports.analysis import pooling
from reports.constants import BLOCK
from reports.render import robustbench
from reports.render.formats import TEXT_FORMATS, WITH_COLUMNS
from reports.render.terminal import to_terminal
from reports.result import Result

DAMAGED = 2
"""The exit status for a damaged folder, which counts as bad input."""


def report(
    out: Path,
    format: str,
    everything: bool = False,
    experiment: str | None = None,
    baseline: str | None = None,
    columns: str | None = None,
    so_far: bool = False,
    details: bool = False,
) -> Output:
    """The `report` command: renders stored results as a table, a page or data, without running any model.

    A damaged folder shows what it can, with exit status 2.

    Args:
        out: The results folder.
        format: A text format's name, or "html".
        everything: Whether to show every experiment in the folder.
        experiment: The id of the experiment to show, or its start. By default, the last.
        baseline: The defence that the others are compared with. By default, the experiment's own choice.
        columns: A comma list of the columns to show. By default, the format's usual ones.
        so_far: Whether to count only the images that all defences have finished, to compare them during a run.
        details: Whether the format "table" shows the whole report, and not only its one table and the answer.
    """
    format = format.lower()
    _require_valid_format(format, columns, out)
    if details and (format != "table" or columns is not None):
        raise InputError("--details is for the terminal's own tables. Leave out --format and --columns.")
    is_html = format == "html"
    store = Store(out)
    # Each `run` command is a list of stored settings (manifests), one for each of its seeds.
    commands = store.chosen_commands(experiment, everything)
    manifests = [manifest for seeds in commands for manifest in seeds]
    with_examples = is_html or format == "samples"
    results = selection.load(store, commands, baseline, with_examples, everything=everything, so_far=so_far)
    # "radii" lists the smallest eps that breaks each image, which only --curve measures.
    if format == "radii" and not any(manifest.experiment.curve for manifest in manifests):
        raise InputError("This experiment has no radii. Run the same command with --curve.")
    column_names = None if columns is None else parse_columns(columns, results)
    if is_html:
        text = _html_page(store, None if everything else manifests[0], results, column_names)
    elif format == "robustbench":
        text = _submissions(results)
    elif details:
        text = to_terminal(results, details=True)
    elif column_names:
        text = WITH_COLUMNS[format](results, column_names)
    else:
        text = TEXT_FORMATS[format](results)
    has_lost_experiments = everything and _warn_of_lost_experiments(store)
    is_damaged = _warn_of_damage(store, manifests)
    return Output(text, exit_status=DAMAGED if is_damaged or has_lost_experiments else 0)


def _require_valid_format(format: str, columns: str | None, out: Path) -> None:
    """Raises InputError unless `report` has this `format`, and the format can show a choice of `columns` if given."""
    if format in ("pdf", "png"):  # `out`, the results folder, is only for this message
        raise InputError(f"--format html also writes each plot as PDF and PNG, in {out / 'report'}. Use that.")
    if format not in (*TEXT_FORMATS, "html", "robustbench"):
        # "examples" is handled before this is called, but belongs in the list of choices.
        raise unknown_name_error("format", format, [*TEXT_FORMATS, "html", "robustbench", "examples"])
    if columns is not None and format not in (*WITH_COLUMNS, "html"):
        raise InputError(f"--format {format} always has every column. Leave out --columns.")


def _submissions(results: list[Result]) -> str:
    """The leaderboard's JSON for the rows that it would admit. Says why it wouldn't admit each of the others."""
    admitted = []
    for result in pooling.in_table_order(results):
        if reasons := robustbench.objections(result):
            row = f"{result.names.model} / {result.names.defense} at {result.setup.eps}"
            say(f"RobustBench wouldn't admit {row}: {'; '.join(reasons)}.")
        else:
            admitted.append(result)
    if not admitted:
        raise InputError("No row can be submitted to RobustBench.")
    say("Fill in the fields that are null, and give the paper's title as `name`.")
    return robustbench.to_submissions(admitted)


def _html_page(store: Store, manifest: Manifest | None, results: list[Result], columns: list[str] | None) -> str:
    """The page that `report --format html` prints. It is also saved with its plots in the results folder, if possible.

    `manifest` is the experiment that the page describes, or None if it shows all of them.
    """
    from reports.render.page import PAGE  # Matplotlib takes a second to import

    files = report_folder.render(store, manifest, results, columns)
    # A bundle's own report stays as its author packed it, for `verify` to compare.
    folder = store.root / ("report/rebuilt" if store.is_bundle else "report")
    subject = manifest.command_id if manifest else f"all-{store.latest().command_id}"
    try:
        saved_in = report_folder.save(files, folder, subject)
        say(f"The page is also in {saved_in / PAGE}, beside its plots as PNG and PDF.")
    except OSError as error:
        say(f"The page and its plots were not saved in {folder}: {error.strerror}.")
    return files[PAGE].decode()


def status(out: Path) -> Output:
    """The `status` command: shows how far the last `run` in the results folder `out` has come, and the time left.

    The exit status is 1 if any part of the evaluation has failed, and 2 if a stored file is damaged.
    """
    store = Store(out)
    (seeds,) = store.chosen_commands()  # the last command's stored settings, one for each seed
    lines = []
    has_failed = False
    for manifest in seeds:
        progress = read_progress(store, manifest)
        if len(seeds) > 1:
            lines.append(f"Seed {manifest.experiment.seed}:")
        lines += _progress_table(manifest, progress)
        if progress.unfinished:
            lines.append(_describe_time_remaining(store, manifest, progress))
        has_failed |= progress.counts()["failed"] > 0
    if has_failed:
        lines.append("`report` gives the cause of each failure. The same `run` command tries them again.")
    is_damaged = _warn_of_damage(store, seeds)
    return Output("\n".join(lines) + "\n", exit_status=DAMAGED if is_damaged else int(has_failed))


def _progress_table(manifest: Manifest, progress: Progress) -> list[str]:
    """The table that `status` prints: the jobs done, running, failed and left, by model and defence and in all.

    A job is all the attacks on one defended model at every eps, for one block of consecutive test images.
    """
    experiment = manifest.experiment
    heading = "".join(f"{state:>8}" for state in STATES)
    lines = [f"{heading}  blocks of up to {BLOCK} images"]
    for model_index, spec in enumerate(experiment.models):
        for defense_index, defense in enumerate(experiment.defenses):
            jobs = [
                job for job in progress.states if job.model_index == model_index and job.defense_index == defense_index
            ]
            counts = progress.only(jobs).counts()
            numbers = "".join(f"{counts[state]:>8}" for state in STATES)
            lines.append(f"{numbers}  {spec.dataset} / {spec.shown} / {defense.shown}")
    totals = progress.counts()
    lines.append(", ".join(f"{totals[state]} {state}" for state in STATES) + ".")
    return lines


def _describe_time_remaining(store: Store, manifest: Manifest, progress: Progress) -> str:
    """The sentence in which `status` says how long an experiment will still take, with the workers that run now."""
    workers = max(1, progress.counts()["running"])  # each running job has one worker
    seconds = time_remaining(store, manifest, progress, workers)
    # A model's attacks (`columns`) are planned only once its defences are fitted. Until then their time is unknown.
    is_all_planned = all(plan and plan.baseline.columns for plan in store.plans(manifest))
    caveat = "" if is_all_planned else ", and the models that are not yet fitted and timed"
    return f"Time remaining: about {duration(seconds)} with {workers} worker(s){caveat}."


def sync(out: Path, tracking_uri: str | None) -> Output:
    """The `sync` command: logs every experiment in the results folder `out` to MLflow.

    This catches up after MLflow was out of reach or deleted. With no `tracking_uri` the default MLflow is used.
    """
    store = Store(out)
    manifests = store.manifests()
    tracker = Tracker(store, tracking_uri)
    try:
        row_count = tracker.publish(manifests)
    except Exception as error:
        say(f"Error: {tracker.explain(error)} Nothing is lost: `sync` again later.")
        return Output("", exit_status=1)
    if tracker.embedded and store.read_only:  # `embedded`: MLflow uses our own SQLite file
        say(f"{out} is read-only, so MLflow's database is {tracker.database}. `ui` opens that one.")
    has_lost_experiments = _warn_of_lost_experiments(store)
    # Only the last `run` command's files are checked.
    is_damaged = _warn_of_damage(store, store.all_seeds_of(manifests[-1]))
    text = f"MLflow holds {row_count} finished row(s) from {out}.\n"
    return Output(text, exit_status=DAMAGED if is_damaged or has_lost_experiments else 0)


def ui(out: Path, port: int | None, tracking_uri: str | None) -> int:
    """Brings MLflow up to date with the results folder `out`, and serves its UI until stopped. Returns the exit status.

    With no `port` a free one is chosen, and with no `tracking_uri` the default MLflow is used.
    """
    store = Store(out)
    manifests = store.manifests()
    tracker = Tracker(store, tracking_uri)
    try:
        tracker.publish(manifests)
    except Exception as error:
        raise InputError(f"Can't open MLflow. Check --tracking-uri.\n{tracker.explain(error)}") from None
    return serve(tracker, port)


def _warn_of_lost_experiments(store: Store) -> bool:
    """Warns of each experiment whose stored settings (its manifest) can't be read, as its results would vanish unseen.

    Returns whether there is any, for the command's exit status.
    """
    lost = store.unreadable_experiments()
    for experiment_id in lost:
        say(f"Warning: the manifest of experiment {experiment_id} can't be read, so its rows may be left out.")
    return bool(lost)


def _warn_of_damage(store: Store, manifests: list[Manifest], max_named: int = 10) -> bool:
    """Names the damaged or lost result files of these experiments, so that a partial report isn't taken as whole.

    At most `max_named` are named. Returns whether there is any, for the command's exit status.
    """
    problems = list(dict.fromkeys(problem for manifest in manifests for problem in damage.find(store, manifest)))
    for problem in problems[:max_named]:
        say(f"Error: {problem}.")
    if problems:
        say(f"{len(problems)} record(s) can't be read. The same `run` command makes them again.")
    return bool(problems)
