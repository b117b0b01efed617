"""Checks a handler when it is attached, and binds its arguments."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

from torch.optim.lr_scheduler import ReduceLROnPlateau

from stoker.engine.live_arguments import Live
from stoker.engine.signatures import (
    FIRST,
    SignatureMismatch,
    check_runs_when_called,
    engine_slot,
    wants_only_engine,
)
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
    if isinstance(getattr(handler, "__self__", None), ReduceLROnPlateau) and not (args or kwargs):
        raise TypeError(
            f"{role} is the step of torch's ReduceLROnPlateau, which needs a value to look at. "
            'Write trainer.extend(ReduceOnPlateau(optimizer, minimize="val/loss")), which takes '
            "the same settings."
        )
    frozen = [*handler.args, *handler.keywords.values()] if isinstance(handler, partial) else []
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
    """Bind the handler's arguments, and the value that the `event` brings, unless it is None."""
    has_live = any(isinstance(value, Live) for value in (*args, *kwargs.values()))

    def bind(before: tuple[Any, ...] = (), **keywords: Any) -> Call:
        """`before` and `keywords` are examples of what the call will be given."""
        slot = engine_slot(handler, (*before, *args), {**kwargs, **keywords}, engine_type)
        if not (before or keywords or args or kwargs) and slot in (FIRST, None):  # The quick way.
            return handler if slot == FIRST else lambda engine: handler()
        if not (before or keywords or has_live) and slot is None:
            return lambda engine: handler(*args, **kwargs)

        def call(engine: object, /, *first: Any, **more: Any) -> None:
            positional = [engine] * (slot == FIRST) + [*first, *map(_read, args)]
            named = {key: _read(value) for key, value in kwargs.items()} | more
            handler(*positional, **named, **({slot: engine} if slot else {}))

        return call

    if event is None or event == Events.EXCEPTION_RAISED:
        return bind(() if event is None else (Exception("the exception"),))
    if event != Events.TERMINATE_SINGLE_EPOCH:  # The handler may take the value or leave it.
        if not wants_only_engine(handler, args, kwargs):
            with suppress(SignatureMismatch):
                return bind(("the event's value",))
        without_value = bind()
        return lambda engine, value: without_value(engine)
    with suppress(SignatureMismatch):
        with_count = bind(iter_counter=0)
        return lambda engine, count: with_count(engine, iter_counter=count)
    with suppress(SignatureMismatch):
        without_count = bind()
        return lambda engine, count: without_count(engine)
    return bind((0,))


def _read(argument: Any) -> Any:
    return argument.read() if isinstance(argument, Live) else argument
