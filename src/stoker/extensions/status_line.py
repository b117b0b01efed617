"""A last line of the terminal that is drawn over and over, and makes way for other output."""

import logging
import os
import sys
from typing import Any, TextIO

from tqdm.utils import disp_len


class StatusLine:
    """While it is open, what is written to stdout or stderr appears above it."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream
        self._text = ""
        self._shown = 0  # The width of what is on the screen.
        self._line_is_free = True
        self._process = os.getpid()
        self._guards = {name: _Guard(getattr(sys, name), self) for name in ("stdout", "stderr")}
        self.is_nested = isinstance(stream, _Guard)
        for name, guard in self._guards.items():
            setattr(sys, name, guard)
            _redirect_logging(guard.stream, guard)

    def show(self, text: str) -> None:
        self._text = text
        if self._line_is_free:
            width = disp_len(text)
            self._put("\r" + text + " " * (self._shown - width))
            self._shown = width

    def close(self, keep: bool) -> None:
        for name, guard in self._guards.items():
            if getattr(sys, name) is guard:
                setattr(sys, name, guard.stream)
            _redirect_logging(guard, guard.stream)
        self._erase()
        if keep:
            self._put(("" if self._line_is_free else "\n") + self._text + "\n")
        self._process = -1  # Somebody may have kept one of the guards.

    def make_way(self, stream: TextIO, text: str) -> int:
        if not text or os.getpid() != self._process:  # Loader workers inherit the guards.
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
        self.stream, self._line = stream, line

    def write(self, text: str) -> int:
        return self._line.make_way(self.stream, text)

    def writelines(self, lines: Any) -> None:
        self.write("".join(lines))

    def __getattr__(self, name: str) -> Any:
        return getattr(self.stream, name)
