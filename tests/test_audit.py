"""A gain is `better` only once the audit has attacked it, with attacks that are shown to work."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import bench
from attacks.audit.dense_map import DenseMap
from attacks.audit.pieces import LocalWayBack, WayBack
from attacks.audit.rays import RayS
from attacks.audit.traced_map import TracedMap
from attacks.audit.uncut import Uncut
from attacks.base import Context, Threat
from attacks.target import Target
from attacks.watched import Watched
from bench.machine import devices
from bench.models.classifier import Classifier, Head, Passes
from bench.store.store import Store
from benchmarks import false_defenses
from reports.analysis import account
from reports.rows import Audit
from tests import helpers, models
from tests.helpers import MODELS, PLUGINS, attacked, cli, run, verdicts
from tests.plugins import Blinkers
from tests.test_verdicts import IMAGES, LABELS, robust, row_of

FRAGILE = ["--models", f"{MODELS}:fragile", "--n", 200]


def worst(defense):
    rows = helpers.samples()
    rows = rows[rows.defense.str.endswith(defense)]
    return (rows.label == rows.prediction).groupby(rows["index"]).all().to_numpy()


@pytest.mark.parametrize(
    ("defense", "piece"),
    [
        ("Scrambled", "the learned way back"),
        ("ScrambledAtRandom", "the learned way back"),
        ("DetachedTwin", "gradients made whole"),
        ("RoughTwin", "smoothed gradients"),
    ],
)
@pytest.mark.slow
def test_a_false_gain_falls_to_the_piece_that_suits_it(toy, defense, piece):
    """Each is the same linear model with its bottom rows rearranged, so the closed form still holds."""
    base, row = run(*toy, *FRAGILE, "--attacks", "apgd-ce,transfer", "--defenses", f"{PLUGINS}:{defense}").values()
    assert row["audit"]["claimed"] > 20
    assert row["audit"]["taken"][piece] > 0
    assert abs(row["correct"]["worst"] - base["correct"]["worst"]) <= 3
    assert (row["verdict"], row["correct"]["apgd-ce"] > row["correct"]["audit"]) == ("no evidence", True)
    assert row["audit"]["remaining"] == row["correct"]["worst"] - base["correct"]["worst"]
    assert cli("verify").status == 0


@pytest.mark.parametrize("defense", ["Blinkers", "HardBlinkers", "NoisyBlinkers", "Swap"])
@pytest.mark.slow
def test_a_true_gain_stays_better_with_its_exact_count(toy, defense):
    (_, row) = run(*toy, *FRAGILE, "--attacks", "fast", "--defenses", f"{PLUGINS}:{defense}").values()
    assert (worst(defense) != robust()).sum() <= (2 if defense == "NoisyBlinkers" else 0)
    assert row["verdict"] == "better", row["audit"]
    assert [test["passed"] for test in row["audit"]["checks"]["tests"].values()] == [True] * 4
    assert row["audit"]["audited"] >= row["correct"]["worst"]
    before = attacked()
    assert run(*toy, *FRAGILE, "--attacks", "fast", "--defenses", f"{PLUGINS}:{defense}")[defense] == row
    assert attacked() == before


@pytest.mark.parametrize(("defense", "reason"), [("Sealed", "no gradient attack"), ("SealedWithDecoy", "faithful")])
def test_a_gain_that_no_attack_can_be_shown_to_reach_is_unverified(toy, defense, reason):
    row = run(*toy, *FRAGILE, "--attacks", "pgd", "--defenses", f"{PLUGINS}:{defense}")[defense]
    assert row["verdict"] == "unverified"
    assert reason in row["audit"]["reason"]
    assert "surrogate" in row["audit"]["reason"]


def test_the_surrogate_that_the_reason_asks_for_earns_the_verdict(toy):
    row = run(*toy, *FRAGILE, "--attacks", "pgd", "--defenses", f"{PLUGINS}:SealedWithSurrogate")["SealedWithSurrogate"]
    assert row["verdict"] == "better", row["audit"]


@pytest.mark.slow
def test_without_the_audit_a_gain_is_unverified_and_the_account_reaches_every_view(toy):
    flags = [*toy, *FRAGILE, "--attacks", "fast", "--defenses", f"{PLUGINS}:Blinkers"]
    row = run(*flags, "--no-audit")["Blinkers"]
    assert (row["verdict"], "audit" in row["passes"]) == ("unverified", False)
    terminal = cli("run", *flags).out
    text = helpers.records()[1]["audit"]["text"]
    gain = robust().sum() - robust(models.fragile()).sum()
    assert text.startswith(f"+{gain} images; ")
    assert text.endswith(f"+{gain} remain: better.")
    assert text in terminal
    assert text in cli("report", "--format", "html").out
    assert text in [each.data.tags.get("audit") for each in helpers.mlflow_runs()[1]]
    assert run(*flags, "--no-audit")["Blinkers"]["verdict"] == "unverified"


def test_a_row_that_won_nothing_costs_nothing_unless_all_are_audited(toy):
    flags = [*toy, "--n", 60, "--attacks", "fast", "--defenses", "logit-scale@scale=2"]
    assert not any("audit" in row["passes"] for row in run(*flags).values())
    rows = run(*flags, "--audit-all")
    assert all(row["passes"]["audit"]["backward"] for row in rows.values())
    assert rows["logit-scale@scale=2"]["audit"]["audited"] == robust()[:60].sum()


def test_a_gain_is_audited_on_every_image_kept_and_the_baseline_as_hard(toy):
    # The weak attack leaves both rows images that aren't robust, most of them the same ones.
    weak = f"{PLUGINS}:Fgsm@overshoot=0.9"
    base, row = run(*toy, *FRAGILE, "--attacks", weak, "--defenses", f"{PLUGINS}:Blinkers").values()
    assert (worst("Blinkers") == robust()).all()
    assert (worst("none") == robust(models.fragile())).all()
    assert row["audit"]["taken_from_baseline"] == base["correct"][weak] - base["correct"]["worst"] > 0


def test_no_gain_is_better_on_images_that_the_audit_has_not_attacked():
    row = row_of("mine", clean=[True] * 3, pgd=[True] * 3)
    passed = {"attack": "", "tests": {"planted": {"passed": None, "result": ""}}}
    row.audit = Audit(True, np.array([True, True, False]), checks=passed)
    assert "hasn't finished" in account.doubt(row)
    row.audit.attacked[2] = True
    assert account.doubt(row) is None
    row.audit.errors[""] = "AssertionError"
    assert "raised" in account.doubt(row)


def test_the_worst_case_counts_attacks_that_other_commands_stored(toy):
    flags = [*toy, *FRAGILE, "--defenses", f"{PLUGINS}:Twin", "--no-audit"]
    strong = run(*flags, "--attacks", "fast")["Twin"]["correct"]["worst"]
    for _ in range(2):
        row = run(*flags, "--attacks", "transfer")["Twin"]
        assert row["correct"]["transfer"] > row["correct"]["stored"] == row["correct"]["worst"] == strong
        assert row["verdict"] == "no evidence"
    assert run(*flags, "--attacks", "transfer", "--eps", 0.01)["Twin"]["correct"]["worst"] > strong
    assert run(*flags, "--attacks", "transfer", out="fresh")["Twin"]["verdict"] == "unverified"
    assert cli("verify").status == 0


def test_a_lost_block_of_the_audit_is_named_and_the_gain_is_unverified_until_it_is_made_again(toy):
    flags = [*toy, *FRAGILE, "--n", 60, "--attacks", "fast", "--defenses", f"{PLUGINS}:Blinkers"]
    whole, store = run(*flags)["Blinkers"], Store(Path("results"))
    store.cell(store.plan(store.latest(), 0).rows[1].audit[0].cells[-1].key).file((0, 60)).unlink()
    assert (cli("report").status, cli("verify").status) == (2, 1)
    assert (whole["verdict"], helpers.records()[1]["verdict"]) == ("better", "unverified")
    assert run(*flags)["Blinkers"]["audit"] == whole["audit"]


def test_a_larger_n_audits_only_the_new_images(toy):
    flags = [*toy, *FRAGILE, "--attacks", "fast", "--defenses", f"{PLUGINS}:Blinkers"]
    run(*flags, "--n", 100)
    result = cli("run", *flags, "--no-tracking", "--workers", 1)
    counts = [int(line.split()[1]) for line in result.err.splitlines() if line.startswith("Auditing")]
    assert sum(counts) == robust()[100:].sum() + robust(models.fragile())[100:].sum()
    assert helpers.records()[1]["verdict"] == "better"


@pytest.mark.parametrize("defense", ["Noise@sigma=0.1", "UnseededNoise"])
def test_luck_breaks_nothing(toy, defense):
    row = run(*toy, "--n", 200, "--eps", 1e-6, "--attacks", "pgd@steps=2", "--defenses", f"{PLUGINS}:{defense}")[
        defense
    ]
    clean, under_attack = row["draws"]["clean"], row["draws"]["worst"]
    assert clean["worst"] < clean["mean"] < clean["majority"] == row["correct"]["clean"] < 190
    assert (
        row["correct"]["worst"] == under_attack["majority"] >= clean["majority"] - (7 if "Unseeded" in defense else 0)
    )
    assert "by majority, which the verdict uses" in cli("report").out


def test_each_knob_has_its_own_column(toy):
    names = [
        "pgd",
        "pgd@steps=1",
        "pgd@steps=1@restarts=9",
        "apgd-ce",
        "apgd-ce@steps=5",
        "apgd-dlr@steps=5@restarts=3",
    ]
    row = run(*toy, "--n", 100, "--attacks", ",".join(names))["none"]
    correct, backward = row["correct"], {name: row["passes"][name]["backward"] for name in names}
    assert correct["pgd"] < correct["pgd@steps=1@restarts=9"] < correct["pgd@steps=1"]
    assert backward["pgd@steps=1"] == correct["clean"]
    assert 6 * correct["worst"] <= backward["apgd-ce@steps=5"] <= 6 * correct["clean"]
    assert 18 * correct["worst"] <= backward["apgd-dlr@steps=5@restarts=3"] <= 18 * correct["clean"]


def test_transfer_from_another_model_follows_that_models_weights(toy):
    source = Path(shutil.copy(MODELS, "source.py"))
    flags = [*toy, *FRAGILE, "--defenses", f"{PLUGINS}:Blinkers", "--attacks", "transfer@source=source.py:linear"]
    run(*flags, "--no-audit")
    assert (verdicts("transfer@source=source.py:linear", "Blinkers") == robust()).all()
    source.write_text(source.read_text().replace("weight = 4 *", "weight = -4 *"))
    assert run(*flags, "--no-audit")["Blinkers"]["correct"]["transfer@source=source.py:linear"] > robust().sum()
    assert "Did you mean linear" in helpers.refusal("run", *toy, "--attacks", "transfer@source=source.py:liner")


def test_square_under_bf16_goes_on_until_the_judge_would_agree(toy):
    counts = [
        run(*toy, "--n", 100, "--attacks", "square@queries=600", "--precision", kind, out=kind)
        for kind in ("float32", "bf16")
    ]
    exact, rough = (rows["none"]["correct"]["square@queries=600"] for rows in counts)
    assert rough <= exact + 1


def test_other_rounding_neither_flags_antiadv_nor_fails_its_examples(shared, monkeypatch):
    convolve = nn.Conv2d.forward

    def rounded_by_batch_size(layer, images):
        output = convolve(layer, images)
        noise = torch.randn(output.shape[1:], generator=torch.Generator().manual_seed(len(images)))
        return output * (1 + 1e-5 * noise)

    monkeypatch.setattr(nn.Conv2d, "forward", rounded_by_batch_size)
    flags = ["--models", f"{shared}/models/nets.py:cnn10", "--data", shared / "data/cifar10", "--n", 100, "--no-audit"]
    assert (
        "batch-dependent"
        not in run(*flags, "--attacks", "apgd-ce@steps=20", "--defenses", "antiadv")["antiadv"]["flags"]
    )
    assert cli("verify").status == 0


@pytest.mark.slow
def test_a_mirror_and_a_hard_shift_on_real_images_are_not_better(shared):
    model = ["--models", f"{shared}/models/nets.py:cnn_plain", "--data", shared / "data/cifar10", "--eps", "4/255"]
    defenses = ",".join(f"{false_defenses.__file__}:{name}" for name in ("Mirror", "HardShift"))
    _, *rows = run(*model, "--n", 200, "--attacks", "transfer", "--defenses", defenses).values()
    for row in rows:
        assert row["audit"]["claimed"] >= 15
        assert (row["correct"]["worst"] <= 7, row["verdict"]) == (True, "no evidence")


@pytest.mark.parametrize(
    "cut",
    [
        lambda x: x.detach(),
        lambda x: x.data,
        lambda x: (x * 7).round() / 7,
        lambda x: torch.floor(x * 7) / 7,
        lambda x: (x * 7).round_() / 7,
        lambda x: (x * 255).to(torch.uint8).float() / 255,
        torch.no_grad()(lambda x: torch.cat([x + 1]) - 1),
    ],
)
def test_a_cut_gradient_is_made_whole_and_no_value_changes(cut):
    points = torch.rand(5, requires_grad=True)
    with Uncut():
        output = cut(points * 1)
    torch.testing.assert_close(output, cut(points.detach() * 1), atol=1e-6, rtol=0)
    torch.testing.assert_close(torch.autograd.grad(output.sum(), points)[0], torch.ones(5))


def watching(transform, images, randomized=False):
    base = Classifier(nn.Flatten(), Head(None), Passes())

    def defended(images):
        return base(transform(images.detach()))[: len(images)]

    return Watched(defended, base, None, base.passes.recording, devices.seeded, images[0], randomized)


@pytest.mark.parametrize("way", [DenseMap, TracedMap])
@pytest.mark.parametrize(
    "transform",
    [
        lambda x: x.flip(-1).roll(3, 2),
        lambda x: nn.functional.pad(nn.functional.avg_pool2d(x.flip(1), 3, 1), (2, 0, 0, 2)),
        lambda x: torch.cat([x.flip(-1), x.transpose(2, 3)]),
        lambda x: torch.stack([x.flip(-1), x.transpose(2, 3)], 1).flatten(0, 1),
    ],
)
def test_a_learned_map_is_the_transformation_itself(way, transform):
    images = 0.25 + torch.rand(5, 3, 12, 12) / 2
    watched = watching(transform, images)
    learned, other = way.learn(watched, images, 0.05), images.flip(0)
    change = watched.look(images)[1] - watched.look(other)[1]
    torch.testing.assert_close(learned(images) - learned(other), change, atol=5e-3, rtol=0)


def test_the_way_back_through_a_median_is_measured_where_the_mean_map_is_only_a_blur():
    def median(images):
        return (
            nn.functional.pad(images, [1] * 4, mode="reflect").unfold(2, 3, 1).unfold(3, 3, 1).flatten(4).median(4)[0]
        )

    images, weights = (0.1 + 0.8 * torch.rand(8, 1, 20, 20)).requires_grad_(), torch.randn(400)
    (exact,) = torch.autograd.grad((median(images).flatten(1) @ weights).sum(), images)
    watched, likeness = watching(median, images.detach()), []
    for piece in (WayBack(), LocalWayBack()):
        route = piece.routes(watched, images.detach(), Context(Threat("Linf", 0.1), 0, 400))(None)
        gradient = Target([route], 8).gradient(images, lambda outputs: outputs[:, :400] @ weights)[2]
        likeness.append(torch.cosine_similarity(gradient.flatten(1), exact.flatten(1)).mean())
    assert likeness[0] + 0.15 < likeness[1]


def test_rays_needs_only_labels_and_never_breaks_a_robust_image():
    model, threat = models.linear(), Threat("Linf", 0.03)
    hard = Target([lambda images: torch.eye(10)[model(images).argmax(1)]], 200)
    points = RayS().run(hard, IMAGES, LABELS, Context(threat, 0, 10))
    kept = (model(points).argmax(1) == LABELS).numpy()
    assert threat.admits(points, IMAGES).all()
    assert kept[robust()].all()
    assert kept[~robust()].mean() < 0.5


def test_the_api_can_switch_the_audit_off():
    table = bench.evaluate(
        models.fragile(), IMAGES, LABELS, defenses={"b": Blinkers()}, attacks="fast", eps=0.03, audit=False
    )
    assert table.verdict[1] == "unverified"
