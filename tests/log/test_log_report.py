import io
import math
import os
import random
import signal
import subprocess
import sys
import time

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from parts import column, echo, files_in, idle, read_rows, timeless

from stoker import Engine, Events, Priority, report
from stoker.extensions import Evaluate, LogReport
from stoker.media import Text, Vector

FORMATS = ["log", "log.jsonl"]


def logged(engine, **kwargs):
    log = LogReport(**{"log_name": None if engine.out is None else "log", **kwargs})
    engine.extend(log)
    return log


def counting(**kwargs):
    return Engine(lambda engine, batch: 1 / engine.state.iteration, **kwargs)


@pytest.mark.parametrize("name", FORMATS)
def test_a_row_has_the_means_and_the_counters_and_reaches_the_file(name, tmp_path):
    trainer = echo(out=tmp_path / "new" / "run")
    log = logged(trainer, log_name=name)
    trainer.run([1, 2], max_epochs=2)

    assert timeless(log.log) == [
        {"loss": 1.5, "epoch": 1, "iteration": 2},
        {"loss": 1.5, "epoch": 2, "iteration": 4},
    ]
    assert 0 < log.log[0]["elapsed_time"] < log.log[1]["elapsed_time"]
    assert read_rows(trainer.out / name) == log.log
    assert files_in(trainer.out) == [name]


@given(period=st.integers(1, 9), size=st.integers(1, 5), iterations=st.integers(1, 20))
def test_windows_cover_every_iteration_once(period, size, iterations):
    trainer = Engine(lambda engine, batch: engine.state.iteration)
    log = logged(trainer, trigger=(period, "iteration"))
    trainer.run(range(size), max_iters=iterations)

    values = list(range(1, iterations + 1))
    windows = [values[i : i + period] for i in range(0, iterations, period)]
    assert column(log.log, "loss") == [sum(window) / len(window) for window in windows]
    assert column(log.log, "iteration") == [window[-1] for window in windows]


@pytest.mark.parametrize("trigger", [(1, "epoch"), (2, "iteration")])
@pytest.mark.parametrize("order", [1, -1])
def test_training_validation_and_handlers_share_one_row(trigger, order):
    trainer, log = echo(), LogReport(trigger=trigger, log_name=None)
    trainer.extend(*[log, Evaluate(None, echo(), [5])][::order])
    trainer.add_event_handler(
        Events.EPOCH_COMPLETED, lambda e: report({"twice": 2 * e.state.metrics["val/loss"]})
    )
    trainer.run([1, 3])
    assert timeless(log.log) == [
        {"loss": 2, "val/loss": 5, "twice": 10, "epoch": 1, "iteration": 2}
    ]


@pytest.mark.parametrize("name", FORMATS)
def test_non_finite_numbers_are_strict_json_and_harm_nothing_else(name, tmp_path):
    values = {"nan": math.nan, "up": math.inf, "down": -math.inf, "fine": 1.5}
    trainer = Engine(lambda batch: values, out=tmp_path)
    log = logged(trainer, log_name=name, postprocess=lambda row: row.update(deep=[{"x": math.nan}]))
    trainer.run(range(2))

    spelled = {"nan": "NaN", "up": "Infinity", "down": "-Infinity", "deep": [{"x": "NaN"}]}
    assert read_rows(tmp_path / name) == [log.log[0] | spelled]
    assert math.isnan(log.log[0]["nan"])
    assert log.log[0]["fine"] == 1.5


def test_keys_stay_text(tmp_path):
    keys = ['a"b', "line\nbreak", "{braces}", "[bold]", "../x", "損失", "\udc80"]
    trainer = Engine(lambda batch: dict.fromkeys([*keys, "other"], 1), out=tmp_path)
    logged(trainer, keys=keys, log_name="log.jsonl")
    trainer.run([0])
    assert list(read_rows(tmp_path / "log.jsonl")[0])[:-3] == keys


@pytest.mark.parametrize("key", ["epoch", "iteration", "elapsed_time"])
def test_a_reported_counter_keeps_both_values(key):
    trainer = Engine(lambda batch: {key: 99})
    log = logged(trainer)
    with pytest.warns(UserWarning, match=f"reported/{key}") as caught:
        trainer.run([0], max_epochs=2)
    assert len(caught) == 1
    assert column(log.log, f"reported/{key}") == [99, 99]
    assert log.log[0][key] < log.log[1][key] < 99


