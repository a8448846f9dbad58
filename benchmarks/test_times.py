"""Holds the times of defences and attacks to those of the reference commit, measured in turns on this machine."""

import statistics
from contextlib import closing
from functools import partial

import pytest
import torch

from bench.config import registry
from benchmarks import timing, workload

NEED_A_DOWNLOAD = ("diffpure", "clipure")
DEFENSES = [name for name in registry.DEFENSES.built_in if name not in NEED_A_DOWNLOAD]
DEFENSES_WITH_A_FIT = [
    "rfi",
    "rfi-opt",
    "rfi-classwise",
    "random-subspace",
    "sodef",
    "ig-defense",
    "aid",
    "confidence",
    "squeeze",
    "mahalanobis",
]


@pytest.fixture(scope="module")
def reference_tree(reference_commit, tmp_path_factory):
    """A folder with the files of the earlier commit that the working tree's speed is compared with.

    If git can't give them, the timing tests fail rather than skip, so that none passes unchecked.
    """
    folder = tmp_path_factory.mktemp("reference")
    try:
        timing.export_commit(reference_commit, folder)
    except timing.MissingCommitError as error:
        raise pytest.fail.Exception(str(error), pytrace=False) from None
    return folder


@pytest.fixture(scope="module")
def processes(reference_tree, contest, tmp_path_factory):
    """Two processes that time work on request, in the working tree and in the earlier commit that it must match.

    Both load the same images and model from one file. The model is the small one that the `contest` fixture trains
    for all benchmarks, taken from a run that is set up (`draft`) but never started.
    """
    test = workload.enlarged_digits("test")
    train = workload.enlarged_digits("train")
    saved = {
        "network": contest.draft(device="cpu").loader[0].network,
        "test": (test.images(), test.labels),
        "train": (train.images(), train.labels),
        "eps": workload.EPS,
    }
    workload_file = tmp_path_factory.mktemp("timing") / "workload.pt"
    torch.save(saved, workload_file)
    device = contest.flags["device"]
    with (
        closing(timing.TimingProcess(timing.WORKING_TREE, workload_file, device)) as current,
        closing(timing.TimingProcess(reference_tree, workload_file, device)) as reference,
    ):
        # A first run imports most of the harness, which would be timed as part of whichever test came first.
        for process in (current, reference):
            process.seconds("time_run", n=2, attacks="pgd", timing=False)
        yield current, reference


@pytest.fixture
def hold_to_reference(processes, reference_commit, show):
    """A function that fails the test if some work has become slower than in an earlier, reference commit."""
    current, reference = processes

    def check(work, min_turns, **arguments):
        """Fails if the method `work` of `timing_driver.Workload` is too much slower now than in the reference commit.

        It is called with `arguments` in both, in turns, at least `min_turns` times, and the median ratio decides.
        """
        ratios = timing.time_ratios(
            partial(current.seconds, work, **arguments), partial(reference.seconds, work, **arguments), min_turns
        )
        ratio = statistics.median(ratios)
        turns = ", ".join(f"{turn_ratio:.2f}" for turn_ratio in ratios)
        account = f"{ratio:.2f} times as long as in {reference_commit[:7]} (by turn: {turns})"
        show(account)
        assert ratio <= timing.MAX_TIME_RATIO, account

    return check


def class_in_both_trees(defense, reference_tree):
    """A built-in defence's class as "module:Class", by which both this commit and an earlier one load it to time it.

    Skips the test if the earlier commit, whose files are in `reference_tree`, lacks the defence.
    """
    defense_class = registry.DEFENSES.built_in[defense]
    module, _ = defense_class.split(":")
    module_path = reference_tree.joinpath(*module.split("."))
    if not module_path.with_suffix(".py").exists() and not module_path.is_dir():
        pytest.skip(f"{defense} was NOT timed: the reference commit has no {module}")
    return defense_class


@pytest.mark.parametrize("defense", DEFENSES)
def test_prediction_time(hold_to_reference, reference_tree, defense):
    """Fails if a defence has become slower at classifying 32 images than in an earlier, reference commit.

    Each commit is timed at least `min_turns` times.
    """
    hold_to_reference("time_prediction", min_turns=3, defense_class=class_in_both_trees(defense, reference_tree), n=32)


@pytest.mark.parametrize("defense", DEFENSES_WITH_A_FIT)
def test_fit_time(hold_to_reference, reference_tree, defense):
    """Fails if fitting a defence has become slower than in an earlier, reference commit.

    Each commit is timed at least `min_turns` times.
    """
    hold_to_reference("time_fit", min_turns=3, defense_class=class_in_both_trees(defense, reference_tree))


# Each has enough images for the attack to take most of its run. The first image is robust, so it alone goes through all
# of AutoAttack. That still takes longest, so it gets one turn unless that is doubtful.
@pytest.mark.parametrize(
    ("attack", "n", "min_turns"),
    [
        ("apgd-ce", 100, 2),
        ("apgd-dlr", 100, 2),
        ("pgd", 250, 2),
        ("square@queries=500", 60, 2),
        ("transfer", 100, 2),
        ("fast", 200, 2),
        ("autoattack", 1, 1),
    ],
)
def test_attack_time(hold_to_reference, attack, n, min_turns):
    """Fails if a run of one attack on n images has become slower than in an earlier, reference commit.

    The run leaves out the adaptive attacks (`audit`) and the timing of predictions, so the attack takes most of it.
    Each commit is timed at least `min_turns` times.
    """
    hold_to_reference("time_run", min_turns, n=n, attacks=attack, audit=False, timing=False)


def test_audit_time(hold_to_reference):
    """Fails if the automatic adaptive attacks (the audit) have become slower than in an earlier, reference commit.

    The defence `bit-depth` has no gradients, so the run also includes BPDA and the audit's surrogate models.
    `audit_all` makes the audit run even if the defence shows no gain, and `timing=False` skips measuring its latency.
    Each commit is timed at least `min_turns` times.
    """
    hold_to_reference("time_run", min_turns=1, n=4, defenses="bit-depth", attacks="fast", audit_all=True, timing=False)


def test_harness_time(hold_to_reference):
    """Fails if the harness's own overhead has grown since an earlier, reference commit.

    A run with no attack is all overhead: planning, fitting, checking the defence, storing, and making the table. Each
    commit is timed at least `min_turns` times.
    """
    hold_to_reference("time_run", min_turns=3, n=100, defenses="antiadv", attacks="none", timing=False)
