"""Turns each window of reports into a row of the log."""

import math
import os
import sys
import time
import weakref
from collections.abc import Callable, Mapping
from typing import Any

from stoker.engine import EndEvents, Engine, Extension, Trigger, required_trigger
from stoker.events import EventEnum, Events, Priority
from stoker.extensions.missing_keys import KeyStatus, key_status, not_reported, writer_never_ran
from stoker.log.file import LogFile, LogName
from stoker.log.rows import COUNTERS, Row, plain_row
from stoker.log.sink_manager import SinkManager, SinksLike
from stoker.media import from_state, to_state
from stoker.messages import describe, warn
from stoker.reporting.keys import Keys, KeysLike
from stoker.reporting.window import Window
from stoker.storage.record import RunRecord
from stoker.storage.tables import Table


class LogEvents(EventEnum):
    BEFORE_ROW = "before_row"
    ROW_LOGGED = "row_logged"


class LogReport(Extension):
    """Logs the means of what was reported: one row on each trigger, to a file and to sinks.

    A row has the means of the window since the last row, and `epoch`, `iteration` and
    `elapsed_time` in seconds. A reported key with one of those three names is logged as
    `reported/epoch` and so on.

    - What `STARTED` handlers report falls into the first window. To give a first evaluation a row
      of its own, give the log the same trigger: `Events.STARTED | Events.EPOCH_COMPLETED`.
    - A run that finishes inside a window logs that window too, with whatever `COMPLETED` handlers
      report. If the run is then extended, that row is removed and the window goes on.
    - The file may lag while rows come fast. It is complete and synced whenever `run` returns or
      raises, and after `state_dict()`.

    >>> trainer = Engine(lambda batch: {"loss": batch})
    >>> log = LogReport(trigger=(2, "iteration"), log_name=None)
    >>> trainer.extend(log)
    >>> _ = trainer.run([4.0, 2.0, 1.0])
    >>> [(row["iteration"], row["loss"]) for row in log.log]
    [(2, 3.0), (3, 1.0)]

    Args:
        keys: Names or glob patterns of the keys to log. By default all. One that is never
            reported gets a warning.
        trigger: When to log a row.
        postprocess: A function that edits the row in place before it is stored, written or sent.
            If it reads a key that the run's last, partial window lacks, that row is logged as it
            is, with a warning.
        log_name: The file in the engine's `out`, or `None` for no file. It is a JSON array, or
            JSON Lines if the name ends in `.jsonl`. The name is a `str.format` template over the
            row: as in Chainer, each file that `"log_{epoch}"` gives holds all rows so far. A row
            that lacks a key of the template goes to the previous file.
        to: A sink or a list of sinks: those of `stoker.sinks`, or any callable that takes a row.

    Attributes:
        log (list[dict]): The rows so far.
    """

    priority = Priority.READER
    runs_on_resume = modifies_objects = reports_any_key = False

    BEFORE_ROW = LogEvents.BEFORE_ROW
    """The event before each row. What its handlers report goes into that row."""
    ROW_LOGGED = LogEvents.ROW_LOGGED
    """The event after each row. Reading a value from an accelerator then costs no further wait."""

    def __init__(
        self,
        keys: KeysLike = None,
        *,
        trigger: Trigger = (1, "epoch"),
        postprocess: Callable[[Row], object] | None = None,
        log_name: str | os.PathLike[str] | None = "log",
        to: SinksLike = (),
    ) -> None:
        if postprocess is not None and not callable(postprocess):
            raise TypeError(f"postprocess= is {describe(postprocess)}, not a function of the row.")
        self.trigger = required_trigger(trigger)
        self._keys = Keys(keys)
        self._postprocess = postprocess
        self._name = None if log_name is None else LogName(log_name)
        self._sinks = SinkManager(to)
        self._file: LogFile | None = None
        self._window = Window()
        self._reset()

    def _reset(self) -> None:
        self.log: list[Row] = []
        self._table = Table()
        self._window.clear()
        self._sinks.reset()
        self._logged_until = 0
        self._before_end: dict[str, Any] | None = None
        self._since: float | None = None  # When the clock was last started, while a run lasts.
        self._elapsed = 0.0
        self._dropped: list[Row] = []  # Taken back, but still in the files.
        self._record: RunRecord | None = None  # Of the run that made the rows, unless loaded.
        self._renamed: set[str] = set()
        self._is_open = self._has_checked_output = False
        self._unconfirmed = [key for key in self._keys.patterns or () if key not in COUNTERS]

    def attach(self, engine: Engine) -> None:
        if self._name is not None:
            engine.files.claim(self._name.template, self)
        self._sinks.claim_outputs(engine)
        engine.listen(self._window.add, self._keys.patterns)
        # So that readers can place a validation where it ran, and not at the row that holds it.
        weak = weakref.proxy(engine)  # A cycle would keep the engine's memory after its last use.
        engine.listen(
            lambda key, *_: weak.run_record.note_report(key, weak.state.iteration),
            self._keys.patterns,
            source="handler",
        )
        engine.add_event_handler(Events.EPOCH_COMPLETED(priority=math.inf), self._note_epoch_end)
        engine.register_events(*LogEvents, EndEvents.ENDING)
        # Only handlers at -inf run later. They may raise, which must not cost the last row.
        first, last = math.inf, -sys.float_info.max
        engine.add_event_handler(Events.STARTED(priority=first), self._begin)
        not_resumed = Events.STARTED(lambda engine, _: not engine.run_record.is_restored)
        engine.add_event_handler(not_resumed, self._open)
        engine.add_event_handler(Events.INTERRUPT(priority=last), self._flush)
        engine.add_event_handler(EndEvents.ENDING(priority=first), self._mark_end)
        for ending in (Events.TERMINATE, Events.COMPLETED):
            engine.add_event_handler(ending(priority=first), self._mark_end)
            engine.add_event_handler(ending(priority=last), self._finish, ending)

    def __call__(self, engine: Engine) -> None:
        self._write_row(engine)
        if self._unconfirmed and engine.last_event_name == Events.EPOCH_COMPLETED:
            self._check_keys(engine, final=False)

    def close(self) -> None:
        self._elapsed, self._since = self._elapsed_time(), None
        try:
            self._flush_file()
        finally:
            self._sinks.close()

    def state_dict(self) -> dict[str, Any]:
        """The rows and the open window. The file and those of sinks are complete on return."""
        self._flush_file()
        return self._state([dict(row) for row in self.log])

    def checkpoint_state(self) -> dict[str, Any]:
        """With the rows in segments, which a checkpoint writes once. So the file may lag."""
        rows = self._table.snapshot(self.log, None if self._file is None else self._file.name)
        if rows is None:
            return self.state_dict()
        if self._file is not None:
            self._file.flush_if_cheap()
        return self._state(rows) | {"segments": list(rows.ends)}

    def _state(self, rows: object) -> dict[str, Any]:
        return {
            "log": rows,
            "elapsed_time": self._elapsed_time(),
            **self._snapshot(),
            "before_end": self._before_end,
            "sinks": self._sinks.state_dict(),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._sinks.load_state_dict(state.get("sinks", {}))
        self.log = [dict(row) for row in state["log"]]
        self._table.restore(self.log, state.get("segments", ()))
        self._restore(state)
        self._before_end = state["before_end"]
        self._elapsed = state["elapsed_time"]
        if self._since is not None:
            self._since = time.perf_counter()
        self._record, self._is_open = None, False

    def _snapshot(self) -> dict[str, Any]:
        """What `_restore` needs to take back the rows that are logged from now on."""
        return {
            "rows": len(self.log),
            "window": self._window.state_dict(),
            "media": {
                key: to_state(value)
                for key, value in self._window.media.items()
                if self._sinks.shows(key, value)
            },
            "logged_until": self._logged_until,
            "sink_states": self._sinks.sink_states(),
        }

    def _restore(self, snapshot: Mapping[str, Any]) -> list[Row]:
        dropped = self.log[snapshot["rows"] :]
        del self.log[snapshot["rows"] :]
        self._window.load_state_dict(snapshot["window"])
        self._window.media = {key: from_state(s) for key, s in snapshot.get("media", {}).items()}
        self._logged_until = snapshot["logged_until"]
        self._sinks.load_sink_states(snapshot.get("sink_states", {}))
        return dropped

    def _elapsed_time(self) -> float:
        return self._elapsed + (0 if self._since is None else time.perf_counter() - self._since)

    def _begin(self, engine: Engine) -> None:
        # Rows that were loaded stay. Those of an earlier run in this process go.
        if engine.run_record.restarts(self._record):
            self._reset()
        self._since, self._is_open = time.perf_counter(), False
        # Now, or what STARTED's handlers report would go with it.
        self._take_back_last_row(engine)

    def _take_back_last_row(self, engine: Engine) -> None:
        if self._before_end is not None:
            if "reported_at" in self._before_end:
                engine.run_record.load_schedules(self._before_end)
            self._dropped, self._before_end = self._restore(self._before_end), None

    def after_resume(self, engine: Engine) -> None:
        self._open(engine)

    def after_loading_finished_run(self, engine: Engine) -> None:
        self._sinks.catch_up(engine, self.log)

    def _open(self, engine: Engine) -> None:
        """Bring the file and sinks in line with the rows, which a STARTED handler may load."""
        if self._is_open:
            return
        self._take_back_last_row(engine)
        dropped, self._dropped = self._dropped, []
        self._record, self._is_open = engine.run_record, True
        if not engine.files.is_writer:
            return
        self._file = None if self._name is None else LogFile(engine.files, self._name)
        is_foreign = self._file is not None and self._file.start(self.log, dropped)
        self._sinks.open(engine, self.log, is_foreign)

    def _write_row(self, engine: Engine, is_extra: bool = False) -> None:
        self._open(engine)
        engine.dispatcher.fire_aside(engine, self.BEFORE_ROW)
        if engine.loop.reports.has_dropped_output and not self._has_checked_output:
            self._check_output(engine)
        state, media = engine.state, self._window.media
        row: Row = self._window.means()
        for key in COUNTERS:
            if key in row or key in media:
                self._rename(row if key in row else media, key)
        row["epoch"], row["iteration"] = state.epoch, state.iteration
        row["elapsed_time"] = self._elapsed_time()
        if self._postprocess is not None:
            row = plain_row(_postprocessed(row, self._postprocess, is_extra))
        self.log.append(row)
        self._window.clear()
        self._logged_until = state.iteration
        engine.run_record.note_row(row, state.iteration)
        if self._file is not None:
            self._file.append(row)
        self._sinks.send(row, media)
        engine.dispatcher.fire_aside(engine, self.ROW_LOGGED)

    def _check_output(self, engine: Engine) -> None:
        """Unless a handler of the user's may have reported the parts of the tuple."""
        self._has_checked_output = True
        owners = [entry.owner for entry in engine.dispatcher.entries()]
        timed = {key for extension in engine.extensions for key in extension.timed_keys}
        has_keys = not timed.issuperset(engine.reported_keys)
        if not (has_keys and any(owner is None or owner.reports_any_key for owner in owners)):
            warn(
                f"the step returns a {type(engine.state.output).__name__}, whose parts have no "
                'names, so the log has none of them. Return a dict, such as {"loss": loss}, or '
                "call report() in the step."
            )

    def _rename(self, values: dict[str, Any], key: str) -> None:
        name = f"reported/{key}"
        while name in values:
            name = f"reported/{name}"
        values[name] = values.pop(key)
        if key not in self._renamed:
            self._renamed.add(key)
            warn(f"LogReport sets {key!r} itself, so the reported value is logged as {name!r}.")

    def _note_epoch_end(self, engine: Engine) -> None:
        engine.run_record.note_epoch_end(engine.state.iteration)

    def _mark_end(self, engine: Engine) -> None:
        """Take a snapshot, so that an extended run can log as if it had never ended."""
        if self._before_end is None:
            self._before_end = self._snapshot() | engine.run_record.schedules()

    def _finish(self, engine: Engine, ending: Events) -> None:
        if ending is Events.TERMINATE and engine.should_terminate != "skip_completed":
            return  # COMPLETED follows, and its handlers may report more.
        if self._window.has_reports() or engine.state.iteration > self._logged_until:
            self._write_row(engine, is_extra=True)
        self._flush()  # Before the last checkpoint, so that a finished run has all its files.
        if engine.state.iteration and not writer_never_ran(engine):
            self._check_keys(engine, final=True)
            self._sinks.check_keys()

    def _check_keys(self, engine: Engine, final: bool) -> None:
        self._unconfirmed = Keys(self._unconfirmed).unmatched(engine.reported_keys)
        if self._unconfirmed:  # A resumed run has reported some only in its earlier rows.
            logged = {key for row in self.log[-100:] for key in row}
            self._unconfirmed = Keys(self._unconfirmed).unmatched(logged)
        for key in list(self._unconfirmed):
            if final or key_status(engine, key) in (KeyStatus.MISSING, KeyStatus.SUSPECT):
                self._unconfirmed.remove(key)
                warn(f"LogReport(keys=...): {not_reported(engine, key)}")

    def _flush(self) -> None:
        try:
            self._flush_file()
        finally:
            self._sinks.flush()

    def _flush_file(self) -> None:
        if self._file is not None:
            self._file.flush()


def _postprocessed(
    row: Row, postprocess: Callable[[Row], object], is_extra: bool
) -> Mapping[str, Any]:
    original = list(row.items())
    try:
        result = postprocess(row)
    except KeyError as error:
        # The user's trigger did not ask for this row, which may well lack an evaluation.
        if not is_extra:
            raise
        warn(f"postprocess looked for {error}, which the run's last row lacks. It is logged as is.")
        return row
    # A returned row counts only if postprocess left its argument unchanged.
    return result if isinstance(result, Mapping) and list(row.items()) == original else row
