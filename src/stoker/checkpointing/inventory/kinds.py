"""Sorts values into kinds by their type, and reads their members without running their code."""

import argparse
import datetime
import enum
import functools
import numbers
import pathlib
import random
import types
import weakref
from collections import OrderedDict, UserDict, UserList, deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import TYPE_CHECKING, Any, Literal, TypeVar, cast

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, Sampler

from stoker.data.seeding import Passes, Seeding
from stoker.rng import Generator

Kind = Literal[
    "atom",  # Immutable, such as a number or a string.
    "tuple",
    "container",  # A list, deque or dict whose items are entries of their own.
    "bulk",  # A set, or a long container, which has one digest for all that is in it.
    "tensor",  # Or a NumPy array.
    "generator",  # Of random numbers.
    "object",  # Its attributes are entries.
    "code",  # A function, class or Python module.
    "iterator",
    "opaque",  # A library's object.
    "alias",  # Another name for an object that has an entry already.
    "skipped",  # An open file, a cache, or what the user ignores.
]

MUTABLE = ("container", "bulk", "tensor", "generator", "object")
"""The kinds that can be saved, and so can be named in `Checkpoint`."""

Function = TypeVar("Function", bound=Callable[..., Any])

MOST_ITEMS, MOST_BYTES = 10_000, 64 * 10**6
"""A larger value is only sampled, unless it is named or on a named object or the state."""

DATA_TYPES = (Dataset, Sampler, DataLoader)
PLAIN_TYPES = (types.SimpleNamespace, argparse.Namespace, UserDict, UserList, Passes)
"""Objects that are not the user's, but are no more than their attributes."""

_KINDS: dict[Kind, Any] = {
    "atom": (
        *(type(None), numbers.Number, str, bytes, range, np.generic, enum.Enum, pathlib.PurePath),
        *(datetime.date, datetime.timedelta, torch.dtype, torch.device, torch.Size),
    ),
    "tensor": (torch.Tensor, np.ndarray),
    "tuple": tuple,
    "container": (list, dict, deque),
    "bulk": (set, frozenset),
    "skipped": (weakref.ref, *weakref.ProxyTypes, random.SystemRandom, torch.ScriptMethod),
    "generator": Generator | Seeding,
    "code": (
        *(types.FunctionType, types.MethodType, types.BuiltinFunctionType, functools.partial),
        *(types.MethodWrapperType, type, types.ModuleType),
    ),
}


if TYPE_CHECKING:
    from builtins import isinstance as is_a
else:

    def is_a(value, classes):
        """`isinstance`, which would ask a proxy or a mock for its `__class__`."""
        return issubclass(type(value), classes)


def cached_by_class(function: Function) -> Function:
    """It keeps no class alive: the methods of one that a function defines may hold a model."""
    results: dict[tuple[int, Any], Any] = {}

    def cached(cls: type, *args: Any) -> Any:
        if (key := (id(cls), args)) not in results:
            results[key] = function(cls, *args)
            weakref.finalize(cls, results.pop, key, None)
        return results[key]

    return cast(Function, cached)


@cached_by_class
def kind_of(cls: type) -> Kind:
    return next((kind for kind, bases in _KINDS.items() if issubclass(cls, bases)), "object")


@cached_by_class
def defines(cls: type, *methods: str) -> bool:
    return all(any(vars(base).get(name) is not None for base in cls.__mro__) for name in methods)


def is_immutable(value: object) -> bool:
    """Such a value is the same whichever object it is, so it has no identity to keep."""
    return kind_of(type(value)) in ("atom", "tuple")


def has_state(cls: type) -> bool:
    return defines(cls, "state_dict", "load_state_dict")


def attributes_of(value: object) -> dict[str, Any]:
    """Its own, without properties."""
    found = {}
    with suppress(AttributeError):
        found = dict(object.__getattribute__(value, "__dict__"))
    for name, slot in slots_of(type(value)).items():
        with suppress(AttributeError):
            found[name] = slot.__get__(value)
    return found


@cached_by_class
def slots_of(cls: type) -> dict[str, Any]:
    bases = (base for base in cls.__mro__ if "__slots__" in vars(base))
    members = (item for base in bases for item in vars(base).items())
    return {name: slot for name, slot in members if type(slot) is types.MemberDescriptorType}


@cached_by_class
def base_of(cls: type) -> Any:
    """The container type whose methods read and write this one. A subclass's are never called."""
    bases = (OrderedDict, dict, list, tuple, deque, set, frozenset)
    return next((base for base in bases if issubclass(cls, base)), object)


def length_of(container: object) -> int:
    return base_of(type(container)).__len__(container)  # type: ignore[no-any-return]


def values_in(container: object) -> Iterable[Any]:
    base = base_of(type(container))
    return (base.values if issubclass(base, dict) else base.__iter__)(container)  # type: ignore[no-any-return]


def items_of(container: object) -> list[tuple[Any, Any]]:
    """With their keys or indices."""
    base = base_of(type(container))
    return [*(base.items(container) if is_a(container, dict) else enumerate(values_in(container)))]
