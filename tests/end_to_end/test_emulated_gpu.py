"""The whole harness on an emulated GPU."""

import statistics
from pathlib import Path

import pytest
import torch
from pyautoattack import AutoAttack
from torch import nn

from attacks.base import Context, Threat
from attacks.fast import Fast
from attacks.library import ApgdCe, ApgdTargeted, FabTargeted, Square
from attacks.target import Target
from bench.config import registry
from bench.data.sources import digits
from bench.models.classifier import Classifier, Head, Passes
from bench.models.loaders import demo
from benchmarks.emulated_gpu import emulated_gpu
from defenses import sodef
from tests import helpers, models
from tests.diffusion import save_tiny_ddpm
from tests.helpers import FAULTS, cli, on_gpu
from tests.image_text import NAMES


def test_the_emulation_refuses_and_counts_what_cuda_would(gpu):
    values = torch.ones(3).cuda()
    assert (values * torch.tensor(2.0)).device == torch.device("cuda:0")
    for mistake in (lambda: values + torch.ones(3), lambda: values + values.to("cuda:1"), values.numpy):
        with pytest.raises((RuntimeError, TypeError), match="device"):
            mistake()
    before = gpu.synchronisations
    torch.where(values > 0, values, 0).sum()
    assert gpu.synchronisations == before
    float(values[values > 0].sum())
    assert gpu.synchronisations == before + 2


def test_every_defence_runs_and_its_evidence_holds_on_the_cpu(toy, monkeypatch, tiny_clip):
    monkeypatch.setattr(sodef, "MIN_EPOCH_IMAGES", dict.fromkeys(sodef.MIN_EPOCH_IMAGES, 1))
    save_tiny_ddpm("ddpm")
    quick = {"hedge": "hedge@steps=1", "soap": "soap@steps=1", "diffpure": "diffpure@model=ddpm@steps=2"}
    quick["smoothing"] = "smoothing@draws=12@samples=50"
    quick["mixednuts"] = f"mixednuts@source={helpers.MODELS}:linear@images=20@a=0.99"
    elsewhere = ("aid", "meansparse", "clipure", "mta", "r-tpt")
    defenses = ",".join(quick.get(name, name) for name in registry.DEFENSES.built_in if name not in elsewhere)
    toy += ["--models", f"{helpers.MODELS}:convolutional"]
    flags = ["--n", 8, "--attacks", "pgd@steps=2,transfer", "--no-audit"]
    demo.model()
    with emulated_gpu(count=2):
        rows = on_gpu(*toy, *flags, "--defenses", defenses)
        # They need an inner convolution, and an activation.
        rows |= on_gpu("--suite", "demo", *flags, "--defenses", "aid,meansparse", "--train-n", 16)
        Path("names.txt").write_text("\n".join(NAMES))
        zero_shot = ["--models", f"zero-shot:{tiny_clip}", "--classes", "names.txt"]
        rows |= on_gpu(*toy, *flags, *zero_shot, "--defenses", "clipure,mta@views=5,r-tpt@views=10")
    assert len(rows) == len(registry.DEFENSES.built_in) + 3  # the controls of three detectors
    assert {row["timing"]["hardware"] for row in rows.values()} == {"Emulated GPU"}
    assert cli("verify", "--all", "--device", "cpu").status == 0


@pytest.mark.parametrize(("norm", "eps"), [("Linf", 0.03), ("L2", 0.13)])
def test_every_attack_runs_and_none_beats_the_closed_form(toy, gpu, norm, eps):
    attacks = [
        name.replace("square", "square@queries=50") for name in registry.ATTACKS.built_in if name != "autoattack"
    ]
    attacks[attacks.index("examples")] += "@file=toy/test.npz"
    further = ["--corruptions", "generate"] if norm == "L2" else []
    row = on_gpu(*toy, "--n", 12, "--norm", norm, "--eps", eps, "--attacks", ",".join(attacks), "--curve", *further)[
        "none"
    ]
    robust = helpers.provably_robust(models.linear()[1], *(part[:12] for part in models.toy_data(1200)), norm, eps)
    for column in ("fast", "curve", "worst"):
        assert row["correct"][column] == robust.sum()
    assert robust.sum() < row["correct"]["clean"]


