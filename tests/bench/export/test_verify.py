from pathlib import Path

import pytest

from bench.store.store import Store
from tests.helpers import cli, flip_a_byte, refusal, run

pytestmark = pytest.mark.usefixtures("no_forecast")


@pytest.mark.parametrize(("scale", "complaint"), [(1.5, "outside"), (0, "prediction"), (None, "was changed")])
def test_verify_catches_a_tampered_image(toy, scale, complaint):
    run(*toy, "--n", 50, "--attacks", "pgd")
    assert cli("verify").status == 0
    store = Store(Path("results"))
    folder = store.cell(store.plan(store.latest(), 0).baseline.columns["pgd"][0].key)
    (file,) = folder.path.glob("*.examples.parquet")
    examples = folder.examples((0, 50))
    if scale is None:
        flip_a_byte(file)
    else:
        # With fresh checksums, as a forger would.
        examples.deltas[3] *= scale
        folder.write((0, 50), folder.read(0, 50), examples)
    result = cli("verify")
    assert result.status == 1
    assert complaint in result.out
    assert ": 1 problem" in result.out
    assert scale is None or f"image {examples.indices[3]} " in result.out


def test_evidence_can_be_switched_off(toy):
    run(*toy, "--n", 50, "--attacks", "pgd", "--no-evidence")
    assert not list(Path("results").rglob("*.examples.parquet"))
    assert "--no-evidence" in refusal("verify")
