"""Describes how far a run has come."""

import itertools
import math

from stoker.log.formatting import POSITION_KEYS
from stoker.plotting.columns import Columns
from stoker.plotting.goals import coordinate_text


def progress_text(log: Columns) -> str:
    """As in "epoch 3, iteration 135, 3 rows, 12.5 s elapsed"."""
    last = {key: values[-1] for key, (_, values) in log.keys.items() if math.isfinite(values[-1])}
    parts = [f"{key} {coordinate_text(last[key])}" for key in POSITION_KEYS if key in last]
    parts.append(f"{log.length:,} row{'' if log.length == 1 else 's'}")
    if "elapsed_time" in last:
        parts.append(f"{duration_text(last['elapsed_time'])} elapsed")
    return ", ".join(parts)


def duration_text(seconds: float) -> str:
    """
    >>> [duration_text(seconds) for seconds in (2.34, 125, 7500, 200_000)]
    ['2.3 s', '2 min 5 s', '2 h 5 min', '2 d 7 h']
    """
    units = (86400, "d"), (3600, "h"), (60, "min"), (1, "s")
    for (size, unit), (part, smaller) in itertools.pairwise(units):
        if seconds >= size:
            return f"{seconds // size:.0f} {unit} {seconds % size // part:.0f} {smaller}"
    return f"{seconds:.1f} s"
