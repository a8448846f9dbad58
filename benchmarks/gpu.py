"""All the GPU checks, with no network and no MLflow: python -m benchmarks.gpu

It runs most attacks, and every defence that needs no download and no second model, on the device. It verifies the
evidence on the CPU. Then it compares speeds and overheads on WRN-28-10, briefly trained here on enlarged digits.
`--device cpu --small` rehearses it without a GPU.
"""

import argparse
import sys
import tempfile
from pathlib import Path

import torch

from bench.cli import evidence
from bench.config import registry
from bench.errors import InputError
from bench.machine import devices
from benchmarks import workload
from benchmarks.command_line import print_scores
from benchmarks.contest import Contest, records_of

# Each defence's latency over the undefended model's, in the RFI paper (Singh et al., arXiv 2307.11672v1).
PAPER_OVERHEADS = {"none": 1, "rfi": 1, "sodef": 2, "antiadv": 8}


def check_everything_runs(device: torch.device, n: int) -> list[str]:
    """A smoke test of `device`: runs the defences, the adaptive attacks and AutoAttack there, on n digit images.

    It also verifies on the CPU the examples that the long attacks found. Returns a line for each failure.
    """
    contest = Contest({"models": "digits-cnn", "eps": workload.EPS, "n": n, "device": str(device)})
    problems = []

    # Every built-in defence that suits this model, under short attacks. Smoothing gets few draws, to be quick.
    quick_forms = {"smoothing": "smoothing@draws=12@samples=50"}
    defenses = [quick_forms.get(name, name) for name in registry.DEFENSES.built_in]
    short_attacks = "apgd-ce@steps=10,pgd@steps=10,transfer"
    records = contest.records(defenses=defenses, skip_unsuited=True, attacks=short_attacks, audit=False)
    problems += [f"{record['defense']}: {record['failed']}" for record in records if record["failed"]]

    # The adaptive attacks (the audit). `audit_all` runs them even where a defence shows no gain.
    records = contest.records(defenses="antiadv,hedge@steps=1", attacks="transfer", audit_all=True, n=2)
    problems += [f"audit: {record['failed']}" for record in records if record["failed"]]

    # The long attacks, on the undefended model.
    for norm, eps in (("Linf", workload.EPS), ("L2", 0.7)):
        run = contest.finished(attacks="apgd-dlr,autoattack,fast", norm=norm, eps=eps)
        problems += [f"{norm}: {record['failed']}" for record in records_of(run) if record["failed"]]
        verify_output, exit_status = evidence.verify(run.store.root, "cpu")
        if exit_status:
            problems.append(verify_output)
    return problems


def print_overheads(contest: Contest) -> None:
    """Prints how many times slower each defence predicts than the undefended model, to check against the RFI paper.

    That is Singh et al., arXiv 2307.11672, whose figure is printed beside ours.
    """
    for record in contest.records(defenses=list(PAPER_OVERHEADS), attacks="none"):
        in_paper = PAPER_OVERHEADS[record["defense"]]
        print(f"{record['defense']:8} overhead {record['overhead']:.2f}x (the paper: {in_paper}x)", flush=True)


def compare_speeds(contest: Contest, on_gpu: bool) -> list[str]:
    """Prints our attacks' speed beside the AutoAttack library's, and checks that ours are no weaker.

    Returns a complaint for each of ours that leaves over one image more robust than the library does. On a GPU, our
    AutoAttack also runs in float32 and in bf16, to show what the precision changes.
    """
    library = contest.library("autoattack")
    scores = {"library autoattack": library, "autoattack": contest.ours("autoattack"), "fast": contest.ours("fast")}
    if on_gpu:
        for precision in ("float32", "bf16"):
            scores[f"autoattack, {precision}"] = contest.ours("autoattack", precision=precision)
    print_scores(scores)
    return [f"{name} left {score.robust} images" for name, score in scores.items() if score.robust > library.robust + 1]


def main() -> int:
    """Checks that the project works on a GPU, and how fast. Prints what failed, and returns 1 if anything did, or 0."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--small", action="store_true", help="a small network in place of WRN-28-10")
    parser.add_argument("--n", type=int, default=24)
    arguments = parser.parse_args()
    try:
        device = devices.pick(arguments.device)
    except InputError as error:
        parser.error(str(error))
    print(devices.describe(device, devices.cores()), flush=True)
    problems = check_everything_runs(device, arguments.n)
    with tempfile.TemporaryDirectory() as folder:
        flags = workload.write(Path(folder), "small" if arguments.small else "wrn-28-10", device, batches=200)
        contest = Contest(flags | {"n": arguments.n})
        print_overheads(contest)
        problems += compare_speeds(contest, on_gpu=device.type == "cuda")
    print("\n".join(problems) if problems else "All checks passed.")
    return 1 if problems else 0


if __name__ == "__main__":
    sys.exit(main())
