from pathlib import Path

import pytest

from benchmarks.emulated_gpu import emulated_gpu
from tests import fresh_process
from tests.helpers import FAULTS, attacked, cli, on_gpu, run


def test_auto_searches_as_the_library_would_and_reuses_float32(toy, no_forecast):
    flags = [*toy, "--models", f"{FAULTS}:recording", "--n", 20, "--attacks", "pgd@steps=2"]
    with emulated_gpu(count=2):
        row = on_gpu(*flags)["none"]
        assert row["precision"] == "tf32"
        assert row["flags"] == []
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
    flags = ["--models", "net.py:recording", "--n", 5, "--attacks", "pgd", "--no-tracking"]
    result = fresh_process.call(cli, "run", *toy, *flags)
    assert result.status == 0, result
    assert Path("judged").read_text() == "convolutions ieee, products ieee, benchmark False"
