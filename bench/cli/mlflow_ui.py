"""Serves the MLflow UI for a results folder, on this machine alone."""

import os
import re
import signal
import socket
import subprocess
import sys
import tempfile
import time
from http.client import HTTPConnection, HTTPException
from typing import IO

from bench.errors import InputError, say
from bench.export.mlflow.charts import VIEW
from bench.export.mlflow.tracker import Tracker

HOST = "127.0.0.1"
"""The address that the UI listens on, which no other machine can reach."""


def serve(tracker: Tracker, port: int | None, poll_seconds: float = 0.3, log_tail: int = 2000) -> int:
    """Runs MLflow's UI until Ctrl-C or SIGTERM, and prints the link to the charts. Returns the exit status.

    Args:
        tracker: Holds the address of the MLflow to show. A remote server has a UI already, so only its link is printed.
        port: The port to listen on. With None, the usual one or else any that is free.
        poll_seconds: How long to wait between asking whether the server is up.
        log_tail: How many characters of the server's log to show if it stops by itself.
    """
    if tracker.uri.startswith(("http://", "https://")):
        _print_links(tracker.uri, tracker.experiment_id)
        return 0
    port = _free_port(port)
    say("Starting MLflow. Ctrl-C stops it.")
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # as Ctrl-C, so that the server is stopped too
    with tempfile.TemporaryFile("w+") as log:
        server = _start_server(tracker, port, log)
        try:
            while server.poll() is None and not is_up(port):
                time.sleep(poll_seconds)
            if server.poll() is None:
                _print_links(f"http://{HOST}:{port}", tracker.experiment_id)
            server.wait()  # returns only if the server stops by itself, which is a failure
            log.seek(0)
            say(f"MLflow stopped:\n{log.read()[-log_tail:]}")
            return 1
        except KeyboardInterrupt:
            return 0
        finally:
            server.terminate()
            server.wait()


def _start_server(tracker: Tracker, port: int, log: IO[str]) -> "subprocess.Popen[bytes]":
    """Starts `mlflow server` to show the database of `tracker` in a browser, as a child process writing to `log`."""
    # With one worker and no job runner it takes a sixth of the memory, and starts in half the time.
    command = [sys.executable, "-P", "-m", "mlflow", "server", "--host", HOST, "--port", str(port), "--workers", "1"]
    environment = os.environ | {
        "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
        "PYTHONSAFEPATH": "1",  # like -P: nothing is imported from the folder that it runs in
        "MLFLOW_BACKEND_STORE_URI": tracker.uri,  # as an argument, its password would show in `ps`
    }
    return subprocess.Popen(command, env=environment, cwd=tracker.folder, stdout=log, stderr=log)


def charts_link(server: str, experiment_id: str) -> str:
    """The link to an experiment's comparison charts on the MLflow `server`, without any user name or password.

    A link is needed because the UI's front page is an empty one about language models.
    """
    without_login = re.sub(r"//[^/]*@", "//", server).rstrip("/")
    # VIEW names the layout of charts that we saved in the experiment.
    query = f"workflowType=machine_learning&compareRunsMode=CHART&viewStateShareKey={VIEW}"
    return f"{without_login}/#/experiments/{experiment_id}/runs?{query}"


def _print_links(server: str, experiment_id: str) -> None:
    """Prints the link to an experiment's charts in MLflow, and one to its table, as the charts list only run names."""
    link = charts_link(server, experiment_id)
    print(link, flush=True)
    say(f"As a table, with each run's eps and verdict: {link.replace('=CHART', '=TABLE')}")


def is_up(port: int, timeout_seconds: float = 2) -> bool:
    """Whether the MLflow server on this machine's `port` answers its health check yet, so that links will work."""
    connection = HTTPConnection(HOST, port, timeout=timeout_seconds)
    try:
        connection.request("GET", "/health")
        return connection.getresponse().status == 200
    except (OSError, HTTPException):
        return False
    finally:
        connection.close()


def _free_port(wanted: int | None, usual: int = 5000) -> int:
    """A port for the UI to listen on: the `wanted` one, or else InputError. With None, the `usual` one or any other."""
    any_free_port = 0
    candidates = [usual, any_free_port] if wanted is None else [wanted]
    for candidate in candidates:
        try:
            with socket.create_server((HOST, candidate)) as trial:
                _, port = trial.getsockname()
                return int(port)
        except OSError:
            continue
    raise InputError(f"Port {wanted} is in use or not allowed. Choose another --port.")
