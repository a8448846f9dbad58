"""The commands that run models: run, check and verify."""

import contextlib
import shlex
import sys
import tempfile
import time
from collections.abc import Sequence
from importlib.util import find_spec
from itertools import pairwise
from pathlib import Path

from bench.cli.output import Output
from bench.config import grammar, imports, registry, suite
from bench.config.suite import Flags
from bench.errors import InputError, say, unknown
from bench.store import upgrade
from bench.store.store import Store


def run(
    name: str | None,
    flags: Flags,
    out: Path,
    tracking: bool,
    tracking_uri: str | None,
    detach: bool,
    dry_run: bool,
    redo: Sequence[str] = (),
) -> Output:
    started = time.time()
    if name is None and flags["models"] is None:
        name = _default_suite(flags["device"])
    experiment, resources = suite.resolve(name, flags)
    if detach and resources.executor != "slurm":
        raise InputError("--detach needs --executor slurm.")
    if tracking and not dry_run and find_spec("mlflow") is None:
        raise InputError("MLflow is not installed. Install it, or add --no-tracking.")
    # Only now, so that a mistake above is refused without waiting for torch.
    from bench.cli.dry_run import describe
    from bench.execution import validation
    from bench.execution.loop import device_for, run_experiment
    from bench.execution.run import Run
    from bench.export.mlflow.tracker import Tracker
    from bench.machine import devices
    from bench.store.redo import Redo
    from reports.render import formats

    again = Redo.parse(list(redo), experiment)
    store = Store(out)
    devices.keep_freed_memory()
    draft = Run.draft(store, experiment, resources, device_for(resources, store))
    draft.manifest.command = (
        ["python", "-m", "bench", *_for_the_record(sys.argv[1:])] if sys.argv[1:2] == ["run"] else []
    )
    with imports.frozen():
        if dry_run:
            return describe(draft, again), 0
        tracker = Tracker(store, tracking_uri) if tracking else None
        track = tracker.attempt if tracker else None
        outcome = run_experiment(validation.validate(draft), redo=again, track=track, detach=detach, started=started)
    if detach:
        say("`status` follows it. The same command without --detach waits for it, and logs it to MLflow.")
        return "", 0
    rows = outcome.rows()
    if tracker:
        tracker.attempt(outcome.runs[0].manifest, with_report=True)
        if tracker.working:
            logged = sum(not row.skipped and bool(row.predictions or row.failed) for row in rows)
            say(f"Logged {logged} run(s) to MLflow. See them with: python -m bench ui --out {shlex.quote(str(out))}")
    if experiment.curve:
        say(f"`report --format html` draws the curves, and saves them as {out / 'report/curve.pdf'}.")
    if outcome.out_of_time:
        say("The budget is spent. The same command goes on from here.")
    return formats.terminal(rows), int(any(row.failed or (row.pending and not outcome.out_of_time) for row in rows))


def check(name: str, flags: Flags) -> Output:
    from bench.execution import validation
    from bench.execution.plugin_check import check as run_checks
    from bench.execution.run import Run
    from bench.fitting.shared_work import SharedWork
    from bench.machine import devices
    from bench.store.cache import Cache

    is_attack = _is_attack(name)
    flags |= {"defenses": [] if is_attack else [name], "attacks": [name] if is_attack else []}
    experiment, resources = suite.resolve(None if flags["models"] else "demo", flags)
    with tempfile.TemporaryDirectory() as scratch, imports.frozen():
        draft = Run.draft(Store(Path(scratch)), experiment, resources, devices.pick(resources.device))
        loaded = validation.validate(draft)
        work = SharedWork(Cache(loaded.store), loaded.loader[0], loaded.runtime, "")
        outcomes = run_checks(loaded.plugins, work, experiment.threats[0])
    forms = {True: "ok    {}\n", False: "FAIL  {}: {}\n", None: "not tested: {}, as {}\n"}
    lines = [forms[passed].format(claim, advice) for passed, claim, advice in outcomes]
    return "".join(lines), int(any(outcome.passed is False for outcome in outcomes))


def export(out: Path, bundle: Path, device: str | None) -> Output:
    store = Store(out)
    store.latest()
    from bench.export import packing as exporting
    from bench.machine import devices

    contents = exporting.write(store, bundle, devices.pick(device or "auto"))
    return f"Wrote {bundle}, {bundle.stat().st_size / 1e6:,.1f} MB.\n\n{contents.text}", int(not contents.complete)


def write_examples(out: Path, everything: bool, experiment: str | None) -> Output:
    store = Store(out)
    manifests = [manifest for seeds in store.chosen(experiment, everything) for manifest in seeds]
    from bench.export import examples

    return "".join(f"{path}\n" for path in examples.write(store, manifests)), 0


def verify(out: Path, device: str | None, everything: bool = False, experiment: str | None = None) -> Output:
    store = Store(out)
    manifests = [manifest for seeds in store.chosen(experiment, everything) for manifest in seeds]
    from bench.export.verify import verify_all
    from bench.machine import devices

    findings = verify_all(store, manifests, devices.pick(device or "auto"))
    if everything:
        findings.problems += [
            f"the manifest of experiment {name} can't be read" for name in store.unreadable_experiments()
        ]
    if findings.without_evidence and not findings.checked and not findings.problems:
        raise InputError("No adversarial images were kept. Run it in another --out without --no-evidence.")
    lines = [
        *findings.problems,
        f"{findings.checked:,} adversarial images checked: {len(findings.problems)} problem(s).",
    ]
    if findings.bounds_only:
        cause = upgrade.WHY_BOUNDS_ONLY
        lines.append(f"{findings.bounds_only:,} of them only for their bounds, as {cause}. `run` judges them afresh.")
    if findings.without_evidence:
        lines.append(f"{findings.without_evidence:,} more were found under --no-evidence, and can't be checked.")
    return "\n".join(lines) + "\n", int(bool(findings.problems))


def _for_the_record(arguments: list[str]) -> list[str]:
    """Without MLflow's address: it may hold a password, and reports and bundles show the command."""
    pairs = pairwise(["", *arguments])
    return [argument for before, argument in pairs if "--tracking-uri" not in (before, argument.partition("=")[0])]


def _default_suite(device: str | None) -> str:
    import torch

    from bench.machine import cuda

    if device != "cpu" and (problem := cuda.problem()):
        raise InputError(f"{problem}\nFor the demo on the CPU, add --device cpu.")
    if device != "cpu" and torch.cuda.is_available():
        say("Suite table3, since CUDA is available. It takes days; `--suite demo` takes minutes and no download.")
        say(
            "A first table, on 500 images, comes early on. `--attacks fast,transfer --budget 1h` gives verdicts sooner."
        )
        return "table3"
    say("Suite demo, since no CUDA device is in use. `--suite table3` runs the paper's models.")
    return "demo"


def _is_attack(name: str) -> bool:
    bare = name.partition("@")[0]
    with contextlib.suppress(InputError):
        if any(named.parts or named.title for named in grammar.defenses([name], Path.cwd())):
            return False
    if ":" in name or bare.endswith(".py"):
        source = registry.DEFENSES.name(name, Path.cwd()).source
        found = registry.DEFENSES.load_class(registry.split(source)[0])
        return hasattr(found, "run") or hasattr(found, "stages")
    for each in (registry.DEFENSES, registry.ATTACKS):
        if registry.squash(bare) in map(registry.squash, each.entries):
            return each is registry.ATTACKS
    raise unknown("defense or attack", bare, [*registry.DEFENSES.entries, *registry.ATTACKS.entries])
