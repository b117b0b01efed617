"""Profiles a few iterations."""

import shutil
import tempfile
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from torch import profiler

from stoker.arguments import whole_number
from stoker.engine import Engine, Extension, Part
from stoker.events import Events
from stoker.messages import warn

_FOLDER, _ROWS = "profile", 20


class Profile(Extension):
    """Runs `torch.profiler` on a few iterations, with the data, the step and each handler labelled.

    It runs on rank 0, and writes into `out/profile`: `trace.json`, for Perfetto or
    `chrome://tracing`, and the 20 costliest entries as `table.txt`. This profiles 10 to 14::

        trainer.extend(Profile(start=10, iterations=5))

    Args:
        start: The first iteration to profile, counted from 1. A run that ends before it warns.
        iterations: How many to profile.
    """

    trigger = None
    modifies_objects = reports_any_key = False

    def __init__(self, *, start: int = 10, iterations: int = 5) -> None:
        first = whole_number("start", start, 1, "Iterations count from 1.", bools=False)
        self._numbers = range(first, first + whole_number("iterations", iterations, 1, bools=False))
        self._profiler: profiler.profile | None = None
        self._running = ExitStack()

    def attach(self, engine: Engine) -> None:
        engine.files.claim(_FOLDER, self)
        self._engine: Any = weakref.proxy(engine)
        engine.add_event_handler(Events.INTERRUPT, self.close)
        engine.add_event_handler(Events.COMPLETED, self._end)

    def wrap(self, part: Part, function: Callable[..., Any]) -> Callable[..., Any]:
        def labelled(*args: Any) -> Any:
            if part == "data":  # An iteration begins with its data.
                if self._engine.state.iteration + 1 not in self._numbers:
                    self.close()
                elif self._profiler is None and self._engine.files.is_writer:
                    self._start()
            if self._profiler is None:
                return function(*args)
            with profiler.record_function(part):
                return function(*args)

        return labelled

    def close(self) -> None:
        if (finished := self._profiler) is None:
            return
        self._profiler, files = None, self._engine.files
        self._running.close()
        with tempfile.TemporaryDirectory() as folder:
            finished.export_chrome_trace(str(path := Path(folder, "trace.json")))
            with open(path, "rb") as trace, files.write(f"{_FOLDER}/trace.json") as file:
                shutil.copyfileobj(trace, file)
        with files.write(f"{_FOLDER}/table.txt") as file:
            table = finished.key_averages().table(sort_by="cpu_time_total", row_limit=_ROWS)
            file.write(table.encode())

    def _start(self) -> None:
        self._profiler = self._running.enter_context(profiler.profile(acc_events=True))
        self._running.enter_context(self._engine.dispatcher.enclosing(profiler.record_function))

    def _end(self, engine: Engine) -> None:
        last = engine.state.iteration
        if last < self._numbers[0] and not engine.loop.was_stopped_early():
            warn(
                f"Profile did nothing: it starts at iteration {self._numbers[0]}, and the run "
                f"ended at {last}. Give it a lower start=."
            )
