"""Hands rows to sinks, so that a sink can cost a warning but never the run."""

import time
from collections.abc import Callable, Iterable
from typing import Any

from stoker.engine.engine import Engine
from stoker.engine.extension import Extension
from stoker.extensions.rows import Row
from stoker.messages import describe, name_of, suggestion, warn
from stoker.reporting.keys import Keys, KeysLike

_SLOW_SECONDS, _SLOW_SHARE = 1.0, 0.25


class Sink:
    """The base of the built-in sinks, which need to know more than the rows."""

    def __init__(self, keys: KeysLike) -> None:
        self._keys = Keys(keys)

    def __call__(self, row: Row) -> None:
        """Take a new row, with the window's media in it."""
        raise NotImplementedError

    def _attach(self, engine: Engine) -> None:
        """Check the engine, and claim files."""

    def _start(self, rows: list[Row]) -> None:
        """A run starts, and its log holds these rows so far."""

    def _flush(self) -> None:
        """`run` is about to return."""


class Outlets:
    """The sinks of one log."""

    def __init__(self, to: Callable[[Row], object] | Iterable[Callable[[Row], object]]) -> None:
        given: list[Any] = list(to) if isinstance(to, Iterable) and not callable(to) else [to]
        for sink in given:
            if isinstance(sink, type) and issubclass(sink, Sink):
                raise TypeError(f"to= holds {describe(sink)}. Create one: {sink.__name__}().")
            if not callable(sink) or isinstance(sink, Extension):
                raise TypeError(
                    f"to= holds {describe(sink)}, which is not a sink. Give it sinks.Table(), "
                    "sinks.Plot(), or any function that takes a row."
                )
        self._sinks = given
        self._built_in = [sink for sink in given if isinstance(sink, Sink)]
        self._seconds = [0.0] * len(given)
        self._said: set[tuple[int, object]] = set()
        self._keys: dict[str, Any] = {}
        self._started_at = time.perf_counter()

    def attach(self, engine: Engine) -> None:
        for sink in self._built_in:
            sink._attach(engine)

    def start(self, rows: list[Row]) -> None:
        self._seconds = [0.0] * len(self._sinks)
        self._said.clear()
        self._started_at = time.perf_counter()
        for sink in self._built_in:
            self._guarded(sink, sink._start, rows)

    def send(self, row: Row, media: dict[str, Any]) -> None:
        for index, sink in enumerate(self._sinks):
            shown = {**row, **media}
            self._keys.update(dict.fromkeys(shown))
            began = time.perf_counter()
            self._guarded(sink, sink, shown)
            now = time.perf_counter()
            spent = self._seconds[index] = self._seconds[index] + now - began
            slow = spent > _SLOW_SECONDS and spent > _SLOW_SHARE * (now - self._started_at)
            # The built-in ones ration their own time.
            if slow and not isinstance(sink, Sink):
                self._say(
                    sink,
                    "slow",
                    f"is slow: it has taken {spent:.1f} s of the run's "
                    f"{now - self._started_at:.1f} s. Give LogReport a longer trigger.",
                )

    def flush(self) -> None:
        for sink in self._built_in:
            self._guarded(sink, sink._flush)

    def check_keys(self) -> None:
        """Warn of the patterns that picked nothing out of the rows."""
        for sink in self._built_in if self._keys else ():
            for pattern in sink._keys.unmatched(self._keys):
                self._say(
                    sink,
                    pattern,
                    f"was asked for {pattern!r}, which no row has. They have {list(self._keys)}."
                    + suggestion(pattern, self._keys),
                )

    def _guarded(self, sink: object, action: Callable[..., object], *args: object) -> None:
        try:
            action(*args)
        except Exception as error:
            problem = f"failed with {type(error).__name__}: {error}. The run and its log go on."
            self._say(sink, type(error), problem)

    def _say(self, sink: object, topic: object, problem: str) -> None:
        if (id(sink), topic) not in self._said:
            self._said.add((id(sink), topic))
            warn(f"the sink {name_of(sink)} {problem}")
