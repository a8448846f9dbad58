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

from bench.errors import InputError, say
from bench.export.mlflow.charts import VIEW
from bench.export.mlflow.tracker import Tracker

HOST = "127.0.0.1"
DEFAULT_PORT = 5000


def charts_link(server: str, experiment_id: str) -> str:
    """The UI's front page is an empty one about language models."""
    query = f"workflowType=machine_learning&compareRunsMode=CHART&viewStateShareKey={VIEW}"
    return f"{re.sub(r'//[^/]*@', '//', server).rstrip('/')}/#/experiments/{experiment_id}/runs?{query}"


def _show_links(server: str, experiment_id: str) -> None:
    """Beside its charts, MLflow lists only the runs' names."""
    print(link := charts_link(server, experiment_id), flush=True)
    say(f"As a table, with each run's eps and verdict: {link.replace('=CHART', '=TABLE')}")


def serve(tracker: Tracker, port: int | None) -> int:
    if tracker.uri.startswith(("http://", "https://")):
        _show_links(tracker.uri, tracker.experiment_id)
        return 0
    port = _free_port(port)
    command = [sys.executable, "-P", "-m", "mlflow", "server"]
    # One worker and no job runner: a sixth of the memory, and half the wait.
    command += ["--host", HOST, "--port", str(port), "--workers", "1"]
    environment = os.environ | {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false", "PYTHONSAFEPATH": "1"}
    environment["MLFLOW_BACKEND_STORE_URI"] = tracker.uri  # as an argument, its password would show in `ps`
    say("Starting MLflow. Ctrl-C stops it.")
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with tempfile.TemporaryFile("w+") as log:
        server = subprocess.Popen(command, env=environment, cwd=tracker.folder, stdout=log, stderr=log)
        try:
            while server.poll() is None and not is_up(port):
                time.sleep(0.3)
            if server.poll() is None:
                _show_links(f"http://{HOST}:{port}", tracker.experiment_id)
            server.wait()
            log.seek(0)
            say(f"MLflow stopped:\n{log.read()[-2000:]}")
            return 1
        except KeyboardInterrupt:
            return 0
        finally:
            server.terminate()
            server.wait()


def is_up(port: int) -> bool:
    connection = HTTPConnection(HOST, port, timeout=2)
    try:
        connection.request("GET", "/health")
        return connection.getresponse().status == 200
    except (OSError, HTTPException):
        return False
    finally:
        connection.close()


def _free_port(wanted: int | None) -> int:
    for port in (DEFAULT_PORT, 0) if wanted is None else (wanted,):
        try:
            with socket.create_server((HOST, port)) as probe:
                return int(probe.getsockname()[1])
        except OSError:
            continue
    raise InputError(f"Port {wanted} is in use or not allowed. Choose another --port.")
