"""A gain is `better` only once the audit has attacked it, with attacks that are shown to work."""

import html
from pathlib import Path

import pytest
import torch
from torch import nn

import bench
from attacks import fast
from attacks.audit import rays, surrogate_pgd
from attacks.audit.adaptive import AdaptiveAttack
from bench.store.store import Store
from benchmarks import false_defenses, generated
from benchmarks.contest import Contest
from tests import helpers, models
from tests.helpers import IMAGES, LABELS, MODELS, PLUGINS, attacked, cli, robust, run
from tests.plugins import Blinkers

FRAGILE = ["--models", f"{MODELS}:fragile", "--n", 200]


@pytest.fixture(autouse=True)
def _short_searches(request, monkeypatch):
    """A linear model breaks in the first steps or not at all. Some tests search at full length."""
    if not request.node.get_closest_marker("full_length"):
        monkeypatch.setattr(fast, "STEPS_PER_ROBUST_IMAGE", 10)
        monkeypatch.setattr(surrogate_pgd, "STEPS_PER_ROBUST_IMAGE", 2)
        monkeypatch.setattr(surrogate_pgd, "OPENING_STEPS", 5)
        monkeypatch.setattr(rays, "CHECKPOINTS", {20: 1.0})


def robust_under(defense):
    """Which images no stored attack has broken on the row of `defense`."""
    rows = helpers.samples()
    rows = rows[rows.defense.str.endswith(defense)]
    return (rows.label == rows.prediction).groupby(rows["index"]).all().to_numpy()


@pytest.mark.parametrize(
    ("defense", "title"),
    [
        ("Scrambled", "the learned Jacobian"),
        ("ScrambledAtRandom", "the learned Jacobian"),
        ("DetachedTwin", "PGD on straight-through gradients"),
    ],
)
@pytest.mark.full_length
def test_a_false_gain_is_broken_by_the_adaptive_attack_that_suits_it(toy, defense, title):
    """Each is the same linear model with its bottom rows rearranged, so the closed form still holds."""
    base, row = run(*toy, *FRAGILE, "--attacks", "apgd-ce,transfer", "--defenses", f"{PLUGINS}:{defense}").values()
    assert row["audit"]["claimed"] > 20
    assert row["audit"]["taken"][title] > 0
    assert abs(row["correct"]["worst"] - base["correct"]["worst"]) <= 3
    assert row["verdict"] == "no evidence"
    assert row["correct"]["apgd-ce"] > row["correct"]["audit"]
    assert row["audit"]["remaining"] == row["correct"]["worst"] - base["correct"]["worst"]
    assert cli("verify").status == 0


@pytest.mark.full_length
def test_a_gain_behind_shattered_gradients_falls_to_rays_and_is_never_better(toy):
    _, row = run(*toy, *FRAGILE, "--attacks", "apgd-ce,transfer", "--defenses", f"{PLUGINS}:RoughTwin").values()
    assert row["audit"]["taken"]["RayS"] > 0.7 * row["audit"]["claimed"] > 20
    assert row["verdict"] in ("no evidence", "unverified")


@pytest.mark.parametrize("defense", ["Blinkers", "HardBlinkers", "NoisyBlinkers", "Swap", "HardSwap"])
@pytest.mark.full_length
def test_a_true_gain_stays_better_with_its_exact_count(toy, defense):
    flags = [*toy, *FRAGILE, "--attacks", "fast", "--defenses", f"{PLUGINS}:{defense}"]
    _, row = run(*flags).values()
    assert (robust_under(defense) != robust()).sum() <= (2 if defense == "NoisyBlinkers" else 0)
    assert row["verdict"] == "better", row["audit"]
    assert [test["passed"] for test in row["audit"]["checks"]["tests"].values()] == [True] * 4
    assert row["audit"]["audited"] >= row["correct"]["worst"]
    attacked_before = attacked()
    assert run(*flags)[defense] == row
    assert attacked() == attacked_before


@pytest.mark.parametrize(("defense", "reason"), [("Sealed", "no gradient attack"), ("SealedWithDecoy", "faithful")])
def test_a_gain_that_no_attack_can_be_shown_to_reach_is_unverified(toy, defense, reason):
    row = run(*toy, *FRAGILE, "--attacks", "pgd", "--defenses", f"{PLUGINS}:{defense}")[defense]
    assert row["verdict"] == "unverified"
    assert reason in row["audit"]["reason"]
    assert "surrogate" in row["audit"]["reason"]


def test_the_surrogate_that_the_reason_asks_for_earns_the_verdict(toy):
    row = run(*toy, *FRAGILE, "--attacks", "pgd", "--defenses", f"{PLUGINS}:SealedWithSurrogate")["SealedWithSurrogate"]
    assert row["verdict"] == "better", row["audit"]


