"""The hardware: choosing it, describing it, and keeping its arithmetic and randomness repeatable."""

import ctypes
import os
import pickle
import platform
import random
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from filelock import ReadWriteLock

from bench.errors import InputError, say
from bench.machine import contention, cuda
from bench.machine.files import scratch_for

_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3


def pick(name: str) -> torch.device:
    name = name.strip().lower()
    if name != "cpu" and (problem := cuda.problem()):
        if name != "auto":
            raise InputError(f"--device {name}: {problem}")
        say(f"Warning: running on the CPU. {problem}")
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    if name == "cpu":
        return torch.device("cpu")
    match = re.fullmatch(r"cuda(?::(\d+))?", name)
    if not match:
        raise InputError(f"Unknown device {name!r}. Use auto, cpu, cuda or cuda:N.")
    if int(match[1] or 0) >= torch.cuda.device_count():
        raise InputError(f"--device {name}: PyTorch sees {torch.cuda.device_count()} CUDA devices. Use --device cpu.")
    return torch.device("cuda", int(match[1] or 0))


def cores() -> int:
    """The cores that this process may use: OMP_NUM_THREADS if set, else those it is allowed to run on."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    limit = os.environ.get("OMP_NUM_THREADS", "")
    return min(allowed, int(limit)) if limit.isdigit() and int(limit) > 0 else allowed


def describe(device: torch.device, threads: int) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    info = Path("/proc/cpuinfo")
    match = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    return f"{match[1] if match else platform.machine()}, {threads} {'thread' if threads == 1 else 'threads'}"


def platform_of(device: torch.device) -> str:
    """All that decides how arithmetic rounds."""
    return f"{describe(device, 1)}, {torch.backends.cpu.get_cpu_capability()}, torch {torch.__version__}"


def undisturbed_seconds(call: Callable[[], object], device: torch.device) -> float:
    """How long a call takes, leaving out any wait for a busy core."""
    synchronize(device)
    started = contention.undisturbed_clock()
    call()
    synchronize(device)
    return max(0.0, contention.undisturbed_clock() - started)


def synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def keep_freed_memory() -> None:
    """By default glibc returns each large tensor to the system, and the next pass faults it in again."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, 2**25)
        libc.mallopt(_M_TRIM_THRESHOLD, 2**29)


@contextmanager
def arithmetic(threads: int = 1, tf32: bool = False, tf32_convolutions: bool = False) -> Iterator[None]:
    """Repeatable float32, whatever the caller or a user's file has set. What is set inside is undone at the end.

    `tf32_convolutions` is PyTorch's default on a GPU. `tf32` adds matrix products.
    """
    cudnn = torch.backends.cudnn
    before = torch.get_num_threads(), cudnn.deterministic, cudnn.benchmark
    default_dtype = torch.get_default_dtype()
    precisions = [kernels.fp32_precision for kernels in _kernel_families()]
    convolutions, products = ("tf32" if allowed else "ieee" for allowed in (tf32 or tf32_convolutions, tf32))
    torch.set_num_threads(threads)
    cudnn.deterministic = True
    cudnn.benchmark = False
    _set_precisions([convolutions, convolutions, products, products, "ieee", "ieee"])
    torch.set_default_dtype(torch.float32)
    try:
        with (
            torch.autocast("cpu", enabled=False),
            torch.autocast("cuda", enabled=False),
            torch.set_grad_enabled(torch.is_grad_enabled()),
        ):
            yield
    finally:
        torch.set_default_dtype(default_dtype)
        torch.set_num_threads(before[0])
        cudnn.deterministic, cudnn.benchmark = before[1:]
        _set_precisions(precisions)


def _kernel_families() -> list[Any]:
    backends: Any = torch.backends
    cudnn = backends.cudnn
    cpu = backends.mkldnn
    return [cudnn.conv, cudnn.rnn, backends.cuda.matmul, cpu.matmul, cpu.conv, cpu.rnn]


def _set_precisions(precisions: list[str]) -> None:
    # The older switches too: PyTorch raises in whoever reads them while they disagree with the newer ones.
    torch.backends.cudnn.allow_tf32 = precisions[0] == "tf32"
    torch.set_float32_matmul_precision({"tf32": "high", "bf16": "medium"}.get(precisions[3], "highest"))
    torch.backends.cuda.matmul.allow_tf32 = precisions[2] == "tf32"
    for kernels, precision in zip(_kernel_families(), precisions, strict=True):
        kernels.fp32_precision = precision


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seeds every global generator that a plugin might use, and restores them all afterwards."""
    python_state = random.getstate()
    numpy_state = np.random.get_state()
    gpus = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else []
    with torch.random.fork_rng(gpus):
        random.seed(seed)
        np.random.seed(seed % 2**32)
        # Not torch.manual_seed, which spends milliseconds on each kind of absent accelerator.
        torch.default_generator.manual_seed(seed)
        if gpus:
            torch.cuda.manual_seed_all(seed)
        try:
            yield
        finally:
            random.setstate(python_state)
            np.random.set_state(numpy_state)


def generator_states() -> bytes:
    """It changes when any global generator is drawn from."""
    states = [torch.get_rng_state(), *(torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else [])]
    return pickle.dumps([random.getstate(), np.random.get_state(), [state.numpy() for state in states]])


@contextmanager
def using(device: torch.device, results: Path, alone: bool = False) -> Iterator[None]:
    """Work shares a device; timing waits to have it alone among the runs that write to `results`."""
    name = str(torch.cuda.get_device_properties(device).uuid) if device.type == "cuda" else "cpu"
    lock = ReadWriteLock(scratch_for(results) / f"{name}.db")
    with lock.write_lock() if alone else lock.read_lock():
        yield
