"""Servers for the trackers on 127.0.0.1, and settings that keep their clients at home."""

import gzip
import json
import os
import signal
import socket
import subprocess
import sys
import time
import urllib.request
from contextlib import suppress
from http.server import BaseHTTPRequestHandler

from benchmarks.loopback import LoopbackServer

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


class WandBServer(LoopbackServer):
    """Answers what W&B's client asks to start, resume and stream a run. W&B's own is not public.

    `runs` has each run's `name`, its `history` by line number, its `summary` and its `exitcode`.
    """

    def __init__(self):
        super().__init__(_WandBRequest)
        self.uri, self.runs = f"http://127.0.0.1:{self.server_port}", {}

    @staticmethod
    def environment(uri):
        return {"WANDB_MODE": "online", "WANDB_BASE_URL": uri, "WANDB_API_KEY": "0" * 40}

    def graphql(self, query, variables):
        project = {"id": "1", "name": "tests", "entity": {"id": "1", "name": "lab"}}
        run_id = variables.get("name")
        if "RunResumeStatus" in query:
            return {"model": project | {"bucket": self.runs.get(run_id) and self._bucket(run_id)}}
        if "UpsertBucket" in query:
            run_id = run_id or variables["id"]
            empty = {"name": variables.get("displayName"), "history": {}, "summary": "{}"}
            self.runs.setdefault(run_id, empty)
            return {"upsertBucket": {"bucket": self._bucket(run_id) | {"project": project}}}
        if "CreateRunFiles" in query:
            files = [{"name": name, "uploadUrl": f"{self.uri}/file"} for name in variables["files"]]
            return {"createRunFiles": {"runID": "1", "uploadHeaders": [], "files": files}}
        return {"viewer": {"id": "1", "entity": "lab", "username": "lab"}}

    def stream(self, run_id, request):
        run, files = self.runs[run_id], request.get("files", {})
        if lines := files.get("wandb-history.jsonl"):
            run["history"] = run["history"] | dict(enumerate(lines["content"], lines["offset"]))
        if lines := files.get("wandb-summary.json"):
            run["summary"] = lines["content"][-1]
        run["exitcode"] = request.get("exitcode")
        return {}

    def _bucket(self, run_id):
        run = self.runs[run_id]
        return {
            "id": run_id,
            "name": run_id,
            "displayName": run["name"],
            "summaryMetrics": run["summary"],
            "historyLineCount": len(run["history"]),
            "historyTail": json.dumps(list(run["history"].values())[-1:]),
            "logLineCount": 0,
            "eventsLineCount": 0,
            "eventsTail": "[]",
            "config": "{}",
            "wandbConfig": '{"t": 1}',
        }


class _WandBRequest(BaseHTTPRequestHandler):
    def answer(self):
        body, result = self.rfile.read(int(self.headers.get("Content-Length", 0))), {}
        if self.headers.get("Content-Encoding") == "gzip":
            body = gzip.decompress(body)
        if self.path == "/graphql":
            request = json.loads(body)
            result = {"data": self.server.graphql(request["query"], request.get("variables") or {})}
        elif self.path.endswith("/file_stream"):
            result = self.server.stream(self.path.split("/")[-2], json.loads(body))
        self.send_response_only(200)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(result).encode())

    do_POST = do_PUT = answer
