"""The whole harness on an emulated GPU, and each of CUDA's ways to fail."""

import statistics
import warnings
from pathlib import Path

import pytest
import torch
from pyautoattack import AutoAttack
from torch import nn

import bench
from attacks.base import Context, Threat
from attacks.fast import Fast
from attacks.library import ApgdCe, ApgdTargeted, FabTargeted, Square
from attacks.target import Target
from bench.data.sources import digits
from bench.experiment import registry
from bench.models import trials
from bench.models.classifier import Classifier, Head, Mode, Passes
from bench.models.loaders import demo
from benchmarks.emulated_gpu import emulated_gpu
from defenses import sodef
from tests import helpers, models
from tests.diffusion import save_tiny_ddpm
from tests.helpers import attacked, cli, finish, refusal, run, samples, start, verdicts

FAULTS = helpers.ROOT / "tests/faults.py"


@pytest.fixture
def gpu():
    with emulated_gpu(count=2) as emulated:
        yield emulated


def on_gpu(*arguments, **options):
    return run(*arguments, "--device", "cuda:1", **options)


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


@pytest.mark.slow
def test_every_defence_runs_and_its_evidence_holds_on_the_cpu(toy, monkeypatch):
    monkeypatch.setattr(sodef, "MIN_EPOCH_IMAGES", dict.fromkeys(sodef.MIN_EPOCH_IMAGES, 1))
    save_tiny_ddpm("ddpm")
    quick = {"hedge": "hedge@steps=1", "soap": "soap@steps=1", "diffpure": "diffpure@model=ddpm@steps=2"}
    defenses = ",".join(quick.get(name, name) for name in registry.DEFENSES.built_in)
    toy += ["--models", f"{helpers.MODELS}:convolutional"]
    with emulated_gpu(count=2):
        rows = on_gpu(*toy, "--n", 8, "--defenses", defenses, "--attacks", "pgd@steps=2,transfer", "--no-audit")
    assert len(rows) == len(registry.DEFENSES.built_in)
    assert {row["timing"]["hardware"] for row in rows.values()} == {"Emulated GPU"}
    assert cli("verify", "--device", "cpu").status == 0


@pytest.mark.parametrize(("norm", "eps"), [("Linf", 0.03), ("L2", 0.13)])
@pytest.mark.slow
def test_every_attack_runs_and_none_beats_the_closed_form(toy, gpu, norm, eps):
    attacks = [
        name.replace("square", "square@queries=50") for name in registry.ATTACKS.built_in if name != "autoattack"
    ]
    row = on_gpu(*toy, "--n", 12, "--norm", norm, "--eps", eps, "--attacks", ",".join(attacks))["none"]
    robust = helpers.provably_robust(models.linear()[1], *(part[:12] for part in models.toy_data(1200)), norm, eps)
    assert row["correct"]["fast"] == row["correct"]["worst"] == robust.sum() < row["correct"]["clean"]


@pytest.mark.parametrize("defense", ["Blinkers", pytest.param("NoisyBlinkers", marks=pytest.mark.extra)])
@pytest.mark.slow
def test_the_audit_runs_to_its_verdict(gpu, toy, defense, monkeypatch):
    # Each emulated call is slow, and two draws, targets or steps take the same path as many.
    for constant in ("audit.pieces.RANDOM_DRAWS", "audit.ascent.TARGETS", "fast.STEPS_PER_SURVIVOR"):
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
    library.square.n_queries, library.fab.n_target_classes, library.apgd_targeted.n_target_classes = 100, 1, 1
    peers = [library.apgd, library.apgd_targeted, library.fab, library.square]
    for ours, theirs in zip([ApgdCe(), ApgdTargeted(), FabTargeted(), Square(100)], peers, strict=True):
        theirs.seed, gpu.synchronisations = 0, 0
        theirs.perturb(images, labels)
        allowed, gpu.synchronisations = gpu.synchronisations, 0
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


def test_auto_searches_as_the_library_would_and_reuses_float32(toy):
    flags = [*toy, "--models", f"{FAULTS}:recording", "--n", 20, "--attacks", "apgd-ce"]
    with emulated_gpu(count=2):
        row = on_gpu(*flags)["none"]
        assert (row["precision"], row["flags"]) == ("tf32", [])
        assert Path("searched").read_text() == "convolutions tf32, products ieee, benchmark False"
        assert Path("judged").read_text() == "convolutions ieee, products ieee, benchmark False"
        in_tf32 = attacked()
        assert on_gpu(*flags, "--precision", "float32")["none"]["precision"] == "float32"
        assert Path("searched").read_text() == Path("judged").read_text()
        assert attacked().keys() > in_tf32.keys()
        assert on_gpu(*flags, "--precision", "tf32")["none"]["flags"] == ["reduced-precision"]
        assert Path("searched").read_text() == "convolutions tf32, products tf32, benchmark False"

    assert run(*flags, out="moved")["none"]["precision"] == "float32"
    before = attacked("moved")
    with emulated_gpu(count=2):
        assert on_gpu(*flags, out="moved")["none"]["precision"] == "float32"
    assert attacked("moved") == before
    with emulated_gpu(count=2, capability=(7, 5)):
        assert on_gpu(*flags, out="turing")["none"]["precision"] == "float32"


@pytest.mark.parametrize(
    "setting",
    [
        "torch.backends.cudnn.benchmark = torch.backends.cuda.matmul.allow_tf32 = True",
        "torch.backends.fp32_precision = 'tf32'; torch.backends.cudnn.conv.fp32_precision = 'ieee'",
        "torch.set_float32_matmul_precision('medium')",
    ],
)
def test_what_a_users_file_sets_reaches_no_judge_and_crashes_nothing(toy, setting):
    Path("net.py").write_text(f"import torch\nfrom tests.faults import recording\n{setting}\n")
    result = finish(start("run", *toy, "--models", "net.py:recording", "--n", 5, "--attacks", "pgd", "--no-tracking"))
    assert result.status == 0, result
    assert Path("judged").read_text() == "convolutions ieee, products ieee, benchmark False"


