"""Each of CUDA's ways to fail."""

import warnings
from pathlib import Path

import pytest
import torch
from torch import nn

import bench
from tests import helpers, models
from tests.helpers import FAULTS, cli, finish, refusal, run, samples, start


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


HUNGRY = """
import torch
from tests.plugins import WholeBatches

class Fit(WholeBatches):
    def fit(self, model, train):
        raise torch.OutOfMemoryError("CUDA out of memory")

class Judged(WholeBatches):
    predicts_in_batches_of = 32

    def wrap(self, model, state):
        def check(_, inputs):
            if len(inputs[0]) > 16:
                raise torch.OutOfMemoryError("CUDA out of memory")

        model.register_forward_pre_hook(check)
        return model
"""


def test_running_out_of_memory_where_no_batch_can_shrink_names_the_cure(toy):
    Path("hungry.py").write_text(HUNGRY)
    flags = ["--defenses", "hungry.py:Fit,hungry.py:Judged", "--attacks", "none", "--n", 40, "--no-timing"]
    rows = helpers.run(*toy, *flags, status=1)
    assert "Use a device with more memory" in rows["Fit"]["failed"]["clean"]
    assert "a batch of 32, and a smaller one would change this defence" in rows["Judged"]["failed"]["clean"]
