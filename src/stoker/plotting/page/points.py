"""The points of a curve on the page. A long curve becomes a band, in which no spike is lost."""

import math
from typing import Any

import numpy as np

from stoker.plotting.curves import Curve, Numbers, json_numbers

_TOTAL_POINTS, _MAX_POINTS, _MIN_POINTS = 200_000, 5000, 50
_DIGITS = 5


def points_per_curve(lengths: list[int]) -> int:
    """How many points a curve may keep. Long curves get the share that short ones do not use."""
    left = _TOTAL_POINTS
    for index, length in enumerate(sorted(lengths)):
        if length > (share := left // (len(lengths) - index)):
            return max(min(share, _MAX_POINTS), _MIN_POINTS)
        left -= length
    return _MAX_POINTS


def points(curve: Curve, limit: int) -> dict[str, Any]:
    """If each point stands for several `rows`, `y` is their mean, between `low` and `high`."""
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
