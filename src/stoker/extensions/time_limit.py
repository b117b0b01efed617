"""Suspends a run before its time on a cluster is up."""

import math
import re
import time
import weakref
from datetime import timedelta
from numbers import Real
from typing import Any

from stoker.engine import Engine, Extension
from stoker.events import Events
from stoker.messages import describe, say
from stoker.verification import current_plan

_DETAIL = "time limit"


class TimeLimit(Extension):
    """Saves the run and makes `run` return, once a time has passed since `run` was called.

    The extensions are closed, and `COMPLETED` does not fire. When the script runs again it goes on
    from there, exactly, with this limit or another. The engine needs a `Checkpoint`::

        limit = TimeLimit("3:50:00")
        trainer.extend(Checkpoint({"model": model, "optimizer": optimizer}), limit)
        trainer.run(loader, max_epochs=300)
        if not limit.reached:
            export(model)

    It looks at the clock after each iteration and each epoch, and the time that a resume takes
    counts. So leave room for the script's start before `run`, and for one iteration, one
    evaluation and one save. Several ranks stop at the same iteration. Under `stoker verify` it
    never stops the run.

    Args:
        limit: Seconds, a `timedelta`, or a time as for Slurm's `--time`. So `"50"` is 50 minutes,
            as are `"50:00"` and `"0:50:00"`. A day and 12 hours are `"1-12"`, `"1-12:00"` or
            `"1-12:00:00"`.
    """

    trigger = Events.ITERATION_COMPLETED | Events.EPOCH_COMPLETED
    priority = -math.inf  # So that the time of the event's other handlers counts.
    runs_on_resume = modifies_objects = reports_any_key = False

    def __init__(self, limit: float | timedelta | str) -> None:
        self.seconds = _seconds(limit)
        self.reached = False
        """Whether the latest run was suspended by this limit, and has more to do."""
        # `stoker verify` compares whole runs, which the clock would cut at different iterations.
        self._is_active = current_plan() is None

    def attach(self, engine: Engine) -> None:
        self._engine: Any = weakref.proxy(engine)
        engine.add_event_handler(Events.STARTED, self._start)

    def __call__(self, engine: Engine) -> None:
        control = engine.control
        is_over = time.monotonic() - control.called_at >= self.seconds
        if is_over and self._is_active and not control.get("suspend"):
            control.request("suspend", _DETAIL)

    def close(self) -> None:
        """The run may also have finished or failed since the request, or have had a signal."""
        engine = self._engine
        is_unfinished = engine.run_record.status == "running"
        self.reached = is_unfinished and engine.control.requests.get("suspend") == _DETAIL
        if self.reached and engine.files.is_writer:
            say(
                f"Reached the time limit, and saved iteration {engine.state.iteration}. "
                "Run again to continue."
            )

    def _start(self, engine: Engine) -> None:
        self.reached = False
        if engine.extensions.saver is None:
            raise ValueError(
                "TimeLimit saves the run so that it can go on, but this engine has no Checkpoint. "
                'Add Checkpoint({"model": model, "optimizer": optimizer}). To end a run for good, '
                'write engine.add_event_handler((3600, "second"), engine.terminate).'
            )


def _seconds(limit: object) -> float:
    seconds = None
    if isinstance(limit, timedelta):
        seconds = limit.total_seconds()
    elif isinstance(limit, Real) and not isinstance(limit, bool):
        seconds = float(limit)
    elif isinstance(limit, str) and (match := re.fullmatch(r"(?:(\d+)-)?(\d+(:\d+){0,2})", limit)):
        days, numbers = match[1], [int(number) for number in match[2].split(":")]
        units = (3600, 60, 1) if days or len(numbers) == 3 else (60, 1)
        seconds = 86400 * int(days or 0) + math.fsum(map(int.__mul__, numbers, units))
    if seconds is None or not seconds > 0:
        raise ValueError(
            f"the limit is {describe(limit)}, not a time above 0. Give seconds as a number, a "
            'timedelta, or a time as Slurm writes it, such as "3:50:00" or "1-12:00:00".'
        )
    return seconds
