"""A function that has proved slow no longer holds up the loop. The clock is the test's own."""

import sqlite3
import threading
import time
import weakref

import pytest
from parts import column, echo

from stoker import Engine, Events
from stoker.extensions import LogReport, backlog
from stoker.media import Text


class Slow:
    """Takes two seconds over its first row, and waits at the others until it is let go."""

    def __init__(self, now):
        self.now, self.rows, self.gate = now, [], threading.Event()

    def __call__(self, row):
        if not self.rows:
            self.now[0] += 2
        else:
            assert self.gate.wait(20)
        self.rows.append(row)


@pytest.fixture
def slow(monkeypatch):
    sink = Slow([0.0])
    monkeypatch.setattr(time, "perf_counter", lambda: sink.now[0])
    yield sink
    sink.gate.set()


def each_iteration(trainer, to):
    log = LogReport(trigger=(1, "iteration"), log_name=None, to=to)
    trainer.extend(log)
    return log


def test_the_loop_goes_on_and_the_sink_gets_every_row_by_the_end(slow):
    trainer, quick, seen = echo(), [], []
    log = each_iteration(trainer, [slow, quick.append])

    @trainer.on(Events.EPOCH_COMPLETED(priority=0))
    def let_go():
        seen.extend([len(slow.rows), len(quick)])
        slow.gate.set()

    with pytest.warns(UserWarning, match="Slow is slow.*thread of its own") as caught:
        trainer.run(range(50))
    assert (seen, len(caught)) == ([1, 50], 1)
    assert slow.rows == log.log


def test_rows_that_were_waiting_at_a_checkpoint_come_after_a_resume(slow):
    trainer, saved = echo(), []
    log = each_iteration(trainer, slow)

    @trainer.on(Events.EPOCH_COMPLETED(once=1, priority=0))
    def save():
        saved.extend([trainer.state_dict(), log.state_dict()])
        raise KeyboardInterrupt

    with pytest.warns(UserWarning) as caught, pytest.raises(KeyboardInterrupt):
        trainer.run(range(3), max_epochs=2)
    assert "the last 2 rows" in str(caught[-1].message)

    trainer, again = echo(), Slow(slow.now)
    again.rows = list(slow.rows)
    again.gate.set()
    log = each_iteration(trainer, again)
    trainer.load_state_dict(saved[0])
    log.load_state_dict(saved[1])
    trainer.run(range(3), max_epochs=2)
    assert column(again.rows, "iteration") == [1, 2, 3, 4, 5, 6]


def test_a_sink_that_is_stuck_does_not_keep_the_run_from_ending(slow, monkeypatch):
    monkeypatch.setattr(backlog, "_PATIENCE_SECONDS", 0.05)
    trainer = echo()
    each_iteration(trainer, slow)
    with pytest.warns(UserWarning) as caught:
        trainer.run(range(5))
    assert ["the last 4 rows" in str(warning.message) for warning in caught] == [False, True]


def test_media_do_not_pile_up_behind_it(slow):
    alive, counts = weakref.WeakSet(), []

    def step(batch):
        alive.add(text := Text(str(batch)))
        return {"text": text}

    trainer = Engine(step)
    each_iteration(trainer, slow)
    trainer.add_event_handler(Events.EPOCH_COMPLETED, lambda: counts.append(len(alive)))
    trainer.add_event_handler(Events.COMPLETED, slow.gate.set)
    with pytest.warns(UserWarning, match="is slow"):
        trainer.run(range(200))
    assert counts[0] < 20
    assert (len(slow.rows), slow.rows[-1]["text"].value) == (200, "199")


def test_a_sink_that_is_tied_to_its_thread_loses_no_row(slow):
    database = sqlite3.connect(":memory:")
    database.execute("create table log (iteration)")

    def insert(row):
        database.execute("insert into log values (?)", [row["iteration"]])
        slow.now[0] += 2

    trainer = echo()
    each_iteration(trainer, insert)
    with pytest.warns(UserWarning, match="is slow") as caught:
        trainer.run(range(30))
    assert len(caught) == 1
    assert [at for [at] in database.execute("select * from log")] == list(range(1, 31))
    database.close()


def test_a_failure_in_the_thread_is_warned_about_in_the_loops(slow):
    def flaky(row):
        slow.now[0] += 2
        if row["iteration"] == 4:
            raise OSError("server down")
        slow.rows.append(row)

    trainer = echo()
    each_iteration(trainer, flaky)
    with pytest.warns(UserWarning) as caught:
        trainer.run(range(6))
    assert "flaky failed with OSError: server down" in str(caught[1].message)
    assert column(slow.rows, "iteration") == [1, 2, 3, 5, 6]
