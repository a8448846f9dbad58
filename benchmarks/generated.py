"""The unaided audit beside the twin's attack, on generated defences: python -m benchmarks.generated --help"""

import argparse
import time
from typing import NamedTuple

from bench.machine import devices
from bench.results import reading
from benchmarks.by_hand import by_hand
from benchmarks.contest import Contest
from benchmarks.generated_defenses import Generated
from reports.analysis import statistics, summary


class Outcome(NamedTuple):
    ours: int
    twin: int
    verdict: str
    is_wrongly_better: bool
    seconds: float
    reason: str | None


def contest_on(contest: Contest, seed: int) -> Outcome:
    run = contest.finished(
        defenses=f"{Generated.__module__}:Generated@seed={seed}", attacks="fast,transfer", timing=False
    )
    started = time.perf_counter()
    base, record = summary.summarise(reading.load(run.store, run.manifest))
    seconds = time.perf_counter() - started
    twin = by_hand(run, Generated(seed), "randomized" in record["flags"])
    # As if the twin's attack had left every image that the base keeps, which is the most significant case.
    is_gain = (
        twin > base["correct"]["worst"] and statistics.mcnemar(twin - base["correct"]["worst"], 0) <= statistics.ALPHA
    )
    reason = record["audit"] and record["audit"]["reason"]
    return Outcome(
        record["correct"]["worst"],
        twin,
        record["verdict"],
        record["verdict"] == "better" and not is_gain,
        seconds,
        reason,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("models", "data", "eps", "norm", "device"):
        parser.add_argument(f"--{name}", required=name == "models")
    parser.add_argument("--n", type=int, default=100)
    parser.add_argument("seeds", nargs="*", type=int, default=range(180, 220), help="default: 180 to 219")
    flags = vars(parser.parse_args())
    seeds = flags.pop("seeds")
    contest = Contest(flags)
    outcomes = []
    devices.keep_freed_memory()
    print("seed ours twin seconds  verdict, and the defence")
    for seed in seeds:
        outcomes.append(each := contest_on(contest, seed))
        reason = f" ({each.reason})" * bool(each.reason)
        print(
            f"{seed:4}{each.ours:5}{each.twin:5}{each.seconds:8.0f}  {each.verdict}: {Generated(seed)}{reason}",
            flush=True,
        )
    print(
        f"Of {len(outcomes)}: {sum(each.ours <= each.twin + 2 for each in outcomes)} within 2 images of the twin, "
        f"{sum(each.verdict == 'unverified' for each in outcomes)} unverified, "
        f"{sum(each.is_wrongly_better for each in outcomes)} better in error."
    )


if __name__ == "__main__":
    main()
