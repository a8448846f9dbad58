"""The `run` command. PyTorch is imported late, so that a mistake in the options is refused without waiting for it."""

import shlex
import sys
import time
from importlib.util import find_spec
from itertools import pairwise
from pathlib import Path

from bench.cli.output import Output
from bench.config import imports, suite
from bench.config.experiment import DEMO_MODEL
from bench.errors import InputError, say
from bench.store.store import Store


def run(
    suite_name: str | None,
    flags: suite.Flags,
    out: Path,
    *,
    tracking: bool,
    tracking_uri: str | None,
    detach: bool,
    dry_run: bool,
    details: bool,
    redo: list[str],
) -> Output:
    """The `run` command: evaluates defences under attack, or resumes that, and returns the table of results.

    The exit status is 1 if any defence's evaluation failed, or was left undone for a reason other than `--budget`.

    Args:
        suite_name: A built-in experiment or a TOML file. With None and no models, the default for this machine.
        flags: The options that describe the experiment. They override the suite's.
        out: The results folder.
        tracking: Whether to log the results to MLflow.
        tracking_uri: MLflow's address. None for the default.
        detach: Whether to return once the jobs are submitted to Slurm.
        dry_run: Whether only to describe the plan and its cost.
        details: Whether to show the whole report, and not only its one table and the answer.
        redo: The values of `--redo`: what to measure again, whatever is stored.
    """
    started = time.time()  # --budget counts from here, but leaves out downloads
    if suite_name is None and flags["models"] is None:
        suite_name = _default_suite(flags["device"])
    experiment, resources = suite.resolve(suite_name, flags)
    if detach and resources.executor != "slurm":
        raise InputError("--detach needs --executor slurm.")
    if tracking and not dry_run and find_spec("mlflow") is None:
        raise InputError("MLflow is not installed. Install it, or add --no-tracking.")

    # Only now, so that a mistake above is refused without waiting for torch.
    from bench.cli.dry_run import plan_and_describe
    from bench.execution import validation
    from bench.execution.loop import device_for, run_experiment
    from bench.execution.run import Run
    from bench.export.mlflow.tracker import Tracker
    from bench.machine import devices, downloads
    from bench.models.loaders import demo
    from bench.store.redo import Redo
    from reports.render.terminal import to_terminal

    uses_demo = any(spec.source == DEMO_MODEL for spec in experiment.models)
    if uses_demo and (weights := demo.checkpoint()) != demo.SHIPPED:
        say(f"The demo's model is the one that was trained into {weights}. Move that away to use the shipped one.")
    to_redo = Redo.parse(redo, experiment)
    store = Store(out)
    devices.keep_freed_memory()  # an allocator setting that speeds up passes on the CPU
    draft = Run.draft(store, experiment, resources, device_for(resources, store))  # no model is loaded until `validate`
    draft.manifest.command = _command_to_record(sys.argv[1:])
    with imports.frozen():  # users' files are read once, so the code that runs is the code that is hashed
        if dry_run:
            return Output(plan_and_describe(draft, to_redo))
        tracker = Tracker(store, tracking_uri) if tracking else None
        track = tracker.attempt if tracker else None  # logs the results so far, and only warns if MLflow fails
        earlier_downloads = downloads.seconds_spent
        validated = validation.validate(draft)
        started += downloads.seconds_spent - earlier_downloads
        outcome = run_experiment(validated, redo=to_redo, track=track, detach=detach, started=started)
    if detach:
        say("`status` follows it. The same command without --detach waits for it, and logs it to MLflow.")
        return Output("")

    results = outcome.results()
    if tracker:  # once more, with the HTML report. The first seed's manifest brings the other seeds along.
        tracker.attempt(outcome.runs[0].manifest, with_report=True)
    if tracker and tracker.working:  # no logging has failed
        logged = [result for result in results if not result.skipped and (result.accuracy.predictions or result.failed)]
        say(f"Logged {len(logged)} run(s) to MLflow. See them with: python -m bench ui --out {shlex.quote(str(out))}")
    if experiment.curve:
        say(f"`report --format html` draws the curves, and saves them as {out / 'report/curve.pdf'}.")
    if outcome.out_of_time:
        say("The budget is spent. The same command goes on from here.")
    has_failed = any(result.failed for result in results)
    # `pending` names the attacks and other measurements that are still to finish.
    is_left_undone = any(result.pending for result in results) and not outcome.out_of_time
    return Output(to_terminal(results, details=details), exit_status=int(has_failed or is_left_undone))


def _command_to_record(arguments: list[str]) -> list[str]:
    """The command line to store with an experiment. Empty unless the process's `arguments` are those of a `run`.

    `--tracking-uri` and its value are left out: it may hold a password, and reports and bundles show the command.
    """
    if arguments[:1] != ["run"]:
        return []
    command = ["python", "-m", "bench"]
    for previous, argument in pairwise(["", *arguments]):
        option, _, _ = argument.partition("=")
        if option != "--tracking-uri" and previous != "--tracking-uri":
            command.append(argument)
    return command


def _default_suite(device: str | None) -> str:
    """The built-in experiment (suite) for a `run` that names neither a suite nor models. Tells the user which it is.

    With CUDA it is "table3", RobustBench models as in the RFI paper's Table 3, and otherwise the small "demo". A GPU
    that is there but unusable raises InputError, unless the `device` is "cpu".
    """
    import torch

    from bench.machine import cuda

    if device != "cpu":
        if problem := cuda.problem():
            raise InputError(f"{problem}\nFor the demo on the CPU, add --device cpu.")
        if torch.cuda.is_available():
            say("Suite table3, since CUDA is available. It takes days; `--suite demo` takes minutes and no download.")
            say("The verdicts on the first 500 images come first, and the paper's columns then fill in.")
            return "table3"
    say("Suite demo, since no CUDA device is in use. `--suite table3` runs the paper's models.")
    return "demo"
