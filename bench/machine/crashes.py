"""Survives code that kills or spoils the process: a segfault, an abort, `os._exit`, a fault on the GPU.

The command runs in a child process, which writes down the step that it is in. If it dies there, it is started again,
resumes from the store, and this time that step raises an ordinary exception.
"""

import mmap
import os
import signal
import sys
import threading
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

from attacks.audit.faults import spoils_process as spoils_process
from bench.errors import one_line, say

# SIGKILL may be the system's doing, when memory is short, so that step gets another try.
MAX_KILLS = 3
# A fault on the GPU may be the hardware's, so that step gets another try too.
MAX_FAULTS = 2
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)

_current = mmap.mmap(-1, 1024)
_fault = mmap.mmap(-1, 400)
_fatal: dict[str, str] = {}
_supervised = threading.Event()
_interrupted = threading.Event()


class CrashError(RuntimeError):
    pass


class DeviceLostError(BaseException):
    """Nothing more can run on the GPU in this process, so no handler of a plugin's errors may catch it."""


@contextmanager
def step(name: str) -> Iterator[None]:
    """`name` must be the same when the command starts again."""
    name = name.encode("ascii", "replace").decode()[-len(_current) :]
    if name in _fatal:
        raise CrashError(f"it killed the process ({_fatal[name]})")
    outer = _current[:]
    _current[:] = name.encode().ljust(len(_current), b"\0")
    try:
        yield
    except RuntimeError as error:
        if not spoils_process(error):
            raise
        if not _supervised.is_set():
            raise DeviceLostError(one_line(error)) from error
        _fault[:] = one_line(error).encode("ascii", "replace")[: len(_fault)].ljust(len(_fault))
        os._exit(1)
    finally:
        _current[:] = outer


def supervise() -> None:
    """Returns only in the child. This process waits, and ends with the child's exit status."""
    if "torch" in sys.modules:
        return  # its threads wouldn't survive a fork
    lifeline, held_by_parent = os.pipe()
    interruptible = signal.getsignal(signal.SIGINT) != signal.SIG_IGN
    deaths: Counter[str] = Counter()
    while child := os.fork():
        status = _wait_for(child, interruptible)
        name = _current[:].rstrip(b"\0").decode()
        if not name or -status in STOP_SIGNALS:
            os._exit(status if status >= 0 else 128 - status)
        cause = signal.Signals(-status).name if status < 0 else f"exit status {status}"
        tries = MAX_KILLS if status == -signal.SIGKILL else 1
        if fault := _fault[:].strip(b"\0 ").decode():
            cause, tries, _fault[:] = fault, MAX_FAULTS, bytes(len(_fault))
        say(f"The process died ({cause}) at: {name}. Resuming.")
        deaths[name] += 1
        if deaths[name] >= tries:
            _fatal[name] = cause
        _current[:] = bytes(len(_current))
    os.close(held_by_parent)
    _supervised.set()
    threading.Thread(target=_end_with_parent, args=(lifeline,), daemon=True).start()
    if interruptible:
        _interrupt_once_per_key_press()


def stop_if_interrupted() -> None:
    """A KeyboardInterrupt is lost if it falls while an extension module imports another."""
    if _interrupted.is_set():
        raise KeyboardInterrupt


def _wait_for(child: int, interruptible: bool) -> int:
    if interruptible:
        signal.signal(signal.SIGINT, lambda *_: os.kill(child, signal.SIGINT))
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


def _end_with_parent(lifeline: int) -> None:
    os.read(lifeline, 1)
    os._exit(1)


def _interrupt_once_per_key_press() -> None:
    """Ctrl-C arrives twice: from the terminal, and passed on by the parent."""
    last = float("-inf")

    def interrupt(*_: object) -> None:
        nonlocal last
        if time.monotonic() - last > 1:
            last = time.monotonic()
            _interrupted.set()
            raise KeyboardInterrupt

    signal.signal(signal.SIGINT, interrupt)
