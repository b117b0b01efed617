"""What the MLflow and WandB sinks share, against MLflow's file store and W&B's offline files."""

import json
import math
import os
import signal
import subprocess
import sys

import numpy as np
import pytest
import tracker_parts
from parts import ROOT, echo
from ranks import launch
from sink_parts import ODD_KEYS, everything, pixels_of
from tracker_parts import (
    TRACKERS,
    MLflowFiles,
    WandBFiles,
    client_processes,
    eventually,
    is_running,
    train,
)

from stoker import Engine, Events, sinks, verification
from stoker.extensions import Checkpoint, LogReport
from stoker.media import Image, Text

ODD_NAMES = [
    *ODD_KEYS,
    "acc@1",
    "acc#1",
    "acc_1",
    "a//b",
    "a/",
    "_step",
    "a*b",
    "loss/aux",
    "x/y",
    "x",
]


@pytest.fixture(params=TRACKERS)
def tracker(request, tmp_path, monkeypatch):
    (tmp_path / "here").mkdir()
    monkeypatch.chdir(tmp_path / "here")
    monkeypatch.setenv("STOKER_TRACKER_SECONDS", "300")  # For a busy machine.
    return TRACKERS[request.param](tmp_path)


def script(tracker, job):
    name = next(name for name, kind in TRACKERS.items() if isinstance(tracker, kind))
    path = f"import sys; sys.path.append({str(ROOT)!r})"
    code = f"{path}; import runpy; runpy.run_path({tracker_parts.__file__!r}, run_name='__main__')"
    return subprocess.run(
        [sys.executable, "-c", code, name, job, tracker.root], capture_output=True, text=True
    )


def test_the_config_numbers_and_media_arrive_by_iteration_under_any_key(tracker):
    def step(engine, batch):
        values = everything(engine, batch) | {"nan": math.nan, "flag": True}
        if engine.state.iteration == 9:
            values |= {f"{key} image": Image(np.zeros((2, 2))) for key in ODD_KEYS}
            values |= {f"{key} text": Text("<b>\udc80") for key in ODD_KEYS}
        return values | {key: 1000 + number for number, key in enumerate(ODD_NAMES)}

    config = {"optim": {"lr": 0.1}, "_target_": "Net"} | dict.fromkeys(ODD_NAMES, "\udc80" * 2000)
    trainer = Engine(step, out="digits", config=config)
    trainer.extend(LogReport(trigger=(3, "iteration"), to=tracker.sink()))
    trainer.run(range(9))

    run = tracker.runs()["digits"]
    assert run.status == "finished"
    assert not client_processes()
    assert run.curves["loss"] == [
        (i, pytest.approx(np.mean([1 / (i - 2), 1 / (i - 1), 1 / i]))) for i in (3, 6, 9)
    ]
    assert run.curves["late"] == [(9, -9)]
    assert run.curves["flag"][0] == (3, 1)
    assert math.isnan(run.curves["nan"][0][1])
    assert not run.curves.keys() & {"epoch", "iteration", "elapsed_time"}
    for number, key in enumerate(ODD_NAMES):
        expected = [(step, 1000 + number) for step in (3, 6, 9)]
        (name,) = [name for name, curve in run.curves.items() if curve == expected]
        assert name == key or key not in ("acc_1", "損失", "x/y")
    assert [(step, pixels_of(path.read_bytes()).tolist()) for step, path in run.pictures] == [
        (step, [[step - 2] * 5] * 2) for step in (3, 6, 9)
    ]
    assert len(run.config) == len(config)
    assert run.config["_target_"] == "Net"
    if isinstance(tracker, MLflowFiles):
        assert run.config["optim.lr"] == "0.1"
        assert (run.artifacts / "texts/sample/00000006.txt").read_text() == "text 4"
        assert json.loads((run.artifacts / "vectors/scores/00000006.json").read_text()) == [4, 4]
        spread = json.loads((run.artifacts / "histograms/spread/00000006.json").read_text())
        assert (sum(spread["counts"]), spread["edges"][-1]) == (2, 4)
        files = [len(list(run.artifacts.rglob(pattern))) for pattern in ("*.png", "*.txt")]
    else:
        assert (run.config["optim"], run.info.project) == ({"lr": 0.1}, "tests")
        assert [row["_step"] for row in run.rows] == [3, 6, 9]
        assert run.axes["loss"] == run.axes["picture"] == "iteration"
        row = run.rows[1]
        assert "<pre>text 4</pre>" in (run.files / row["sample"]["path"]).read_text()
        assert row["scores"] == [4, 4]
        assert (sum(row["spread"]["values"]), row["spread"]["bins"][-1]) == (2, 4)
        assert not any("<b>" in path.read_text() for path in run.files.rglob("*.html"))
        files = [len(list(run.files.rglob(pattern))) for pattern in ("*.png", "*.html")]
    assert files == [3 + len(ODD_KEYS)] * 2


