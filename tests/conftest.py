import gc
import multiprocessing
import os
import socket
import uuid
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch

from benchmarks import s3, tracker_servers

pytest_plugins = ["requirements", "gpu_only"]

if find_spec("hypothesis"):  # A GPU machine may lack it.
    from hypothesis import settings

    settings.register_profile("seeded", derandomize=True, database=None, deadline=None)
    settings.load_profile("seeded")

# Tests run side by side, so each of them, and each process that it starts, keeps to one thread.
torch.set_num_threads(1)
os.environ["OMP_NUM_THREADS"] = "1"

s3.stay_on_loopback()
tracker_servers.stay_on_loopback()

# A lasting fault is still tried three times, but no test waits for it to pass.
os.environ["STOKER_RETRY_SECONDS"] = "0.1"

# Otherwise gloo listens wherever the host's name leads.
os.environ["GLOO_SOCKET_IFNAME"] = next(
    (name for _, name in socket.if_nameindex() if name == "lo0"), "lo"
)

# The tests start thousands of loader workers, and a spawned one takes seconds to import torch.
# The tests that are about spawning ask for it.
multiprocessing.set_start_method("fork", force=True)
# A forked child must not collect an earlier test's garbage. The destructor of a gloo group, which a
# dropped DDP model still holds, can wait for ever on threads that the child lacks.
os.register_at_fork(after_in_child=gc.freeze)

SLOW = set(Path(__file__).with_name("slow.txt").read_text().splitlines())
EXAMPLES_THAT_NEED_IPOPT = (
    "says[docs/solvers.md]",
    "says[docs/guides/solvers.md]",
    "optimum.minimize",
)


@pytest.fixture(scope="session")
def s3_server():
    with s3.server() as endpoint:
        yield endpoint


@pytest.fixture
def proxy(s3_server, monkeypatch):
    """All that a test and its processes ask of S3 goes through it."""
    with s3.Proxy(s3_server) as proxy:
        monkeypatch.setenv("AWS_ENDPOINT_URL", proxy.endpoint)
        yield proxy


@pytest.fixture
def url(proxy):
    """Of a run in the bucket that nothing has used."""
    return f"s3://{s3.BUCKET}/{uuid.uuid4().hex}/run"


@pytest.fixture
def bucket(s3_server):
    """A client that goes past the proxy."""
    return s3.client(s3_server)


def pytest_collection_modifyitems(items):
    for item in items:
        names = {item.name.partition("[")[0], *getattr(item, "fixturenames", ())}
        if names & SLOW:
            item.add_marker(pytest.mark.slow)
        if item.nodeid.endswith(EXAMPLES_THAT_NEED_IPOPT):
            item.add_marker(pytest.mark.ipopt)


def pytest_collection_finish():
    # Otherwise each collection of garbage, and each search for a script's unnamed objects, goes
    # through all that the test files have imported.
    gc.collect()
    gc.freeze()
