"""Builds the page: one HTML file with the curves, the media and the code that shows them."""

import html
import json
from collections.abc import Sequence
from importlib.resources import files
from string import Template
from typing import Any

import numpy as np

from stoker.log.formatting import utf8
from stoker.log.media_log import MediaLog
from stoker.messages import number_text, printable
from stoker.plotting.columns import Columns, json_numbers
from stoker.plotting.curves import Curve, downsample, panels, x_axis
from stoker.plotting.goals import Goals
from stoker.plotting.page.slides import slides
from stoker.plotting.progress import progress_text
from stoker.reporting.keys import Keys

FORMATS = ("html", "htm")

_TOTAL_POINTS, _MAX_POINTS, _MIN_POINTS = 80_000, 8000, 50


def render_page(
    logs: Sequence[Columns],
    media_logs: Sequence[Sequence[MediaLog]],
    title: str,
    x: str | None,
    keys: Keys,
    goals: Goals,
) -> bytes:
    """The page of several runs. `logs` and `media_logs` have one item for each run."""
    x = x_axis(logs, x)
    grouped = panels(logs, x, keys)
    limit = _points_per_curve([len(curve.y) for curves in grouped.values() for curve in curves])
    data = {
        "x": x,
        "runs": [{"name": log.name, "progress": progress_text(log)} for log in logs],
        "panels": [
            {"name": name, "curves": [_series(curve, x, goals, limit) for curve in curves]}
            for name, curves in grouped.items()
        ],
        "slides": list(slides(logs, media_logs, keys)),
    }
    page = Template(_asset("page.html")).substitute(
        title=html.escape(printable(title)),
        licence=_asset("vendor/LICENSE"),
        style=_asset("vendor/uPlot.min.css") + _asset("page.css"),
        library=_asset("vendor/uPlot.iife.min.js"),
        script=_asset("page.js"),
        # With no "<" in it, no key can end the element or start a comment.
        data=json.dumps(data, separators=(",", ":"), allow_nan=False).replace("<", "\\u003c"),
    )
    return utf8(page)


def _asset(name: str) -> str:
    return files(__package__).joinpath(name).read_text(encoding="utf-8")


def _points_per_curve(lengths: list[int]) -> int:
    """How many points a curve may keep. Long curves get the share that short ones do not use."""
    left = _TOTAL_POINTS
    for index, length in enumerate(sorted(lengths)):
        if length > (share := left // (len(lengths) - index)):
            return max(min(share, _MAX_POINTS), _MIN_POINTS)
        left -= length
    return _MAX_POINTS


def _series(curve: Curve, x: str, goals: Goals, limit: int) -> dict[str, Any]:
    order = np.argsort(curve.x, kind="stable")
    at, y = curve.x[order], curve.y[order]
    kept = downsample(y, limit)
    series = {
        "label": curve.label,
        "colour": curve.colour,
        "dash": curve.dash,
        "last": number_text(curve.y[-1]),
        "best": goals.best(curve, x),
        "spacing": min(float(at[-1]) - float(at[0]), 1e300) / max(len(at) - 1, 1),
        "x": json_numbers(at[kept]),
        "y": json_numbers(y[kept]),
    }
    if len(kept) < len(y):
        # The kept points are extremes, so smoothing needs the means of the rows up to each.
        is_finite, starts = np.isfinite(y), np.append(0, kept[:-1] + 1)
        counts = np.add.reduceat(is_finite.astype(int), starts)
        with np.errstate(all="ignore"):
            means = np.add.reduceat(np.where(is_finite, y, 0), starts) / counts
        series |= {"counts": counts.tolist(), "means": json_numbers(means)}
    return series
