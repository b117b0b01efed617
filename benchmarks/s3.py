"""A real S3 server on 127.0.0.1, and a proxy that makes requests fail. The tests use both."""

import http.client
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler
from pathlib import Path

from benchmarks.loopback import LoopbackServer

BUCKET = "bucket"
ENVIRONMENT = {
    "AWS_ACCESS_KEY_ID": "stoker-tests",
    "AWS_SECRET_ACCESS_KEY": "made-up-secret",
    "AWS_DEFAULT_REGION": "us-east-1",
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_CONFIG_FILE": os.devnull,
    "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
    "AWS_ENDPOINT_URL": "http://127.0.0.1:1",  # Until a server is started, nothing answers.
    "NO_PROXY": ",".join(filter(None, ["127.0.0.1", os.environ.get("NO_PROXY")])),
}


def stay_on_loopback():
    """Make this process and its children forget any real account."""
    for name in [name for name in os.environ if name.startswith(("AWS_", "FSSPEC_"))]:
        del os.environ[name]
    os.environ.update(ENVIRONMENT)


def find_minio():
    return shutil.which(Path(sys.prefix, "minio/bin/minio")) or shutil.which("minio")


def client(endpoint):
    import s3fs

    return s3fs.S3FileSystem(
        endpoint_url=endpoint, skip_instance_cache=True, use_listings_cache=False
    )


@contextmanager
def server():
    """MinIO, or moto's server if there is none. Yields its address, and has one empty bucket."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    with tempfile.TemporaryDirectory() as folder, open(Path(folder, "log"), "w") as log:
        command = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(port)]
        if minio := find_minio():
            command = [minio, "server", f"{folder}/data", "--address", f"127.0.0.1:{port}"]
            command += ["--certs-dir", f"{folder}/certs"]
        settings = {
            "MINIO_ROOT_USER": ENVIRONMENT["AWS_ACCESS_KEY_ID"],
            "MINIO_ROOT_PASSWORD": ENVIRONMENT["AWS_SECRET_ACCESS_KEY"],
            "MINIO_UPDATE": "off",
            "MINIO_BROWSER": "off",
            "MINIO_CALLHOME_ENABLE": "off",
        }
        process = subprocess.Popen(command, env=os.environ | settings, stdout=log, stderr=log)
        try:
            endpoint, deadline = f"http://127.0.0.1:{port}", time.monotonic() + 120
            while True:
                assert process.poll() is None, Path(folder, "log").read_text()
                assert time.monotonic() < deadline, "the S3 server did not start"
                with suppress(OSError):
                    socket.create_connection(("127.0.0.1", port)).close()
                    client(endpoint).mkdir(BUCKET)
                    break
                time.sleep(0.1)
            yield endpoint
        finally:
            process.kill()
            process.wait()


class Proxy(LoopbackServer):
    """Calls `fault(method, path)` for each request, which may wait, and returns None or one of:

    "error": status 500, "refuse": status 403, "drop": the connection is closed. None of these
    reaches the server. "lose": it does, but its answer is lost. "tear": half of the answer comes.
    """

    def __init__(self, endpoint):
        super().__init__(_Forwarding)
        self.target = endpoint.removeprefix("http://")
        self.endpoint = f"http://127.0.0.1:{self.server_port}"
        self.fault = lambda method, path: None
        self.requests = []  # The method, the path, and the bytes sent.


class _Forwarding(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def forward(self):
        body = self.rfile.read(length := int(self.headers.get("Content-Length", 0)))
        self.server.requests.append((self.command, self.path, len(body)))
        fault = "drop" if len(body) < length else self.server.fault(self.command, self.path)
        status, code = (403, "AccessDenied") if fault == "refuse" else (500, "InternalError")
        content = f"<Error><Code>{code}</Code><Message>{code}</Message></Error>".encode()
        headers = [("Content-Length", len(content))]
        if fault in (None, "lose", "tear"):
            connection = http.client.HTTPConnection(self.server.target)
            try:
                sent = {key: value for key, value in self.headers.items() if key != "Expect"}
                connection.request(self.command, self.path, body, sent)
                answer = connection.getresponse()
                status, content = answer.status, answer.read()
            finally:
                connection.close()
            hop = ("transfer-encoding", "connection", "content-length")
            headers = [pair for pair in answer.getheaders() if pair[0].lower() not in hop]
            size = answer.getheader("Content-Length", 0) if self.command == "HEAD" else len(content)
            headers.append(("Content-Length", size))
        self.close_connection = fault in ("drop", "lose", "tear")
        if fault not in ("drop", "lose"):
            self.send_response_only(status)
            for key, value in headers:
                self.send_header(key, value)
            self.end_headers()
            if self.command != "HEAD":
                self.wfile.write(content[: len(content) // 2] if fault == "tear" else content)

    do_GET = do_PUT = do_POST = do_HEAD = do_DELETE = forward

    def log_message(self, *arguments):
        pass
