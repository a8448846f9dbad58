"""Survives code that kills or spoils its process: a segfault, an abort, `os._exit`, a fault on the GPU.

Users' code runs in a `SupervisedProcess`, which notes the step that it is in. If it dies there, it is started again
and resumes from the store. This time that step raises an ordinary exception, so only its own rows fail. A command and
each of its workers are such processes.
"""

import contextlib
import ctypes
import multiprocessing
import os
import signal
import sys
import threading
import time
import traceback
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from typing import Any, NoReturn

from attacks.faults import is_fatal_cuda_error, one_line
from bench.errors import say
from bench.package import ROOT

_SPAWN = multiprocessing.get_context("spawn")


class CrashError(RuntimeError):
    """Raised by a step that has killed its process, in place of running it again."""


class DeviceLostError(BaseException):
    """Nothing more can run on the GPU in this process, so no handler of a plugin's errors may catch this."""


class _SharedText:
    """A short text in shared memory, which the parent can read after the child has died."""

    def __init__(self, size: int = 1024) -> None:
        self._buffer = _SPAWN.RawArray(ctypes.c_char, size)

    def get(self) -> str:
        return bytes(self._buffer).partition(b"\0")[0].decode()

    def set(self, text: str) -> None:
        """Keeps the end of a text that is too long, in ASCII."""
        encoded = text.encode("ascii", "replace")[1 - len(self._buffer) :]
        ctypes.memmove(self._buffer, encoded + b"\0", len(encoded) + 1)


@dataclass
class _Journal:
    """What a supervised process and its parent both know."""

    step: _SharedText = field(default_factory=_SharedText)
    gpu_fault: _SharedText = field(default_factory=_SharedText)
    fatal_steps: dict[str, str] = field(default_factory=dict)
    """By each step that must not run again, how it killed the process."""


_journal: _Journal | None = None
"""None in a process that nobody supervises, such as a notebook's."""
_interrupted = threading.Event()


@contextlib.contextmanager
def step(name: str) -> Iterator[None]:
    """Marks a piece of work that may crash. `name` must be the same when the process is started again.

    Raises:
        CrashError: The step has killed an earlier process.
        DeviceLostError: The step spoiled the GPU, and nobody can start this process again.
    """
    outer_step = _journal.step.get() if _journal else ""
    try:
        if _journal:
            _journal.step.set(name)
            if cause := _journal.fatal_steps.get(_journal.step.get()):
                raise CrashError(f"it killed the process ({cause})")
        yield
    except RuntimeError as error:
        if not is_fatal_cuda_error(error):
            raise
        if _journal is None:
            raise DeviceLostError(one_line(error)) from error
        _journal.gpu_fault.set(one_line(error))
        os._exit(1)
    finally:
        if _journal:
            _journal.step.set(outer_step)


def stop_if_interrupted() -> None:
    """Raises again a KeyboardInterrupt that was lost, as happens while an extension module imports another."""
    if _interrupted.is_set():
        raise KeyboardInterrupt


