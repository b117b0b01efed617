"""Tells when torch is recording a graph, and keeps `torch.fx` and `torch.compile` out of a call."""

from collections.abc import Callable
from functools import wraps
from typing import Any, cast

import torch
from torch.fx import Proxy

from stoker.rnn.internals import Function, disable_compile

is_jit_tracing: Callable[[], bool] = torch.jit.is_tracing  # type: ignore[attr-defined]


def is_recording() -> bool:
    """Whether `torch.export`, an ONNX exporter or `torch.jit.trace` is running."""
    return is_jit_tracing() or torch.compiler.is_exporting()


def fx_tracer(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The `torch.fx` tracer that these arguments come from, or None if they are real."""
    for each in (*args, *kwargs.values()):
        if isinstance(first := each[0] if type(each) in (list, tuple) and each else each, Proxy):
            return first.tracer
    return None


def leaf_function(function: Function) -> Function:
    """Makes a function one node of a `torch.fx` graph, and a graph break for `torch.compile`."""

    @disable_compile
    @wraps(function)
    def leaf(*args: Any, **kwargs: Any) -> Any:
        if tracer := fx_tracer(args, kwargs):
            return tracer.create_proxy("call_function", leaf, args, kwargs)
        return function(*args, **kwargs)

    return cast(Function, leaf)
