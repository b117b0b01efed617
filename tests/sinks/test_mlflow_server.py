"""The MLflow sink, against a real server that is killed, started again and frozen."""

import json
import random
import signal
import time
import tracemalloc
import urllib.request
import warnings
from itertools import takewhile

import numpy as np
import pytest
import torch
from jobs import noise, seed_all
from parts import column
from scripts import warnings_of
from tracker_parts import client_processes, eventually

from benchmarks.tracker_servers import MLflowServer
from stoker import Engine, Events, sinks
from stoker.extensions import Checkpoint, LogReport
from stoker.media import Image, Text


@pytest.fixture(scope="module")
def mlflow_server(tmp_path_factory):
    with MLflowServer(tmp_path_factory.mktemp("mlflow")) as server:
        yield server


def ask(server, route, **fields):
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    request = urllib.request.Request(
        f"{server.uri}/api/2.0/mlflow/{route}",
        json.dumps(fields).encode() if fields else None,
        {"Content-Type": "application/json"},
    )
    with direct.open(request) as response:
        return json.load(response)


def runs(server, name, experiment="0"):
    search = {"experiment_ids": [experiment], "filter": f"attributes.run_name = '{name}'"}
    return [run["info"] for run in ask(server, "runs/search", **search).get("runs", [])]


def curve(server, name, key, experiment="0"):
    points = []
    for run in runs(server, name, experiment):
        route = f"metrics/get-history?run_id={run['run_id']}&metric_key={key}&max_results=9999"
        points += [(int(p["step"]), p["value"]) for p in ask(server, route).get("metrics", [])]
    return sorted(points)


def test_a_server_that_was_down_costs_one_warning_and_changes_no_draw(mlflow_server, monkeypatch):
    monkeypatch.setenv("STOKER_TRACKER_SECONDS", "300")
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "2")  # The second has a random jitter.
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_BACKOFF_FACTOR", "0")
    server, drawn = mlflow_server, []

    def step(batch):
        drawn.append(noise())
        return {"loss": drawn[-1], "loss/aux": -batch}

    def batches():
        yield from range(10)
        eventually(lambda: len(curve(server, "outage", "loss")) == 10)
        server.kill()
        yield from range(1200)  # More than one request may hold.
        for batch in takewhile(lambda _: not caught, range(1200)):
            time.sleep(0.1)
            yield batch
        server.start()
        eventually(lambda: len(curve(server, "outage", "loss")) == len(drawn))
        yield from range(10)

    seed_all(0)
    trainer = Engine(step)
    sink = sinks.MLflow(tracking_uri=server.uri, run_name="outage")
    trainer.extend(log := LogReport(trigger=(1, "iteration"), log_name=None, to=sink))
    with warnings.catch_warnings(record=True, action="always") as caught:
        trainer.run(batches())

    (warning,) = caught
    assert "cannot keep its tracker up to date" in str(warning.message)
    assert str(server.port) in str(warning.message)
    assert column(runs(server, "outage"), "status") == ["FINISHED"]
    for key in ("loss", "loss/aux"):
        assert curve(server, "outage", key) == list(enumerate(column(log.log, key), 1))
    after = random.random(), np.random.random(), torch.rand(()).item()
    seed_all(0)
    assert drawn == [noise() for _ in drawn]
    assert after == (random.random(), np.random.random(), torch.rand(()).item())


def test_a_silent_server_holds_up_neither_memory_nor_the_end(mlflow_server, monkeypatch, capsys):
    server, megabyte = mlflow_server, np.zeros((1024, 1024), np.uint8)

    def step(batch):
        return {"loss": batch} | ({"picture": Image(megabyte)} if 1 < batch <= 200 else {})

    monkeypatch.setenv("STOKER_TRACKER_SECONDS", "3")
    trainer, sink = Engine(step), sinks.MLflow(tracking_uri=server.uri, run_name="silent")
    trainer.extend(LogReport(trigger=(1, "iteration"), log_name=None, to=sink))

    @trainer.on(Events.ITERATION_STARTED(once=2))
    def freeze():
        eventually(lambda: curve(server, "silent", "loss"))
        server.signal(signal.SIGSTOP)
        tracemalloc.start()

    try:
        said = warnings_of(trainer.run, range(1, 201), max_iters=200)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
        server.signal(signal.SIGCONT)
    assert peak < 80 * 2**20
    assert len([each for each in said if "is slow" not in each]) == 1
    assert "has given up on its tracker, which may lack rows" in capsys.readouterr().err
    assert not client_processes()

    monkeypatch.setenv("STOKER_TRACKER_SECONDS", "300")
    trainer.run(range(201, 401), max_iters=202)
    assert curve(server, "silent", "loss") == [(i, i) for i in range(1, 203)]


def test_a_finished_run_catches_its_tracker_up_when_it_is_started_again(
    mlflow_server, tmp_path, monkeypatch
):
    def script():
        trainer = Engine(float, out=tmp_path / "late")
        sink = sinks.MLflow(tracking_uri=mlflow_server.uri)
        trainer.extend(LogReport(trigger=(1, "iteration"), to=sink), Checkpoint({}))
        return warnings_of(trainer.run, [3, 2, 1])

    monkeypatch.setenv("STOKER_TRACKER_SECONDS", "300")
    mlflow_server.kill()
    try:
        assert "run the script again" in script()[0]
    finally:
        mlflow_server.start()
    assert not script()
    assert curve(mlflow_server, "late", "loss") == [(1, 3), (2, 2), (3, 1)]
    assert column(runs(mlflow_server, "late"), "status") == ["FINISHED"]
    monkeypatch.setattr(sinks.MLflow, "open", None)  # Any call of it would be a warning.
    assert not script()


def test_media_that_cannot_be_stored_hold_up_no_number(mlflow_server, tmp_path, monkeypatch):
    monkeypatch.setenv("STOKER_TRACKER_SECONDS", "300")
    (tmp_path / "file").touch()
    place = {"name": "broken", "artifact_location": str(tmp_path / "file/artifacts")}
    experiment = ask(mlflow_server, "experiments/create", **place)["experiment_id"]
    monkeypatch.setenv("MLFLOW_TRACKING_URI", mlflow_server.uri)
    monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", "broken")
    trainer = Engine(lambda batch: {"loss": batch, "sample": Text("a")}, out=tmp_path / "run")
    trainer.extend(LogReport(to=sinks.MLflow()))
    (warning,) = warnings_of(trainer.run, [0.5], max_epochs=2)
    assert "could not send 'sample': NotADirectoryError" in warning
    assert curve(mlflow_server, "run", "loss", experiment) == [(1, 0.5), (2, 0.5)]
