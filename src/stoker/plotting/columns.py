"""The numbers of a log by key, as arrays."""

import math
from array import array
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stoker.log.rows import COUNTERS, Row
from stoker.reporting.keys import Keys

Numbers = NDArray[np.float64]

ROW = "row"
"""The x axis of a log that has no counter."""

NUMBER_TYPES = (float, int)


class Columns:
    """Grows by rows, so that each row is converted once, however often the log is drawn."""

    def __init__(self, rows: Iterable[Row] = (), name: str = "") -> None:
        self.name, self.length = name, 0
        self.keys: dict[str, tuple[array[int], array[float]]] = {}  # Row numbers, and values.
        self.extend(rows)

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

    def by_row(self, key: str) -> Numbers:
        """A value for every row: NaN where it lacks the key."""
        if key == ROW and key not in self.keys:
            return np.arange(1.0, self.length + 1)
        dense = np.full(self.length, math.nan)
        if key in self.keys:
            numbers, values = self.keys[key]
            dense[np.array(numbers)] = values
        return dense

    def against(self, key: str, x_by_row: Numbers) -> tuple[Numbers, Numbers]:
        """The x and y of the rows that have both."""
        numbers, values = self.keys[key]
        x = x_by_row[np.array(numbers)]
        placed = np.isfinite(x)
        return x[placed], np.array(values)[placed]


def default_x(logs: Sequence[Columns]) -> str:
    """`epoch` if there is a row per epoch, and otherwise the first counter that all logs have."""
    if all(map(_has_a_row_per_epoch, logs)):
        return "epoch"
    counters = ("iteration", "step", "global_step", "epoch", ROW)
    return next(key for key in counters if all(log.has(key) for log in logs))


def is_wanted(key: str, keys: Keys) -> bool:
    """A counter is shown as a value only if it is asked for by name."""
    return key in ((keys.patterns or ()) if key in COUNTERS else keys)


def as_float(number: float) -> float:
    try:
        return float(number)
    except OverflowError:
        return math.inf if number > 0 else -math.inf


def json_numbers(numbers: NDArray[Any]) -> list[Any]:
    """None stands for a non-finite number. Whole numbers become ints, which are shorter."""
    is_finite = np.isfinite(numbers)
    if is_finite.all() and not (numbers % 1).any() and abs(numbers).max(initial=0) < 1e15:
        return list(numbers.astype(np.int64).tolist())
    return list(np.where(is_finite, numbers, None).tolist())  # type: ignore[call-overload]


def _has_a_row_per_epoch(log: Columns) -> bool:
    epochs = log.by_row("epoch")
    if not np.isfinite(epochs).all():
        return False
    iterations = log.by_row("iteration")
    steps, same_iteration = np.diff(epochs), iterations[1:] == iterations[:-1]
    return bool(((steps == 1) | ((steps == 0) & same_iteration)).all())
