from pathlib import Path

from tests.helpers import cli, run


def test_a_dry_run_says_what_is_cached_and_what_to_download_and_writes_nothing(toy):
    flags = [*toy, "--attacks", "pgd", "--n", 20]
    assert "nothing cached; about" in cli("run", *flags, "--dry-run").out
    assert not Path("results").exists()
    run(*flags)
    before = sorted(Path("results").rglob("*"))
    plan = cli("run", *flags, "--defenses", "rfi", "--dry-run").out
    assert "none, Linf 0.03, n = 20: all cached" in plan
    assert "rfi, Linf 0.03, n = 20: nothing cached" in plan
    assert "50% of the results cached" in cli("run", *flags, "--n", 40, "--dry-run").out
    assert sorted(Path("results").rglob("*")) == before
    plan = cli("run", "--models", "Rice2020Overfitting", "--dataset", "cifar100", "--dry-run").out
    assert all(part in plan for part in ("Linf/Rice2020Overfitting.pt", "cifar-100-python", "Expected cost"))


def test_a_detectors_control_is_part_of_the_plan(toy):
    result = cli("run", *toy, "--n", 20, "--defenses", "squeeze", "--attacks", "pgd", "--dry-run")
    assert "x 3 defence(s)" in result.out, result
    assert "confidence (like squeeze)" in result.out, result
