"""Repeats network work in a thread, so that the loop never waits for a server."""

import threading
import time
from collections.abc import Callable

_MIN_PAUSE, _IDLE_PAUSE, _CPU_SHARE = 0.3, 2.0, 0.02
_SILENCE_SECONDS, _LONGEST_WAIT = 2.0, 10.0


class BackgroundWorker:
    """Calls `task` soon after each `wake`, and every few seconds besides, until `finish`."""

    def __init__(self, task: Callable[[], None]) -> None:
        self.failure: Exception | None = None  # What the latest call raised, if anything.
        self._woken, self._finishing = threading.Event(), threading.Event()
        self._is_abandoned = False
        self._thread = threading.Thread(
            target=self._work, args=[task], name="stoker-visdom", daemon=True
        )
        self._thread.start()

    def wake(self) -> None:
        if not self._woken.is_set():
            self._woken.set()

    def finish(self, answered_at: Callable[[], float]) -> None:
        """Wait for one last call, but only while the server keeps answering."""
        began = time.monotonic()
        self._finishing.set()
        self._woken.set()
        try:
            while self._thread.is_alive():
                silent_at = max(began, answered_at()) + _SILENCE_SECONDS
                left = min(silent_at, began + _LONGEST_WAIT) - time.monotonic()
                if left <= 0:
                    self.failure = TimeoutError("it is too slow")
                    break
                self._thread.join(left)
        finally:
            self._is_abandoned = True

    def _work(self, task: Callable[[], None]) -> None:
        is_last = False
        while not is_last and not self._is_abandoned:
            self._woken.wait(_IDLE_PAUSE)
            self._woken.clear()
            is_last, began = self._finishing.is_set(), time.thread_time()
            try:
                task()
                self.failure = None
            except Exception as error:
                self.failure = error.with_traceback(None)
            # The thread shares the interpreter with the loop, so it limits its CPU time.
            self._finishing.wait(max(_MIN_PAUSE, (time.thread_time() - began) / _CPU_SHARE))
            if self._finishing.is_set():
                self._woken.set()
