"""Calls the sinks of a log, so that one that fails costs a warning but never the run."""

import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from copy import deepcopy
from typing import Any

from stoker.engine import Engine, Extension
from stoker.log.rows import Row
from stoker.log.sink import Run, Sink, SinkWarnings
from stoker.media import Media, kind_of
from stoker.messages import describe, name_of, suggestion, warn
from stoker.reporting.keys import Keys
from stoker.reporting.window import sharing
from stoker.verification import current_plan

SinksLike = Callable[[Row], object] | Iterable[Callable[[Row], object]]

_SLOW_SECONDS, _SLOW_SHARE = 1.0, 0.25


class _GuardedSink:
    """One sink, with the time that it has taken and the warnings that it has caused."""

    def __init__(self, given: Any) -> None:
        if isinstance(given, type) and issubclass(given, Sink):
            raise TypeError(f"to= holds {describe(given)}. Create one: {given.__name__}().")
        if not callable(given) or isinstance(given, Extension):
            raise TypeError(
                f"to= holds {describe(given)}, which is not a sink. Give it sinks.Table(), "
                "sinks.Plot(), or any function that takes a row."
            )
        self.call, self.name = given, name_of(given)
        self.sink = given if isinstance(given, Sink) else Sink()  # A function has the defaults.
        self.lightweight = self._declared("lightweight")
        self.media_types = self._declared("media_types")
        self.keys = Keys(self.sink.key_patterns)
        self.seconds, self.warnings = 0.0, SinkWarnings(self.name)

    def _declared(self, name: str) -> Any:
        """The sink's attribute, or the default if a subclass has since overridden `__call__`."""
        scopes = map(vars, (self.sink, *type(self.sink).__mro__))
        nearest = next(scope for scope in scopes if name in scope or "__call__" in scope)
        return getattr(self.sink if name in nearest else Sink, name)

    def shows(self, key: str, value: Media) -> bool:
        types = self.media_types
        return types is None or (isinstance(value, types) and key in self.keys)

    def check_shows(self, media: dict[str, Media]) -> None:
        for key in self.keys.patterns or ():
            if key != "*" and key in media and not self.shows(key, media[key]):
                problem = f"was asked for {key!r}, but shows no {kind_of(media[key])}."
                fix = "Send that key to sinks.HTML(), which shows all media."
                self.warnings.give(key, f"{problem} {fix}")

    def copy_state(self) -> Any:
        return self.attempt(lambda: deepcopy(self.sink.state_dict()))

    def attempt(self, action: Callable[..., object], *args: object) -> Any:
        token = sharing.set(None)  # Only one rank calls its sinks, so their windows are its own.
        try:
            return action(*args)
        except Exception as error:
            return self.warn_of(error)
        finally:
            sharing.reset(token)

    def warn_of(self, error: Exception) -> None:
        problem = f"failed with {type(error).__name__}: {error}"
        stop = "" if problem.endswith((".", "?", "!")) else "."
        self.warnings.give(type(error), f"{problem}{stop} The run and its log go on.")


