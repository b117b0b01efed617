"""Groups the numbers of logs into curves and panels, and shortens long curves."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from stoker.messages import suggestion
from stoker.plotting.columns import Columns, Numbers, default_x, is_wanted
from stoker.reporting.keys import Keys


class Curve(NamedTuple):
    key: str
    label: str
    colour: int
    dash: int
    x: Numbers
    y: Numbers


def quantity(key: str) -> str:
    """What a key measures: `loss` for `loss` and `val/loss`, `lr` for `lr/0`."""
    words = [word for word in key.split("/") if word and not word.isdigit()]
    return words[-1] if words else key


def x_axis(logs: Sequence[Columns], x: str | None) -> str:
    """The key that the user named, which each log must have, or else the default."""
    logs = [log for log in logs if log.length]
    for log in logs:
        if x and not log.has(x):
            rows = f"the rows of {log.name}" if log.name else "the rows"
            raise ValueError(
                f"x is {x!r}, but {rows} have {list(log.keys)}.{suggestion(x, log.keys)}"
            )
    return x or default_x(logs)


def panels(logs: Sequence[Columns], x: str, keys: Keys) -> dict[str, list[Curve]]:
    """The curves of each quantity.

    In one run "val/" keeps its colour from panel to panel. Among several each run has a colour,
    and its curves in a panel differ in their dashes.
    """
    grouped: dict[str, list[Curve]] = {}
    colours: dict[str, int] = {}
    dashes: dict[str, dict[str, int]] = {}
    for run, log in enumerate(logs):
        x_by_row = log.by_row(x)
        for key in log.keys:
            if key == x or not is_wanted(key, keys):
                continue
            at, y = log.against(key, x_by_row)
            if not len(at):
                continue
            name = quantity(key)
            if len(logs) == 1:
                colour = colours.setdefault(key.replace(name, "", 1), len(colours))
                curve = Curve(key, key, colour, 0, at, y)
            else:
                in_panel = dashes.setdefault(name, {})
                dash = in_panel.setdefault(key, len(in_panel))
                curve = Curve(key, f"{log.name}: {key}", run, dash, at, y)
            grouped.setdefault(name, []).append(curve)
    return grouped


def downsample(y: Numbers, limit: int) -> NDArray[np.intp]:
    """The indices to keep: both ends, and the minimum, maximum and one gap of each bucket.

    >>> downsample(np.array([0.0, 1, 9, 1, 1, 1, -5, 1, 1, 2]), 4).tolist()
    [0, 2, 6, 9]
    """
    if len(y) <= limit:
        return np.arange(len(y))
    is_gap = ~np.isfinite(y)
    buckets = max((limit - 2) // (3 if is_gap.any() else 2), 1)
    width = math.ceil(len(y) / buckets)
    starts = np.arange(0, len(y), width)

    def in_buckets(values: NDArray[np.generic], filling: float) -> NDArray[np.generic]:
        filled = np.pad(values, (0, -len(y) % width), constant_values=filling)
        return filled.reshape(-1, width)

    lowest = in_buckets(np.where(is_gap, math.inf, y), math.inf).argmin(1)
    highest = in_buckets(np.where(is_gap, -math.inf, y), -math.inf).argmax(1)
    gaps = starts + in_buckets(is_gap, False).argmax(1)
    ends = np.array([0, len(y) - 1])
    return np.unique(np.concatenate([ends, starts + lowest, starts + highest, gaps[is_gap[gaps]]]))
