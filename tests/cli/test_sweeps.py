"""`stoker show` and `stoker report` on several runs."""

import json
import math
import os
import signal
import subprocess
import sys
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest
from disk_faults import in_child
from jobs import Killed, kill
from parts import column, echo
from sink_parts import ODD_KEYS, job, page_data
from sweep_parts import listed, report, shown, train, validated, write_foreign_runs, write_log
from wcwidth import wcswidth

from stoker import Engine, Events, read_log, sinks
from stoker.cli.main import main
from stoker.cli.search import search
from stoker.extensions import Checkpoint, LogReport


@pytest.fixture(autouse=True)
def on_a_terminal(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "80")


@pytest.fixture
def runs():
    def rows(losses, scores):
        return [{"val/loss": a, "score": b} for a, b in zip(losses, scores, strict=True)]

    train("runs/lr0.01/seed0", rows([3, 2, 2.5], [7, 9, 8]), {"lr": 0.01, "seed": 0, "width": 4})
    train(
        "runs/lr0.6/seed1", rows([1, 1e32, math.nan], [1, 2, 3]), {"lr": 0.6, "seed": 1, "width": 4}
    )
    write_log(Path("runs/early"), [{"loss": 0.1}])


def test_the_table_ranks_and_gives_what_differs(runs, capsys):
    assert shown(capsys, "runs", "--minimize", "val/loss").splitlines() == [
        "#  run           status    min val/loss  at epoch  iteration  lr    seed",
        "1  lr0.6/seed1   finished  1.000         1         1          0.6   1",
        "2  lr0.01/seed0  finished  2.000         1         2          0.01  0",
        "   early         unknown",
    ]
    assert shown(capsys, "runs").startswith(shown(capsys, "runs", "--minimize", "val/loss"))


def test_json_gives_the_same_for_programs(runs, capsys):
    first, second, third = listed(capsys, "runs", "--maximize", "score", "--minimize", "val/loss")
    assert first["last"].pop("elapsed_time") == read_log("runs/lr0.01/seed0")[-1]["elapsed_time"]
    assert first == {
        "path": "runs/lr0.01/seed0",
        "status": "finished",
        "config": {"lr": 0.01, "seed": 0, "width": 4},
        "best": {
            "score": {"value": 9, "epoch": 1, "iteration": 2},
            "val/loss": {"value": 2, "epoch": 1, "iteration": 2},
        },
        "last": {"val/loss": 2.5, "score": 8, "epoch": 1, "iteration": 3},
    }
    assert second["last"]["val/loss"] == "NaN"
    assert third == {
        "path": "runs/early",
        "status": "unknown",
        "config": None,
        "best": {"loss": {"value": 0.1, "epoch": None, "iteration": 1}},
        "last": {"loss": 0.1, "iteration": 1},
    }
    assert listed(capsys, "runs/early") == [third]


@pytest.mark.parametrize(
    ("flags", "best"),
    [
        ("--minimize val/loss --maximize score", "lr0.6/seed1"),
        ("--maximize score --minimize val/loss", "lr0.01/seed0"),
        ("--minimize loss val/loss", "early"),
        ("--maximize val/*", "lr0.6/seed1"),
        ("--maximize score --minimize *", "lr0.01/seed0"),
        ("--keys loss --maximize score", "lr0.01/seed0"),
    ],
)
def test_the_first_key_given_ranks(flags, best, runs, capsys):
    assert listed(capsys, "runs", *flags.split())[0]["path"] == f"runs/{best}"


