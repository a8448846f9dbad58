from pathlib import Path

import pytest

from bench.store.store import Store
from tests.helpers import cli, flip_a_byte, refusal, run

pytestmark = pytest.mark.usefixtures("no_forecast")


@pytest.fixture
def pgd_results(toy):
    """The folder of PGD's results on 50 images, in an experiment that passes `verify`."""
    run(*toy, "--n", 50, "--attacks", "pgd")
    assert cli("verify").status == 0
    store = Store(Path("results"))
    (plan,) = store.plans(store.latest())
    return store.cell(plan.baseline.columns["pgd"][0].key)


def the_one_problem():
    """What `verify` prints, given that it fails with exactly one problem."""
    result = cli("verify")
    assert result.status == 1
    assert ": 1 problem" in result.out
    return result.out


@pytest.mark.parametrize(("scale", "complaint"), [(1.5, "outside"), (0, "prediction")])
def test_verify_catches_a_changed_perturbation_with_valid_checksums(pgd_results, scale, complaint):
    examples = pgd_results.examples((0, 50))
    examples.deltas[3] *= scale
    block = pgd_results.read(0, 50)
    block.values["radius"][examples.indices[3]] *= scale
    pgd_results.write((0, 50), block, examples)
    problem = the_one_problem()
    assert complaint in problem
    assert f"image {examples.indices[3]} " in problem


def test_verify_catches_a_changed_byte_among_the_examples(pgd_results):
    (file,) = pgd_results.path.glob("*.examples.parquet")
    flip_a_byte(file)
    assert "was changed" in the_one_problem()


def test_evidence_can_be_switched_off(toy):
    run(*toy, "--n", 50, "--attacks", "pgd", "--no-evidence")
    assert not list(Path("results").rglob("*.examples.parquet"))
    assert "--no-evidence" in refusal("verify")
