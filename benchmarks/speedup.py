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
from benchmarks.command_line import print_scores
from benchmarks.contest import Contest, Score

EPS_BY_MODEL = {"cnn10": "8/255", "resnet20": "1/255"}


def score_attacks(reference_folder: Path, model_name: str, n: int) -> tuple[str, dict[str, Score]]:
    """Runs the library's AutoAttack and `fast` on n images of one model. Returns a title, and each run's score."""
    flags = {
        "models": f"{reference_folder}/models/nets.py:{model_name}",
        "data": f"{reference_folder}/data/cifar10",
        "n": n,
        "eps": EPS_BY_MODEL[model_name],
        "device": "cpu",
    }
    contest = Contest(flags)
    scores = {
        "library autoattack": contest.library("autoattack"),
        # The first run also makes a kernel for each size of batch, as only a run's first block does.
        "fast": contest.ours("fast"),
        "fast, again": contest.ours("fast"),
        "fast, again, in float32": contest.ours("fast", precision="float32"),
    }
    return f"{model_name}, n = {n}; {contest.describe()}", scores


def main() -> None:
    """Prints a table of `fast` beside the library's AutoAttack for each model, each from a process of its own."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shared", type=Path, help="the reference folder")
    parser.add_argument("--n", type=int, nargs=2, default=(100, 50), metavar=tuple(EPS_BY_MODEL))
    parser.add_argument("--threads", type=int, default=2, help="for the library and for us alike")
    arguments = parser.parse_args()
    if not (arguments.shared / "models/nets.py").is_file() or arguments.threads < 1:
        parser.error("give the folder that holds models/nets.py, and at least one thread")
    # `devices.cores` obeys this variable: first to count the cores for all models, then in each worker for its own.
    os.environ["OMP_NUM_THREADS"] = str(arguments.threads * len(EPS_BY_MODEL))
    workers = max(1, devices.cores() // arguments.threads)
    os.environ["OMP_NUM_THREADS"] = str(arguments.threads)
    score_model = partial(score_attacks, arguments.shared.resolve())
    with ProcessPoolExecutor(workers, multiprocessing.get_context("spawn")) as processes:
        for title, scores in processes.map(score_model, EPS_BY_MODEL, arguments.n):
            print(title)
            print_scores(scores)


if __name__ == "__main__":
    main()