def test_a_killed_run_goes_on_with_each_step_once_and_a_branch_has_its_own_run(tracker):
    killed = script(tracker, "kill")  # At iteration 12, with a checkpoint at 8.
    assert killed.returncode == -signal.SIGKILL, killed.stderr
    clients = list(map(int, killed.stdout.split()))
    assert len(clients) == (2 if isinstance(tracker, WandBFiles) else 1)  # W&B adds its service.
    eventually(lambda: not any(map(is_running, clients)))
    train(tracker, "branch", start_from="run")
    train(tracker, "run", lr=0.5, allow_changes=True)

    runs, steps = tracker.runs(), list(range(2, 21, 2))
    for run in (runs["run"], runs["branch"]):
        assert (run.count, run.status) == (2, "finished")
        assert run.curves["loss"] == [(i, pytest.approx((1 / i + 1 / (i - 1)) / 2)) for i in steps]
    assert [step for step, _ in runs["run"].pictures] == steps
    assert [step for step, _ in runs["branch"].pictures] == steps[4:]
    if isinstance(tracker, MLflowFiles):
        assert (runs["run"].config, runs["run"].tags["changed.lr"]) == ({"lr": "0.1"}, "0.5")
    else:
        assert runs["run"].config == {"lr": 0.5}
        assert [row["_step"] for row in runs["run"].rows] == steps


def test_a_run_that_the_script_has_opened_is_joined_and_left_open(tracker):
    done = script(tracker, "join")
    assert done.returncode == 0, done.stderr
    assert "Warning" not in done.stderr
    run = tracker.runs()["by hand"]
    assert (run.count, run.status, str(run.config["lr"])) == (1, "finished", "0.1")
    assert run.curves["loss"] == [(2, 1.5), (4, 1.5), (6, 1.5)]
    assert [(i, pixels_of(png.read_bytes()).item()) for i, png in run.pictures] == [
        (2, 2),
        (4, 4),
        (6, 6),
    ]
    assert [run.curves[key][0][1] for key in ("before", "after")] == [1, 2]


def test_two_logs_share_a_run_which_outlasts_its_client_and_shows_a_failure(tracker):
    def step(batch):
        return {"loss": batch, "slow": -batch, "unsent": 1 / (7 - batch)}

    trainer = Engine(step, out="two")
    trainer.extend(
        LogReport(trigger=(1, "iteration"), to=tracker.sink(keys="loss")),
        LogReport(trigger=(3, "iteration"), log_name=None, to=tracker.sink(keys=["slow", "epoch"])),
    )

    @trainer.on(Events.ITERATION_STARTED(once=2))
    def kill_the_client():
        (client,) = client_processes()
        client.kill()

    with pytest.raises(ZeroDivisionError):
        trainer.run(range(1, 9))
    run = tracker.runs()["two"]
    assert (run.count, run.status) == (1, "failed")
    assert run.curves == {
        "loss": [(i, i) for i in range(1, 7)],
        "slow": [(3, -2), (6, -5)],
        "epoch": [(3, 1), (6, 1)],
    }


def on_a_rank(out, rank):
    for name, kind in TRACKERS.items():
        trainer = echo(out=f"{os.environ['RUN']}-{name}")
        trainer.extend(LogReport(to=kind(out.parent).sink()), Checkpoint({}))
        for epochs in (1, 2):
            trainer.run([float(rank)], max_epochs=epochs)


