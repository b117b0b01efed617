"""The process of a tracker's client. Requests and answers are pickles on its stdin and stdout."""

import os
import pickle
import pkgutil
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any


class TrackerError(Exception):
    """A request has failed, and may be tried again."""


class TrackerProcess:
    """The run's end of the pipes. `hear` gets what the client says during a request."""

    def __init__(
        self, environment: Mapping[str, str], folder: str, hear: Callable[[str | None], None]
    ) -> None:
        self._hear = hear
        self._process: Any = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            cwd=folder,
            env={**environment, "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
            start_new_session=True,  # So that Ctrl-C leaves it to send the last rows.
        )

    def request(self, method: str, *arguments: object) -> None:
        try:
            pickle.dump((method, arguments), self._process.stdin, pickle.HIGHEST_PROTOCOL)
            self._process.stdin.flush()
            while (answer := pickle.load(self._process.stdout))[0] == "told":
                self._hear(answer[1])
        except (OSError, EOFError, pickle.UnpicklingError):
            self.kill()
            raise TrackerError("the process of its client has ended") from None
        if answer[0] == "failed":
            raise TrackerError(answer[1])

    def is_alive(self) -> bool:
        return self._process.poll() is None

    def kill(self) -> None:
        self._process.kill()
        self._process.wait()

    def close(self) -> None:
        """Wait for it to end, as it does after `finish` or `kill`."""
        for pipe in (self._process.stdin, self._process.stdout):
            with suppress(OSError):
                pipe.close()
        self._process.wait()


def _end_with(parent: int) -> None:
    """At once, or it would go on writing beside the process of the resumed run."""
    while os.getppid() == parent:
        time.sleep(0.1)
    os._exit(1)


def _serve() -> None:
    requests, answers = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)  # Clients print links.
    for name in ("SIGTERM", "SIGUSR1", "SIGUSR2"):  # A scheduler signals each process of a job.
        signal.signal(getattr(signal, name, signal.SIGTERM), lambda *_: None)
    threading.Thread(target=_end_with, args=[os.getppid()], daemon=True).start()

    def answer(kind: str, text: str | None = None) -> None:
        answers.write(pickle.dumps((kind, text)))
        answers.flush()

    is_connected = has_finished = False
    while not has_finished:
        method, arguments = pickle.load(requests)
        try:
            if method == "start":
                kind, *settings = arguments
                tracker = pkgutil.resolve_name(kind)(*settings, lambda text: answer("told", text))
            else:
                if not is_connected:
                    tracker.connect()
                getattr(tracker, method)(*arguments)
                is_connected, has_finished = True, method == "finish"
        except Exception as error:
            is_connected = False
            answer("failed", f"{type(error).__name__}: {error}")
        else:
            answer("done")


if __name__ == "__main__":
    with suppress(EOFError, BrokenPipeError, pickle.UnpicklingError):  # The run has been killed.
        _serve()
