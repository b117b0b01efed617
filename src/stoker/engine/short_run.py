"""Cuts a run down to a few short epochs for `stoker verify`, and scales its triggers to match."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

from stoker.engine.fetcher import is_inside_run
from stoker.engine.handlers import HandlerEntry
from stoker.engine.limits import Limits
from stoker.engine.triggers import points_of
from stoker.events import Events, Listed, Periodic
from stoker.verification import NO_CHECKPOINT, Plan


def shorten(engine: Any, plan: Plan, data: object, limits: Limits) -> Limits:
    """No limit rises, so that a schedule or a list by epoch is never read past its end."""
    max_epochs, max_iters, epoch_length = limits
    full_length = epoch_length or engine.loop.fetcher.iterations_in(data)
    if full_length == 0 or (data is None and not full_length):
        return limits
    length = min(plan.epoch_length, full_length or math.inf)
    epochs = min(plan.epochs, max_epochs or 1) if max_iters is None else plan.epochs
    if not engine.has_event_handler(_end_pass):
        engine.add_event_handler(Events.EPOCH_COMPLETED(priority=math.inf), _end_pass)
        iterations = max_iters or (max_epochs or 1) * (full_length or math.inf)
        totals = {"iteration": iterations, "epoch": max_epochs or iterations / (full_length or 1)}
        _scale_triggers(engine, totals, max(1, epochs - 1), int(length))
    if not is_inside_run() and engine.extensions.saver is None:
        Path(plan.folder, NO_CHECKPOINT).touch()
    if max_iters is not None:
        return max_epochs, min(max_iters, epochs * length), length
    return max_epochs and epochs, None, length


def _end_pass(engine: Any) -> None:
    """So that the next epoch shuffles again."""
    engine.loop.fetcher.close()


def _scale_triggers(engine: Any, totals: dict[str, float], epochs: int, length: int) -> None:
    """Whatever would fire in the whole run fires within `epochs`, and so before the last kill."""
    spans = {"epoch": epochs, "iteration": epochs * length}
    periods = {"epoch": epochs, "iteration": max(1, length - 1)}

    def scaled(counter: str) -> Callable[[float], Any]:
        span, total = spans[counter], totals[counter]
        return lambda n: n if not span < n <= total else max(1, math.ceil(span * n / total))

    for handlers in engine.dispatcher.events.values():
        for entry in handlers.entries if handlers.counter in spans else ():
            if entry.unit is None:
                _scale_filter(entry, scaled(handlers.counter), periods[handlers.counter])
    entries = [entry for entry in engine.dispatcher.entries() if entry.unit is not None]
    every = {e.serial: e.filter.every for e in entries if isinstance(e.filter, Periodic)}
    for entry in entries:
        # The clock would fire at other iterations in each run.
        unit = "epoch" if entry.unit == "epoch" else "iteration"
        period = every.get(entry.serial, math.inf)
        fits = period <= (length if unit == "iteration" else epochs)
        points = points_of((period if fits else periods[unit], unit))
        entry.filter = next(point.filter for point in points if point.event == entry.event)


def _scale_filter(entry: HandlerEntry, scaled: Callable[[float], Any], longest: int) -> None:
    if isinstance(old := entry.filter, Periodic):
        first = scaled(old.first)
        stop = old.stop if old.stop == math.inf else max(scaled(old.stop), first + 1)
        entry.filter = Periodic(min(old.every, longest), first, stop)
    elif isinstance(old, Listed):
        entry.filter = Listed([scaled(count) for count in old.counts[:-1]])
