"""What a caught error was, for the audit and for the harness. No torch."""

import re


def spoils_process(error: BaseException) -> bool:
    """After such a CUDA error nothing more runs in this process, so it says nothing about the defence."""
    text = str(error)
    is_fault = type(error).__name__ == "AcceleratorError" or re.match("CUDA error: (?!CUBLAS)", text)
    return bool(is_fault) and "out of memory" not in text


def one_line(error: BaseException) -> str:
    lines = str(error).strip().splitlines()
    return f"{type(error).__name__}: {lines[0][:300]}" if lines else type(error).__name__
