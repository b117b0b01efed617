"""A real MLflow server on 127.0.0.1, and settings that keep both trackers' clients at home."""

import os
import signal
import socket
import subprocess
import sys
import time
import urllib.request
from contextlib import suppress

ENVIRONMENT = {
    "DO_NOT_TRACK": "1",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_DISABLE_AGENT_HINT": "true",
    "MLFLOW_MODEL_CATALOG_URI": "",
    "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
    "WANDB_MODE": "offline",
    "WANDB_ERROR_REPORTING": "false",
    "WANDB_DISABLE_GIT": "true",
    "WANDB_DISABLE_CODE": "true",
    "WANDB_X_DISABLE_META": "true",
    "WANDB_X_DISABLE_STATS": "true",
    "WANDB_X_DISABLE_MACHINE_INFO": "true",
    "WANDB_X_DISABLE_VIEWER": "true",
    "WANDB_X_SAVE_REQUIREMENTS": "false",
    # With the above neither is asked. The default of the second is a cloud's metadata address.
    "WANDB_BASE_URL": "http://127.0.0.1:1",
    "WANDB_X_STATS_COREWEAVE_METADATA_BASE_URL": "http://127.0.0.1:1",
}


def stay_on_loopback():
    """Make this process and its children forget any real account, and send no telemetry."""
    for name in [name for name in os.environ if name.startswith(("MLFLOW_", "WANDB_"))]:
        del os.environ[name]
    os.environ.update(ENVIRONMENT)


class MLflowServer:
    """`mlflow server` on SQLite. It keeps its port and its runs when it is started again."""

    def __init__(self, folder):
        self.folder, self.process = folder, None
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            self.port = probe.getsockname()[1]
        self.uri = f"http://127.0.0.1:{self.port}"

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *error):
        self.kill()

    def start(self):
        command = [sys.executable, "-m", "mlflow", "server", "--workers", "1"]
        command += ["--host", "127.0.0.1", "--port", str(self.port)]
        command += ["--backend-store-uri", f"sqlite:///{self.folder}/mlflow.db"]
        with open(self.folder / "output", "w") as output:
            self.process = subprocess.Popen(
                command,
                cwd=self.folder,
                env=os.environ | ENVIRONMENT,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
        direct, deadline = urllib.request.build_opener(urllib.request.ProxyHandler({})), 180
        for _ in range(10 * deadline):
            with suppress(OSError), direct.open(f"{self.uri}/health", timeout=5):
                return
            if self.process.poll() is not None:
                break
            time.sleep(0.1)
        self.kill()
        raise RuntimeError(f"mlflow server did not start:\n{(self.folder / 'output').read_text()}")

    def signal(self, number):
        os.killpg(self.process.pid, number)

    def kill(self):
        if self.process is not None:
            with suppress(ProcessLookupError):
                self.signal(signal.SIGKILL)
            self.process.wait()
            self.process = None
