"""Points in the loop, the filters that narrow them, and the order of their handlers."""

from __future__ import annotations

import inspect
import math
from bisect import bisect_right
from collections.abc import Callable, Sequence
from enum import Enum, IntEnum
from numbers import Real
from typing import Any, TypeGuard

from stoker.arguments import whole_number
from stoker.messages import describe, name_of

Filter = Callable[[Any, int], object]


class Priority(IntEnum):
    """The order of an event's handlers: higher runs first, and ties in the order of attachment.

    Set one with `Events.EPOCH_COMPLETED(priority=...)`, or as a `priority` attribute of the
    handler. Any number will do. The named ones say what a handler does with reported values.

    >>> Events.EPOCH_COMPLETED(priority=Priority.READER)
    Events.EPOCH_COMPLETED(priority=100)

    Attributes:
        WRITER: 300, for one that makes them: `Evaluate`, `ObserveLR`, `ParameterStatistics`.
        EDITOR: 200, for one that reads them and adds more. Plain handlers, `Schedule` and your own
            extensions have it by default.
        READER: 100, for one that only reads them: `LogReport`, the monitors, `ProgressBar`.
    """

    WRITER = 300
    EDITOR = 200
    READER = 100


class CountFilter:
    """A filter that can tell when it next passes, so that the loop need not ask it until then."""

    def __call__(self, engine: Any, count: int) -> bool:
        return self.next_due(count - 1) == count

    def next_due(self, count: int) -> float:
        """The first count above this one that passes, or infinity."""
        raise NotImplementedError


class Periodic(CountFilter):
    """Passes `first`, `first + every`, ... while they are below `stop`."""

    def __init__(self, every: int, first: int = 0, stop: float = math.inf) -> None:
        self.every, self.first, self.stop = every, first, stop

    def next_due(self, count: int) -> float:
        first, every = self.first, self.every
        due = first if count < first else count + every - (count - first) % every
        return due if due < self.stop else math.inf


class Listed(CountFilter):
    """Passes the given counts."""

    def __init__(self, counts: Sequence[int]) -> None:
        self.counts = [*sorted(counts), math.inf]

    def next_due(self, count: int) -> float:
        return self.counts[bisect_right(self.counts, count)]


class Event:
    """What plain and narrowed events share.

    Events hash and compare by name. That makes a narrowed event equal to its plain one, and lets
    another library's events of the same name stand for ours.
    """

    name: str
    _name_: str  # The same, where an enum keeps it: its `name` is slow to read.
    value: Any
    filter: Filter | None = None
    priority: float | None = None

    def __call__(
        self,
        event_filter: Filter | None = None,
        every: int | None = None,
        once: int | Sequence[int] | None = None,
        before: int | None = None,
        after: int | None = None,
        *,
        priority: float | None = None,
    ) -> Event:
        """Narrow the event to some values of its counter, or set the priority of its handler."""
        periodic = every is not None or before is not None or after is not None
        kinds = periodic + (once is not None) + (event_filter is not None)
        if kinds > 1 or (kinds == 0 and priority is None):
            raise ValueError(
                f"{self.name}(...) takes one of event_filter=, once=, or every= with before= and "
                "after=, and a priority=. For every occurrence, leave the parentheses out."
            )
        if priority is not None and not is_priority(priority):
            raise TypeError(
                f"priority= is {describe(priority)}, not a number such as Priority.READER."
            )
        narrow = self.filter
        if periodic:
            narrow = _periodic(every, before, after)
        elif once is not None:
            counts = once if isinstance(once, Sequence) and once else [once]
            narrow = Listed([whole_number("once", count, 1) for count in counts])
        elif event_filter is not None:
            narrow = _checked(event_filter)
        return FilteredEvent(self, narrow, self.priority if priority is None else priority)

    def __eq__(self, other: object) -> bool:
        if isinstance(other, Event):
            return self._name_ == other._name_
        if isinstance(other, str):
            return self.name == other
        return self.name == other.name if is_event(other) else NotImplemented

    def __hash__(self) -> int:
        return hash(self._name_)

    def __or__(self, other: Event | EventsList) -> EventsList:
        return EventsList(self) | other

    def __repr__(self) -> str:
        settings = [f"filter={name_of(self.filter)}"] if self.filter else []
        if self.priority is not None:
            settings.append(f"priority={self.priority}")
        return f"Events.{self.name}" + (f"({', '.join(settings)})" if settings else "")


class FilteredEvent(Event):
    """An event with a filter, a priority, or both."""

    def __init__(self, event: Event, narrow: Filter | None, priority: float | None) -> None:
        self.name = self._name_ = event.name
        self.value = event.value
        self.filter, self.priority = narrow, priority


