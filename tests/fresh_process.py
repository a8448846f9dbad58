"""Processes that have imported our code and run none of it. They cost a fork, where a new interpreter costs seconds."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor

CONTEXT = multiprocessing.get_context("forkserver")


def prepared(*modules):
    """The context, whose server imports `modules` too if it hasn't started yet."""
    CONTEXT.set_forkserver_preload(["tests.helpers", "bench.running.coordinator", *modules])
    return CONTEXT


def call(function, *arguments):
    with ProcessPoolExecutor(1, prepared()) as process:
        return process.submit(function, *arguments).result()
