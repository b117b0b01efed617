"""Prepares, on attaching, the call that an event makes to a handler."""

import functools
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from stoker.engine.live import Live
from stoker.engine.signatures import FIRST, SignatureMismatch, check_runs_when_called, engine_slot
from stoker.engine.state import Unstarted
from stoker.events import Events
from stoker.messages import describe, name_of, warn

Call = Callable[..., object]
"""Takes the engine, and then the event's own value if it has one."""


def check_handler(
    event_name: str, handler: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any]
) -> None:
    """Explain the slips that can be seen in a handler and its arguments."""
    role = f"the handler for {event_name}"
    if not callable(handler):
        raise TypeError(
            f"{role} is {describe(handler)}, not a function. If you wrote handler(...), drop the "
            "parentheses: the engine calls it for you, with the arguments that you list after it."
        )
    check_runs_when_called(handler, role)
    frozen = []
    if isinstance(handler, functools.partial):
        frozen = [*handler.args, *handler.keywords.values()]
    for value in frozen:
        if isinstance(value, Live):
            raise TypeError(
                f"{value!r} is not read inside functools.partial. List it after the handler: "
                f"add_event_handler(event, {name_of(handler)}, {value!r})."
            )
    values = [*frozen, *args, *kwargs.values()]
    counters = list(dict.fromkeys(v.attribute for v in values if isinstance(v, Unstarted)))
    if counters:
        warn(
            f"{name_of(handler)} will get 0 at every call: Python reads "
            f"{' and '.join(f'state.{name}' for name in counters)} once, now. For the value at "
            f"each call, pass {' and '.join(f'trainer.live.{name}' for name in counters)}."
        )
    for value in values:
        if isinstance(value, Live) and value.warning:
            warn(value.warning)


def prepare_call(
    event: object,
    handler: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: Mapping[str, Any],
    engine_type: type,
) -> Call:
    """Bind the handler's arguments, and the exception or the count that two events bring."""
    if event == Events.EXCEPTION_RAISED:
        return _with_value_first(handler, args, kwargs, engine_type, Exception("the exception"))
    if event != Events.TERMINATE_SINGLE_EPOCH:
        return _bound(handler, args, kwargs, engine_slot(handler, args, kwargs, engine_type))
    with suppress(SignatureMismatch):
        slot = engine_slot(handler, args, {**kwargs, "iter_counter": 0}, engine_type)
        return lambda engine, count: _call(
            handler, engine, slot, args, {**kwargs, "iter_counter": count}
        )
    with suppress(SignatureMismatch):
        call = _bound(handler, args, kwargs, engine_slot(handler, args, kwargs, engine_type))
        return lambda engine, count: call(engine)
    return _with_value_first(handler, args, kwargs, engine_type, 0)


def _bound(
    handler: Callable[..., Any], args: tuple[Any, ...], kwargs: Mapping[str, Any], slot: str | None
) -> Call:
    if not args and not kwargs:
        if slot == FIRST:
            return handler
        if slot is None:
            return lambda engine: handler()
    return lambda engine: _call(handler, engine, slot, args, kwargs)


def _with_value_first(
    handler: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: Mapping[str, Any],
    engine_type: type,
    example: object,
) -> Call:
    slot = engine_slot(handler, (example, *args), kwargs, engine_type)
    return lambda engine, value: _call(handler, engine, slot, (value, *args), kwargs)


def _call(
    handler: Callable[..., Any],
    engine: object,
    slot: str | None,
    args: tuple[Any, ...],
    kwargs: Mapping[str, Any],
) -> None:
    positional = [arg.read() if isinstance(arg, Live) else arg for arg in args]
    keywords = {key: v.read() if isinstance(v, Live) else v for key, v in kwargs.items()}
    if slot == FIRST:
        positional.insert(0, engine)
    elif slot is not None:
        keywords[slot] = engine
    handler(*positional, **keywords)
