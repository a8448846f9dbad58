"""Processes that have imported our code and run none of it. They cost a fork, where a new interpreter costs seconds."""

import multiprocessing.forkserver
import os
from concurrent.futures import ProcessPoolExecutor
from unittest import mock

from tests.helpers import ROOT

CONTEXT = multiprocessing.get_context("forkserver")


def prepared(*modules):
    """The context, whose server imports `modules` too if it hasn't started yet."""
    CONTEXT.set_forkserver_preload(["tests.helpers", "bench.execution.loop", *modules])
    # The server doesn't get our sys.path, and one of robustbench's dependencies installs a `tests` of its own.
    with mock.patch.dict(os.environ, PYTHONPATH=str(ROOT)):
        multiprocessing.forkserver.ensure_running()
    return CONTEXT


def call(function, *arguments):
    with ProcessPoolExecutor(1, prepared()) as process:
        return process.submit(function, *arguments).result()
