"""The checks that are meant for a GPU, in a small form on the CPU."""

import pytest

from benchmarks import gpu
from defenses import sodef


@pytest.mark.slow
@pytest.mark.first
def test_the_gpu_checks_pass_in_rehearsal_on_the_cpu(monkeypatch, capsys):
    monkeypatch.setattr(sodef, "MIN_EPOCH_IMAGES", dict.fromkeys(sodef.MIN_EPOCH_IMAGES, 1))
    monkeypatch.setattr("sys.argv", ["gpu", "--device", "cpu", "--small", "--n", "4"])
    assert gpu.main() == 0
    assert "(the paper: 8x)" in capsys.readouterr().out
