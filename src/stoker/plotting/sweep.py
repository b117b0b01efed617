"""Ranks runs, and lays out the table that the page and the terminal show of them."""

import json
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from stoker.log.formatting import coordinate_text, flattened, value_text
from stoker.log.rows import as_float
from stoker.plotting.columns import Columns, is_wanted, x_axis
from stoker.plotting.goals import Goals, best, synonyms, usual_name
from stoker.reporting.keys import Keys

_MAX_KEYS = 4


class Cell(NamedTuple):
    text: str = ""
    number: float | None = None  # It sorts by this, if it has one.


class Column(NamedTuple):
    name: str
    kind: str  # "min" or "max" for the best values of a key; "at", "last" or "setting".
    cells: list[Cell]


class _Measure(NamedTuple):
    name: str
    goal: str
    keys: list[str]  # What each run calls it.


def ranking_keys(logs: Sequence[Columns], keys: Keys, goals: Goals) -> list[str]:
    """The keys that have a best value. The first ranks the runs."""
    given, known = Keys(goals.patterns), dict.fromkeys(key for log in logs for key in log.keys)
    return goals.ranking(key for key in known if key in given or is_wanted(key, keys))


def ranked(logs: Sequence[Columns], keys: Keys, goals: Goals) -> list[int]:
    """The runs' indices, best first. Those without a value come last."""
    order = list(range(len(logs)))
    for _, goal, own_keys in _measures(logs, keys, goals)[:1]:
        found = [best(log, key, goal) for log, key in zip(logs, own_keys, strict=True)]
        scores = [(-1 if goal == "max" else 1) * f.value if f else math.inf for f in found]
        order.sort(key=scores.__getitem__)
    return order


def table(logs: Sequence[Columns], keys: Keys, goals: Goals) -> list[Column]:
    """The best value that ranks and where it was, the settings that differ, and other keys'."""
    columns: list[Column] = []
    for name, goal, own_keys in _measures(logs, keys, goals)[: max(_MAX_KEYS, len(goals.patterns))]:
        found = [(log, key, best(log, key, goal)) for log, key in zip(logs, own_keys, strict=True)]
        columns.append(Column(f"{goal} {name}", goal, [_value(f and f.value) for _, _, f in found]))
        if len(columns) > 1:
            continue
        positions = [log.position(key, f.row) if f else {} for log, key, f in found]
        counters = ["epoch"] if x_axis(logs, None) == "epoch" else ["epoch", "iteration"]
        for at in (at for at in counters if any(at in p for p in positions)):
            cells = [Cell(coordinate_text(p[at]), p[at]) if at in p else Cell() for p in positions]
            columns.append(Column(at if len(columns) > 1 else f"at {at}", "at", cells))
        last = [_value(log.keys[key][1][-1] if key in log.keys else None) for log, key, _ in found]
        columns += [*_differing_settings(logs), Column(f"last {name}", "last", last)]
    return columns or list(_differing_settings(logs))


def setting_text(value: Any) -> str:
    return value if isinstance(value, str) and value else json.dumps(value, ensure_ascii=False)


def _measures(logs: Sequence[Columns], keys: Keys, goals: Goals) -> list[_Measure]:
    """The ranking keys. `val/loss` and `eval_loss` are one, unless the user has named either."""

    def meaning(key: str) -> object:
        return usual_name(key), goals.given_as(key), *goals.of(key)

    return [
        _Measure(
            usual_name(first) if others else first,
            goals.of(first)[0],
            [next((key for key in others if key in log.keys), first) for log in logs],
        )
        for first, *others in synonyms(logs, ranking_keys(logs, keys, goals), meaning)
    ]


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
            cells = [_setting(config[key]) if key in config else Cell() for config in configs]
            yield Column(key, "setting", cells)


def _setting(value: Any) -> Cell:
    if type(value) not in (int, float) or not math.isfinite(number := as_float(value)):
        return Cell(setting_text(value))
    return Cell(f"{value:.6g}" if isinstance(value, float) else str(value), number)
