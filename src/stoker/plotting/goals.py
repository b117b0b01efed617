"""Decides whether a key is minimized or maximized, and finds the best value of its curve."""

import re

import numpy as np

from stoker.messages import describe, number_text
from stoker.plotting.curves import Curve, quantity
from stoker.reporting.keys import Keys, KeysLike

# Matched against whole words of a key's last part. The first match decides.
_GOALS = [
    (["min", "max"], r"scale|weight|std"),
    (["min"], r"loss(es)?|cost|err(or)?|perplexity|ppl|nll|cross ?entropy|r?mse|map?e|[wc]er|fid"),
    (["max"], r"acc(uracy)?|precision|recall|f1|au(ro)?c|map|m?iou|dice|r2|bleu|rouge|psnr|ssim"),
    (["max"], r"reward|return"),
]


class Goals:
    """Whether lower or higher is better for each key: as the user says, or as its name suggests."""

    def __init__(self, minimize: KeysLike = None, maximize: KeysLike = None) -> None:
        self._minimize, self._maximize = _keys("minimize", minimize), _keys("maximize", maximize)
        self.patterns = [*(self._minimize.patterns or ()), *(self._maximize.patterns or ())]

    def of(self, key: str) -> list[str]:
        """["min"] or ["max"], and both if it is not known."""
        if (key in self._minimize) != (key in self._maximize):
            return ["min" if key in self._minimize else "max"]
        words = re.sub(r"[\W_]|(?<=[a-z]{2})(?=[A-Z][a-z])", " ", quantity(key)).lower()
        named = (goals for goals, pattern in _GOALS if re.search(rf"\b({pattern})\d*\b", words))
        return next(named, ["min", "max"])

    def best(self, curve: Curve, x: str) -> str:
        """As in "min 0.2500 at epoch 3". NaN and the infinities are never the best."""
        finite = np.flatnonzero(np.isfinite(curve.y))
        values, parts = curve.y[finite], []
        goals = self.of(curve.key) if len(finite) else []
        if len(goals) > 1 and values.min() == values.max():
            goals, parts = [], [f"always {number_text(values[0])}"]
        for goal in goals:
            at = finite[values.argmin() if goal == "min" else values.argmax()]
            parts.append(f"{goal} {number_text(curve.y[at])} at {x} {coordinate_text(curve.x[at])}")
        if len(finite) < len(curve.y):
            parts.append(f"{len(curve.y) - len(finite)} not finite")
        return ", ".join(parts)


def _keys(argument: str, keys: KeysLike) -> Keys:
    try:
        return Keys(() if keys is None else keys)
    except TypeError:
        raise TypeError(
            f'{argument}= is {describe(keys)}, but takes names or patterns, such as "val/score".'
        ) from None


def coordinate_text(at: float) -> str:
    return str(int(at)) if float(at).is_integer() and abs(at) < 1e15 else number_text(at)