class SinkManager:
    """The sinks of one log. They are called in order, and always in the loop's thread."""

    def __init__(self, to: SinksLike) -> None:
        given = to if isinstance(to, Iterable) and not callable(to) else [to]
        self._sinks = [_GuardedSink(sink) for sink in given]
        if current_plan() is not None:
            self._sinks = [each for each in self._sinks if not each.sink.is_remote]
        self._outputs = [s.sink.output_name for s in self._sinks if s.sink.output_name]
        self._stateful: dict[str, list[_GuardedSink]] = {}
        for each in self._sinks:
            if type(each.sink).load_state_dict is not Sink.load_state_dict:
                self._stateful.setdefault(each.sink.state_key, []).append(each)
        self._open: list[_GuardedSink] = []
        self.reset()

    def reset(self) -> None:
        """Close the sinks, and forget the run."""
        self.close()
        self._written: list[str] = []  # The outputs that this run has written, in any process.
        self._seen: dict[str, None] = {}  # The keys of all rows and media so far.
        self._owed: dict[str, int] = {}  # Rows that a slow function had not taken, in older state.
        self._loaded_states: dict[str, list[Any]] | None = {}  # None once the sinks are opened.

    def claim_outputs(self, engine: Engine) -> None:
        for each in self._sinks:
            if each.sink.output_name:
                engine.files.claim(each.sink.output_name, each.sink)

    def open(self, engine: Engine, rows: list[Row], is_foreign_folder: bool) -> None:
        """If the folder held another run's log, the sinks' files there are that run's too."""
        self.close()
        run = _run_of(engine, () if is_foreign_folder else self._written)
        self._written = sorted({*run.own_outputs, *self._outputs})
        self._loaded_states, self._opened_at = None, time.perf_counter()
        owed, self._owed = self._owed, {}
        for each in self._sinks:
            label = f"{each.name} {sum(other.name == each.name for other in self._open)}"
            each.seconds, each.warnings = 0.0, SinkWarnings(each.name)
            self._open.append(each)
            each.attempt(each.sink.open, run, rows if each.lightweight else list(map(dict, rows)))
            for row in rows[-owed[label] :] if owed.get(label) else ():
                self._send_timed(each, dict(row))

    def catch_up(self, engine: Engine, rows: list[Row]) -> None:
        """Give a finished run's rows to the sinks that say that they lack some."""
        run = _run_of(engine, self._written)
        try:
            for each in self._sinks:
                if each.attempt(each.sink.is_behind, run):
                    self._open.append(each)
                    each.attempt(each.sink.open, run, list(map(dict, rows)))
        finally:
            self.close()

    def send(self, row: Row, media: dict[str, Media]) -> None:
        if not self._open:
            return
        if media or not row.keys() <= self._seen.keys():
            self._seen.update(dict.fromkeys([*row, *media]))
        for each in self._open:
            if media:
                each.check_shows(media)
            if not each.lightweight or (media and any(map(each.shows, media, media.values()))):
                self._send_timed(each, row | media)
                continue
            try:  # Not through `attempt`, since this runs for every row and sink.
                each.call(row)
            except Exception as error:
                each.warn_of(error)

    def flush(self) -> None:
        for each in self._open:
            each.attempt(each.sink.flush)

    def close(self) -> None:
        """Flush and close each open sink, even if an interrupt comes in between."""
        with ExitStack() as stack:
            while self._open:
                each = self._open.pop()
                stack.callback(each.attempt, each.sink.close)
                stack.callback(each.attempt, each.sink.flush)

    def shows(self, key: str, value: Media) -> bool:
        return any(each.shows(key, value) for each in self._sinks)

    def check_keys(self) -> None:
        """Warn about each of the sinks' patterns that no row has matched."""
        for each in self._open if self._seen else ():
            for pattern in each.keys.unmatched(self._seen):
                problem = f"was asked for {pattern!r}, which no row has."
                known = f"They have {list(self._seen)}.{suggestion(pattern, self._seen)}"
                each.warnings.give(pattern, f"{problem} {known}")

    def state_dict(self) -> dict[str, Any]:
        return {"files": list(self._written), "keys": list(self._seen), "owed": dict(self._owed)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """State without "files" is taken to be from a run with the same sinks."""
        self.reset()
        self._written = list(state.get("files", self._outputs))
        self._seen, self._owed = dict.fromkeys(state.get("keys", ())), dict(state.get("owed", {}))

    def sink_states(self) -> dict[str, list[Any]]:
        """The sinks' own states by `state_key`. Until they are opened, those that were loaded."""
        if self._loaded_states is not None:
            return self._loaded_states
        states = {each: each.copy_state() for each in self._sinks}
        return {key: [states[each] for each in group] for key, group in self._stateful.items()}

    def load_sink_states(self, states: dict[str, list[Any]]) -> None:
        self._loaded_states = states
        for key, group in self._stateful.items():
            saved = states.get(key, [None] * len(group))
            if len(saved) != len(group):
                warn(
                    f"the sinks {[each.name for each in group]} start without their state, since "
                    f"the number of sinks with the state_key {key!r} has changed from {len(saved)} "
                    f"to {len(group)}. Give a sink that you add or remove a state_key of its own."
                )
                continue
            for each, state in zip(group, saved, strict=True):
                if state is not None:
                    each.attempt(each.sink.load_state_dict, deepcopy(state))

    def _send_timed(self, each: _GuardedSink, row: Row) -> None:
        began = time.perf_counter()
        each.attempt(each.call, row)
        now = time.perf_counter()
        each.seconds += now - began
        if each.seconds > max(_SLOW_SECONDS, _SLOW_SHARE * (total := now - self._opened_at)):
            each.warnings.give(
                "slow",
                f"is slow: it has taken {each.seconds:.1f} s of the run's {total:.1f} s, and the "
                "loop waits for it. Give LogReport a longer trigger, or report media less often.",
            )


def _run_of(engine: Engine, own_outputs: Iterable[str]) -> Run:
    record, files = engine.run_record, engine.files
    name = None if engine.out is None else files.root.name
    return Run(record.id, name, record.config, engine.out, files, frozenset(own_outputs), record)
