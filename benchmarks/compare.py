"""The library's AutoAttack, ours, and `fast`, side by side on any model: python -m benchmarks.compare --help"""

import argparse

from benchmarks.contest import Contest, Score


def print_scores(scores: dict[str, Score]) -> None:
    """Against the first."""
    peer = next(iter(scores.values()))
    print(f"{'':28}{'robust':>7}{'passes':>12}{'seconds':>9}{'fewer passes':>14}{'faster':>8}")
    for name, score in scores.items():
        ratios = f"{peer.passes / score.passes:13.1f}x{peer.seconds / score.seconds:7.2f}x"
        print(f"{name:28}{score.robust:7}{score.passes:12,}{score.seconds:9.1f}{ratios}", flush=True)


def contest_from_arguments(description: str | None, names: tuple[str, ...]) -> Contest:
    parser = argparse.ArgumentParser(description=description)
    for name in names:
        parser.add_argument(f"--{name}", required=name == "models")
    parser.add_argument("--n", type=int, default=200)
    return Contest(vars(parser.parse_args()))


def main() -> None:
    contest = contest_from_arguments(__doc__, ("models", "dataset", "data", "model-dir", "norm", "eps", "device"))
    print(contest.describe())
    scores = {"library autoattack": contest.library("autoattack")}
    print_scores(scores | {attack: contest.ours(attack) for attack in ("autoattack", "fast")})


if __name__ == "__main__":
    main()
