"""What bf16 does to the time of `fast` on this CPU, and where that time goes: python -m benchmarks.precision --help"""

import argparse
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import torch

from attacks.target import Target
from bench.models import trials
from benchmarks import workload
from benchmarks.contest import Contest


def timed_into(seconds: Counter[str], part: str, function: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps `function` so that each call adds its CPU time to `seconds[part]`, to see where an attack's time goes."""

    def timed(*arguments: Any, **keywords: Any) -> Any:
        """Calls the function that is being profiled, and adds its CPU time to the total, even if it raises."""
        started = time.process_time()
        try:
            return function(*arguments, **keywords)
        finally:
            seconds[part] += time.process_time() - started

    return timed


def profile_fast(contest: Contest, precision: str) -> str:
    """Runs our attack `fast` at one `precision`, and returns a table's line that shows where its CPU time goes.

    The line has the robust images, the model passes, the seconds in all, those in the model, and those in the trial
    that decides whether to use bf16. Unlike the total, the last two include the calls made while the run is planned.
    """
    seconds = Counter[str]()
    # Attacks call the model through `Target`. The two `trials` test whether bf16 is faster, and accurate enough.
    with (
        mock.patch.object(Target, "gradient", timed_into(seconds, "model", Target.gradient)),
        mock.patch.object(Target, "__call__", timed_into(seconds, "model", Target.__call__)),
        mock.patch.object(trials, "in_bf16_if_faster", timed_into(seconds, "trial", trials.in_bf16_if_faster)),
        mock.patch.object(trials, "agrees_in_bf16", timed_into(seconds, "trial", trials.agrees_in_bf16)),
    ):
        score = contest.ours("fast", precision=precision)
    return f"{score.robust:7}{score.passes:8,}{score.seconds:8.3f}{seconds['model']:8.3f}{seconds['trial']:8.3f}"


def main() -> None:
    """Shows whether bf16 speeds up our attack `fast` on this CPU, by profiling it at each precision on a small model.

    The precisions take turns, and the AutoAttack library's APGD-CE is timed beside them for scale. The columns "model"
    and "trial" are the seconds spent in the model, and in deciding whether to use bf16. The first turn is slower, as
    PyTorch then builds its kernels.
    """
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--n", type=int, default=60, help="the number of images")
    parser.add_argument("--turns", type=int, default=4, help="the first also makes the kernels")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        flags = workload.write(Path(folder), "small", torch.device("cpu"), batches=300)
        contest = Contest(flags | {"n": arguments.n}, time.process_time)
        print(contest.describe())
        print(f"{'':8} robust  passes seconds   model   trial")
        for _ in range(arguments.turns):
            for precision in ("auto", "float32", "bf16"):
                print(f"{precision:8}{profile_fast(contest, precision)}", flush=True)
            library = contest.library("apgd-ce")
            print(f"{'apgd-ce':8}{library.robust:7}{library.passes:8,}{library.seconds:8.3f}  (the library's)")


if __name__ == "__main__":
    main()
