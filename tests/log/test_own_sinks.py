"""Sinks that users write, with nothing but the public `Sink`."""

import json
import os
import signal
from contextlib import suppress

import pytest
from jobs import Killed, kill
from parts import column, echo, files_in, timeless
from sink_parts import csv_rows, job

from stoker import Engine, Events, sinks
from stoker.extensions import Checkpoint, LogReport
from stoker.media import Image, Text


class Lines(sinks.Sink):
    def open(self, run, rows):
        self.file = (run.out / "lines.txt").open("w")
        for row in rows:
            self(row)

    def __call__(self, row):
        print(row["iteration"], row["loss"], file=self.file)

    def close(self):
        self.file.close()


class Texts(sinks.Sink):
    """Collects media, which the log's rows cannot bring back."""

    def __init__(self):
        self.texts = []

    def __call__(self, row):
        self.texts += [row["sample"].value] if "sample" in row else []

    def state_dict(self):
        return {"texts": self.texts}

    def load_state_dict(self, state):
        self.texts = state["texts"]


class Spy(sinks.Sink):
    """Notes its calls, and raises in the one that is named."""

    def __init__(self, fails_in=None):
        super().__init__()
        self.calls, self.fails_in = [], fails_in

    def note(self, call):
        self.calls.append(call)
        if call == self.fails_in:
            raise OSError("disk full")

    def open(self, run, rows):
        self.run, self.rows = run, rows
        self.note("open")

    def __call__(self, row):
        self.note("row")

    def flush(self):
        self.note("flush")

    def close(self):
        self.note("close")

    def state_dict(self):
        self.note("save")
        return {}

    def load_state_dict(self, state):
        self.note("load")


def train(out, to, epochs=3, killed_at=99):
    trainer, log = job(out, to)
    trainer.extend(Checkpoint({}, trigger=(7, "iteration")))
    trainer.add_event_handler(Events.ITERATION_STARTED(once=killed_at), kill)
    with suppress(Killed):
        trainer.run(range(5), max_epochs=epochs)
    return log


@pytest.mark.parametrize(
    ("first", "dropped"), [({"killed_at": 14}, ["9", "12"]), ({"epochs": 2}, ["9", "10"])]
)
def test_a_sink_drops_its_later_rows_after_a_resume(first, dropped, tmp_path):
    train(tmp_path / "unbroken", Lines())
    expected, file = (tmp_path / "unbroken/lines.txt").read_text(), tmp_path / "run/lines.txt"
    assert expected.split()[::2] == ["3", "6", "9", "12", "15"]

    train(tmp_path / "run", Lines(), **first)
    assert file.read_text().split()[4::2] == dropped
    train(tmp_path / "run", Lines())
    assert file.read_text() == expected


@pytest.mark.parametrize("first", [{"killed_at": 14}, {"epochs": 2}, {}])
def test_a_sinks_state_goes_on_as_in_an_unbroken_run(first, tmp_path):
    train(tmp_path, Texts(), **first)
    train(tmp_path, [sinks.CSV(), resumed := Texts()])
    assert resumed.texts == [f"text {iteration}" for iteration in (1, 4, 7, 10, 13)]


def test_an_extended_run_takes_its_last_row_out_of_a_sinks_state():
    trainer, _ = job(None, sink := Texts(), log_name=None)
    trainer.run(range(4), max_iters=4)
    assert sink.texts == ["text 1", "text 4"]
    trainer.run(range(4), max_iters=9)
    assert sink.texts == ["text 1", "text 4", "text 7"]


def test_state_is_not_given_to_the_wrong_sink(tmp_path):
    train(tmp_path, Texts(), killed_at=8)
    added, kept = Spy(), Texts()
    with pytest.warns(UserWarning, match="'Spy', 'Texts'.*without their state.*state_key"):
        train(tmp_path, [added, kept], killed_at=8)
    assert ("load" in added.calls, kept.texts) == (False, [])

    added, kept = Spy(), Texts()
    added.state_key = "spy"
    train(tmp_path, [added, kept], killed_at=8)
    assert ("load" in added.calls, kept.texts) == (False, ["text 1", "text 4"])


def test_open_comes_after_the_state_and_tells_the_run_and_its_rows(tmp_path):
    train(tmp_path / "digits", first := Spy(), killed_at=11)
    log = train(tmp_path / "digits", second := Spy())
    assert (first.calls[0], first.rows) == ("open", [])
    assert set(second.calls[: second.calls.index("open")]) == {"load"}
    assert second.rows == log.log[:2]
    second.rows[0].clear()
    assert log.log[0]["iteration"] == 3
    run = second.run
    assert (run.name, run.config, run.out) == ("digits", None, tmp_path / "digits")
    assert run.id == json.loads((run.out / "run.json").read_text())["id"]


def test_a_run_without_a_folder_has_no_name():
    job(None, spy := Spy(), log_name=None)[0].run([0])
    assert (spy.run.name, spy.run.out) == (None, None)


@pytest.mark.parametrize(
    "end",
    [
        lambda engine: None,
        Engine.terminate,
        lambda engine: engine.terminate(skip_completed=True),
        lambda engine: 1 / 0,
        lambda engine: kill(),
        lambda engine: os.kill(os.getpid(), signal.SIGINT),
    ],
)
def test_a_sink_is_flushed_and_closed_once_however_the_run_ends(end, tmp_path):
    trainer, _ = job(tmp_path, spy := Spy())
    trainer.add_event_handler(Events.ITERATION_COMPLETED(once=4), end)
    with suppress(ZeroDivisionError, Killed, KeyboardInterrupt):
        trainer.run(range(9))
    assert spy.calls[-2:] == ["flush", "close"]
    assert spy.calls.count("open") == spy.calls.count("close") == 1