@pytest.mark.parametrize("defense", ["Blinkers", "NoisyBlinkers"])
def test_the_audit_runs_to_its_verdict(gpu, toy, defense, monkeypatch):
    # Each emulated call is slow, and two steps take the same path as many.
    for constant in ("audit.surrogate_pgd.STEPS_PER_ROBUST_IMAGE", "fast.STEPS_PER_ROBUST_IMAGE"):
        monkeypatch.setattr(f"attacks.{constant}", 2)
    flags = ["--models", f"{helpers.MODELS}:fragile", "--n", 16, "--attacks", "pgd@steps=5"]
    row = on_gpu(*toy, *flags, "--defenses", f"{helpers.PLUGINS}:{defense}")[defense]
    assert row["verdict"] == "better"


def demo_on_gpu(count):
    test = digits("test")
    return demo.model().requires_grad_(False).cuda(), test.images()[:count].cuda(), test.labels[:count].cuda()


@pytest.mark.parametrize(("norm", "eps"), [("Linf", 0.15), ("L2", 0.6)])
def test_no_stage_synchronises_more_than_the_library(gpu, norm, eps):
    model, images, labels = demo_on_gpu(6)
    library = AutoAttack(model, norm=norm, eps=eps, seed=0, device="cuda")
    library.square.n_queries = 100
    library.fab.n_target_classes = 1
    library.apgd_targeted.n_target_classes = 1
    peers = [library.apgd, library.apgd_targeted, library.fab, library.square]
    for ours, theirs in zip([ApgdCe(), ApgdTargeted(), FabTargeted(), Square(100)], peers, strict=True):
        theirs.seed = 0
        gpu.synchronisations = 0
        theirs.perturb(images, labels)
        allowed = gpu.synchronisations
        gpu.synchronisations = 0
        ours.run(Target([model], 100), images, labels, Context(Threat(norm, eps), 0, classes=2))
        assert 100 <= gpu.synchronisations <= allowed / 2, ours


def test_fast_fills_its_batches_and_seldom_waits(gpu, shared):
    batches = []
    network = helpers.shared_model("cnn10")
    network.register_forward_pre_hook(lambda _, inputs: batches.append(len(inputs[0])))
    images, labels = (part.cuda() for part in helpers.shared_images("cifar10", 500))
    gpu.synchronisations = 0
    Fast().run(Target([network.cuda()], 500), images, labels, Context(Threat("Linf", 8 / 255), 0, 10))
    assert len(batches) <= 300
    assert statistics.median(batches) >= 32
    assert gpu.synchronisations <= 3 * len(batches)


def test_a_recurrent_model_runs_without_cudnn(gpu, monkeypatch):
    monkeypatch.setattr(nn.GRU, "flatten_parameters", lambda _: None)

    class Recurrent(nn.Module):
        def __init__(self):
            super().__init__()
            self.rows = nn.GRU(6, 10, batch_first=True)

        def forward(self, images):
            assert not torch.backends.cudnn.enabled, "cudnn RNN backward can only be called in training mode"
            return self.rows(images[:, 0])[0][:, -1]

    model = Classifier(Recurrent().cuda(), Head(None), Passes())
    assert model(torch.rand(2, 1, 6, 6).cuda()).shape == (2, 10)
    assert torch.backends.cudnn.enabled


def test_rounding_that_depends_on_the_batch_size_raises_no_flag_and_a_bare_cuda_is_the_runs_gpu(toy, gpu):
    row = on_gpu(*toy, "--models", f"{FAULTS}:rounding_by_batch", "--n", 40, "--attacks", "fast")["none"]
    assert row["flags"] == []
    assert cli("verify", "--device", "cuda:1").status == 0


@pytest.mark.usefixtures("short_search")
def test_detectors_memory_poison_tries_and_the_audit_of_each_run(toy, gpu, monkeypatch):
    monkeypatch.setattr("attacks.evasion.search.STEPS", 6)
    monkeypatch.setattr("bench.evaluation.poisoning.crafting.STEPS", 2)
    monkeypatch.setattr("attacks.eot.RESEND_STEPS", 2)
    monkeypatch.setattr("attacks.escalation.QUERIES", [5])
    monkeypatch.setattr("attacks.audit.rays.CHECKPOINTS", {20: 1.0})
    flags = ["--models", f"{helpers.MODELS}:with_batch_norm", "--n", 6, "--attacks", "fast", "--no-timing"]
    defenses = "squeeze,tent@batch=6,resize-pad"
    rows = on_gpu(*toy, *flags, "--defenses", defenses, "--poison", 2, "--tries", 3, "--audit-all")
    assert [name for name, row in rows.items() if "audit-error" in row["flags"]] == []
    assert rows["tent@batch=6"]["poisoned"]["n"] == 4
    assert cli("verify", "--device", "cpu").status == 0
