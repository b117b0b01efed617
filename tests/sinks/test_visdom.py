"""The Visdom sink, against a real server on a port of the test's choosing."""

import contextlib
import gc
import http.server
import json
import math
import os
import signal
import socket
import subprocess
import threading
import time
import urllib.request
import uuid
import weakref

import numpy as np
import pytest
from parts import echo
from requirements import require
from sink_parts import ODD_KEYS, job, pixels_of

from stoker import Engine, Events, sinks
from stoker.extensions import Evaluate, LogReport
from stoker.media import Image, Text
from stoker.sinks.visdom import worker

START = """
import sys
from visdom.server.run_server import start_server
start_server(port=int(sys.argv[1]), bind_local=True, env_path=sys.argv[2], base_url=sys.argv[3])
"""


def eventually(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.03)


class Server:
    def __init__(self, folder, base_url=""):
        self.python = require("visdom")
        self.folder, self.base_url, self.process = folder, base_url, None
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            self.port = probe.getsockname()[1]

    def start(self):
        command = [self.python, "-u", "-c", START, str(self.port), self.folder, self.base_url]
        with open(self.folder / "output", "w") as output:
            self.process = subprocess.Popen(
                command, stdout=output, stderr=output, env=os.environ | {"HOME": str(self.folder)}
            )
        said = (self.folder / "output").read_text
        eventually(lambda: "You can navigate" in said() or self.process.poll() is not None)
        assert self.process.poll() is None, said()

    def stop(self):
        if self.process is not None:
            self.process.kill()
            self.process.wait()

    def post(self, route, **fields):
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        address = f"http://127.0.0.1:{self.port}{self.base_url}/{route}"
        with direct.open(address, json.dumps(fields).encode()) as response:
            return response.read()


class Env:
    """An environment of one test's own."""

    def __init__(self, server):
        self.server, self.name = server, uuid.uuid4().hex

    def sink(self, **options):
        return sinks.Visdom("127.0.0.1", self.server.port, self.name, **options)

    def windows(self):
        if self.name not in json.loads(self.server.post("env_state")):
            return {}
        return json.loads(self.server.post("win_data", eid=self.name, win=None))

    def lines(self, window):
        traces = self.windows().get(window, {}).get("content", {}).get("data", [])
        assert len({trace["name"] for trace in traces}) == len(traces)
        return {t["name"]: list(zip(t["x"], t["y"], strict=True)) for t in traces}

    def labels(self, window):
        layout = self.windows()[window]["content"]["layout"]
        return [part["title"]["text"] for part in (layout, layout["xaxis"], layout["yaxis"])]


@pytest.fixture(scope="module")
def shared_server(tmp_path_factory):
    server = Server(tmp_path_factory.mktemp("visdom"))
    with contextlib.ExitStack() as stack:
        stack.callback(server.stop)
        server.start()
        yield server


@pytest.fixture
def env(shared_server):
    return Env(shared_server)


@pytest.fixture
def own_env(tmp_path_factory, monkeypatch):
    """Its server has not been started. It has the routes of `start_server`'s default base_url."""
    monkeypatch.setattr(worker, "_IDLE_PAUSE", 0.1)
    server = Server(tmp_path_factory.mktemp("visdom"), base_url="/")
    yield Env(server)
    server.stop()


def validated(*to, **options):
    trainer = Engine(lambda engine, batch: {"loss": 1 / engine.state.epoch, "lr": 3}, **options)
    trainer.extend(Evaluate(None, echo(), [5]), LogReport(log_name=None, to=to))
    return trainer


def test_training_and_validation_share_a_window_with_its_labels(env):
    options = {"title": "Digits", "xlabel": "steps", "ylabel": "nats", "legend": ["train", "val"]}
    sink = env.sink(keys=["loss", "val/loss"], win="w", x="iteration", **options)
    validated(sink).run(range(4), max_epochs=2)
    assert env.lines("w") == {"train": [(4, 1), (8, 0.5)], "val": [(4, 5), (8, 5)]}
    assert env.labels("w") == ["Digits", "steps", "nats"]
    [window] = env.windows().values()
    assert (window["title"], window["content"]["layout"]["showlegend"]) == ("Digits", True)


def test_each_quantity_of_each_run_has_a_window(env, tmp_path):
    for name in "ab":
        validated(env.sink(), out=tmp_path / name).run([0], max_epochs=2)
    assert set(env.windows()) == {"a/loss", "a/lr", "b/loss", "b/lr"}
    assert env.lines("a/loss") == {"loss": [(1, 1), (2, 0.5)], "val/loss": [(1, 5), (2, 5)]}
    assert env.labels("b/lr") == ["lr", "epoch", "lr"]