def test_the_memory_format_is_the_one_that_measures_faster(gpu, monkeypatch):
    tuned = models.convolutional().eval().cuda(), Mode(channels_last=True)
    for wins in (True, False):
        monkeypatch.setattr(trials, "seconds_per_step", lambda form, _, wins=wins: 2 - (form[1].channels_last == wins))
        assert trials.fastest(tuned, torch.rand(4, 1, 6, 6).cuda(), False, "net")[1].channels_last == wins


@pytest.mark.slow
def test_a_compiled_search_runs_to_the_end_with_the_same_verdicts(toy, monkeypatch):
    measure = trials.seconds_per_step
    # So small a network gains nothing, and would be left as it is.
    monkeypatch.setattr(trials, "seconds_per_step", lambda form, x: measure(form, x) * (1 if form[1].compile else 1e6))
    flags = ["run", *toy, "--n", 30, "--attacks", "fast,apgd-ce", "--defenses", "rfi", "--no-audit", "--no-tracking"]
    result = cli(*flags, "--compile", "--workers", 1)
    assert result.status == 0, result
    assert "--compile is used" in result.err
    cli(*flags, "--out", "plain", "--workers", 1)
    for attack in ("fast", "apgd-ce"):
        assert (verdicts(attack) == verdicts(attack, out="plain")).all()


@pytest.mark.parametrize(
    "message",
    [
        "CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`",
        "cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED",
        "cuDNN error: CUDNN_STATUS_ALLOC_FAILED",
        "GET was unable to find an engine to execute this computation",
        "CUDA error: out of memory",
    ],
)
def test_each_face_of_running_out_of_memory_shrinks_the_batch(message):
    class Limited(nn.Sequential):
        def forward(self, images):
            if len(images) > 7:
                raise RuntimeError(message)
            return super().forward(images)

    images, labels = models.toy_data(30)
    table = bench.evaluate(Limited(*models.linear()), images, labels, eps=0.03, attacks=["fast"])
    assert table["fast"][0] == pytest.approx(
        100 * helpers.provably_robust(models.linear()[1], images, labels, "Linf", 0.03).mean()
    )


@pytest.mark.parametrize("workers", [1, 2])
@pytest.mark.slow
def test_a_fault_that_spoils_the_process_gets_a_fresh_one_and_fails_only_its_own_cell(toy, workers):
    attacks = f"{FAULTS}:Spoiling@once=true,{FAULTS}:Spoiling,pgd"
    flags = [*toy, "--models", f"{FAULTS}:spoilable", "--n", 20, "--defenses", "logit-scale", "--no-audit"]
    result = finish(start("run", *flags, "--attacks", attacks, "--no-tracking", "--workers", workers))
    assert result.status == 1, result
    for row in helpers.records():
        assert list(row["failed"]) == [f"{FAULTS}:Spoiling"]
        assert "illegal memory access" in row["failed"][f"{FAULTS}:Spoiling"]
        assert {"pgd", f"{FAULTS}:Spoiling@once=true"} <= row["correct"].keys()


def test_where_no_process_can_be_started_a_fault_is_a_clear_error_that_loses_nothing(toy):
    result = cli("run", *toy, "--n", 20, "--attacks", f"pgd,{FAULTS}:Spoiling", "--no-tracking", "--workers", 1)
    assert result.status == 1
    assert "the GPU failed (AcceleratorError: CUDA error: an illegal memory access" in result.err
    assert "pgd" in helpers.records()[0]["correct"]


@pytest.mark.slow
def test_in_exclusive_mode_the_process_that_holds_the_gpu_does_the_work(toy):
    flags = [*toy, "--n", 20, "--defenses", f"{FAULTS}:Exclusive", "--attacks", "pgd", "--no-audit"]
    run(*flags, out="alone")
    Path("exclusive-mode").touch()
    result = finish(start("run", *flags, "--no-tracking", "--workers", 2))
    assert result.status == 0, result
    assert result.err.count("admits no further process") == 2
    assert samples().prediction.equals(samples("alone").prediction)


@pytest.mark.parametrize(
    ("error", "advice"),
    [
        ("CUDA error: CUDA-capable device(s) is/are busy or unavailable", "exclusive mode"),
        ("CUDA error: no kernel image is available for execution on the device", "Install a build for an older CUDA"),
    ],
)
def test_a_gpu_that_is_taken_or_too_old_for_the_wheel_is_refused_with_the_cure(toy, gpu, monkeypatch, error, advice):
    def fail(_):
        raise torch.AcceleratorError(error)

    monkeypatch.setattr(torch.cuda, "set_device", fail)
    assert advice in refusal("run", *toy, "--no-tracking")


@pytest.mark.parametrize("warns", [True, False])
def test_a_driver_that_is_too_old_is_never_passed_over_in_silence(toy, monkeypatch, warns):
    def is_available():
        if warns:
            warnings.warn("CUDA initialization: The NVIDIA driver on your system is too old", stacklevel=1)
        return False

    monkeypatch.setattr(torch.cuda, "is_available", is_available)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: int(not warns))
    assert "too old" in refusal("run", "--no-tracking")
    assert "too old" in refusal("run", *toy, "--device", "cuda")
    assert "Warning: running on the CPU" in cli("run", *toy, "--n", 5, "--attacks", "none", "--no-tracking").err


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