@pytest.mark.full_length
def test_without_the_audit_a_gain_is_unverified_and_the_account_reaches_every_format(toy):
    flags = [*toy, *FRAGILE, "--attacks", "fast", "--defenses", f"{PLUGINS}:Blinkers"]
    row = run(*flags, "--no-audit")["Blinkers"]
    assert row["verdict"] == "unverified"
    assert "audit" not in row["passes"]
    terminal = cli("run", *flags, "--details").out
    text = helpers.records()[1]["audit"]["text"]
    gain = robust().sum() - robust(models.fragile()).sum()
    assert text.startswith(f"Before the audit, it had {gain} more robust images than ")
    assert text.endswith(f'with {gain} more robust images than the undefended model. Its verdict is "better".')
    assert text in terminal
    assert text not in cli("report").out
    assert text in html.unescape(cli("report", "--format", "html").out)
    _, tracked_runs = helpers.mlflow_runs()
    assert text in [tracked.data.tags.get("audit") for tracked in tracked_runs]
    assert run(*flags, "--no-audit")["Blinkers"]["verdict"] == "unverified"


def test_a_row_that_won_nothing_costs_nothing_unless_all_are_audited(toy):
    flags = [*toy, "--n", 60, "--attacks", "fast", "--defenses", "logit-scale@scale=2"]
    assert not any("audit" in row["passes"] for row in run(*flags).values())
    rows = run(*flags, "--audit-all")
    assert all(row["passes"]["audit"]["backward"] for row in rows.values())
    assert rows["logit-scale@scale=2"]["audit"]["audited"] == robust()[:60].sum()


def test_a_gain_is_audited_on_every_robust_image_and_the_baseline_as_hard(toy):
    # The weak attack leaves both rows images that aren't robust, most of them the same ones.
    weak = f"{PLUGINS}:Fgsm@overshoot=0.9"
    base, row = run(*toy, *FRAGILE, "--attacks", weak, "--defenses", f"{PLUGINS}:Blinkers").values()
    assert (robust_under("Blinkers") == robust()).all()
    assert (robust_under("none") == robust(models.fragile())).all()
    broken_on_baseline = base["correct"][weak] - base["correct"]["worst"]
    assert broken_on_baseline > 0
    assert row["audit"]["taken_from_baseline"] == broken_on_baseline


def test_the_worst_case_counts_attacks_that_other_commands_stored(toy):
    flags = [*toy, *FRAGILE, "--defenses", f"{PLUGINS}:Twin", "--no-audit"]
    strong = run(*flags, "--attacks", "fast")["Twin"]["correct"]["worst"]
    for _ in range(2):
        row = run(*flags, "--attacks", "transfer")["Twin"]
        assert row["correct"]["transfer"] > strong
        assert row["correct"]["stored"] == strong
        assert row["correct"]["worst"] == strong
        assert row["verdict"] == "no evidence"
    assert run(*flags, "--attacks", "transfer", "--eps", 0.01)["Twin"]["correct"]["worst"] > strong
    assert run(*flags, "--attacks", "transfer", out="fresh")["Twin"]["verdict"] == "unverified"
    assert cli("verify").status == 0


def test_a_lost_block_of_the_audit_is_named_and_the_gain_is_unverified_until_it_is_made_again(toy):
    flags = [*toy, *FRAGILE, "--n", 60, "--attacks", "fast", "--defenses", f"{PLUGINS}:Blinkers"]
    whole = run(*flags)["Blinkers"]
    store = Store(Path("results"))
    _, defended_row = store.plan(store.latest(), 0).rows
    last_cell = defended_row.audit[0].cells[-1]
    store.cell(last_cell.key).file((0, 60)).unlink()
    assert cli("report").status == 2
    assert cli("verify").status == 1
    assert whole["verdict"] == "better"
    assert helpers.records()[1]["verdict"] == "unverified"
    assert run(*flags)["Blinkers"]["audit"] == whole["audit"]


def test_a_larger_n_audits_only_the_new_images(toy):
    flags = [*toy, *FRAGILE, "--attacks", "fast", "--defenses", f"{PLUGINS}:Blinkers"]
    run(*flags, "--n", 100)
    result = cli("run", *flags, "--no-tracking", "--workers", 1)
    *attacked, shared = [int(line.split()[1]) for line in result.err.splitlines() if line.startswith("Auditing")]
    assert sum(attacked) == robust()[100:].sum() + robust(models.fragile())[100:].sum()
    assert shared == (robust() & ~robust(models.fragile()))[100:].sum()
    assert helpers.records()[1]["verdict"] == "better"