@pytest.mark.parametrize("together", [True, False])
def test_several_sinks_add_lines_to_one_window(together, env):
    both = [env.sink(keys="loss", win="w"), env.sink(keys="val/*", win="w", legend="held out")]
    for to in [both] if together else [both[:1], both[1:], both[:1]]:
        validated(*to).run([0], max_epochs=2)
    assert env.lines("w") == {"loss": [(1, 1), (2, 0.5)], "held out": [(1, 5), (2, 5)]}


def test_two_lines_of_one_name_are_warned_about(env):
    to = [env.sink(keys=key, win="w", legend="loss") for key in ("loss", "val/loss")]
    trainer = validated(*to)
    trainer.add_event_handler(
        Events.EPOCH_STARTED(once=2), eventually, condition=lambda: env.lines("w")
    )
    with pytest.warns(UserWarning, match="over another line.*legend="):
        trainer.run([0], max_epochs=2)


def test_a_legend_for_a_key_that_never_comes_is_warned_about(env, tmp_path):
    with pytest.warns(UserWarning, match="asked for 'los'.*Did you mean 'loss'"):
        job(tmp_path, env.sink(legend={"los": "training"}))[0].run([0])


def test_the_latest_media_are_shown(env, tmp_path):
    job(tmp_path / "run", env.sink())[0].run(range(9))
    shown = {name: window["content"] for name, window in env.windows().items()}
    assert pixels_of(shown["run/picture"]["src"]).tolist() == [[7] * 5] * 2
    assert shown["run/picture"]["caption"] == "epoch 1, iteration 9"
    assert shown["run/scores"]["data"] == [{"type": "bar", "x": [0, 1], "y": [7, 7]}]
    assert sum(shown["run/spread"]["data"][0]["y"]) == 2
    assert ">text 7<" in shown["run/sample"]


def test_text_stays_text_and_non_finite_numbers_are_gaps(env):
    trainer = Engine(lambda x: {"<b>$損$": x, "t": Text("<script>")})
    trainer.extend(LogReport(trigger=(1, "iteration"), log_name=None, to=env.sink(win="w")))
    trainer.run([1, math.nan, math.inf])
    assert env.lines("w") == {"&lt;b&gt;&#36;損&#36;": [(1, 1), (2, None), (3, None)]}
    assert "&lt;script&gt;" in env.windows()["w/t"]["content"]


def test_no_key_keeps_the_others_from_their_windows(env):
    trainer = Engine(lambda x: dict.fromkeys([*ODD_KEYS, "loss"], x))
    trainer.extend(LogReport(log_name=None, to=env.sink()))
    trainer.run([2])
    points = [line for window in env.windows() for line in env.lines(window).values()]
    assert points == [[(1, 2)]] * (len(ODD_KEYS) + 1)


def test_a_long_curve_is_thinned_and_keeps_its_spike(env, tmp_path):
    values = np.random.default_rng(0).random(8000)
    values[4321] = 99
    job(tmp_path, env.sink(win="w"), lambda x: x, every=1)[0].run(values)
    points = env.lines("w")["loss"]
    assert len(points) <= 2000
    assert {(4322, 99), (8000, values[-1])} <= set(points)


@pytest.mark.parametrize("shared", [False, True])
def test_a_resume_takes_later_rows_off_the_server(shared, env, tmp_path):
    if shared:
        validated(env.sink(keys="lr", win="w")).run([0])
    trainer, log = job(tmp_path, env.sink(keys=["loss", "l*"], win="w"), every=1)
    saved = []
    trainer.add_event_handler(
        Events.EPOCH_COMPLETED(once=1, priority=0),
        lambda: saved.extend([trainer.state_dict(), log.state_dict()]),
    )
    trainer.run(range(4), max_epochs=3)
    assert len(env.lines("w")["late"]) == 4

    trainer, log = job(tmp_path, env.sink(keys=["loss", "l*"], win="w"), every=1)
    trainer.load_state_dict(saved[0])
    log.load_state_dict(saved[1])
    trainer.run(range(4), max_epochs=2)
    others = {"lr": [(1, 3)]} if shared else {}
    assert env.lines("w") == {"loss": [(i, 1 / i) for i in range(1, 9)], **others}


