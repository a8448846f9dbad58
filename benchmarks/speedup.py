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
    """Measures how much quicker our attack `fast` is than the library's AutoAttack, on n CIFAR-10 images of one model.

    `reference_folder` holds the models and data. Returns a title, and each run's robust count and cost, for a table.
    """
    flags = {
        "models": f"{reference_folder}/models/nets.py:{model_name}",
        "data": f"{reference_folder}/data/cifar10",
        "n": n,
        "eps": EPS_BY_MODEL[model_name],
        "device": "cpu",
    }
    contest = Contest(flags)  # runs and times each attack on the same model and images
    scores = {
        "library autoattack": contest.library("autoattack"),
        # The first run also builds a CPU kernel for each batch size. A long run pays that only once, so we time again.
        "fast": contest.ours("fast"),
        "fast, again": contest.ours("fast"),
        # By default `fast` may search in bf16, where that is quicker.
        "fast, again, in float32": contest.ours("fast", precision="float32"),
    }
    return f"{model_name}, n = {n}; {contest.describe()}", scores


def main() -> None:
    """Prints how much quicker our attack `fast` is than the library's AutoAttack, on two CIFAR-10 models.

    Each model is measured in a worker process, and they run side by side if there are cores for both.
    """
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shared", type=Path, help="the reference folder")
    parser.add_argument("--n", type=int, nargs=2, default=(100, 50), metavar=tuple(EPS_BY_MODEL))
    parser.add_argument("--threads", type=int, default=2, help="for the library and for us alike")
    arguments = parser.parse_args()
    if not (arguments.shared / "models/nets.py").is_file() or arguments.threads < 1:
        parser.error("give the folder that holds models/nets.py, and at least one thread")
    # `devices.cores` counts no more cores than this variable allows. So we first allow enough for all models, to see
    # how many can run at once, and then set one model's share, which each worker inherits.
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
