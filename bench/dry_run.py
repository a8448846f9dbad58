"""What `run` would do. Downloads, trains, fits and writes nothing."""

from pathlib import Path

import torch

from bench import cells, demo, devices, status, timing
from bench.config import DEMO_MODEL, ModelSpec
from bench.data import sources
from bench.models import loading
from bench.plan import Job, RowPlan
from bench.prepare import recall
from bench.session import Session, stages_of

CIFAR_TEST_IMAGES = 10_000


def describe(session: Session) -> str:
    experiment = session.experiment
    _ = session.fingerprints  # refuses a bad defence or attack
    costs = {
        stage: getattr(attack, "cost", (0, 0))
        for named in experiment.attacks
        for stage, attack in stages_of(named.source).items()
    }
    forward, backward = (1 + sum(cost[0] for cost in costs.values()), sum(cost[1] for cost in costs.values()))
    sizes = len(experiment.models), len(experiment.defenses), len(experiment.threats)
    lines = [
        "Plan: {} model(s) x {} defence(s) x {} threat model(s)".format(*sizes),
        "Attacks: " + (", ".join(named.label for named in experiment.attacks) or "none"),
        f"An image that resists them all costs about {forward:,} forward and {backward:,} backward passes.",
    ]
    seconds = 0.0
    with devices.arithmetic():
        for model, spec in enumerate(experiment.models):
            missing = _missing(session, spec)
            lines += ["", f"{spec.label} on {spec.dataset}", *(f"  {line}" for line in missing)]
            if missing:
                n, rows = (
                    experiment.n or (CIFAR_TEST_IMAGES if spec.dataset != "digits" else sources.DIGITS_TEST_IMAGES),
                    None,
                )
            else:
                facts = session.check_model(model)
                n, rows = facts.n, recall(session, facts, model).rows
            rows = rows or [
                RowPlan(defense=i, threat=t) for t in experiment.threats for i in range(len(experiment.defenses))
            ]
            unplanned = not all(row.columns and row.timing for row in rows)
            per_pass = _seconds_per_pass(session, model, loaded=not missing) if unplanned else 0
            guess = None if per_pass is None else n * per_pass * (forward + cells.BACKWARD_COST * backward)
            for row in rows:
                text, cost = _describe_row(session, row, Job(model, row.defense, 0, n), guess)
                lines.append(
                    f"  {experiment.defenses[row.defense].label}, {row.threat.norm} {row.threat.eps}, n = {n:,}: {text}"
                )
                seconds += cost
    hardware = devices.describe(session.device, session.cores)
    lines += ["", f"Expected cost: about {status.duration(seconds)} on {hardware}, and the time to fit."]
    lines.append("A row that is not yet fitted is costed as the undefended model, with every image resisting.")
    return "\n".join(lines) + "\n"


def _missing(session: Session, spec: ModelSpec) -> list[str]:
    entry = loading.zoo_entry(spec, session.experiment)
    files = [path for path in (entry.files if entry else ()) if not path.exists()]
    data = sources.missing_download(spec.dataset, spec.data, Path(session.experiment.folder))
    lines = [f"to download: {path}" for path in [*files, *filter(None, [data])]]
    if entry and not entry.files:
        lines.append("to download unless timm has it cached: its weights")
    if spec.source == DEMO_MODEL and not demo.checkpoint().exists():
        lines.append(f"to train: {demo.checkpoint()}")
    return lines


def _describe_row(session: Session, row: RowPlan, job: Job, guess: float | None) -> tuple[str, float]:
    if not row.columns:
        return "nothing cached; " + ("cost unknown" if guess is None else f"about {status.duration(guess)}"), guess or 0
    missing = {cell.key: sum(b - a for a, b in session.store.cell(cell.key).gaps(0, job.stop)) for cell in row.cells()}
    if not any(missing.values()):
        return "all cached", 0
    share = sum(missing.values()) / (len(missing) * job.stop)
    seconds = (
        sum(cell.expected_seconds * missing[cell.key] for cell in row.cells()) if row.timing else share * (guess or 0)
    )
    left = [name for name, stages in row.columns.items() if any(missing[cell.key] for cell in stages)]
    return (
        f"fit and {1 - share:.0%} of the results cached; to run: {', '.join(left)}; about {status.duration(seconds)}",
        seconds,
    )


def _seconds_per_pass(session: Session, model: int, loaded: bool) -> float | None:
    """A zoo architecture costs the same with random weights."""
    entry = loading.zoo_entry(session.experiment.models[model], session.experiment)
    if loaded:
        network, images = session.subject(model).network, session.subject(model).probe
    elif entry and entry.files:
        network, images = (
            entry.architecture().eval().to(session.device),
            torch.rand(2, 3, 32, 32, device=session.device),
        )
    else:
        return None
    with devices.arithmetic(session.cores):
        return timing.seconds_per_image(network, images)
