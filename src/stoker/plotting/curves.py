"""Groups the numbers of logs into curves and panels, and shortens long curves."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from stoker.plotting.columns import ROW, Columns, is_wanted
from stoker.plotting.goals import quantity, synonyms, usual_name
from stoker.reporting.keys import Keys

Numbers = NDArray[np.float64]

# By how many times a sound curve's size another may be worse, or differ if no way is worse.
_DIVERGED, _FAR_OFF = 4, 1000
_TOTAL_PAGE_POINTS, _MAX_PAGE_POINTS, _MIN_PAGE_POINTS = 200_000, 5000, 50
_DIGITS = 5


class Curve(NamedTuple):
    key: str
    label: str
    run: int
    colour: int
    dash: int
    x: Numbers
    y: Numbers


def panels(logs: Sequence[Columns], x: str, keys: Keys, solid: str = "") -> dict[str, list[Curve]]:
    """The curves of each quantity.

    In one run "val/" keeps its colour from panel to panel. Among several each run has a colour,
    and its curves in a panel differ in their dashes. Keys of the same split as `solid` have none.
    """
    grouped: dict[str, list[Curve]] = {}
    colours: dict[str, int] = {}
    dashes: dict[str, int] = {}
    known = dict.fromkeys(key for log in logs for key in log.keys)
    wanted = dict.fromkeys(key for key in known if key != x and is_wanted(key, keys))
    in_order = sorted(wanted, key=lambda key: _split(usual_name(key)) != _split(usual_name(solid)))
    counts = Counter[str]()
    for same in synonyms(logs, in_order):
        dashes |= dict.fromkeys(same, counts[quantity(same[0])])
        counts[quantity(same[0])] += 1
    for run, log in enumerate(logs):
        for key, at, y in _points(log, x, [key for key in log.keys if key in wanted]):
            if len(logs) == 1:
                colour = colours.setdefault(_split(key), len(colours))
                curve = Curve(key, key, run, colour, 0, at, y)
            else:
                curve = Curve(key, f"{log.name}: {key}", run, run, dashes[key], at, y)
            grouped.setdefault(quantity(key), []).append(curve)
    return grouped


def limits(curves: Sequence[Curve], goal: list[str]) -> tuple[float, float] | None:
    """The lowest and highest value of a panel without the runs that have diverged, if any has."""
    values = [finite for curve in curves if len(finite := curve.y[np.isfinite(curve.y)])]
    if len({curve.run for curve in curves}) < 2 or not values:
        return None
    lows, highs = sorted(float(y.min()) for y in values), sorted(float(y.max()) for y in values)
    sizes = sorted(float(abs(y).max()) for y in values)
    far = sizes[(len(values) - 1) // 2] * (_FAR_OFF if len(goal) > 1 else _FAR_OFF**2) or math.inf
    floor, ceiling, third = -far, far, (len(values) - 1) // 3  # A third must be sound.
    if goal == ["min"]:
        size = max(abs(highs[third]), highs[third] - lows[0]) or math.inf
        ceiling = min(ceiling, highs[third] + _DIVERGED * size)
    elif goal == ["max"]:
        size = max(abs(lows[-1 - third]), highs[-1] - lows[-1 - third]) or math.inf
        floor = max(floor, lows[-1 - third] - _DIVERGED * size)
    ends = [end for end in lows + highs if floor <= end <= ceiling]
    return None if len(ends) == 2 * len(values) else (min(ends), max(ends))


def json_numbers(numbers: NDArray[Any]) -> list[Any]:
    """None stands for a non-finite number. Whole numbers become ints, which are shorter."""
    is_finite = np.isfinite(numbers)
    if is_finite.all() and not (numbers % 1).any() and abs(numbers).max(initial=0) < 1e15:
        return list(numbers.astype(np.int64).tolist())
    return list(np.where(is_finite, numbers, None).tolist())  # type: ignore[call-overload]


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


def points_per_curve(lengths: list[int]) -> int:
    """How many points a page keeps of a curve. Long ones get the share that short ones leave."""
    left = _TOTAL_PAGE_POINTS
    for index, length in enumerate(sorted(lengths)):
        if length > (share := left // (len(lengths) - index)):
            return max(min(share, _MAX_PAGE_POINTS), _MIN_PAGE_POINTS)
        left -= length
    return _MAX_PAGE_POINTS


def page_points(curve: Curve, limit: int) -> dict[str, Any]:
    """A long curve becomes a band, in which no spike is lost.

    If each point stands for several `rows`, `y` is their mean, between `low` and `high`.
    """
    order = np.argsort(curve.x, kind="stable")
    x, y = curve.x[order], curve.y[order]
    rows = math.ceil(len(y) / limit)
    shared = {"rows": rows, "spacing": min(float(x[-1]) - float(x[0]), 1e300) / max(len(x) - 1, 1)}
    if rows == 1:
        return shared | {"x": json_numbers(x), "y": json_numbers(y)}
    starts, is_finite = np.arange(0, len(y), rows), np.isfinite(y)
    middles = (starts + np.append(starts[1:], len(y))) // 2
    middles[[0, -1]] = 0, -1  # So that the curve keeps its extent.
    with np.errstate(all="ignore"):
        counts = np.add.reduceat(is_finite.astype(int), starts)
        band = {"y": np.add.reduceat(np.where(is_finite, y / rows, 0), starts) / (counts / rows)}
        y = np.where(is_finite, y, math.nan)
        band |= {"low": np.fmin.reduceat(y, starts), "high": np.fmax.reduceat(y, starts)}
        span = np.fmax.reduce(y) - np.fmin.reduce(y)
        band = {name: _rounded(values, span) for name, values in band.items()}
    return shared | {name: json_numbers(v) for name, v in {"x": x[middles], **band}.items()}


def _rounded(values: Numbers, span: float) -> Numbers:
    """Shorter as text. It keeps the digits of each value, or of the span if that is smaller."""
    scale = 10 ** (_DIGITS - np.floor(np.log10(np.minimum(abs(values), span))))
    rounded = np.round(values * scale) / scale
    return np.where(np.isfinite(rounded), rounded, values)


def _split(key: str) -> str:
    """What a key has besides its quantity, such as "val/"."""
    return "".join(key.rsplit(quantity(key) or "/", 1))


def _points(log: Columns, x: str, keys: list[str]) -> Iterator[tuple[str, Numbers, Numbers]]:
    """For each key, the x and y of the rows that have both."""
    by_row, iterations = _by_row(log, x), _by_row(log, "iteration")
    ends = _epoch_ends(by_row, iterations, log) if x == "epoch" else None
    for key in keys:
        rows = np.array(log.keys[key][0])
        at = (by_row if ends is None else iterations)[rows]
        if (x == "iteration" or ends is not None) and log.has_own_iterations(key):
            at = np.array([log.iteration_of(key, row) for row in log.keys[key][0]], float)
        if ends is not None:
            at = np.interp(at, *ends)
        if (placed := np.isfinite(at)).any():
            yield key, at[placed], np.array(log.keys[key][1])[placed]


def _by_row(log: Columns, key: str) -> Numbers:
    """A value for every row: NaN where it lacks the key."""
    if key == ROW and key not in log.keys:
        return np.arange(1.0, log.length + 1)
    dense = np.full(log.length, math.nan)
    if key in log.keys:
        rows, values = log.keys[key]
        dense[np.array(rows)] = values
    return dense


def _epoch_ends(
    epochs: Numbers, iterations: Numbers, log: Columns
) -> tuple[Numbers, Numbers] | None:
    """If an epoch has several rows: the iterations at which so many epochs were done."""
    is_placed = np.isfinite(epochs) & np.isfinite(iterations)
    epochs, iterations = epochs[is_placed], iterations[is_placed]
    steps, gaps = np.diff(epochs), np.diff(iterations)
    if (epochs % 1).any() or (steps < 0).any() or (gaps < 0).any() or not gaps[steps == 0].any():
        return None
    # An epoch ended at its last row, unless the record knows better.
    last = np.flatnonzero(steps)
    known = [log.epoch_end(before) for before in iterations[last + 1].tolist()]
    ends = np.concatenate([[min(iterations[0], 0)], np.maximum(iterations[last], known)])
    length = (ends[-1] - ends[0]) / max(epochs[-1] - epochs[0], 1)  # The last may be under way.
    ends = np.append(ends, max(iterations[-1], ends[-1] + length))
    done = np.concatenate([epochs[:1] - 1, epochs[last + 1] - 1, epochs[-1:]])
    return ends, done + (epochs[0] == 0)
