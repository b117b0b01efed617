"""The numbers of a log by key, and where in the run each belongs. It needs no NumPy."""

import bisect
import math
from array import array
from collections.abc import Iterable, Sequence
from typing import Any

from stoker.log.formatting import POSITION_KEYS, coordinate_text, duration_text
from stoker.log.rows import COUNTERS, NUMBER_TYPES, Row, as_float
from stoker.messages import suggestion
from stoker.reporting.keys import Keys
from stoker.storage.record import latest_in

ROW = "row"
"""The x axis of a log that has no counter."""


class Columns:
    """Grows by rows, so that each row is converted once, however often the log is drawn."""

    def __init__(self, record: dict[str, Any] | None = None) -> None:
        self.name, self.length = "", 0
        self.keys: dict[str, tuple[array[int], array[float]]] = {}  # Row numbers, and values.
        self.record = record or {}
        """The run's `run.json`, if it has one."""
        self._rows_per_epoch = 0  # So many rows at the start are one to an epoch.

    def extend(self, rows: Iterable[Row]) -> None:
        keys = self.keys
        for number, row in enumerate(rows, self.length):
            for key, value in row.items():
                if isinstance(value, NUMBER_TYPES):
                    try:
                        numbers, values = keys[key]
                        values.append(value)
                    except (KeyError, OverflowError):  # A new key, or an int that is too large.
                        numbers, values = keys.setdefault(key, (array("q"), array("d")))
                        values.append(as_float(value))
                    numbers.append(number)
            self.length = number + 1

    def has(self, key: str) -> bool:
        return key in self.keys or key == ROW

    def value(self, key: str, row: int) -> float:
        """NaN if the row lacks the key."""
        if key not in self.keys:
            return row + 1 if key == ROW else math.nan
        rows, values = self.keys[key]
        index = row if len(rows) == self.length else bisect.bisect_left(rows, row)
        return values[index] if 0 <= index < len(rows) and rows[index] == row else math.nan

    def has_own_iterations(self, key: str) -> bool:
        """Whether a handler has reported it now and then, and so perhaps between two rows."""
        return any(step != 1 for _, step, _ in self.record.get("reported_at", {}).get(key, ()))

    def iteration_of(self, key: str, row: int) -> float:
        """When the row's value of this key was reported."""
        iteration = self.value("iteration", row)
        if not math.isfinite(iteration):
            return iteration
        schedule = self.record.get("reported_at", {}).get(key, [])
        reported = latest_in(schedule, iteration, self.record.get("status") == "running")
        earlier = self.value("iteration", row - 1) if row else -1
        return reported if reported > earlier else iteration

    def epoch_end(self, before: float) -> float:
        """The last iteration before this one that ended an epoch, as far as the record knows."""
        is_running = self.record.get("status") == "running"
        return latest_in(self.record.get("epoch_ends", []), before - 1, is_running)

    def position(self, key: str, row: int) -> dict[str, float]:
        """The epoch and the iteration in which the row's value of this key was reported."""
        epoch, end = self.value("epoch", row), self.value("iteration", row)
        iteration = self.iteration_of(key, row)
        while iteration < end and (end := self.epoch_end(end)) >= iteration:
            epoch -= 1
        found = {"epoch": epoch, "iteration": iteration}
        return {name: int(n) if n % 1 == 0 else n for name, n in found.items() if math.isfinite(n)}

    def progress_text(self) -> str:
        """As in "epoch 3, iteration 135, 3 rows, 12.5 s elapsed"."""
        last = {key: each[-1] for key, (_, each) in self.keys.items() if math.isfinite(each[-1])}
        parts = [f"{key} {coordinate_text(last[key])}" for key in POSITION_KEYS if key in last]
        parts.append(f"{self.length:,} row{'' if self.length == 1 else 's'}")
        if "elapsed_time" in last:
            parts.append(f"{duration_text(last['elapsed_time'])} elapsed")
        return ", ".join(parts)

    def has_a_row_per_epoch(self) -> bool:
        """Each row is looked at once."""
        while self._rows_per_epoch < self.length:
            row = self._rows_per_epoch
            step = self.value("epoch", row) - self.value("epoch", max(row - 1, 0))
            is_same_time = self.value("iteration", row) == self.value("iteration", row - 1)
            if not (step == 1 or (step == 0 and (is_same_time or not row))):
                return False
            self._rows_per_epoch += 1
        return True


def x_axis(logs: Sequence[Columns], x: str | None) -> str:
    """The key that the user named, which each log must have.

    By default it is `epoch` if there is a row per epoch, or else the first counter that all have.
    """
    logs = [log for log in logs if log.length]
    for log in logs:
        if x and not log.has(x):
            rows = f"the rows of {log.name}" if log.name else "the rows"
            raise ValueError(
                f"x is {x!r}, but {rows} have {list(log.keys)}.{suggestion(x, log.keys)}"
            )
    if x or all(log.has_a_row_per_epoch() for log in logs):
        return x or "epoch"
    counters = ("iteration", "step", "global_step", "epoch", ROW)
    return next(key for key in counters if all(log.has(key) for log in logs))


def is_wanted(key: str, keys: Keys) -> bool:
    """A counter is shown as a value only if it is asked for by name."""
    return key in ((keys.patterns or ()) if key in COUNTERS else keys)