@pytest.mark.parametrize("flags", [[], ["--minimize", "*val?loss"]])
def test_other_libraries_runs_are_ranked_by_their_own_name_for_the_key(flags, capsys):
    train("runs/own", [{"loss": 0.1, "val/loss": 3}])
    write_foreign_runs(Path("runs"))
    lines = [line.split() for line in shown(capsys, "runs", *flags).splitlines()]
    assert lines[0][3:5] == ["min", "val/loss"]
    assert [line[:5] for line in lines[1:5]] == [
        ["1", "keras", "unknown", "1.000", "2"],
        ["2", "trainer", "unknown", "2.000", "1"],
        ["3", "own", "finished", "3.000", "1"],
        ["4", "lightning", "unknown", "4.000", "1"],
    ]
    [panel] = page_data(report(Path("r.html"), "runs", *flags))["panels"]
    solid = [curve["key"] for curve in panel["curves"] if curve["dash"] == 0]
    assert solid == ["val_loss", "val_loss", "val/loss", "eval_loss"]
    assert listed(capsys, "runs", "--minimize", "val/loss")[0]["path"] == "runs/own"


def test_the_panels_of_the_keys_in_the_table_come_first():
    for name in "ab":
        write_log(Path(name), [{"lr": 1, "accuracy": 1, "loss": 1, "score": 1}])
    panels = page_data(report(Path("r.html"), ".", "--maximize", "score"))["panels"]
    assert column(panels, "name") == ["score", "loss", "accuracy", "lr"]


def test_two_spellings_in_one_run_are_two_keys(capsys):
    write_log(Path("a"), [{"val/loss": 2, "dev/loss": 3}])
    write_log(Path("b"), [{"dev/loss": 1}])
    assert column(listed(capsys, "."), "path") == ["a", "b"]
    [panel] = page_data(report(Path("r.html"), "."))["panels"]
    assert column(panel["curves"], "dash") == [0, 1, 1]


def test_an_x_axis_that_the_runs_lack_is_refused(runs, capsys):
    assert main(["show", "runs", "-x", "iteraton"]) == 1
    assert "Did you mean 'iteration'" in capsys.readouterr().err


def test_one_run_fits_80_columns_too(capsys):
    trainer = Engine(lambda batch: {"learning_rate": 1 / batch}, out="run")
    trainer.extend(LogReport(trigger=(100, "iteration")))
    trainer.run([4] * 100 + [8] * 100, max_epochs=2)
    assert shown(capsys, "run").splitlines()[-2:] == [
        "learning_rate  0.1250  min 0.1250 at epoch 1, iteration 200",
        "                       max 0.2500 at epoch 1, iteration 100",
    ]


def test_many_odd_settings_stay_text_within_80_columns(capsys):
    keys = [key for key in ODD_KEYS if key]
    for number in range(2):
        train(
            f"runs/{'損' * 30}{number}\x1b[2J",
            [{"loss": 1}],
            {key: key * (number + 1) for key in keys},
        )
    lines = shown(capsys, "runs").split("\n")
    assert all(line.isprintable() and wcswidth(line) <= 80 for line in lines)
    heads = "  ".join(line for line in lines if line.startswith("#"))
    assert all(key in heads for key in keys if key.isprintable() and len(key) < 30)


def test_each_way_to_end_has_its_status(capsys):
    def run(name, handler, sink=sinks.HTML):
        trainer = echo(out=name)
        trainer.extend(LogReport(trigger=(1, "iteration"), to=sink()), Checkpoint({}))
        trainer.add_event_handler(Events.ITERATION_COMPLETED(once=2), handler)
        with suppress(ZeroDivisionError, SystemExit):
            trainer.run([1, 2, 3])

    run("finished", lambda: None)
    run("stopped", lambda engine: engine.terminate())
    run("failed", lambda: 1 / 0)
    in_child(lambda: run("suspended", lambda: os.kill(os.getpid(), signal.SIGTERM)))
    for name in ("running", "silent"):
        in_child(lambda name=name: run(name, lambda: os.kill(os.getpid(), signal.SIGKILL)))
    record = json.loads(Path("silent/run.json").read_text())
    record["alive_at"] = (datetime.now(UTC) - timedelta(minutes=6)).isoformat()
    Path("silent/run.json").write_text(json.dumps(record))
    write_log(Path("unknown"), [])

    found = listed(capsys, ".")
    assert column(found, "status") == column(found, "path") and len(found) == 7
    for name in ("finished", "stopped", "failed", "suspended", "running"):
        assert page_data(Path(name, "report.html"))["runs"][0]["status"] == name
    assert "It is silent: its last sign of life was 6 min" in shown(capsys, "silent")
    assert "It has failed." in shown(capsys, "failed")


