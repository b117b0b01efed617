"""Ranks runs, and lays out the table that the page and the terminal show of them."""

import json
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from stoker.plotting.columns import Columns, as_float, is_wanted, x_axis
from stoker.plotting.goals import Goals, best, coordinate_text, value_text
from stoker.reporting.keys import Keys

_MAX_KEYS = 4


class Cell(NamedTuple):
    text: str = ""
    number: float | None = None  # It sorts by this, if it has one.


class Column(NamedTuple):
    name: str
    kind: str  # "min" or "max" for the best values of a key; "at", "last" or "setting".
    cells: list[Cell]


def ranking_keys(logs: Sequence[Columns], keys: Keys, goals: Goals) -> list[str]:
    """The keys that have a best value. The first ranks the runs."""
    given, known = Keys(goals.patterns), dict.fromkeys(key for log in logs for key in log.keys)
    return goals.ranking(key for key in known if key in given or is_wanted(key, keys))


def ranked(logs: Sequence[Columns], keys: Keys, goals: Goals) -> list[int]:
    """The runs' indices, best first. Those without a value come last."""
    order = list(range(len(logs)))
    for key in ranking_keys(logs, keys, goals)[:1]:
        [goal] = goals.of(key)
        found = [best(log, key, goal) for log in logs]
        scores = [(-1 if goal == "max" else 1) * f.value if f else math.inf for f in found]
        order.sort(key=scores.__getitem__)
    return order


def table(logs: Sequence[Columns], keys: Keys, goals: Goals) -> list[Column]:
    """The best value that ranks and where it was, the settings that differ, and other keys'."""
    ranking, columns = ranking_keys(logs, keys, goals), []
    for key in ranking[: max(_MAX_KEYS, len(goals.patterns))]:
        [goal] = goals.of(key)
        found = [best(log, key, goal) for log in logs]
        columns.append(Column(f"{goal} {key}", goal, [_value(f and f.value) for f in found]))
        if key != ranking[0]:
            continue
        places = [log.position(key, f.row) if f else {} for log, f in zip(logs, found, strict=True)]
        counters = ["epoch"] if x_axis(logs, None) == "epoch" else ["epoch", "iteration"]
        for name in (name for name in counters if any(name in place for place in places)):
            cells = [
                Cell(coordinate_text(p[name]), p[name]) if name in p else Cell() for p in places
            ]
            columns.append(Column(name if len(columns) > 1 else f"at {name}", "at", cells))
        last = [_value(log.keys[key][1][-1] if key in log.keys else None) for log in logs]
        columns += [*_differing_settings(logs), Column(f"last {key}", "last", last)]
    return columns or list(_differing_settings(logs))


def flattened(value: Any, name: str = "") -> dict[str, Any]:
    """Nested mappings as one, with dotted keys."""
    if not isinstance(value, Mapping) or not value:
        return {name: value} if name else {}
    inner = (flattened(item, f"{name}.{key}" if name else key) for key, item in value.items())
    return {key: item for each in inner for key, item in each.items()}


def setting_text(value: Any) -> str:
    return value if isinstance(value, str) and value else json.dumps(value, ensure_ascii=False)


def natural_order(name: str) -> list[Any]:
    """A key that sorts `seed2` before `seed10`."""
    parts = re.split(r"([0-9]{1,30}(?:\.[0-9]+)?)", name)
    return [float(part) if index % 2 else part for index, part in enumerate(parts)]


def _value(value: float | None) -> Cell:
    if value is None:
        return Cell()
    return Cell(value_text(value), value if math.isfinite(value) else None)


def _differing_settings(logs: Sequence[Columns]) -> Iterator[Column]:
    """But not one that only names each run's folder."""
    configs = [flattened(log.record.get("config")) for log in logs]
    folders = [[start.get("out") for start in log.record.get("starts", ())] for log in logs]
    for key in dict.fromkeys(key for config in configs for key in config):
        given = [(c.get(key, ...), outs) for c, outs in zip(configs, folders, strict=True) if c]
        differs = any(value != given[0][0] for value, _ in given)
        if differs and not all(value in outs for value, outs in given):
            yield Column(
                key, "setting", [_setting(c[key]) if key in c else Cell() for c in configs]
            )


def _setting(value: Any) -> Cell:
    if type(value) not in (int, float) or not math.isfinite(number := as_float(value)):
        return Cell(setting_text(value))
    return Cell(f"{value:.6g}" if isinstance(value, float) else str(value), number)
