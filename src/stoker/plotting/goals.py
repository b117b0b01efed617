"""Decides what a key measures and which way is better, and finds its best value."""

import functools
import math
import re
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from stoker.log.formatting import coordinate_text, value_text
from stoker.messages import describe
from stoker.plotting.columns import Columns
from stoker.reporting.keys import Keys, KeysLike, matches

# Matched against whole words of a key's quantity. The first match decides.
_GOALS = [
    (["min", "max"], r"scale|weight|std"),
    (["min"], r"loss(es)?|cost|err(or)?|perplexity|ppl|nll|cross ?entropy|r?mse|map?e|[wc]er|fid"),
    (["max"], r"acc(uracy)?|precision|recall|f1|au(ro)?c|map|m?iou|dice|r2|bleu|rouge|psnr|ssim"),
    (["max"], r"reward|return"),
]
_VALIDATION, _TRAINING = r"val|valid|validation|eval|dev", r"train|training"
_SPLIT = rf"(?i:{_VALIDATION}|{_TRAINING}|test)"


class Best(NamedTuple):
    value: float
    row: int


class Goals:
    """Whether lower or higher is better for each key: as the user says, or as its name suggests."""

    def __init__(
        self, minimize: KeysLike = None, maximize: KeysLike = None, order: Sequence[str] = ()
    ) -> None:
        """`order` has the patterns of both, if the user gave them in an order."""
        self._minimize, self._maximize = _keys("minimize", minimize), _keys("maximize", maximize)
        given = [*(self._minimize.patterns or ()), *(self._maximize.patterns or ())]
        self.patterns = list(order or given)

    def of(self, key: str) -> list[str]:
        """["min"] or ["max"], and both if it is not known. A name overrules a pattern."""
        given = self._minimize, self._maximize
        for lower, higher in (
            [key in (k.patterns or ()) for k in given],
            [key in k for k in given],
        ):
            if lower != higher:
                return ["min" if lower else "max"]
        return _told_by_name(key)

    def ranking(self, keys: Iterable[str]) -> list[str]:
        """The keys that have a direction: those that were given, then validation's, then others."""

        def priority(key: str) -> tuple[int, bool, bool]:
            is_held_out = usual_name(key).startswith("val/")
            return self.given_as(key), not is_held_out, quantity(key).lower() != "loss"

        return sorted((key for key in keys if len(self.of(key)) == 1), key=priority)

    def given_as(self, key: str) -> int:
        """The index of the first pattern that matches, or one past the last."""
        return [*(matches(key, pattern) for pattern in self.patterns), True].index(True)

    def best_texts(self, log: Columns, key: str, x: str) -> list[str]:
        """As in "min 0.2500 at epoch 3", for each way that may be better."""
        ends = {goal: found for goal in self.of(key) if (found := best(log, key, goal))}
        parts = [
            f"{goal} {value_text(found.value)}{_at_text(log, key, found.row, x)}"
            for goal, found in ends.items()
        ]
        if len(ends) > 1 and ends["min"].value == ends["max"].value:
            parts = [f"always {value_text(ends['min'].value)}"]
        values = log.keys[key][1]
        if not math.isfinite(sum(values)) and (n := len(values) - sum(map(math.isfinite, values))):
            parts.append(f"{n} not finite")
        return parts


def best(log: Columns, key: str, goal: str) -> Best | None:
    """The first of the lowest or highest values. NaN and the infinities are never the best."""
    rows, values = log.keys.get(key, ((), ()))
    value = (min if goal == "min" else max)(filter(math.isfinite, values), default=None)
    return None if value is None else Best(value, rows[values.index(value)])


@functools.lru_cache(4096)
def quantity(key: str) -> str:
    """What a key measures.

    >>> {quantity(key) for key in ("loss", "val/loss", "loss/train", "train_loss", "loss/0")}
    {'loss'}
    """
    words = [word for word in key.split("/") if not re.fullmatch(rf"\d*|{_SPLIT}", word)]
    if not words:
        return key
    # Lightning adds _step or _epoch to what it logs both ways.
    found = re.fullmatch(rf"{_SPLIT}[-_. ](.+?)(?:_step|_epoch)?|(.+)[-_. ]{_SPLIT}", words[-1])
    return found[1] or found[2] if found else words[-1]


@functools.lru_cache(4096)
def usual_name(key: str) -> str:
    """One name for the ways in which libraries spell a key.

    >>> [usual_name(key) for key in ("eval_loss", "loss/valid", "train_loss", "test/loss")]
    ['val/loss', 'val/loss', 'loss', 'test_loss']
    """
    words = re.split(r"[-_./ ]", key.lower())
    others = [word for word in words if not re.fullmatch(f"{_VALIDATION}|{_TRAINING}", word)]
    return "val/" * any(re.fullmatch(f"({_VALIDATION})[0-9]*", w) for w in words) + "_".join(others)


def synonyms(
    logs: Sequence[Columns], keys: Iterable[str], meaning: Callable[[str], object] = usual_name
) -> list[list[str]]:
    """The keys, grouped by what they mean. Two that one run has both of mean different things."""
    groups: dict[object, list[str]] = {}
    for key in keys:
        same = groups.setdefault(meaning(key), [])
        if any(key in log.keys and other in log.keys for other in same for log in logs):
            same = groups[key, "apart"] = []
        same.append(key)
    return list(groups.values())


def _at_text(log: Columns, key: str, row: int, x: str) -> str:
    """With both counters, unless one tells the other."""
    position = log.position(key, row)
    has_one_epoch = log.value("epoch", 0) == log.value("epoch", log.length - 1)
    if x not in position or log.has_a_row_per_epoch() or (has_one_epoch and x == "iteration"):
        position = {x: position.get(x, log.value(x, row))}
    parts = [f"{name} {coordinate_text(at)}" for name, at in position.items() if math.isfinite(at)]
    return f" at {', '.join(parts)}" if parts else ""


@functools.lru_cache(4096)
def _told_by_name(key: str) -> list[str]:
    words = re.sub(r"[\W_]|(?<=[a-z]{2})(?=[A-Z][a-z])", " ", quantity(key)).lower()
    named = (goals for goals, pattern in _GOALS if re.search(rf"\b({pattern})\d*\b", words))
    return next(named, ["min", "max"])


def _keys(argument: str, keys: KeysLike) -> Keys:
    try:
        return Keys(() if keys is None else keys)
    except TypeError:
        raise TypeError(
            f'{argument}= is {describe(keys)}, but takes names or patterns, such as "val/score".'
        ) from None