@pytest.mark.parametrize("keys", [["loss", "val/*", "epoch"], iter(["loss", "val/loss"])])
def test_keys_pick_what_is_logged(keys):
    trainer = Engine(lambda batch: {"loss": 1, "other": 2})
    trainer.extend(Evaluate(None, echo(), [5], trigger=(2, "epoch")))
    log = logged(trainer, keys=keys)
    trainer.run([0], max_epochs=2)
    assert timeless(log.log)[1] == {"loss": 1, "val/loss": 5, "epoch": 2, "iteration": 2}


@pytest.mark.parametrize("limit", [{"max_epochs": 3}, {"max_iters": 1}])
def test_a_key_that_is_never_reported_is_warned_about_once(limit):
    trainer = echo()
    logged(trainer, keys="los")
    with pytest.warns(UserWarning, match=r"'los'.*\['loss'\]") as caught:
        trainer.run([1, 2], **limit)
    assert len(caught) == 1


@pytest.mark.parametrize(
    "postprocess",
    [
        lambda row: row.update(twice=torch.tensor(2 * row["loss"]), counts=np.arange(2)),
        lambda row: {**row, "twice": np.float32(2 * row["loss"]), "counts": (0, 1)},
        lambda row: row.update(twice=2) or row.setdefault("counts", [0, 1]),
    ],
)
def test_postprocess_edits_the_row_for_the_log_the_file_and_the_sinks(postprocess, tmp_path):
    trainer, sent = echo(out=tmp_path), []
    log = logged(trainer, postprocess=postprocess, to=sent.append)
    trainer.run([1])
    assert timeless(log.log) == [
        {"loss": 1, "epoch": 1, "iteration": 1, "twice": 2, "counts": [0, 1]}
    ]
    assert read_rows(tmp_path / "log") == sent == log.log


def test_what_json_cannot_hold_is_named_and_earlier_rows_are_kept(tmp_path):
    trainer = echo(out=tmp_path)
    logged(trainer, postprocess=lambda row: row.update(odd=object() if row["epoch"] > 1 else 0))
    with pytest.raises(TypeError, match="'odd'"):
        trainer.run([1], max_epochs=2)
    assert column(read_rows(tmp_path / "log"), "epoch") == [1]


def test_each_name_of_a_template_holds_the_rows_up_to_its_last(tmp_path):
    for _ in range(2):
        (tmp_path / "logs").mkdir(exist_ok=True)
        (tmp_path / "logs" / "notes.json").write_text("mine")
        trainer = echo(out=tmp_path)
        log = logged(trainer, trigger=(1, "iteration"), log_name="logs/{epoch:02d}.json")
        trainer.run([1, 2], max_epochs=2)

    assert read_rows(tmp_path / "logs/01.json") == log.log[:2]
    assert read_rows(tmp_path / "logs/02.json") == log.log
    assert files_in(tmp_path) == [
        "earlier/1/logs/01.json",
        "earlier/1/logs/02.json",
        "logs/01.json",
        "logs/02.json",
        "logs/notes.json",
    ]


def test_a_template_that_names_a_missing_key_is_explained(tmp_path):
    trainer = echo(out=tmp_path)
    logged(trainer, log_name="log_{los}")
    with pytest.raises(ValueError, match="no 'los'.*'loss'"):
        trainer.run([1])


@pytest.mark.parametrize(
    ("arguments", "fix"),
    [
        ({"log_name": "log_{}"}, "log_{epoch}"),
        ({"log_name": "log_{epoch"}, "log_{epoch}"),
        ({"log_name": "{elapsed_time:d}"}, "log_{epoch}"),
        ({"log_name": False}, "None writes no file"),
        ({"log_name": "../log"}, "inside the run's folder"),
        ({"log_name": ""}, "inside the run's folder"),
        ({"keys": (1, "epoch")}, "names or patterns"),
        ({"postprocess": {}}, "function"),
        ({"to": ["table"]}, "sinks.Table"),
        ({"trigger": (0, "epoch")}, "whole n"),
        ({"trigger": None}, "whole n"),
    ],
)
def test_bad_arguments_fail_on_attaching(arguments, fix, tmp_path):
    with pytest.raises((TypeError, ValueError), match=fix):
        logged(echo(out=tmp_path), **arguments)


