"""Checks the step and the handlers, and reads from their signatures where the engine goes."""

import inspect
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from inspect import Parameter, Signature
from typing import Any

from torch.nn import Module
from torch.optim.lr_scheduler import ReduceLROnPlateau

from stoker.engine.live_arguments import Live
from stoker.engine.state import Unstarted
from stoker.events import Events
from stoker.messages import describe, name_of, warn

Call = Callable[..., object]
"""Takes the engine, and then the event's own value if it has one."""

_FIRST = ""
"""The engine's slot when it leads the positional arguments. Other slots are parameter names."""

_BY_KEYWORD = (Parameter.POSITIONAL_OR_KEYWORD, Parameter.KEYWORD_ONLY)


class SignatureMismatch(ValueError):
    """The arguments fit neither with the engine nor without it."""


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
    lazy = (inspect.isgeneratorfunction, inspect.iscoroutinefunction, inspect.isasyncgenfunction)
    if any(test(handler) for test in lazy):
        raise TypeError(
            f"{role}, {name_of(handler)}, is a generator or async function, so calling it would "
            "run none of its body. Write a plain function."
        )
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
    event: object, handler: Callable[..., Any], args: tuple[Any, ...], kwargs: Mapping[str, Any]
) -> Call:
    """Bind the handler's arguments, and the value that the `event` brings, unless it is None."""
    has_live = any(isinstance(value, Live) for value in (*args, *kwargs.values()))

    def bind(before: tuple[Any, ...] = (), **keywords: Any) -> Call:
        """`before` and `keywords` are examples of what the call will be given."""
        slot = _engine_slot(handler, (*before, *args), {**kwargs, **keywords})
        if not (before or keywords or args or kwargs) and slot in (_FIRST, None):  # The quick way.
            return handler if slot == _FIRST else lambda engine: handler()
        if not (before or keywords or has_live) and slot is None:
            return lambda engine: handler(*args, **kwargs)

        def call(engine: object, /, *first: Any, **more: Any) -> None:
            positional = [engine] * (slot == _FIRST) + [*first, *map(_read, args)]
            named = {key: _read(value) for key, value in kwargs.items()} | more
            handler(*positional, **named, **({slot: engine} if slot else {}))

        return call

    if event is None or event == Events.EXCEPTION_RAISED:
        return bind(() if event is None else (Exception("the exception"),))
    # A handler may take any other event's value, or leave it.
    if event == Events.TERMINATE_SINGLE_EPOCH:
        with suppress(SignatureMismatch):
            with_count = bind(iter_counter=0)
            return lambda engine, count: with_count(engine, iter_counter=count)
    elif not _wants_only_engine(handler, args, kwargs):
        with suppress(SignatureMismatch):
            return bind(("the event's value",))
    with suppress(SignatureMismatch):
        without_value = bind()
        return lambda engine, value: without_value(engine)
    return bind(("the event's value",))


def _wants_only_engine(
    handler: Callable[..., Any], args: tuple[Any, ...], kwargs: Mapping[str, Any]
) -> bool:
    """Whether it has room for one more argument, and that one's name asks for the engine."""
    signature = signature_of(handler)
    if signature is None or accepts(signature, (None, None, *args), kwargs):
        return False
    return any(map(_suggests_engine, list(signature.parameters.values())[:1]))


def _read(argument: Any) -> Any:
    return argument.read() if isinstance(argument, Live) else argument


def signature_of(function: Callable[..., Any]) -> Signature | None:
    """None for a builtin that has no signature."""
    try:
        signature = inspect.signature(
            function.forward if isinstance(function, Module) else function
        )
    except ValueError:
        return None
    # A wrapper that stands in for a bound method, as a scheduler's does for `optimizer.step`,
    # shows the signature of the unbound one.
    parameters = list(signature.parameters.values())
    stands_in = inspect.isfunction(function) and hasattr(function, "__wrapped__")
    if stands_in and parameters and parameters[0].name == "self":
        return signature.replace(parameters=parameters[1:])
    return signature