@pytest.mark.parametrize("arguments", ["runs", "runs/a runs/b runs/queued", "runs/a runs/b runs/x"])
def test_a_queued_run_costs_a_warning_and_no_page(arguments, capsys):
    for name in "ab":
        write_log(Path("runs", name), [{"loss": 1}])
    Path("runs/queued").mkdir()
    assert column(page_data(report(Path("r.html"), *arguments.split()))["runs"], "name") == [
        "a",
        "b",
    ]
    [warning] = capsys.readouterr().err.splitlines()
    assert ("runs/x does not exist" if "x" in arguments else "no log in runs/queued") in warning


def test_a_search_reports_a_damaged_log_and_lists_a_run_that_failed_before_its_log(capsys):
    write_log(Path("runs/good"), [{"loss": 1}])
    write_log(Path("runs/torn"), [])
    Path("runs/torn/log").write_text('[{"loss"')
    with pytest.raises(ZeroDivisionError):
        Engine(lambda batch: 1 / batch, out="runs/crashed").run([0])
    assert main(["show", "runs", "--json"]) == 0
    out, err = capsys.readouterr()
    found = [(run["path"], run["status"]) for run in json.loads(out)]
    assert found == [("runs/good", "unknown"), ("runs/crashed", "failed")]
    assert "runs/torn/log cannot be read" in err and "no log in runs/crashed" in err


def test_a_search_finds_each_kind_of_log_and_nothing_else(tmp_path):
    state = '{"epoch": 1.0, "log_history": []}'
    found = {
        "own/log": "[]",
        "lines/train.jsonl": '{"step": 1}\n',
        "lightning/version_0/metrics.csv": "loss,step\n1,0\n",
        "keras/history.csv": "epoch;loss\r\n",
        "spreadsheet/history.csv": "Epoch|Loss\n",
        "suggested/training.log": "epoch,loss\n",
        "trainer/trainer_state.json": state,
        "unfinished/checkpoint-1000/trainer_state.json": state,
    }
    others = {
        "results.csv": "name,epoch\n",
        "own/inner/log": "[]",
        "replaced/earlier/1/log": "[]",
        ".trash/log": "[]",
        "trainer/checkpoint-10/trainer_state.json": state,
        "unfinished/checkpoint-500/trainer_state.json": state,
        "data/train.csv": "x,y\n1,2\n",
        "printed/job.log": "epoch: 1, loss: 2\n",
        "configs/base.json": '{"epochs": 3}',
        "sacred/run.json": '{"status": "COMPLETED"}',
    }
    for name, text in (found | others).items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)
    Path("data/loop").symlink_to(tmp_path)
    assert sorted(search(Path())[0]) == sorted(Path(name).parent for name in found)


@pytest.mark.parametrize(
    ("paths", "names"),
    [
        (["runs/lr0.01/seed0", "runs/lr0.6/seed1"], ["lr0.01/seed0", "lr0.6/seed1"]),
        (["runs/a", "runs/a/tuned"], ["a", "a/tuned"]),
        (["runs/a"], ["a"]),
        (["runs/a/checkpoint-5", "runs/b"], ["a", "b"]),
        (["a/checkpoint-5", "a/checkpoint-9"], ["checkpoint-5", "checkpoint-9"]),
    ],
)
def test_names_keep_what_differs(paths, names):
    for path in paths:
        write_log(Path(path), [{"loss": 1}])
    assert column(page_data(report(Path("r.html"), *paths))["runs"], "name") == names