def test_a_log_needs_a_folder_and_a_name_of_its_own(tmp_path):
    with pytest.raises(ValueError, match=r"LogReport.*out="):
        echo().extend(LogReport())
    with pytest.raises(ValueError, match="both write 'log'"):
        echo(out=tmp_path).extend(LogReport(), LogReport())
    (tmp_path / "file").touch()
    with pytest.raises(NotADirectoryError, match="folder"):
        echo(out=tmp_path / "file")


def test_a_change_of_directory_does_not_split_the_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    trainer = echo(out="run")
    logged(trainer)
    trainer.add_event_handler(Events.EPOCH_STARTED(once=2), os.chdir, "run")
    trainer.run([1], max_epochs=2)
    assert len(read_rows(tmp_path / "run" / "log")) == 2


def test_what_handlers_report_at_the_end_reaches_the_log():
    trainer = echo()
    log = logged(trainer)
    trainer.add_event_handler(Events.COMPLETED, report, {"test/loss": 7})
    trainer.run([1])
    assert timeless(log.log)[1:] == [{"test/loss": 7, "epoch": 1, "iteration": 1}]


@pytest.mark.parametrize("name", [*FORMATS, "log_{iteration}"])
@pytest.mark.parametrize("process", ["same", "new"])
def test_an_extended_run_takes_its_last_row_back(name, process, tmp_path):
    def start(folder):
        trainer = counting(out=tmp_path / folder)
        trainer.add_event_handler(Events.COMPLETED, report, {"final": 1})
        return trainer, logged(trainer, trigger=(4, "iteration"), log_name=name)

    trainer, unbroken = start("unbroken")
    trainer.run(range(3), max_epochs=5)

    trainer, log = start("extended")
    trainer.run(range(3), max_epochs=2)
    assert column(log.log, "iteration") == [4, 6]
    if process == "new":
        saved = io.BytesIO()
        torch.save([trainer.state_dict(), log.state_dict()], saved)
        trainer, log = start("extended")
        states = torch.load(io.BytesIO(saved.getvalue()), weights_only=True)
        trainer.load_state_dict(states[0])
        log.load_state_dict(states[1])
    trainer.run(range(3), max_epochs=5)

    assert timeless(log.log) == timeless(unbroken.log)
    assert column(log.log, "elapsed_time") == sorted(column(log.log, "elapsed_time"))
    assert files_in(tmp_path / "extended") == files_in(tmp_path / "unbroken")
    assert read_rows(trainer.out / name.format(iteration=15)) == log.log


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("loaded", ["before the run", "by a handler"])
def test_saved_state_goes_on_inside_a_window_and_drops_later_rows(name, loaded, tmp_path):
    def start():
        trainer = counting(out=tmp_path)
        return trainer, logged(trainer, trigger=(4, "iteration"), log_name=name)

    trainer, first = start()
    saved = []
    trainer.add_event_handler(
        Events.EPOCH_COMPLETED(once=2, priority=0),
        lambda: saved.extend([trainer.state_dict(), first.state_dict()]),
    )
    trainer.run(range(3), max_epochs=5)

    trainer, second = start()

    def load():
        trainer.load_state_dict(saved[0])
        second.load_state_dict(saved[1])

    load() if loaded == "before the run" else trainer.add_event_handler(Events.STARTED, load)
    trainer.run(range(3), max_epochs=5)
    assert timeless(read_rows(tmp_path / name)) == timeless(first.log)
    assert files_in(tmp_path) == [name]


