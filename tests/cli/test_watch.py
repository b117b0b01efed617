"""What `stoker report --watch` reads and draws, one update at a time."""

import json
import math
from pathlib import Path

import psutil
import pytest
from parts import column, echo
from sink_parts import page_data
from sweep_parts import train, validated, write_foreign_runs, write_log

from stoker import Events, read_log, sinks
from stoker.cli.report import Report
from stoker.extensions import LogReport
from stoker.log.reader import LogFollower
from stoker.plotting.goals import Goals
from stoker.reporting.keys import Keys
from stoker.storage.opening import Opened


@pytest.fixture
def watch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    reports = []

    def started(*paths, **goals):
        reports.append(Report(paths, "page.html", None, None, Keys(None), Goals(**goals)))
        reports[-1].update(is_first=True)
        return reports[-1].update

    yield started
    for report in reports:
        report.runs.close()


def curves():
    panels = page_data(Path("page.html"))["panels"]
    return {curve["label"]: curve["y"] for panel in panels for curve in panel["curves"]}


@pytest.mark.skipif(not psutil.LINUX, reason="only Linux counts the bytes that a process reads")
@pytest.mark.parametrize("name", ["log", "log.jsonl"])
def test_an_update_reads_only_the_new_rows(name, watch):
    for other in "ab":
        train(f"runs/{other}", [{"loss": 1}] * 300, {"notes": "long " * 1000})
    trainer, log = echo(out="runs/live"), LogReport(trigger=(1, "iteration"), log_name=name)
    trainer.extend(log)
    sizes, updates = [], []

    @trainer.on(Events.ITERATION_STARTED(once=[301, 302, 303]))
    def look():
        log.state_dict()
        updates[:] = updates or [watch("runs")]
        before = psutil.Process().io_counters().read_chars
        updates[0]()
        sizes.append(psutil.Process().io_counters().read_chars - before)

    trainer.run([*range(300), math.nan, 7, 8])
    assert curves()["live: loss"] == [*range(300), None, 7]
    assert max(sizes) < 1500 < Path("runs/live", name).stat().st_size / 10
    written = Path("page.html").stat().st_mtime_ns
    updates[0]()
    assert Path("page.html").stat().st_mtime_ns != written
    written = Path("page.html").stat().st_mtime_ns
    updates[0]()
    assert Path("page.html").stat().st_mtime_ns == written


@pytest.mark.parametrize("layout", ["array", "lines", "indented"])
def test_a_follower_has_the_logs_rows_after_any_change(layout, tmp_path):
    path, rows = tmp_path / "log.jsonl", []
    follower, log = LogFollower(), Opened(path, None)
    for values in (
        [],
        [1],
        [1, 2, "NaN"],
        [1, 2],
        [1, 2, ["NaN"]],
        [1, 5, 6, 7],
        [1, 5, 6, 7, 7],
        [8],
    ):
        written = [{"loss": value} for value in values]
        lines = "".join(f"{json.dumps(row)}\n" for row in written)
        torn = '{"loss": 1' if written else ""
        whole = json.dumps(written, indent=4 if layout == "indented" else None)
        path.write_text(lines + torn if layout == "lines" else whole)
        new, are_all = follower.read(log)
        rows = new if are_all else rows + new
        assert repr(rows) == repr(read_log(path))
        assert follower.read(log) == ([], False)


def test_it_waits_for_runs_and_keys_and_outlasts_a_damaged_log(watch, capsys):
    update = watch("runs", minimize="val/loss")
    assert page_data(Path("page.html"))["runs"] == []
    write_log(Path("runs/a"), [{"loss": 1}])
    update()
    Path("runs/a/log").write_text('[{"loss"')
    update()
    update()
    assert curves() == {"loss": [1]}
    write_log(Path("runs/a"), [{"loss": 2, "val/loss": 3}])
    update()
    assert curves() == {"loss": [2], "val/loss": [3]}
    missing, damaged = capsys.readouterr().err.splitlines()
    assert "runs does not exist" in missing and "cannot be read" in damaged


def test_a_picture_that_comes_before_its_row_gets_its_moment_with_the_row(watch):
    validated("run", to=sinks.HTML()).run(range(47), max_epochs=2)
    rows = Path("run/log").read_text()
    Path("run/log").write_text(json.dumps(json.loads(rows)[:4]))
    update = watch("run")
    Path("run/log").write_text(rows)
    update()
    [slide] = page_data(Path("page.html"))["slides"]
    assert column(slide["frames"], "at") == ["epoch 1, iteration 47", "epoch 2, iteration 94"]


@pytest.mark.parametrize("is_at_url", [False, True])
def test_it_follows_other_libraries_logs(is_at_url, watch, url, bucket):
    def publish():
        return bucket.put("runs/", url, recursive=True) if is_at_url else None

    write_foreign_runs(Path("runs"))
    train("runs/own", [{"val/loss": 3}])
    publish()
    update = watch(url if is_at_url else "runs")
    state = json.loads(Path("runs/trainer/checkpoint-2/trainer_state.json").read_text())
    state["log_history"].append({"epoch": 2.0, "eval_loss": 0.5, "step": 10})
    Path("runs/trainer/checkpoint-10").mkdir()
    Path("runs/trainer/checkpoint-10/trainer_state.json").write_text(json.dumps(state, indent=2))
    for name, line in {"keras/history": "2,3,7\r\n", "lightning/metrics": "1,3,,8\n"}.items():
        with open(f"runs/{name}.csv", "a", newline="") as file:
            file.write(line)
    publish()
    update()
    assert {label: y for label, y in curves().items() if "val" in label} == {
        "keras: val_loss": [6, 1, 7],
        "lightning: val_loss": [4, 8],
        "own: val/loss": [3],
        "trainer: eval_loss": [2, 0.5],
    }


def test_at_a_url_it_fetches_only_the_run_that_changed(watch, url, proxy):
    for name in "ab":
        train(f"{url}/{name}", [{"loss": 1}])
    update = watch(url)
    train(f"{url}/b", [{"loss": 2}, {"loss": 3}])
    before = len(proxy.requests)
    update()
    assert curves() == {"a: loss": [1], "b: loss": [2, 3]}
    fetched = [path for _, path, _ in proxy.requests[before:]]
    assert any("/b/log" in path for path in fetched) and not any("/a/" in path for path in fetched)
    assert column(page_data(Path("page.html"))["runs"], "status") == ["finished"] * 2