def step_takes_engine(step: Callable[..., Any]) -> bool:
    """Whether to call `step(engine, batch)` and not `step(batch)`."""
    if not callable(step):
        problem = ValueError if step is None else TypeError
        raise problem(
            f"the step is {describe(step)}, not a function. Pass the function itself, without "
            "parentheses: Engine(train_step)."
        )
    signature = signature_of(step)
    if signature is None:
        return False
    first, second, *_ = *signature.parameters.values(), None, None
    takes_two, takes_one = accepts(signature, (None, None), {}), accepts(signature, (None,), {})
    if first is not None and (takes_two or takes_one):
        engine_first = _suggests_engine(first)
        if takes_two and takes_one:
            batch_second = second is not None and second.name == "batch"
            return engine_first or batch_second or first.kind is Parameter.VAR_POSITIONAL
        swapped = takes_two and second is not None and _names_engine(second) and not engine_first
        if not swapped and not (takes_one and _names_engine(first)):
            return takes_two
    raise ValueError(
        f"the step {name_of(step)}{signature} must take (batch) or (engine, batch), in that "
        "order. Give any further parameters defaults, or bind them with functools.partial."
    )


def _engine_slot(
    handler: Callable[..., Any], args: tuple[Any, ...], kwargs: Mapping[str, Any]
) -> str | None:
    """Where the engine goes in a call with these arguments: _FIRST, a keyword's name, or None."""
    signature = signature_of(handler)
    if signature is None:
        return None
    parameters = list(signature.parameters.values())
    keywords = [p for p in parameters if p.kind in _BY_KEYWORD and p.name not in kwargs]
    open_slots = [p for p in keywords if accepts(signature, args, {**kwargs, p.name: None})]
    fits_alone = accepts(signature, args, kwargs)

    def asks(parameter: Parameter) -> bool:
        # `lambda evaluator=evaluator: ...` has the engine that it wants already.
        return _suggests_engine(parameter) and not _is_an_engine(parameter.default)

    # `f(data, engine)` says where it wants the engine, unless the user passes one by hand.
    if not any(map(_is_an_engine, args)):
        for parameter in open_slots:
            if _names_engine(parameter) and asks(parameter) and not _suggests_engine(parameters[0]):
                return parameter.name

    if accepts(signature, (None, *args), kwargs):
        first = parameters[0]
        if isinstance(handler, Module) and not fits_alone and not _suggests_engine(first):
            raise TypeError(
                f"the handler is a {name_of(handler)}, which would get the engine as its input. "
                "If you wrote model.train() or model.eval(), drop the parentheses."
            )
        if not fits_alone or asks(first):
            return _FIRST
        if first.kind is Parameter.VAR_POSITIONAL:
            inner = handler.func if isinstance(handler, partial) else handler
            return None if inspect.isbuiltin(inner) else _FIRST
        if first.default is Parameter.empty:
            warn(
                f"{name_of(handler)}{signature} can be called with or without the engine, so "
                f"{first.name!r} gets the engine and the arguments go after it. If that is meant, "
                f"name the parameter 'engine'. If not, pass the value by keyword, as "
                f"{first.name}=..., or wrap the call in a lambda."
            )
            return _FIRST
    if fits_alone:
        return next((p.name for p in open_slots if asks(p)), None)
    if open_slots:
        return open_slots[0].name
    given = [describe(arg) for arg in args] + [f"{k}={describe(v)}" for k, v in kwargs.items()]
    raise SignatureMismatch(
        f"{name_of(handler)}{signature} cannot be called with ({', '.join(given)}), with or "
        "without the engine in front. Pass its arguments after it: "
        "add_event_handler(event, handler, a, b) or @engine.on(event, a, b)."
    )


def accepts(signature: Signature, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> bool:
    try:
        signature.bind(*args, **kwargs)
    except TypeError:
        return False
    return True


def _names_engine(parameter: Parameter) -> bool:
    """Whether the parameter is named `engine`, or annotated as an `Engine`."""
    annotation = parameter.annotation
    if isinstance(annotation, type):
        annotation = [base.__name__ for base in annotation.__mro__]
    return parameter.name == "engine" or bool(re.search(r"\bEngine\b", str(annotation)))


def _suggests_engine(parameter: Parameter) -> bool:
    last_word = parameter.name.strip("_").rpartition("_")[2]
    return last_word in ("engine", "trainer", "evaluator") or _names_engine(parameter)


def _is_an_engine(value: object) -> bool:
    """Ours or another library's."""
    return hasattr(type(value), "add_event_handler")