class EventsList(Sequence[Event]):
    """Several events, joined by `|`."""

    def __init__(self, *events: Event) -> None:
        self._events = events

    def __or__(self, other: Event | EventsList) -> EventsList:
        others = split_events(other)
        if not all(map(is_event, others)):
            raise TypeError(f"only events can be joined with |, and {describe(other)} is not one.")
        return EventsList(*self._events, *others)

    def __len__(self) -> int:
        return len(self._events)

    def __getitem__(self, index: Any) -> Any:
        return self._events[index]

    def __repr__(self) -> str:
        return " | ".join(map(repr, self._events))


class EventEnum(Event, Enum):
    """The base of your own events. Register them with an engine, and fire them yourself.

    >>> from stoker import Engine
    >>> class Backprop(EventEnum):
    ...     DONE = "backprop_done"
    >>> def step(engine, batch):
    ...     engine.state.passes += 1
    ...     engine.fire_event(Backprop.DONE)
    >>> engine = Engine(step)
    >>> engine.register_events(*Backprop, event_to_attr={Backprop.DONE: "passes"})
    >>> _ = engine.add_event_handler(Backprop.DONE(every=3), print, engine.live.passes)
    >>> _ = engine.run(range(7))
    3
    6
    """


class Events(EventEnum):
    """The events of the loop. They fire in this order::

        STARTED
            EPOCH_STARTED
                GET_BATCH_STARTED
                    DATALOADER_STOP_ITERATION    if the data has to start again
                GET_BATCH_COMPLETED
                ITERATION_STARTED
                (the step)
                ITERATION_COMPLETED
            EPOCH_COMPLETED
        COMPLETED

    `TERMINATE`, `TERMINATE_SINGLE_EPOCH` and `INTERRUPT` follow the engine's `terminate`,
    `terminate_epoch` and `interrupt`. A handler of `EXCEPTION_RAISED` gets the exception, and
    swallows it unless the handler raises. An exception from an iteration then ends only the epoch,
    and any other ends the run.

    Call an event to give it a filter or a `priority=`, and join several with `|`. A filter counts
    epochs for the events of a run or an epoch, and iterations for those of a batch or an iteration.

    - `every=5` passes 5, 10, 15 and so on.
    - `once=5` and `once=[5, 8]` pass those counts.
    - `after=2, before=6` passes 3, 4 and 5.
    - `every=5, after=8` passes 9, 14, 19 and so on. With `after` or `before`, the period starts at
      the first count in range.
    - `event_filter=f` passes where `f(engine, count)` is true.

    >>> len(Events.ITERATION_COMPLETED(every=100) | Events.COMPLETED)
    2
    """

    EPOCH_STARTED = "epoch_started"
    EPOCH_COMPLETED = "epoch_completed"
    STARTED = "started"
    COMPLETED = "completed"
    ITERATION_STARTED = "iteration_started"
    ITERATION_COMPLETED = "iteration_completed"
    EXCEPTION_RAISED = "exception_raised"
    GET_BATCH_STARTED = "get_batch_started"
    GET_BATCH_COMPLETED = "get_batch_completed"
    DATALOADER_STOP_ITERATION = "dataloader_stop_iteration"
    TERMINATE = "terminate"
    TERMINATE_SINGLE_EPOCH = "terminate_single_epoch"
    INTERRUPT = "interrupt"


ITERATION_EVENTS = (
    Events.GET_BATCH_STARTED,
    Events.GET_BATCH_COMPLETED,
    Events.ITERATION_STARTED,
    Events.ITERATION_COMPLETED,
)


def is_event(candidate: object) -> TypeGuard[Event]:
    """Whether this is an event, ours or another library's."""
    return isinstance(getattr(candidate, "name", None), str) and hasattr(candidate, "filter")


def is_priority(candidate: object) -> TypeGuard[float]:
    return isinstance(candidate, Real) and not math.isnan(candidate)


def split_events(events: Any) -> list[Any]:
    """The members of `a | b`, whichever library joined them. Anything else stands alone."""
    joined = all(hasattr(events, method) for method in ("__or__", "__iter__", "__getitem__"))
    return list(events) if joined and not isinstance(events, type | dict) else [events]


def _periodic(every: int | None, before: int | None, after: int | None) -> Filter | None:
    step = 1 if every is None else whole_number("every", every, 1)
    if before is None and after is None:
        return None if step == 1 else Periodic(step)
    first = 1 if after is None else whole_number("after", after, 0) + 1
    return Periodic(step, first, math.inf if before is None else whole_number("before", before, 0))


def _checked(event_filter: Filter) -> Filter:
    if not callable(event_filter):
        raise TypeError(
            f"event_filter is {describe(event_filter)}, not a function of (engine, count). "
            "For a period, write every=n."
        )
    try:
        inspect.signature(event_filter).bind(None, 0)
    except TypeError as error:
        raise ValueError(
            f"event_filter {name_of(event_filter)} must take (engine, count): {error}."
        ) from None
    return event_filter
