"""Shows how far the whole run has got."""

import logging
import math
import os
import sys
import time
from contextlib import closing, suppress
from typing import Any, TextIO

from tqdm import tqdm
from tqdm.utils import disp_len

from stoker.distributed import world_size
from stoker.engine import Engine, Extension, State
from stoker.events import Events, Priority
from stoker.extensions.log_report import LogReport
from stoker.messages import number_text, printable
from stoker.reporting.window import Window
from stoker.storage.record import RunRecord

_REDRAW_SECONDS = 0.2
_LINE_SECONDS = 30.0
_NARROWEST_BAR = 5


class ProgressBar(Extension):
    """Shows the whole run's progress, its rate, the time left and the latest means that fit.

    In a terminal it is one line on stderr, and other output appears above it. In a notebook it is
    on stdout. Redirected to a file, it is a plain line every 30 seconds and one at the end.

    Means that are on an accelerator, and all means with several ranks, are those of the latest
    row of the log or epoch. So a redraw waits for neither::

        trainer.extend(ProgressBar())
    """

    trigger = (_REDRAW_SECONDS, "second")
    priority = Priority.READER
    runs_on_resume = modifies_objects = reports_any_key = False

    def __init__(self) -> None:
        self._window = Window()
        self._means: dict[str, float] = {}
        self._state: State | None = None  # Set while the bar is up.
        self._line: StatusLine | None = None
        self._record: RunRecord | None = None
        self._epoch_began = 0

    def attach(self, engine: Engine) -> None:
        engine.listen(self._window.add)
        engine.register_events(LogReport.ROW_LOGGED)
        # The later two reopen the bar of a run that was paused.
        opening = Events.STARTED | Events.EPOCH_COMPLETED | Events.COMPLETED
        engine.add_event_handler(opening, self._open)
        engine.add_event_handler(Events.EPOCH_STARTED(priority=math.inf), self._begin_epoch)
        engine.add_event_handler(Events.EPOCH_COMPLETED | LogReport.ROW_LOGGED, self._take_means)
        engine.add_event_handler(Events.INTERRUPT(priority=-math.inf), self.close)

    def __call__(self, engine: Engine) -> None:
        if self._state is None:  # The run was interrupted, and goes on.
            self._open(engine)
        elif self._line is not None:
            self._line.show(self._text(self._state))
        elif time.perf_counter() - self._printed_at >= _LINE_SECONDS:
            self._print(self._state)

    def close(self) -> None:
        state, line, self._state, self._line = self._state, self._line, None, None
        if state is not None and line is not None:
            with closing(line):
                line.show(self._text(state))
        elif state is not None:
            self._print(state)

    def _open(self, engine: Engine) -> None:
        if self._state is not None or not engine.files.is_writer:
            return
        state = self._state = engine.state
        if engine.run_record.restarts(self._record):
            self._means.clear()
            self._window.clear()
        if engine.run_record is not self._record:
            self._record, self._epoch_began = engine.run_record, state.iteration
        self._opened_at = self._printed_at = time.perf_counter()
        self._initial = self._done(state)
        # A notebook shows its two streams as separate blocks, so there the bar joins the table.
        in_notebook = hasattr(sys.stdout, "pub_thread")
        self._stream: TextIO = sys.stdout if in_notebook else sys.stderr
        self._redraws = in_notebook or self._stream.isatty()
        if self._redraws:
            self._line = StatusLine(self._stream)
            self._line.show(self._text(state))

    def _begin_epoch(self, engine: Engine) -> None:
        self._epoch_began = engine.state.iteration

    def _take_means(self) -> None:
        self._means.update(self._window.means())
        self._window.clear()

    def _print(self, state: State) -> None:
        self._printed_at = time.perf_counter()
        print(self._text(state), file=self._stream, flush=True)

    def _done(self, state: State) -> int:
        """Iterations behind us, counting those that `terminate_epoch` passed over."""
        if state.max_iters is not None or not state.epoch_length:
            return state.iteration
        earlier_epochs = (state.epoch - 1) * state.epoch_length
        return max(state.iteration, earlier_epochs + state.iteration - self._epoch_began)

    def _text(self, state: State) -> str:
        epochs = _finite(state.max_epochs) if state.max_iters is None else 0
        total = _finite(state.max_iters) or epochs * (state.epoch_length or 0)
        label = f"epoch {state.epoch}" + (f"/{epochs}" if epochs else "")

        def meter(layout: str, width: int | None = None) -> str:
            return tqdm.format_meter(
                self._done(state),
                total,
                time.perf_counter() - self._opened_at,
                initial=self._initial,
                prefix=label,
                bar_format=layout,
                ncols=width,
                ascii="utf" not in (getattr(self._stream, "encoding", None) or "").lower(),
            )

        if not total:
            head, bar, tail = "{desc}", "", " {n_fmt} [{elapsed}, {rate_fmt}]"
        else:
            head, bar = "{desc} {percentage:3.0f}%", "|{bar}|" if self._redraws else ""
            tail = " {n_fmt}/{total_fmt} [{elapsed}<{remaining}, {rate_fmt}]"
        # Means on an accelerator stay as they were at the last row: reading them would stall it.
        # So do all with several ranks, where this one's own would mislead.
        means = self._means | (self._window.means(read_back=False) if world_size() == 1 else {})
        width = self._width()
        room = width - disp_len(meter(head + tail)) - (_NARROWEST_BAR + 2 if bar else 0)
        postfix = ""
        for key, mean in means.items():
            item = f" {printable(key)}={number_text(mean)}"
            if disp_len(postfix + item) > room:
                break
            postfix += item
        return meter(head + bar + tail, width - disp_len(postfix)) + postfix

    def _width(self) -> int:
        if not self._redraws:
            return 200
        if not self._stream.isatty():
            return 110
        columns = 0
        with suppress(OSError, ValueError, AttributeError):  # An IDE's console may have no size.
            columns = os.get_terminal_size(self._stream.fileno()).columns
        return (columns or 80) - 1  # One column stays free: a full line wraps on some terminals.


