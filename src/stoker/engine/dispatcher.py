"""Keeps an engine's handlers, and calls them."""

import functools
import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

from stoker.engine.binding import Call, check_handler, prepare_call
from stoker.engine.extension import Extension
from stoker.engine.handlers import HandlerEntry, HandlerList
from stoker.engine.state import State
from stoker.engine.triggers import Point, invalid_trigger, is_event_or_name, points_of
from stoker.events import ITERATION_EVENTS, Events, Priority, is_priority
from stoker.messages import describe, name_of, suggestion
from stoker.reporting.reports import Reports, Scope

_BEFORE_ALL = (-math.inf, 0)
_INHERITED: Any = {"step": "iteration", "iteration": "iteration", "outside": "outside"}

Around = Callable[[str], AbstractContextManager[Any]]


class Dispatcher:
    """`engine.dispatcher`. It is given the engine at each call, so that the two form no cycle."""

    def __init__(self, reports: Reports) -> None:
        self._reports = reports
        self.events: dict[Any, HandlerList] = {
            event: HandlerList(event, State.event_to_attr.get(event)) for event in Events
        }
        self.per_iteration = [self.events[event] for event in ITERATION_EVENTS]
        self.caller = "the step"  # The label of the handler that is running.
        self.attaching: Extension | None = None
        """The extension whose `attach` is running. It owns what is added meanwhile."""
        self.around: Around = nullcontext
        """Encloses work that is done for a handler outside its call. See `enclosing`."""
        self._serial = 0
        self._deferred: list[tuple[float, Callable[[Any], object]]] | None = None

    def register(self, events: tuple[Any, ...], event_to_attr: Mapping[Any, str] | None) -> None:
        if not isinstance(event_to_attr, Mapping | None):
            raise ValueError(f"event_to_attr is {describe(event_to_attr)}, not a dictionary.")
        for event in events:
            if not is_event_or_name(event):
                raise TypeError(
                    f"register_events takes strings or members of an EventEnum, not "
                    f"{describe(event)}. Unpack a class: register_events(*MyEvents)."
                )
        for event in events:
            handlers = self.events.setdefault(event, HandlerList(event, None))
            handlers.counter = (event_to_attr or {}).get(event, handlers.counter)

    def add_counters(self, state: State) -> None:
        """Give the state the attributes that the events' filters count by."""
        counters = {event: each.counter for event, each in self.events.items() if each.counter}
        if counters != state.event_to_attr:
            state.event_to_attr = counters
        for counter in counters.values():
            if not hasattr(state, counter):
                setattr(state, counter, 0)

    def add(
        self, trigger: Any, handler: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any]
    ) -> range:
        """Attach a handler. Returns the serial numbers of its entries."""
        points = self.points(trigger)
        check_handler(_name(points[0].event), handler, args, kwargs)
        # One preparation, and so one warning, for all the events that bring no value.
        kinds = [point.event if self.events[point.event].has_value else None for point in points]
        calls = {kind: prepare_call(kind, handler, args, kwargs) for kind in dict.fromkeys(kinds)}
        owner = _extension_of(handler) if self.attaching is None else self.attaching
        first = self._serial + 1
        for index, (point, kind) in enumerate(zip(points, kinds, strict=True)):
            self._serial += index == 0 or point.unit is None
            priority = _priority_of(handler) if point.priority is None else point.priority
            when = (point.event, point.filter, priority, self._serial, point.unit, _scope_of(point))
            entry = HandlerEntry(handler, calls[kind], owner, _label(handler, owner), *when)
            entry.arguments = dict([*enumerate(args), *kwargs.items()])
            self.events[point.event].add(entry)
        return range(first, self._serial + 1)

    def remove(self, unwanted: Callable[[HandlerEntry], bool]) -> None:
        for handlers in self.events.values():
            if any(map(unwanted, handlers.entries)):
                # A new list, so that an event that is firing misses no entry.
                handlers.entries = [entry for entry in handlers.entries if not unwanted(entry)]

    def entries(self, trigger: Any = None) -> list[HandlerEntry]:
        """Those on the events of this trigger, or all of them."""
        events = self.events if trigger is None else [point.event for point in points_of(trigger)]
        return [entry for e in events if e in self.events for entry in self.events[e].entries]

    @contextmanager
    def disabled(self, entries: list[HandlerEntry]) -> Iterator[None]:
        with ExitStack() as undo:
            for entry in entries:
                undo.callback(setattr, entry, "filter", entry.filter)
                entry.filter = lambda engine, count: False
            yield

    @contextmanager
    def enclosing(self, around: Around) -> Iterator[None]:
        """Within the block, each handler runs inside `around(label)`."""

        def enclosed(call: Call, label: str, *args: Any) -> None:
            with around(label):
                call(*args)

        with ExitStack() as undo:
            undo.callback(setattr, self, "around", self.around)
            self.around = around
            for entry in self.entries():
                undo.callback(setattr, entry, "call", entry.call)
                entry.call = functools.partial(enclosed, entry.call, entry.label)
            yield

    def fire(
        self,
        engine: Any,
        handlers: HandlerList,
        *value: object,
        only: list[HandlerEntry] | None = None,
    ) -> None:
        """Run the event's handlers that are due, or `only` some of them."""
        engine.last_event_name, reports = handlers.event, self._reports
        outer_scope, outer_caller, outer_deferred = reports.scope, self.caller, self._deferred
        deferred = self._deferred = []
        counter = handlers.counter or "iteration"
        count, reached = getattr(engine.state, counter), _BEFORE_ALL
        try:
            for entry in handlers.entries if only is None else only:
                if entry.skip_until and entry.skip_from <= count < entry.skip_until:
                    continue
                if entry.order <= reached:  # An entry was added in front, and shifted the list.
                    continue
                reached = entry.order
                while deferred and deferred[0][0] > entry.priority:
                    self._call_deferred(engine, deferred.pop(0)[1])
                if entry.filter is None or entry.passes(engine, count):
                    reports.scope = entry.scope or _INHERITED[outer_scope]
                    self.caller, entry.has_run = entry.label, True
                    entry.call(engine, *value) if value else entry.call(engine)
                    count = getattr(engine.state, counter)
            while deferred:
                self._call_deferred(engine, deferred.pop(0)[1])
        finally:
            reports.scope, self.caller, self._deferred = outer_scope, outer_caller, outer_deferred

    def fire_aside(
        self, engine: Any, event: Any, *value: object, only: list[HandlerEntry] | None = None
    ) -> None:
        """Fire an event if it has handlers, and leave `engine.last_event_name` as it was."""
        if (handlers := self.events.get(event)) is not None and handlers.entries:
            last = engine.last_event_name
            self.fire(engine, handlers, *value, only=only)
            engine.last_event_name = last

    def defer(self, engine: Any, callback: Callable[[Any], object]) -> None:
        if self._deferred is None:
            callback(engine)
        elif all(callback != waiting for _, waiting in self._deferred):
            self._deferred.append((_priority_of(callback), callback))
            self._deferred.sort(key=lambda pair: -pair[0])

    def wake(self) -> None:
        """Have the loop fire each event of an iteration once, whether or not a handler is due."""
        for handlers in self.per_iteration:
            handlers.skip_until = 0

    def points(self, trigger: Any) -> list[Point]:
        """Where the trigger fires. Raises unless it is valid for this engine."""
        points = points_of(trigger)
        for point in points:
            if self.handlers_of(point.event).counter is None and point.filter is not None:
                raise ValueError(
                    f"{_name(point.event)} has no counter to filter by. For an event of your own, "
                    'write register_events(event, event_to_attr={event: "attribute"}).'
                )
        return points

    def handlers_of(self, event: Any) -> HandlerList:
        """Raises unless the event is registered."""
        if not is_event_or_name(event):
            order = " The event comes first: @engine.on(event), add_event_handler(event, handler)."
            raise ValueError(invalid_trigger(event) + (order if callable(event) else ""))
        if event not in self.events:
            hint = suggestion(_name(event).upper(), map(_name, self.events))
            if not isinstance(event, str):
                hint = " If it is an extension's, attach the extension first."
            raise ValueError(
                f"Event {_name(event)} is not a valid event for this engine.{hint} Register an "
                'event of your own with register_events, and write a trigger as (1, "epoch").'
            )
        return self.events[event]

    def _call_deferred(self, engine: Any, callback: Callable[[Any], object]) -> None:
        self.caller = _label(callback, _extension_of(callback))
        with self.around(self.caller):
            callback(engine)


def _extension_of(handler: object) -> Extension | None:
    """The extension that the handler is, or is a method of."""
    owner = getattr(handler, "__self__", handler)
    return owner if isinstance(owner, Extension) else None


def _name(event: Any) -> str:
    return event if isinstance(event, str) else str(event.name)


def _label(handler: object, owner: Extension | None) -> str:
    line = getattr(getattr(handler, "__code__", None), "co_firstlineno", None)
    return name_of(handler) + (f" in line {line}" if line else "") if owner is None else owner.name


def _priority_of(handler: object) -> float:
    priorities = (getattr(holder, "priority", None) for holder in (handler, _extension_of(handler)))
    return next(filter(is_priority, priorities), Priority.EDITOR)


def _scope_of(point: Point) -> Scope | None:
    if point.event in ITERATION_EVENTS[1:] or point.unit in ("iteration", "second"):
        return "iteration"
    return "outside" if point.event in list(Events) else None
