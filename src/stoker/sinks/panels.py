"""Sorts the numbers of a log into curves, and curves into panels."""

import itertools
import math
from typing import NamedTuple

from stoker.extensions.rows import COUNTERS, Row
from stoker.reporting.keys import Keys


class Curve(NamedTuple):
    x: list[float]
    y: list[float]


def natural_x(rows: list[Row]) -> str:
    """`epoch` if there is a row per epoch, otherwise `iteration`."""
    moments = dict.fromkeys((row.get("epoch", 0), row.get("iteration")) for row in rows)
    one_each = all(b[0] - a[0] == 1 for a, b in itertools.pairwise(moments))
    return "epoch" if one_each and all("epoch" in row for row in rows) else "iteration"


def quantity(key: str) -> str:
    """What a key measures: `loss` for `loss` and `val/loss`, `lr` for `lr/0`."""
    words = [word for word in key.split("/") if word and not word.isdigit()]
    return words[-1] if words else key


def panels(rows: list[Row], x: str, keys: Keys) -> dict[str, dict[str, Curve]]:
    """The curves of each quantity, by key. A non-finite value becomes NaN, a gap."""
    curves: dict[str, Curve] = {}
    for key in dict.fromkeys(itertools.chain.from_iterable(rows)):
        # A counter is drawn only if it is asked for by name.
        if key == x or key not in ((keys.patterns or ()) if key in COUNTERS else keys):
            continue
        points = [(row[x], row[key]) for row in rows if x in row and key in row]
        points = [point for point in points if all(isinstance(v, int | float) for v in point)]
        if points:
            curves[key] = Curve(
                [at for at, _ in points], [y if math.isfinite(y) else math.nan for _, y in points]
            )
    grouped: dict[str, dict[str, Curve]] = {}
    for key, curve in curves.items():
        grouped.setdefault(quantity(key), {})[key] = curve
    return grouped