class SupervisedProcess:
    """A child process that runs one call at a time, and runs it again in a new process if it dies.

    Args:
        foreground: Whether the child is the command itself, which gets standard input and Ctrl-C.
        max_kills: How often a step may be killed from outside before it fails. The system does that when memory is
            short, which may pass.
        max_gpu_faults: How often a step may spoil the GPU before it fails. The hardware may be at fault.
    """

    def __init__(self, foreground: bool = False, max_kills: int = 3, max_gpu_faults: int = 2) -> None:
        self._foreground = foreground
        self._max_kills = max_kills
        self._max_gpu_faults = max_gpu_faults
        self._journal = _Journal()
        self._deaths = Counter[str]()
        self._process: BaseProcess | None = None

    def submit(self, call: Callable[[], object], name: str = "") -> None:
        """Starts a picklable `call` in the child. `name` is the step that a death outside any other counts against."""
        self._call = call
        self._name = name
        self._error: BaseException | None = None
        self._deaths.clear()
        self._send()

    def has_ended(self) -> bool:
        """Whether the call has returned or failed. If the child has died, this starts the call again."""
        assert self._process is not None
        if self._connection.poll():
            with contextlib.suppress(EOFError, ConnectionError):
                self._error = self._connection.recv()
                return True
        elif self._process.is_alive():
            return False
        self._process.join()
        self._error = self._record_death(self._process.exitcode or 0)
        if self._error is None:
            self._send()
        return self._error is not None

    def raise_error(self) -> None:
        """Raises whatever the call that has ended raised, if anything."""
        if self._error:
            raise self._error

    def interrupt(self) -> None:
        """Passes Ctrl-C on to the child."""
        if self._process and self._process.pid and self._process.is_alive():
            os.kill(self._process.pid, signal.SIGINT)

    def kill(self) -> None:
        """Ends the child at once, and waits until it has let go of its device."""
        if self._process:
            self._process.kill()
            self._process.join()

    def _send(self) -> None:
        """Hands the call to the child, which is started first if there is none."""
        self._journal.step.set(self._name)
        self._journal.gpu_fault.set("")
        if self._process is None or not self._process.is_alive():
            self._start()
        with contextlib.suppress(ConnectionError):  # `has_ended` will find the child dead
            self._connection.send(self._call)

    def _start(self) -> None:
        self._connection, childs_end = _SPAWN.Pipe()
        arguments = childs_end, self._journal, self._foreground, list(sys.path)
        name = "MainProcess" if self._foreground else "Worker"
        self._process = _SPAWN.Process(target=_serve, args=arguments, name=name)
        # The child must import this very copy of the package, even from a checkout beside another that is installed.
        sys.path.insert(0, str(ROOT))
        try:
            self._process.start()
        finally:
            del sys.path[0]
            childs_end.close()

    def _record_death(self, exit_code: int) -> BaseException | None:
        """Counts a death against the step that the child was in. Returns the call's error if it can't run again."""
        step_name = self._journal.step.get()
        signal_name = signal.Signals(-exit_code).name if exit_code < 0 else ""
        was_stopped = signal_name in ("SIGINT", "SIGTERM", "SIGHUP")
        if not step_name or (was_stopped and self._foreground):
            return SystemExit(128 - exit_code if signal_name else exit_code)
        if cause := self._journal.gpu_fault.get():
            allowed = self._max_gpu_faults
        else:
            cause = signal_name or f"exit status {exit_code}"
            allowed = self._max_kills if was_stopped or signal_name == "SIGKILL" else 1
        say(f"The process died ({cause}) at: {step_name}. Resuming.")
        self._deaths[step_name] += 1
        if self._deaths[step_name] < allowed:
            return None
        if step_name == self._name:
            return CrashError(f"it killed the process ({cause})")
        self._journal.fatal_steps[step_name] = cause
        return None


def wait_for_any(processes: Sequence[SupervisedProcess], seconds: float = 0.5) -> list[SupervisedProcess]:
    """Waits until a call ends in one of these busy processes, or for `seconds`. Returns those whose call has ended."""
    wait([process._connection for process in processes], seconds)
    return [process for process in processes if process.has_ended()]


def run_supervised(command: Callable[[], NoReturn]) -> None:
    """Runs a picklable `command` in a supervised process, and exits with the status that the command exits with."""
    process = SupervisedProcess(foreground=True)
    process.submit(command)
    if signal.getsignal(signal.SIGINT) != signal.SIG_IGN:
        signal.signal(signal.SIGINT, lambda *_: process.interrupt())
    while not wait_for_any([process]):
        pass
    process.raise_error()


def _serve(connection: Connection, journal: _Journal, foreground: bool, import_path: list[str]) -> None:
    """A supervised process's whole life: runs each call that arrives, and answers with its error or with None."""
    global _journal
    _journal = journal
    sys.path[:] = import_path
    # Users' code starts processes as it would in a script, and not in the way that this one was started.
    multiprocessing.set_start_method(None, force=True)
    threading.Thread(target=_end_with_parent, daemon=True).start()
    if foreground:
        sys.stdin = sys.__stdin__ and open(0, closefd=False)  # noqa: SIM115
        _interrupt_once_per_key_press()
        connection.recv()()
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    with contextlib.suppress(EOFError):
        while True:
            connection.send(_error_of(connection.recv()))


def _error_of(call: Callable[[], object]) -> Exception | None:
    """Runs `call`, and returns what it raised, with the traceback as a note, since pickling drops that."""
    try:
        call()
    except Exception as error:
        error.add_note(traceback.format_exc())
        return error
    return None


def _end_with_parent() -> None:
    """Ends this process as soon as its parent has ended, even if the parent was killed."""
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)


def _interrupt_once_per_key_press(seconds_apart: float = 1) -> None:
    """Ignores the second of the two SIGINTs that Ctrl-C brings: one from the terminal, one passed on by the parent."""
    last_time = float("-inf")

    def interrupt(*_: Any) -> None:
        nonlocal last_time
        if time.monotonic() - last_time > seconds_apart:
            last_time = time.monotonic()
            _interrupted.set()
            raise KeyboardInterrupt

    if signal.getsignal(signal.SIGINT) != signal.SIG_IGN:
        signal.signal(signal.SIGINT, interrupt)
