import contextlib
import os
import signal
import subprocess
import sys

from bench.cli import mlflow_ui as ui
from tests.helpers import wait_for


@contextlib.contextmanager
def mlflow_server(port):
    command = [sys.executable, "-m", "mlflow", "server", "--backend-store-uri", "sqlite:///server.db", "--workers", "1"]
    environment = os.environ | {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
    server = subprocess.Popen([*command, "--port", str(port)], env=environment, start_new_session=True)
    try:
        wait_for(lambda: ui.is_up(port), pause=0.3)
        yield
    finally:
        os.killpg(server.pid, signal.SIGKILL)
        server.wait()