def _finite(limit: int | None) -> int:
    """The limit, or 0 if there is none."""
    return 0 if limit is None or limit == math.inf else limit


class StatusLine:
    """The terminal's last line, drawn over and over. All other output appears above it."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream
        self._text = ""
        self._shown = 0  # The width of what is on the screen.
        self._line_is_free = True
        self._process, self.is_open = os.getpid(), True
        self._guards = {name: _Guard(getattr(sys, name), self) for name in ("stdout", "stderr")}
        for name, guard in self._guards.items():
            setattr(sys, name, guard)
            _redirect_logging(guard.stream, guard)

    def show(self, text: str) -> None:
        self._text = text
        if self._line_is_free:
            width = disp_len(text)
            self._put("\r" + text + " " * (self._shown - width))
            self._shown = width

    def close(self) -> None:
        for name, guard in self._guards.items():
            stream = guard.stream
            while isinstance(stream, _Guard) and not stream.line.is_open:
                stream = stream.stream  # An earlier bar has closed before this one.
            if getattr(sys, name) is guard:
                setattr(sys, name, stream)
            _redirect_logging(guard, stream)
        self._erase()
        if not isinstance(self._stream, _Guard):  # A bar inside another's run leaves no line.
            self._put(("" if self._line_is_free else "\n") + self._text + "\n")
        self.is_open = False

    def make_way(self, stream: TextIO, text: str) -> int:
        # Loader workers inherit the guards, and other code may have kept one.
        if not text or not self.is_open or os.getpid() != self._process:
            return stream.write(text)
        self._erase()
        count = stream.write(text)
        stream.flush()
        self._line_is_free = text.endswith(("\n", "\r"))
        if text.endswith("\n") and self._text:
            self.show(self._text)
        return count

    def _erase(self) -> None:
        if self._shown:
            self._put("\r" + " " * self._shown + "\r")
            self._shown = 0

    def _put(self, text: str) -> None:
        self._stream.write(text)
        self._stream.flush()


def _redirect_logging(old: Any, new: Any) -> None:
    """A logging handler holds the stream that it was made with, whatever `sys` has now."""
    for logger in [logging.root, *logging.root.manager.loggerDict.values()]:
        for handler in getattr(logger, "handlers", ()):
            if isinstance(handler, logging.StreamHandler) and vars(handler).get("stream") is old:
                handler.setStream(new)


class _Guard:
    def __init__(self, stream: TextIO, line: StatusLine) -> None:
        self.stream, self.line = stream, line

    def write(self, text: str) -> int:
        return self.line.make_way(self.stream, text)

    def writelines(self, lines: Any) -> None:
        self.write("".join(lines))

    def __getattr__(self, name: str) -> Any:
        return getattr(self.stream, name)
