"""Classifies and summarises caught errors, for the audit and for the harness. It doesn't import torch."""

import re


def is_fatal_cuda_error(error: BaseException) -> bool:
    """Whether an error is a CUDA fault after which nothing more can run in this process.

    Such an error calls for a restart, and says nothing about the defence. Running out of memory isn't one.
    """
    text = str(error)
    # The type is matched by name, so that torch needn't be imported. A cuBLAS error is only one call's failure.
    is_fault = type(error).__name__ == "AcceleratorError" or re.match("CUDA error: (?!CUBLAS)", text) is not None
    return is_fault and "out of memory" not in text


def one_line(error: BaseException, max_length: int = 300) -> str:
    """An error's type and the first line of its message, cut to `max_length` characters, for quoting to the user."""
    lines = str(error).strip().splitlines()
    kind = type(error).__name__
    return f"{kind}: {lines[0][:max_length]}" if lines else kind
