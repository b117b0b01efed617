"""Turns a trigger, in any of its forms, into the points of the loop at which it fires."""

import math
from numbers import Real
from typing import Any, NamedTuple

from stoker.events import (
    CountFilter,
    Event,
    Events,
    EventsList,
    Filter,
    Periodic,
    is_event,
    split_events,
)
from stoker.messages import describe

Trigger = tuple[float, str] | list[Any] | Event | EventsList | str

_SKIPPED_ITERATIONS, _QUICK_SECONDS, _FAR_SECONDS = 8, 1e-4, 5.0


class Point(NamedTuple):
    """An event and a filter. `unit` is set if the trigger was a tuple."""

    event: Any
    filter: Filter | None = None
    priority: float | None = None
    unit: str | None = None


def points_of(trigger: Any) -> list[Point]:
    if not isinstance(trigger, tuple | list):
        return [
            Point(event, getattr(event, "filter", None), getattr(event, "priority", None))
            for event in split_events(trigger)
        ]
    period, unit = _parse(trigger)
    if unit == "epoch":
        return [Point(Events.EPOCH_COMPLETED, Periodic(int(period)), unit=unit)]

    # On an epoch's last iteration these wait for the epoch's end, so that a row of the log holds
    # the evaluation that runs there.
    inside = _EveryIterations(int(period)) if unit == "iteration" else _EverySeconds(period)

    def at_end(engine: Any, epoch: int) -> object:
        return engine.loop.state.ends_epoch and inside.is_due(engine)

    return [
        Point(Events.ITERATION_COMPLETED, inside, unit=unit),
        Point(Events.EPOCH_COMPLETED, at_end, unit=unit),
    ]


def is_same_trigger(one: Any, other: Any) -> bool:
    """Events themselves compare by name alone."""

    def settings(point: Point) -> object:
        counts = vars(point.filter) if isinstance(point.filter, CountFilter) else None
        return point.event, point.unit, counts or point.unit or point.filter

    return list(map(settings, points_of(one))) == list(map(settings, points_of(other)))


def required_trigger(trigger: Trigger) -> Trigger:
    """Refuse None, which the engine would take to mean never."""
    if trigger is None:
        raise ValueError(invalid_trigger(trigger))
    return trigger


def checked_trigger(name: str, trigger: Any) -> Trigger:
    """For an argument that is attached only later. An engine checks its own events then."""
    if not all(is_event_or_name(point.event) for point in points_of(trigger)):
        raise ValueError(f"{name}= is wrong: {invalid_trigger(trigger)}")
    return trigger  # type: ignore[no-any-return]


def is_event_or_name(candidate: object) -> bool:
    return isinstance(candidate, str) or is_event(candidate)


def invalid_trigger(trigger: object) -> str:
    return (
        f'{describe(trigger)} is not a trigger. Write (n, "epoch") or (n, "iteration") with a '
        'whole n from 1 up, (n, "second") with any n above 0, or an event such as '
        "Events.ITERATION_COMPLETED(every=100). Join several events with |."
    )


class _EveryIterations(Periodic):
    def __call__(self, engine: Any, count: int) -> bool:
        return count % self.every == 0 and not engine.loop.state.ends_epoch

    def is_due(self, engine: Any) -> bool:
        return bool(engine.state.iteration % self.every == 0)


class _EverySeconds(CountFilter):
    """Passes at multiples of its period from the run's start, so equal triggers fire together."""

    def __init__(self, period: float) -> None:
        self._period = period
        self._origin = self._due = self._read_at = math.nan
        self._may_skip = False

    def __call__(self, engine: Any, count: int) -> bool:
        return not engine.loop.state.ends_epoch and self.is_due(engine)

    def next_due(self, count: int) -> float:
        return count + (_SKIPPED_ITERATIONS if self._may_skip else 1)

    def is_due(self, engine: Any) -> bool:
        if engine.control.started_at != self._origin:
            self._origin, self._due = engine.control.started_at, self._period
        now = engine.control.elapsed()
        # Skip iterations only if they cost little more than reading the clock, and it is far off.
        is_quick = 0 <= now - self._read_at < _QUICK_SECONDS
        self._may_skip = is_quick and self._due - now > _FAR_SECONDS
        self._read_at = now
        if now < self._due:
            return False
        self._due = now + self._period - now % self._period
        return True


def _parse(trigger: tuple[Any, ...] | list[Any]) -> tuple[float, str]:
    if len(trigger) == 2 and isinstance(trigger[0], Real) and isinstance(trigger[1], str):
        period, unit = float(trigger[0]), trigger[1].lower().removesuffix("s")
        counted = unit in ("epoch", "iteration") and period.is_integer()
        if 0 < period < math.inf and (counted or unit == "second"):
            return period, unit
    raise ValueError(invalid_trigger(trigger))