def test_a_pause_flushes_a_sink_and_leaves_it_open(tmp_path):
    trainer, _ = job(tmp_path, spy := Spy())
    trainer.add_event_handler(Events.ITERATION_COMPLETED(once=4), Engine.interrupt)
    trainer.run(range(9))
    assert spy.calls == ["open", "row", "flush"]
    trainer.run()
    assert spy.calls.count("open") == spy.calls.count("close") == 1


def test_state_that_is_loaded_during_a_run_closes_and_reopens_a_sink(tmp_path):
    trainer, log = job(tmp_path, spy := Spy())
    trainer.add_event_handler(
        Events.ITERATION_STARTED(once=5), lambda: log.load_state_dict(log.state_dict())
    )
    trainer.run(range(6))
    assert spy.calls[:8] == ["open", "row", "save", "flush", "close", "load", "open", "row"]
    assert column(spy.rows, "iteration") == [3]


@pytest.mark.parametrize("method", ["open", "row", "flush", "close", "save", "load"])
def test_a_failure_in_any_method_costs_only_a_warning(method, tmp_path):
    train(tmp_path, [Spy(), Spy()], killed_at=8)
    with pytest.warns(UserWarning, match="Spy failed with OSError: disk full"):
        log = train(tmp_path, spies := [Spy(fails_in=method), Spy()])
    assert column(log.log, "iteration") == [3, 6, 9, 12, 15]
    assert [spy.calls[-1] for spy in spies] == ["close", "close"]


def test_a_sink_without_call_is_told_so():
    with pytest.warns(UserWarning, match="must define __call__"):
        job(None, sinks.Sink(), log_name=None)[0].run([0])


class Caption(sinks.Sink):
    output_name, key_patterns, media_types = "caption.txt", ("sample", "picture", "los"), (Text,)

    def open(self, run, rows):
        self.run = run

    def __call__(self, row):
        with self.run.files.write(self.output_name) as file:
            file.write(row["sample"].value.encode())


def test_what_a_sink_declares_is_checked_as_for_a_built_in_one(tmp_path):
    with pytest.raises(ValueError, match="both write 'caption.txt'"):
        job(tmp_path, [Caption(), Caption()])

    (tmp_path / "caption.txt").write_text("another run's")
    with pytest.warns(UserWarning) as caught:
        log = train(tmp_path, first := Caption(), epochs=2)
        train(tmp_path, second := Caption())
    assert "'picture', but shows no Image" in str(caught[0].message)
    assert "Did you mean 'loss'" in str(caught[1].message)
    assert list(log.state_dict()["before_end"]["media"]) == ["sample"]
    assert (first.run.own_outputs, second.run.own_outputs) == (set(), {"caption.txt"})
    assert (tmp_path / "caption.txt").read_text() == "text 13"
    assert (tmp_path / "earlier/1/caption.txt").read_text() == "another run's"


def test_only_a_lightweight_sink_shares_the_logs_rows():
    class Keep(sinks.Sink):
        def open(self, run, rows):
            self.rows = rows

        def __call__(self, row):
            self.row = row

    class Share(Keep):
        lightweight = True

    trainer = echo()
    trainer.extend(log := LogReport(log_name=None, to=[copied := Keep(), shared := Share()]))
    trainer.run([1])
    assert shared.row is log.log[0] is not copied.row
    assert shared.rows is log.log is not copied.rows


class Doubling:
    def __call__(self, row):
        self.pictures = getattr(self, "pictures", 0) + isinstance(row.get("picture"), Image)
        row["loss"] *= 2
        super().__call__(row)


@pytest.mark.parametrize("through", ["a mixin", "its own method"])
def test_a_subclass_of_a_built_in_sink_gets_a_copy_of_every_row_with_all_media(through, tmp_path):
    class Mixed(Doubling, sinks.CSV):
        pass

    class Own(Mixed):
        def __call__(self, row):
            super().__call__(row)

    kind = Mixed if through == "a mixin" else Own
    plain = train(tmp_path / "plain", ())
    train(tmp_path / "run", kind(keys="loss"), killed_at=8)
    log = train(tmp_path / "run", sink := kind(keys="loss"))
    assert timeless(log.log) == timeless(plain.log)
    assert sink.pictures == 3  # The first was waiting in the window at the checkpoint.
    written = [float(row["loss"]) for row in csv_rows(tmp_path / "run/log.csv")]
    assert written[2:] == [2 * row["loss"] for row in log.log[2:]]


def test_older_state_without_sinks_is_taken_to_be_from_the_same_ones(tmp_path):
    trainer, log = job(tmp_path, sinks.CSV())
    trainer.run(range(3))
    position, state = trainer.state_dict(), log.state_dict()
    del state["sinks"], state["sink_states"], state["before_end"]["sink_states"]

    trainer, log = job(tmp_path, sinks.CSV())
    trainer.load_state_dict(position)
    log.load_state_dict(state)
    trainer.run(range(3), max_epochs=2)
    assert column(csv_rows(tmp_path / "log.csv"), "iteration") == ["3", "6"]
    assert files_in(tmp_path) == ["log", "log.csv"]
