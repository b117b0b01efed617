"""Reads from a function's signature whether, and where, it takes the engine."""

import functools
import inspect
import re
from collections.abc import Callable, Mapping
from inspect import Parameter, Signature
from typing import Any

import torch

from stoker.messages import describe, name_of, warn

FIRST = ""
"""The engine's slot when it leads the positional arguments. Other slots are parameter names."""

_BY_KEYWORD = (Parameter.POSITIONAL_OR_KEYWORD, Parameter.KEYWORD_ONLY)


class SignatureMismatch(ValueError):
    """The arguments fit neither with the engine nor without it."""


def signature_of(function: Callable[..., Any]) -> Signature | None:
    """None for a builtin that has no signature."""
    try:
        signature = inspect.signature(
            function.forward if isinstance(function, torch.nn.Module) else function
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


def check_runs_when_called(function: Callable[..., Any], role: str) -> None:
    lazy = (inspect.isgeneratorfunction, inspect.iscoroutinefunction, inspect.isasyncgenfunction)
    if any(test(function) for test in lazy):
        raise TypeError(
            f"{role}, {name_of(function)}, is a generator or async function, so calling it would "
            "run none of its body. Write a plain function."
        )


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
        swapped = takes_two and second is not None and _is_engine(second) and not engine_first
        if not swapped and not (takes_one and _is_engine(first)):
            return takes_two
    raise ValueError(
        f"the step {name_of(step)}{signature} must take (batch) or (engine, batch), in that "
        "order. Give any further parameters defaults, or bind them with functools.partial."
    )


def wants_only_engine(
    handler: Callable[..., Any], args: tuple[Any, ...], kwargs: Mapping[str, Any]
) -> bool:
    """Whether it has room for one more argument, and that one's name asks for the engine."""
    signature = signature_of(handler)
    if signature is None or accepts(signature, (None, None, *args), kwargs):
        return False
    return any(map(_suggests_engine, list(signature.parameters.values())[:1]))


def engine_slot(
    handler: Callable[..., Any], args: tuple[Any, ...], kwargs: Mapping[str, Any], engine_type: type
) -> str | None:
    """Where the engine goes in a call with these arguments: FIRST, a keyword's name, or None."""
    signature = signature_of(handler)
    if signature is None:
        return None
    parameters = list(signature.parameters.values())
    keywords = [p for p in parameters if p.kind in _BY_KEYWORD and p.name not in kwargs]
    open_slots = [p for p in keywords if accepts(signature, args, {**kwargs, p.name: None})]
    fits_alone = accepts(signature, args, kwargs)

    def asks(parameter: Parameter) -> bool:
        # `lambda evaluator=evaluator: ...` has the engine that it wants already.
        return _suggests_engine(parameter) and not isinstance(parameter.default, engine_type)

    # `f(data, engine)` says where it wants the engine, unless the user passes one by hand.
    if not any(isinstance(arg, engine_type) for arg in args):
        for parameter in open_slots:
            if _is_engine(parameter) and asks(parameter) and not _suggests_engine(parameters[0]):
                return parameter.name

    if accepts(signature, (None, *args), kwargs):
        first = parameters[0]
        if isinstance(handler, torch.nn.Module) and not fits_alone and not _suggests_engine(first):
            raise TypeError(
                f"the handler is a {name_of(handler)}, which would get the engine as its input. "
                "If you wrote model.train() or model.eval(), drop the parentheses."
            )
        if not fits_alone or asks(first):
            return FIRST
        if first.kind is Parameter.VAR_POSITIONAL:
            return None if _is_builtin(handler) else FIRST
        if first.default is Parameter.empty:
            warn(
                f"{name_of(handler)}{signature} can be called with or without the engine, so "
                f"{first.name!r} gets the engine and the arguments go after it. If that is meant, "
                f"name the parameter 'engine'. If not, pass the value by keyword, as "
                f"{first.name}=..., or wrap the call in a lambda."
            )
            return FIRST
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


def _is_engine(parameter: Parameter) -> bool:
    """Whether the parameter is named `engine`, or annotated as an `Engine`."""
    annotation = parameter.annotation
    if isinstance(annotation, type):
        annotation = [base.__name__ for base in annotation.__mro__]
    return parameter.name == "engine" or bool(re.search(r"\bEngine\b", str(annotation)))


def _suggests_engine(parameter: Parameter) -> bool:
    last_word = parameter.name.strip("_").rpartition("_")[2]
    return last_word in ("engine", "trainer", "evaluator") or _is_engine(parameter)


def _is_builtin(function: Callable[..., Any]) -> bool:
    return inspect.isbuiltin(function.func if isinstance(function, functools.partial) else function)
