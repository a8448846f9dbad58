"""The library's AutoAttack, ours, and `fast`, side by side on any model: python -m benchmarks.compare --help"""

from benchmarks.command_line import parser_with_run_options, print_scores
from benchmarks.contest import Contest


def main() -> None:
    """Shows whether our AutoAttack and our attack `fast` are as strong as the library's AutoAttack, and how quick.

    For each, it prints the images left robust, the passes through the model, and the seconds.
    """
    contest = Contest(vars(parser_with_run_options(__doc__).parse_args()))
    print(contest.describe())
    scores = {
        "library autoattack": contest.library("autoattack"),
        "autoattack": contest.ours("autoattack"),
        "fast": contest.ours("fast"),
    }
    print_scores(scores)


if __name__ == "__main__":
    main()