def test_a_server_that_comes_late_and_is_restarted_gets_everything(own_env, tmp_path):
    env, server = own_env, own_env.server
    sink = env.sink(keys=["loss", "picture"], win="w")
    trainer, _ = job(tmp_path, sink, every=1)

    def has(count):
        lines = {"loss": [(i, 1 / i) for i in range(1, count + 1)]}
        return env.lines("w") == lines and "w/picture" in env.windows()

    @trainer.on(Events.ITERATION_STARTED(once=[2, 4, 6]))
    def disturb():
        if trainer.state.iteration == 2:
            eventually(lambda: sink._worker.failure)
            return
        server.stop()
        server.start()
        eventually(lambda: has(trainer.state.iteration - 1))  # With no new row to prompt it.

    with pytest.warns(UserWarning, match=f"127.0.0.1:{server.port}.*run goes on") as caught:
        trainer.run(range(7))
    assert len(caught) == 1
    assert has(7)


def test_a_frozen_server_holds_up_neither_the_loop_nor_its_end(own_env, tmp_path, monkeypatch):
    monkeypatch.setattr(worker, "_SILENCE_SECONDS", 0.2)
    own_env.server.start()
    own_env.server.process.send_signal(signal.SIGSTOP)
    talkers, connect = set(), socket.create_connection

    def spy(*args, **kwargs):
        talkers.add(threading.current_thread())
        return connect(*args, **kwargs)

    monkeypatch.setattr(socket, "create_connection", spy)
    trainer, _ = job(tmp_path, own_env.sink(), every=1)
    trainer.add_event_handler(
        Events.ITERATION_STARTED(once=2), eventually, condition=lambda: talkers
    )
    with pytest.warns(UserWarning, match="too slow.*log has them"):
        assert trainer.run(range(200)).iteration == 200
    [talker] = talkers
    assert talker is not threading.current_thread()
    own_env.server.stop()
    talker.join(30)
    assert not talker.is_alive()


def test_a_finished_run_leaves_no_thread_and_no_cycle(env):
    gc.disable()
    try:
        trainer = validated(env.sink())
        trainer.run([0])
        assert [t for t in threading.enumerate() if t.name == "stoker-visdom"] == []
        gone = weakref.ref(trainer)
        del trainer
        assert gone() is None
    finally:
        gc.enable()


def test_an_x_that_no_row_has_is_warned_about(env):
    with pytest.warns(UserWarning, match="'iterations'.*Did you mean 'iteration'"):
        validated(env.sink(x="iterations")).run([0])


@pytest.mark.parametrize("server", ["http://127.0.0.1:{}/", "127.0.0.1:{}"])
def test_the_port_may_be_part_of_the_address(server, env):
    validated(sinks.Visdom(server.format(env.server.port), env=env.name)).run([0])
    assert env.lines("lr") == {"lr": [(1, 3)]}


@pytest.mark.parametrize(
    ("options", "fix"),
    [
        ({"server": ["loss"]}, "http://localhost"),
        ({"server": "ftp://127.0.0.1"}, "http://localhost"),
        ({"server": "127.0.0.1:1", "port": 2}, "only one"),
        ({"port": 0}, "1 to 65535"),
        ({"win": 3}, "string"),
        ({"legend": True}, "names such as"),
        ({"keys": ["a", "b"], "legend": ["a"]}, "one for each"),
    ],
)
def test_bad_arguments_are_refused_at_once(options, fix):
    with pytest.raises((TypeError, ValueError), match=fix):
        sinks.Visdom(**options)


@pytest.mark.parametrize(
    ("values", "problem"),
    [
        (lambda: {f"key{n}": 1 for n in range(49)}, "only the first 48 windows.*keys="),
        (lambda: {"empty": Image(np.ones((0, 5)))}, "cannot show 'empty'.*no pixels"),
    ],
)
def test_what_cannot_be_shown_is_warned_about(values, problem, env):
    trainer = Engine(lambda batch: values())
    trainer.extend(LogReport(log_name=None, to=env.sink()))
    with pytest.warns(UserWarning, match=problem):
        trainer.run([0])


@pytest.mark.parametrize(("status", "cause"), [(200, "no Visdom server"), (401, "wants a login")])
def test_another_kind_of_server_is_told_from_one_that_is_down(status, cause):
    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            self.send_response_only(status)
            self.end_headers()

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            with pytest.warns(UserWarning, match=cause):
                validated(sinks.Visdom("127.0.0.1", server.server_port)).run([0])
        finally:
            server.shutdown()