@pytest.mark.parametrize("name", FORMATS)
def test_a_run_from_scratch_moves_earlier_logs_aside(name, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    trainer = echo(out=tmp_path)
    logged(trainer, log_name=name)
    trainer.run([1])
    trainer.run([2])
    trainer = echo(out=tmp_path)
    logged(trainer, log_name=name)
    trainer.load_state_dict({"epoch": 1, "epoch_length": 1, "max_epochs": 2})  # Without its log.
    trainer.run([3])

    places = [f"earlier/1/{name}", f"earlier/2/{name}", name]
    assert files_in(tmp_path) == [*places, "notes.txt"]
    assert [column(read_rows(tmp_path / place), "loss") for place in places] == [[1], [2], [3]]


def test_loaded_rows_do_not_overwrite_the_log_of_another_run(tmp_path):
    trainers = [echo(out=tmp_path / folder) for folder in ("a", "b", "b")]
    logs = [logged(trainer) for trainer in trainers]
    trainers[0].run([1])
    trainers[1].run([2])
    trainers[2].load_state_dict(trainers[0].state_dict())
    logs[2].load_state_dict(logs[0].state_dict())
    trainers[2].run([3], max_epochs=2)
    assert column(read_rows(tmp_path / "b/log"), "loss") == [1, 3]
    assert column(read_rows(tmp_path / "b/earlier/1/log"), "loss") == [2]


def fail(engine):
    raise KeyboardInterrupt


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize(
    ("end", "rows"),
    [
        (Engine.terminate, 1501),
        (lambda e: e.terminate(True), 1501),
        (Engine.interrupt, 1500),
        (fail, 1500),
    ],
)
def test_the_file_is_complete_however_run_ends(name, end, rows, tmp_path):
    trainer = counting(out=tmp_path)
    log = logged(trainer, trigger=(2, "iteration"), log_name=name)
    trainer.add_event_handler(Events.ITERATION_COMPLETED(once=3001), end)
    try:
        trainer.run(range(10_000))
    except KeyboardInterrupt:
        assert end is fail
    assert len(log.log) == rows
    assert read_rows(tmp_path / name) == log.log


@pytest.mark.parametrize("name", FORMATS)
def test_slow_rows_are_in_the_file_at_once_and_fast_ones_at_state_dict(name, tmp_path, monkeypatch):
    now = [0.0]
    monkeypatch.setattr(time, "perf_counter", lambda: now[0])

    def clock():
        now[0] += 0.001  # So each write takes a millisecond.
        return now[0]

    trainer, lengths = Engine(lambda pause: now.__setitem__(0, now[0] + pause), out=tmp_path), []
    log = logged(trainer, trigger=Events.ITERATION_COMPLETED, log_name=name)
    monkeypatch.setattr(time, "perf_counter", clock)

    @trainer.on(Events.ITERATION_COMPLETED(once=[199, 200, 201, 202, 203], priority=0))
    def count_rows():
        if trainer.state.iteration == 201:
            log.state_dict()
        lengths.append(len(read_rows(tmp_path / name)))

    trainer.run([0] * 201 + [1, 1])
    assert lengths[:2] != [199, 200]  # A write may be due at one of them.
    assert lengths[2:] == [201, 202, 203]


WRITER = """
import itertools, sys
from stoker import Engine
from stoker.extensions import LogReport

trainer = Engine(lambda i: {f"key {k}": i for k in range(3)}, out=sys.argv[1])
trainer.extend(LogReport(trigger=(1, "iteration")))
trainer.run(itertools.count())
"""


def test_a_reader_never_sees_a_torn_array_even_after_kill_9(tmp_path):
    rng, sizes = random.Random(0), set()
    with subprocess.Popen([sys.executable, "-c", WRITER, tmp_path]) as writer:
        try:
            while writer.poll() is None and not (tmp_path / "log").exists():
                time.sleep(0.01)
            for freeze in range(20_000):
                if freeze >= 200 and len(sizes) > 1:
                    break
                # Frozen at a random moment, the folder is as a kill there would leave it.
                time.sleep(rng.uniform(0, 0.002))
                writer.send_signal(signal.SIGSTOP)
                sizes.add(len(read_rows(tmp_path / "log")))
                writer.send_signal(signal.SIGCONT)
        finally:
            writer.kill()
    rows = read_rows(tmp_path / "log")
    assert len(sizes) > 1
    assert column(rows, "iteration") == list(range(1, len(rows) + 1))


FULL_DISK = """
import resource, sys
from stoker import Engine
from stoker.extensions import LogReport

trainer, log = Engine(lambda i: i, out=sys.argv[1]), LogReport()
trainer.extend(log)
trainer.run([0], max_epochs=3)
resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
trainer.run([0], max_epochs=100)
"""


def test_a_write_that_fails_is_raised_and_leaves_a_whole_log(tmp_path):
    command = [sys.executable, "-c", FULL_DISK, tmp_path]
    result = subprocess.run(command, capture_output=True, text=True)
    assert "File too large" in result.stderr
    assert len(read_rows(tmp_path / "log")) >= 3
    assert files_in(tmp_path) == ["log"]


def test_the_latest_media_go_to_sinks_and_not_into_the_log():
    trainer, sent = Engine(lambda i: {"v": Vector([i]), "t": Text("x")} if i < 2 else None), []
    log = logged(trainer, trigger=(3, "iteration"), to=[sent.append])
    trainer.run(range(6))
    assert sent[0]["v"].value.tolist() == [1]
    assert [set(row) - set(log.log[0]) for row in sent] == [{"v", "t"}, set()]
    assert set(log.log[0]) == {"epoch", "iteration", "elapsed_time"}


def test_a_sink_that_fails_or_edits_costs_one_warning_and_nothing_else():
    def vandal(row):
        row.clear()
        raise OSError("server down")

    trainer, sent = echo(), []
    log = logged(trainer, to=[vandal, sent.append])
    with pytest.warns(UserWarning, match="vandal.*server down") as caught:
        trainer.run([1], max_epochs=3)
    assert len(caught) == 1
    assert column(sent, "loss") == column(log.log, "loss") == [1, 1, 1]


def test_a_slow_sink_is_warned_about(monkeypatch):
    now = [0.0]
    monkeypatch.setattr(time, "perf_counter", lambda: now[0])

    def dawdle(row):
        now[0] += 0.6

    trainer = idle()
    logged(trainer, to=dawdle)
    with pytest.warns(UserWarning, match="dawdle is slow") as caught:
        trainer.run([0], max_epochs=5)
    assert len(caught) == 1


def test_the_log_is_a_reader_and_later_handlers_still_see_their_own_event():
    trainer, seen = echo(), []
    log = logged(trainer)
    for priority in (Priority.READER + 1, Priority.READER - 1):
        trainer.add_event_handler(
            Events.EPOCH_COMPLETED(priority=priority),
            lambda e: seen.append((len(log.log), e.last_event_name)),
        )
    trainer.run([1])
    assert seen == [(0, Events.EPOCH_COMPLETED), (1, Events.EPOCH_COMPLETED)]


def test_a_last_row_without_an_evaluation_does_not_fail_the_run(tmp_path):
    def add_gap(row):
        row["gap"] = row["val/loss"] - row["loss"]

    trainer = echo(out=tmp_path)
    trainer.extend(Evaluate(None, echo(), [5]))
    log = logged(trainer, postprocess=add_gap, log_name="log_{val/loss:.0f}")
    with pytest.warns(UserWarning, match="'val/loss'.*last row"):
        trainer.run([1, 1], max_iters=3)
    assert column(read_rows(tmp_path / "log_5"), "gap") == [4, None]
    trainer.run([1, 1], max_iters=5)
    assert column(log.log, "gap") == [4, 4]
    assert read_rows(tmp_path / "log_5") == log.log


def test_a_key_from_a_final_evaluation_is_not_warned_about():
    trainer = echo()
    trainer.extend(Evaluate(None, echo(), [5], name="test", trigger=Events.COMPLETED))
    log = logged(trainer, keys=["loss", "test/loss"])
    trainer.run([1], max_epochs=2)
    assert column(log.log, "test/loss") == [None, None, 5]


def test_json_lines_can_be_followed_through_one_open_file(tmp_path):
    trainer, readers = echo(out=tmp_path), []
    log = logged(trainer, log_name="log.jsonl")

    @trainer.on(Events.EPOCH_COMPLETED(priority=0))
    def follow():
        log.state_dict()
        readers[:] = readers or [(tmp_path / "log.jsonl").open()]

    trainer.run([1], max_epochs=3)
    with readers[0] as reader:
        assert len(reader.readlines()) == 3
