"""The WandB sink with W&B's client online, against a stand-in for its server."""

import json
import random
import threading

import numpy as np
import pytest
import torch
from jobs import noise, seed_all
from parts import echo
from scripts import warnings_of
from tracker_parts import client_processes, eventually, is_running, with_services

from benchmarks import s3
from benchmarks.tracker_servers import WandBServer
from stoker import Engine, Events, sinks
from stoker.extensions import Checkpoint, LogReport


@pytest.fixture
def wandb_server(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("STOKER_TRACKER_SECONDS", "300")
    with WandBServer() as server, s3.Proxy(server.uri) as server.proxy:
        for name, value in server.environment(server.proxy.endpoint).items():
            monkeypatch.setenv(name, value)
        yield server


def curve(run, key):
    rows = map(json.loads, run["history"].values())
    return [(row["iteration"], row[key]) for row in rows if key in row]


def test_a_resume_sends_each_row_once_though_an_iteration_has_two(wandb_server, capfd):
    def train(fails_at):
        drawn = []

        def step(batch):
            drawn.append(noise())
            return {"loss": batch, "inverse": 1 / (batch - fails_at)}

        seed_all(0)
        trainer = Engine(step, out="run")
        trainer.extend(
            LogReport(trigger=(1, "iteration"), to=sinks.WandB(keys="loss")),
            LogReport(trigger=(1, "iteration"), log_name=None, to=sinks.WandB(keys="epoch")),
            Checkpoint({}, trigger=(4, "iteration"), ignore=["*drawn*", "*fails_at*"]),
        )
        trainer.run(range(1, 11))
        return drawn[-1], random.random(), np.random.random(), torch.rand(()).item()

    with pytest.raises(ZeroDivisionError):
        train(fails_at=7)
    (run,) = wandb_server.runs.values()
    assert (run["exitcode"], len(curve(run, "loss"))) == (1, 6)
    draws = train(fails_at=0)

    assert list(wandb_server.runs.values()) == [run]
    assert (run["name"], run["exitcode"]) == ("run", 0)
    assert curve(run, "loss") == [(i, i) for i in range(1, 11)]
    assert curve(run, "epoch") == [(i, 1) for i in range(1, 11)]
    assert "WARNING" not in capfd.readouterr().err
    seed_all(0)
    last = [noise() for _ in range(10)][-1]
    assert draws == (last, random.random(), np.random.random(), torch.rand(()).item())


def test_a_run_named_by_its_id_takes_the_rows_of_a_second_training(wandb_server):
    for losses in ([4.0, 3.0], [2.0, 1.0]):
        trainer = echo()
        trainer.extend(LogReport(trigger=(1, "iteration"), log_name=None, to=sinks.WandB(id="own")))
        trainer.run(losses)
    assert curve(wandb_server.runs["own"], "loss") == [(1, 4), (2, 3), (1, 2), (2, 1)]


def test_a_silent_server_costs_one_warning_and_is_caught_up(wandb_server, monkeypatch):
    monkeypatch.setenv("STOKER_TRACKER_SECONDS", "1")
    clients, answers = [], threading.Event()
    wandb_server.proxy.fault = lambda *_: answers.wait() and "drop"
    trainer = echo()
    trainer.extend(LogReport(trigger=(1, "iteration"), log_name=None, to=sinks.WandB()))

    @trainer.on(Events.ITERATION_STARTED(once=1))
    def note_the_clients():
        eventually(lambda: wandb_server.proxy.requests)
        clients.extend(with_services(client_processes()))

    try:
        (warning,) = warnings_of(trainer.run, [1.0, 2.0], max_epochs=1)
        assert "it does not answer" in warning
        assert len(clients) == 2
        eventually(lambda: not any(map(is_running, clients)))
    finally:
        answers.set()

    wandb_server.proxy.fault = lambda *_: None
    monkeypatch.setenv("STOKER_TRACKER_SECONDS", "300")
    trainer.run([1.0, 2.0], max_epochs=2)
    (run,) = wandb_server.runs.values()
    assert curve(run, "loss") == [(1, 1), (2, 2), (3, 1), (4, 2)]
