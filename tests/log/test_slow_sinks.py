"""A slow sink is warned about, and stays in the loop's thread. The clock is the test's own."""

import sqlite3
import threading
import time

import pytest
from parts import column, echo

from stoker import Engine, Events, sinks
from stoker.extensions import LogReport
from stoker.media import Text


@pytest.fixture
def sleep(monkeypatch):
    now = [0.0]
    monkeypatch.setattr(time, "perf_counter", lambda: now[0])
    return lambda seconds: now.__setitem__(0, now[0] + seconds)


def each_iteration(trainer, to):
    log = LogReport(trigger=(1, "iteration"), log_name=None, to=to)
    trainer.extend(log)
    return log


@pytest.mark.parametrize("kind", ["function", "Sink", "Table"])
def test_it_gets_every_row_at_once_and_in_the_loops_thread(kind, sleep):
    rows, quick, threads, counts = [], [], set(), []

    def upload(row):
        sleep(2)
        rows.append(row)
        threads.add(threading.current_thread())

    sink = upload
    if kind != "function":
        sink = type("upload", (getattr(sinks, kind),), {"__call__": staticmethod(upload)})()
    trainer = echo()
    log = each_iteration(trainer, [sink, quick.append])
    trainer.add_event_handler(LogReport.ROW_LOGGED, lambda: counts.append(len(rows)))
    with pytest.warns(UserWarning, match="upload is slow.*longer trigger") as caught:
        trainer.run(range(150))
    assert len(caught) == 1
    assert counts == list(range(1, 151))
    assert rows == quick == log.log
    assert threads == {threading.current_thread()}


def test_it_gets_the_media_of_every_row(sleep):
    texts = []

    def upload(row):
        sleep(2)
        texts.append(row["text"].value)

    trainer = Engine(lambda batch: {"text": Text(str(batch))})
    each_iteration(trainer, upload)
    with pytest.warns(UserWarning, match="is slow"):
        trainer.run(range(200))
    assert texts == [str(batch) for batch in range(200)]


def test_a_sink_that_is_tied_to_its_thread_loses_no_row(sleep):
    database = sqlite3.connect(":memory:")
    database.execute("create table log (iteration)")

    def insert(row):
        database.execute("insert into log values (?)", [row["iteration"]])
        sleep(2)

    trainer = echo()
    each_iteration(trainer, insert)
    with pytest.warns(UserWarning, match="is slow") as caught:
        trainer.run(range(30))
    assert len(caught) == 1
    assert [at for [at] in database.execute("select * from log")] == list(range(1, 31))
    database.close()


def test_a_failure_of_a_slow_sink_costs_only_that_row(sleep):
    rows = []

    def flaky(row):
        sleep(2)
        if row["iteration"] == 4:
            raise OSError("server down")
        rows.append(row)

    trainer = echo()
    each_iteration(trainer, flaky)
    with pytest.warns(UserWarning) as caught:
        trainer.run(range(6))
    assert "flaky failed with OSError: server down" in str(caught[1].message)
    assert column(rows, "iteration") == [1, 2, 3, 5, 6]


def test_a_sink_beside_a_much_slower_step_is_not_warned_about(sleep, recwarn):
    trainer = Engine(sleep)
    each_iteration(trainer, lambda row: sleep(2))
    trainer.run([10] * 5)
    assert recwarn.list == []


def test_rows_that_older_state_owes_to_a_slow_function_come_after_a_resume():
    trainer, saved = echo(), []
    log = each_iteration(trainer, ())
    trainer.add_event_handler(
        Events.EPOCH_COMPLETED(priority=0),
        lambda: saved.extend([trainer.state_dict(), log.state_dict()]),
    )
    trainer.run(range(3))
    del saved[1]["sink_states"]
    saved[1]["sinks"]["owed"] = {"append 1": 2}  # As da33741 wrote it, for the second of that name.

    trainer, quick, slow = echo(), [], []
    log = each_iteration(trainer, [quick.append, slow.append])
    trainer.load_state_dict(saved[0])
    log.load_state_dict(saved[1])
    trainer.run(range(3), max_epochs=2)
    assert column(quick, "iteration") == [4, 5, 6]
    assert column(slow, "iteration") == [2, 3, 4, 5, 6]
    assert log.state_dict()["sinks"]["owed"] == {}