@pytest.mark.parametrize(
    ("trigger", "epoch", "iteration"),
    [
        ((1, "epoch"), 3, 141),
        ((2, "epoch"), 2, 94),
        ((23, "iteration"), 2, 92),  # Its row is in the next epoch.
        ((24, "iteration"), 3, 96),
        (Events.ITERATION_COMPLETED(once=[5, 33, 140, 177]), 3, 140),
    ],
)
def test_the_best_value_is_placed_where_it_was_measured(trigger, epoch, iteration, capsys):
    validated("run", trigger, best=iteration).run(range(47), max_epochs=4)
    [run] = listed(capsys, "run")
    assert run["best"]["val/loss"] == {"value": 1, "epoch": epoch, "iteration": iteration}
    assert f"min 1.000 at epoch {epoch}, iteration {iteration}\n" in shown(capsys, "run")
    keys = {key for row in read_log("run") for key in row}
    assert keys == {"loss", "val/loss", "epoch", "iteration", "elapsed_time"}


def test_that_place_outlasts_a_kill_and_a_branch(capsys):
    def run(out, killed_at=10**6, **options):
        trainer = validated(out, to=sinks.HTML())
        trainer.extend(Checkpoint({}, keep=None, **options))
        trainer.add_event_handler(Events.ITERATION_STARTED(once=killed_at), os._exit, 9)
        trainer.run(range(47), max_epochs=4)

    def page(out):
        data = page_data(Path(out, "report.html"))
        [about] = data.pop("runs")
        return data | {"title": "", "written": "", "run": (about["status"], about["details"])}

    assert in_child(lambda: run("killed", killed_at=160)) != 0
    run("killed")
    run("unbroken")
    run("branch", start_from=next(Path("unbroken/checkpoints").glob("*-141")))
    assert page("killed") == page("unbroken")
    assert [each["best"]["val/loss"]["iteration"] for each in listed(capsys, ".")] == [141] * 3


def test_that_place_is_known_at_once_while_the_run_goes_on(capsys):
    trainer, found, written = validated("run", best=47 * 5), [], set()
    [log] = [each for each in trainer.extensions if isinstance(each, LogReport)]

    @trainer.on(LogReport.ROW_LOGGED)
    def look():
        log.state_dict()  # Which writes its file.
        written.add(json.dumps(json.loads(Path("run/run.json").read_text())["reported_at"]))
        if "val/loss" in log.log[-1]:
            best = listed(capsys, "run")[0]["best"]["val/loss"]
            found.append((best["epoch"], best["iteration"]))

    trainer.run(range(47), max_epochs=5)
    assert found == [(epoch, 47 * epoch) for epoch in range(1, 6)]
    assert len(written) < 5  # Not for each validation, let alone for each row.


@pytest.mark.parametrize("is_new_process", [False, True])
def test_an_extended_run_forgets_the_validation_at_its_earlier_end(is_new_process, capsys):
    def make(out):
        trainer = validated(out, (22, "iteration"), best=22, at_end=True)
        trainer.extend(Checkpoint({}))
        return trainer

    (trainer := make("extended")).run(range(47), max_iters=25)
    (make("extended") if is_new_process else trainer).run(range(47), max_iters=70)
    make("unbroken").run(range(47), max_iters=70)
    best = {"value": 1, "epoch": 1, "iteration": 22}
    assert [each["best"]["val/loss"] for each in listed(capsys, ".")] == [best] * 2
    pages = [report(Path(f"{out}.html"), out, "-x", "epoch") for out in ("extended", "unbroken")]
    assert page_data(pages[0])["panels"] == page_data(pages[1])["panels"]


def test_a_validation_before_training_is_at_iteration_0(capsys):
    validated("run", Events.STARTED | Events.EPOCH_COMPLETED, best=0).run(range(47))
    assert listed(capsys, "run")[0]["best"]["val/loss"]["iteration"] == 0


