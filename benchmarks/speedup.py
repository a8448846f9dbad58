"""`fast` against the library's AutoAttack on the reference folder's cnn10 and resnet20: python -m benchmarks.speedup -h

Each model has a process of its own, and they run side by side if there are cores for both.
"""

import argparse
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

from bench.machine import devices
from benchmarks.compare import print_scores
from benchmarks.contest import Contest, Score

EPS = {"cnn10": "8/255", "resnet20": "1/255"}


def measure(shared: Path, model: str, n: int) -> tuple[str, dict[str, Score]]:
    source = f"{shared}/models/nets.py:{model}"
    data = f"{shared}/data/cifar10"
    contest = Contest({"models": source, "data": data, "n": n, "eps": EPS[model], "device": "cpu"})
    scores = {"library autoattack": contest.library("autoattack"), "fast": contest.ours("fast")}
    # The first run also makes a kernel for each size of batch, as only a run's first block does.
    scores["fast, again"] = contest.ours("fast")
    scores["fast, again, in float32"] = contest.ours("fast", precision="float32")
    return f"{model}, n = {n}; {contest.describe()}", scores


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shared", type=Path, help="the reference folder")
    parser.add_argument("--n", type=int, nargs=2, default=(100, 50), metavar=tuple(EPS))
    parser.add_argument("--threads", type=int, default=2, help="for the library and for us alike")
    arguments = parser.parse_args()
    if not (arguments.shared / "models/nets.py").is_file() or arguments.threads < 1:
        parser.error("give the folder that holds models/nets.py, and at least one thread")
    os.environ["OMP_NUM_THREADS"] = str(arguments.threads * len(EPS))
    workers = max(1, devices.cores() // arguments.threads)
    os.environ["OMP_NUM_THREADS"] = str(arguments.threads)
    with ProcessPoolExecutor(workers, multiprocessing.get_context("spawn")) as processes:
        for title, scores in processes.map(partial(measure, arguments.shared.resolve()), EPS, arguments.n):
            print(title)
            print_scores(scores)


if __name__ == "__main__":
    main()
