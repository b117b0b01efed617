"""Turns SIGTERM and Ctrl-C into a request to suspend the run, and then into the process's exit."""

import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from types import FrameType
from typing import Any, NoReturn

from stoker.data.workers import SIGNALS, protect_workers
from stoker.engine import StopRequest


class Signals:
    def __init__(self, request: Callable[[int], object]) -> None:
        self._request = request
        self.received: int | None = None
        self.is_urgent = False  # Ctrl-C has come a second time.
        self.has_nothing_to_save = False  # A signal may end the run wherever it is.
        self._earlier: dict[int, Any] = {}

    @contextmanager
    def caught(self) -> Iterator[None]:
        """Only the main thread can catch signals. One that is ignored, as under nohup, stays so."""
        is_main = threading.current_thread() is threading.main_thread()
        _catching.extend([self] * is_main)
        try:
            for number in SIGNALS if is_main else ():
                if signal.getsignal(number) not in (signal.SIG_IGN, None):
                    self._earlier[number] = signal.signal(number, self._handle)
            with protect_workers() if is_main else nullcontext():
                yield
        finally:
            self._request = lambda number: None  # A handler that wraps ours may still call it.
            _catching[:] = [other for other in _catching if other is not self]
            for caught, handler in self._earlier.items():
                if signal.getsignal(caught) == self._handle:
                    signal.signal(caught, handler)

    def exit(self, number: int) -> NoReturn:
        """End as the signal would have, after any handler that the script has for it."""
        earlier = self._earlier.get(number)
        if callable(earlier) and earlier is not signal.default_int_handler:
            earlier(number, None)
        if number == signal.SIGINT:
            raise KeyboardInterrupt from None
        raise SystemExit(128 + number)

    def _handle(self, number: int, frame: FrameType | None) -> None:
        # Schedulers and launchers repeat their SIGTERM. Only a person's second Ctrl-C means hurry.
        self.is_urgent = self.received is not None and number == signal.SIGINT
        self.received = number if self.received is None or self.is_urgent else self.received
        if self.is_urgent or self.has_nothing_to_save:
            raise StopRequest("suspend")
        self._request(int(self.received))

    def release_in_child(self) -> None:
        """A forked child, such as a pool's, must obey `terminate`. It had better outlive Ctrl-C."""
        for number, earlier in self._earlier.items():
            if signal.getsignal(number) == self._handle:
                signal.signal(number, earlier if number == signal.SIGTERM else lambda *_: None)


_catching: list[Signals] = []
_forking = threading.local()


def _before_fork() -> None:
    # Python drops a signal that reaches a child before it has set itself up.
    _forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, SIGNALS) if _catching else None


def _after_fork() -> None:
    if _forking.mask is not None:
        signal.pthread_sigmask(signal.SIG_SETMASK, _forking.mask)


def _in_child() -> None:
    while _catching:
        _catching.pop().release_in_child()
    _after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_in_child)