@pytest.mark.parametrize(
    "damage",
    [
        {"starts": None},
        {"starts": [1]},
        {"reported_at": []},
        {"reported_at": {"loss": [[1, 2]]}},
        {"epoch_ends": [["1", 1, 1]]},
    ],
    ids=str,
)
def test_a_run_with_a_damaged_record_is_shown_without_it(damage, runs, capsys):
    path = Path("runs/lr0.6/seed1/run.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | damage))
    assert column(listed(capsys, "runs"), "status") == ["unknown", "finished", "unknown"]
    assert len(page_data(report(Path("r.html"), "runs"))["runs"]) == 3
    assert capsys.readouterr().err.startswith(f"stoker: {path} is damaged")


def test_the_record_of_irregular_reports_stays_small():
    squares = Events.ITERATION_COMPLETED(once=[n * n for n in range(1, 260)])
    validated("run", squares).run(range(260**2))
    record = json.loads(Path("run/run.json").read_text())
    assert len(record["reported_at"]["val/loss"]) == 100
    [panel] = page_data(report(Path("r.html"), "run", "--keys", "val/loss"))["panels"]
    assert panel["curves"][0]["x"][-61:-58] == [199**2, 200**2, 40410]  # Then the rows' own.


@pytest.mark.parametrize("sink", [sinks.HTML, sinks.DataFiles, lambda: sinks.HTML("a/b.html")])
def test_a_fresh_run_shows_no_picture_of_the_earlier_one(sink):
    job("run", sink())[0].run(range(3))
    assert page_data(report(Path("r.html"), "run"))["slides"]
    job("run", ())[0].run(range(3))
    assert page_data(report(Path("r.html"), "run"))["slides"] == []


def test_runs_below_a_url_are_found_and_ranked(url, capsys):
    for name, loss in {"a/0": 2, "b/0": 1}.items():
        train(f"{url}/{name}", [{"loss": 9}])  # It moves to earlier/.
        train(f"{url}/{name}", [{"loss": loss}], {"name": name})
    found = listed(capsys, url)
    assert column(found, "path") == [f"{url}/b/0", f"{url}/a/0"]
    assert [run["last"]["loss"] for run in found] == [1, 2]
    assert column(page_data(report(Path("r.html"), url))["runs"], "name") == ["a/0", "b/0"]


def test_a_resumed_run_and_a_branch_at_a_url_look_like_the_unbroken_run(url, capsys):
    def run(name, killed_at=10**6, **options):
        trainer = validated(f"{url}/{name}", to=sinks.HTML())
        trainer.extend(Checkpoint({}, **options))
        trainer.add_event_handler(Events.ITERATION_STARTED(once=killed_at), kill)
        with suppress(Killed):
            trainer.run(range(47), max_epochs=4)

    run("resumed", killed_at=120)
    run("branch", start_from=f"{url}/resumed")
    run("resumed")
    run("unbroken")
    found = listed(capsys, url)
    assert column(found, "status") == ["finished"] * 3
    best = {"value": 1, "epoch": 3, "iteration": 141}
    assert [each["best"]["val/loss"] for each in found] == [best] * 3
    page = page_data(report(Path("r.html"), url, "--keys", "val/*"))
    assert column(page["panels"][0]["curves"], "x") == [[47, 94, 141, 188]] * 3
    branch, resumed, unbroken = column(page["slides"], "frames")
    assert resumed == unbroken and branch == unbroken[1:]  # Earlier ones stay with its parent.


IMPORTED = """
import sys
from stoker.cli.main import main
main(["show", "runs"]), main(["show", "runs/early"]), main(["show", "runs", "--json"])
print(sorted({"torch", "numpy", "matplotlib", "fsspec", "tqdm"} & sys.modules.keys()))
"""


def test_show_imports_no_large_library(runs):
    printed = subprocess.check_output([sys.executable, "-c", IMPORTED], text=True)
    assert printed.splitlines()[-1] == "[]"
