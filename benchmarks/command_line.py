"""What the scripts share: the options that name a model, its images and a threat, and a table of scores."""

import argparse
from collections.abc import Sequence

from benchmarks.contest import Score

OPTION_HELP = {
    "models": "the model, named as in `run --models`",
    "dataset": "the dataset that the model is for",
    "data": "a folder of test images",
    "model-dir": "where downloaded models are kept",
    "norm": "Linf, L2 or L1",
    "eps": "the radius, such as 8/255",
    "device": "auto, cpu, cuda or cuda:N",
}


def parser_with_run_options(
    description: str | None, options: Sequence[str] = tuple(OPTION_HELP), default_n: int = 200
) -> argparse.ArgumentParser:
    """A benchmark script's parser, with `--n` and those `options` of the `run` command that it passes on to runs.

    So the script names the model, the images and eps as that command does. Only --models is required.
    """
    parser = argparse.ArgumentParser(description=description)
    for option in options:
        parser.add_argument(f"--{option}", required=option == "models", help=OPTION_HELP[option])
    parser.add_argument("--n", type=int, default=default_n, help="the number of images (default: %(default)s)")
    return parser


def print_scores(scores: dict[str, Score]) -> None:
    """Prints a table that compares attacks: the images that each left robust, its model passes and its seconds.

    The last two columns say how many times cheaper each is than the first attack.
    """
    first = next(iter(scores.values()))
    print(f"{'':28}{'robust':>7}{'passes':>12}{'seconds':>9}{'fewer passes':>14}{'faster':>8}")
    for name, score in scores.items():
        ratios = f"{first.passes / score.passes:13.1f}x{first.seconds / score.seconds:7.2f}x"
        print(f"{name:28}{score.robust:7}{score.passes:12,}{score.seconds:9.1f}{ratios}", flush=True)
