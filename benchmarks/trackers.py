"""What a tracker that answers after 2 s, or not at all, costs a run."""

import contextlib
import io
import multiprocessing
import os
import socket
import tempfile
import time
import tracemalloc
import warnings
from pathlib import Path
from unittest import mock

import numpy as np
import psutil

from benchmarks import s3, tracker_servers
from benchmarks.tracker_servers import MLflowServer, WandBServer
from stoker import Engine, Events, sinks
from stoker.extensions import LogReport
from stoker.media import Image

ITERATIONS, PICTURES = 10_000, 300


def mlflow(uri):
    return sinks.MLflow(tracking_uri=uri)


def wandb(uri):
    os.environ.update(WandBServer.environment(uri))
    return sinks.WandB("benchmark")


def timed_run(to):
    """Of a step that spins for 1 ms, with a row each time. The times include the sink's start.

    Returns the CPU and elapsed seconds up to the last iteration, the bytes of the client's
    processes at that point, and the seconds from there until `run` returns.
    """
    noise, marks = np.random.default_rng(0).random((ITERATIONS, 3)).tolist(), []

    def step(values):
        until = time.thread_time() + 0.001
        while time.thread_time() < until:
            pass
        return {"loss": values[0], "accuracy": values[1], "lr": values[2]}

    engine, others = Engine(step), set(psutil.Process().children(recursive=True))
    engine.extend(LogReport(trigger=(1, "iteration"), log_name=None, to=to))

    @engine.on(Events.EPOCH_COMPLETED)
    def mark():
        marks.extend([time.process_time() - cpu, time.perf_counter() - began])
        clients = set(psutil.Process().children(recursive=True)) - others
        marks.append(sum(process.memory_info().rss for process in clients))

    cpu, began = time.process_time(), time.perf_counter()
    engine.run(noise)
    return *marks, time.perf_counter() - began - marks[1]


def peak_bytes(to):
    """With a picture of 1 MiB in each row. Through NumPy, whose memory tracemalloc sees."""
    engine = Engine(lambda batch: {"sample": Image(np.zeros((1024, 1024), np.uint8))})
    engine.extend(LogReport(trigger=(1, "iteration"), log_name=None, to=to))
    tracemalloc.start()
    try:
        with mock.patch.dict(os.environ, STOKER_TRACKER_SECONDS="0"):
            engine.run(range(PICTURES))
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@contextlib.contextmanager
def apart(server):
    """In a process of its own, whose CPU time is not the run's."""
    process = multiprocessing.get_context("fork").Process(target=server.serve_forever)
    process.start()
    try:
        yield
    finally:
        process.kill()
        process.join()
        server.server_close()


@contextlib.contextmanager
def slow(uri, serving):
    proxy = s3.Proxy(uri)
    proxy.fault = lambda method, path: time.sleep(2)
    with serving, apart(proxy):
        yield proxy.endpoint


@contextlib.contextmanager
def silent():
    """The kernel accepts connections, and nothing reads from them."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        yield f"http://127.0.0.1:{listener.getsockname()[1]}"


def run(rounds):
    """One round, since most of it is waiting. The runs without a sink show the noise."""
    print(f"\nA tracker, with a row for each of {ITERATIONS:,} steps of 1 ms")
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.dict(os.environ),
        warnings.catch_warnings(action="ignore"),
        contextlib.redirect_stderr(io.StringIO()),
    ):
        s3.stay_on_loopback()
        tracker_servers.stay_on_loopback()
        os.environ.update(WANDB_DIR=folder, WANDB_SILENT="true")
        real, stand_in = MLflowServer(Path(folder)), WandBServer()
        cases = {
            "MLflow answers after 2 s": (mlflow, slow(real.uri, real)),
            "MLflow does not answer": (mlflow, silent()),
            "W&B answers after 2 s": (wandb, slow(stand_in.uri, apart(stand_in))),
            "W&B does not answer": (wandb, silent()),
        }
        before, results = timed_run([]), {}
        for name, (sink, server) in cases.items():
            with server as uri:
                results[name] = timed_run(sink(uri))
        after = timed_run([])
        plain = np.mean([before, after], axis=0)
        for name, (cpu, elapsed, size, wait) in (results | {"no sink": after}).items():
            print(
                f"  {name:25}{cpu / plain[0] - 1:+6.1%} CPU time,{elapsed / plain[1] - 1:+7.1%} "
                f"elapsed; {wait:4.1f} s at the end; {size / 2**20:3.0f} MiB for the client"
            )
        with silent() as uri:
            peaks = [peak_bytes(sink(uri)) / 2**20 for sink in (mlflow, wandb)]
        print(f"  {PICTURES} MiB of pictures that neither takes: at most {max(peaks):.0f} MiB held")
