from pathlib import Path

import pytest

from benchmarks.emulated_gpu import emulated_gpu
from tests import fresh_process
from tests.helpers import FAULTS, attacked, cli, on_gpu, run


@pytest.fixture
def flags(toy, no_forecast):
    """A run whose model writes the arithmetic that it is called under to the files `searched` and `judged`."""
    return [*toy, "--models", f"{FAULTS}:recording", "--n", 20, "--attacks", "pgd@steps=2"]


def test_auto_searches_as_the_library_would_and_other_precisions_search_again(flags):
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


def test_auto_on_a_gpu_reuses_float32_results_from_a_cpu(flags):
    assert run(*flags)["none"]["precision"] == "float32"
    before = attacked()
    with emulated_gpu(count=2):
        assert on_gpu(*flags)["none"]["precision"] == "float32"
    assert attacked() == before


def test_auto_is_float32_on_a_gpu_without_tf32(flags):
    with emulated_gpu(count=2, capability=(7, 5)):
        assert on_gpu(*flags)["none"]["precision"] == "float32"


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