def test_two_ranks_at_a_url_have_one_run_with_their_means(url, tmp_path, monkeypatch):
    monkeypatch.setenv("STOKER_TRACKER_SECONDS", "300")
    monkeypatch.setenv("RUN", url)
    launch(2, tmp_path, on_a_rank)
    for name, kind in TRACKERS.items():
        run = kind(tmp_path).runs()[f"run-{name}"]
        assert (run.count, run.status, run.curves) == (
            1,
            "finished",
            {"loss": [(1, 0.5), (2, 0.5)]},
        )


def test_an_offline_resume_sends_again_what_a_torn_file_has_lost(tmp_path, monkeypatch):
    monkeypatch.setenv("STOKER_TRACKER_SECONDS", "300")
    tracker, trainer = WandBFiles(tmp_path), echo(out=tmp_path / "long")
    trainer.extend(LogReport(trigger=(1, "iteration"), to=tracker.sink()))
    trainer.run(range(1000), max_iters=1000)
    (file,) = tmp_path.glob("wandb/offline-run-*/*.wandb")
    file.write_bytes(file.read_bytes()[:70_000])  # In its third block.
    assert 100 < len(tracker.runs()["long"].rows) < 1000
    trainer.run(range(1000), max_iters=1001)
    assert tracker.runs()["long"].curves["loss"] == [(i + 1, i % 1000) for i in range(1001)]


def test_verify_starts_no_client(tracker, monkeypatch):
    sink = tracker.sink()
    monkeypatch.setenv(verification.VARIABLE, json.dumps([".", 1, 2, None]))
    log = LogReport(log_name=None, to=sink)
    monkeypatch.delenv(verification.VARIABLE)
    trainer = Engine(lambda batch: {"clients": len(client_processes())})
    trainer.extend(log)
    assert trainer.run([1]).metrics == {"clients": 0}


@pytest.mark.parametrize(
    ("create", "error", "message"),
    [
        (lambda: sinks.MLflow(3), TypeError, "experiment= is 3, not a string"),
        (lambda: sinks.MLflow("http://127.0.0.1:1"), ValueError, r"Write MLflow\(tracking_uri="),
        (lambda: sinks.WandB(["loss"]), TypeError, r"project= is \['loss'\]"),
        (lambda: sinks.WandB(tag=["a"]), TypeError, "takes tag=. Did you mean 'tags'"),
        (lambda: sinks.WandB(notes=lambda: 1), TypeError, r"Call wandb.init\(\) with it yourself"),
        (lambda: sinks.WandB(keys=1), TypeError, "keys= is 1"),
    ],
)
def test_a_wrong_argument_is_refused_at_once(create, error, message):
    with pytest.raises(error, match=message):
        create()


def test_a_wrong_wait_is_refused_at_once(tracker, monkeypatch):
    monkeypatch.setenv("STOKER_TRACKER_SECONDS", "1 min")
    with pytest.raises(ValueError, match="is '1 min', not a number of seconds"):
        tracker.sink()


@pytest.mark.parametrize("name", TRACKERS)
def test_a_missing_client_is_named_even_beside_a_folder_of_its_name(name, tmp_path, monkeypatch):
    (tmp_path / name.lower()).mkdir()
    with monkeypatch.context() as patch:
        patch.delitem(sys.modules, name.lower(), raising=False)
        patch.setattr(sys, "path", [str(tmp_path)])
        with pytest.raises(ModuleNotFoundError, match=f"pip install {name.lower()}"):
            getattr(sinks, name)()


def test_a_picture_that_cannot_be_shown_is_named_and_costs_no_other_key(tracker):
    values = {"empty": Image(np.ones((0, 5))), "picture": Image(np.ones((2, 2))), "loss": 3}
    trainer = Engine(lambda batch: values, out="digits")
    trainer.extend(LogReport(to=tracker.sink()))
    with pytest.warns(UserWarning, match="'empty' cannot be shown.*no pixels"):
        trainer.run([0])
    run = tracker.runs()["digits"]
    assert (run.curves["loss"], len(run.pictures)) == ([(1, 3)], 1)