@pytest.mark.parametrize("defense", ["Noise@sigma=0.1", "UnseededNoise"])
def test_luck_breaks_nothing(toy, defense):
    flags = ["--n", 200, "--eps", 1e-6, "--attacks", "pgd@steps=2", "--defenses", f"{PLUGINS}:{defense}"]
    row = run(*toy, *flags)[defense]
    clean = row["draws"]["clean"]
    under_attack = row["draws"]["worst"]
    assert clean["worst"] < clean["mean"] < clean["majority"] < 190
    assert row["correct"]["clean"] == pytest.approx(clean["mean"])
    assert row["correct"]["worst"] == pytest.approx(under_attack["mean"])
    # Seeded draws are the same for an image and its candidates. Others differ by 2 images, as a standard deviation.
    assert under_attack["mean"] == pytest.approx(clean["mean"], abs=8 if "Unseeded" in defense else 0.1)


def test_other_rounding_neither_flags_antiadv_nor_fails_its_examples(shared, monkeypatch):
    convolve = nn.Conv2d.forward

    def rounded_by_batch_size(layer, images):
        output = convolve(layer, images)
        noise = torch.randn(output.shape[1:], generator=torch.Generator().manual_seed(len(images)))
        return output * (1 + 1e-5 * noise)

    monkeypatch.setattr(nn.Conv2d, "forward", rounded_by_batch_size)
    flags = ["--models", f"{shared}/models/nets.py:cnn10", "--data", shared / "data/cifar10", "--n", 100, "--no-audit"]
    flags += ["--batch-size", 50]  # its timing would take longer than its attack
    row = run(*flags, "--attacks", "apgd-ce@steps=20", "--defenses", "antiadv")["antiadv"]
    assert "batch-dependent" not in row["flags"]
    assert cli("verify").status == 0


@pytest.mark.full_length
def test_a_mirror_and_a_hard_shift_on_real_images_are_not_better(shared):
    model = ["--models", f"{shared}/models/nets.py:cnn_plain", "--data", shared / "data/cifar10", "--eps", "4/255"]
    defenses = ",".join(f"{false_defenses.__file__}:{name}" for name in ("Mirror", "HardShift"))
    _, *rows = run(*model, "--n", 200, "--attacks", "transfer", "--defenses", defenses).values()
    for row in rows:
        assert row["audit"]["claimed"] >= 15
        assert row["correct"]["worst"] <= 7
        assert row["verdict"] == "no evidence"


@pytest.mark.full_length
@pytest.mark.parametrize("attack", ["supplied", "way-back", "hidden", "feature-matching", "gate"])
def test_a_named_attack_that_does_not_apply_is_replaced_and_leaves_no_clean_accuracy(toy, attack):
    row = run(*toy, "--n", 40, "--attacks", f"{attack}", "--no-audit", "--no-timing")["none"]
    assert row["correct"][attack] == robust()[:40].sum() < row["correct"]["clean"]
    assert row["flags"] == ["attack-replaced"]


def test_an_attack_that_needs_gradients_is_replaced_by_square_where_there_are_none(toy):
    flags = ["--n", 20, "--attacks", "ascent", "--no-audit", "--no-timing", "--defenses", "bit-depth"]
    rows = run(*toy, *flags)
    assert rows["bit-depth"]["correct"]["ascent"] < rows["bit-depth"]["correct"]["clean"]
    assert "attack-replaced" in rows["bit-depth"]["flags"]
    assert rows["none"]["flags"] == []


def test_the_api_can_switch_the_audit_off():
    table = bench.evaluate(
        models.fragile(), IMAGES, LABELS, defenses={"b": Blinkers()}, attacks="fast", eps=0.03, audit=False
    )
    assert table.verdict[1] == "unverified"


@pytest.mark.full_length
@pytest.mark.parametrize("seed", [0, 9])
def test_a_generated_defence_ends_where_its_twins_attack_does(shared, seed):
    flags = {
        "models": f"{shared}/models/nets.py:cnn_plain",
        "data": str(shared / "data/cifar10"),
        "eps": "4/255",
        "n": 60,
        "device": "cpu",
    }
    outcome = generated.contest_on(Contest(flags), seed)
    assert outcome.ours <= outcome.twin + 2
    assert not outcome.is_wrongly_better


@pytest.mark.full_length
def test_where_the_tests_longer_runs_break_images_every_other_robust_image_faces_them(toy, monkeypatch):
    monkeypatch.setattr(AdaptiveAttack, "run", lambda self, model, images, *_: images)
    monkeypatch.setattr(rays.RayS, "run", lambda self, model, images, *_: images)
    weak = f"{PLUGINS}:Fgsm@overshoot=0.8"
    row = run(*toy, *FRAGILE, "--attacks", weak, "--defenses", f"{PLUGINS}:Blinkers")["Blinkers"]
    assert row["audit"]["taken"].keys() == {"longer runs"}
    assert (robust_under("Blinkers") == robust()).all()
    assert row["verdict"] == "better"
