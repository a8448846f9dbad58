import pytest

from attacks.faults import is_fatal_cuda_error
from bench.machine import crashes


@pytest.mark.parametrize(
    ("error", "spoils"),
    [
        (RuntimeError("CUDA error: device-side assert triggered"), True),
        (type("AcceleratorError", (RuntimeError,), {})("unspecified launch failure"), True),
        (RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED"), False),
        (RuntimeError("CUDA error: out of memory"), False),
        (ValueError("underflow"), False),
    ],
)
def test_the_audit_lets_through_the_errors_that_the_harness_restarts_for(error, spoils):
    assert is_fatal_cuda_error(error) == spoils
    assert crashes.is_fatal_cuda_error(error) == spoils
