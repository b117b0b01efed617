"""Reads code without running it: whose it is, which names it uses, and which it writes to."""

import builtins
import dis
import functools
import os
import site
import sys
import sysconfig
from collections.abc import Iterator, Sequence
from contextlib import suppress
from types import CellType, CodeType, FunctionType, MethodType
from typing import Any, NamedTuple

import xxhash

from stoker.checkpointing.inventory.kinds import cached_by_class

LOADING_METHODS = frozenset(["__getitem__", "__getitems__", "__iter__", "__next__", "__call__"])

_NEVER_THE_USERS = ("stoker", "torch")
_ADDS = frozenset(["append", "extend", "insert", "add", "setdefault", "update"])
_REMOVES = frozenset(["pop", "popleft", "remove", "clear"])


class Ownership:
    """Tells the user's code from libraries. A package that has the step or a handler is theirs."""

    def __init__(self, step: object, handlers: Sequence[object]) -> None:
        self._of_step = _package_of(step)
        self._of_handlers = set(map(_package_of, handlers))
        functions = (_function_behind(each) for each in (step, *handlers))
        bodies = [each.__code__ for each in functions if type(each) is FunctionType]
        self.writes = functools.reduce(Writes.__or__, map(writes_in, bodies), Writes())
        """What the step and the handlers themselves write to."""

    def owns(self, code: Any, trusts_state: bool = False) -> bool:
        """For a class, function or module.

        With `trusts_state`, a package that only has a handler does not count: it is then a library,
        such as Ignite, whose `state_dict` says all.
        """
        name = _module_of(code)
        package = name.partition(".")[0]
        if package in _NEVER_THE_USERS:
            return False
        if package == "builtins":  # As is a class that `exec` made without a module's name.
            is_class = isinstance(code, type) and code.__name__ not in vars(builtins)
            return is_class and any(methods_of(code))
        if not _is_installed(name):
            return True
        is_named = package == self._of_step or (package in self._of_handlers and not trusts_state)
        return is_named and package not in sys.stdlib_module_names


class Writes(NamedTuple):
    """The attributes and variables that some code writes to, by how it does."""

    filled: frozenset[str] = frozenset()  # x[i] = ..., or x.append(...)
    emptied: frozenset[str] = frozenset()  # x.pop(...)
    assigned: frozenset[str] = frozenset()  # x = ...
    updated: frozenset[str] = frozenset()  # x += ..., or x[i] += ...

    def __or__(self, other: "Writes") -> "Writes":
        return Writes(*(mine | theirs for mine, theirs in zip(self, other, strict=True)))


@functools.lru_cache(4096)
def names_in(code: CodeType) -> tuple[str, ...]:
    """Its globals and attributes, and those of the functions that it defines."""
    return tuple(dict.fromkeys(name for each in _with_nested(code) for name in each.co_names))


@functools.lru_cache(4096)
def globals_in(code: CodeType) -> tuple[str, ...]:
    steps = (step for each in _with_nested(code) for step in dis.get_instructions(each))
    return tuple(dict.fromkeys(s.argval for s in steps if s.opname.endswith(("_GLOBAL", "_NAME"))))


@functools.lru_cache(4096)
def code_checksum(code: CodeType) -> str:
    """Comments, the layout and the file's name do not count."""
    digest = xxhash.xxh3_64()
    for each in _with_nested(code):
        constants = [
            sorted(map(repr, value)) if isinstance(value, frozenset) else value
            for value in each.co_consts
            if not isinstance(value, CodeType)
        ]
        digest.update(each.co_code + ascii((each.co_names, constants)).encode())
    return digest.hexdigest()


@functools.lru_cache(4096)
def writes_in(code: CodeType) -> Writes:
    filled, emptied, assigned, updated = (set[str]() for _ in range(4))
    for each in _with_nested(code):
        # `self.cache` and `self.cache[i]` begin at the same column, which pairs them.
        latest: dict[Any, str] = {}
        previous = ""
        for step in dis.get_instructions(each):
            start = step.positions and (step.positions.lineno, step.positions.col_offset)
            is_in_place = previous == "SWAP"
            if step.opname in ("LOAD_ATTR", "LOAD_METHOD") and step.argval in _ADDS | _REMOVES:
                (filled if step.argval in _ADDS else emptied).add(latest.get(start, ""))
            elif step.opname.startswith("LOAD_") and step.opname != "LOAD_CONST":
                is_pair = isinstance(step.argval, tuple)
                latest[start] = str(step.argval[0] if is_pair else step.argval)
            elif step.opname == "STORE_SUBSCR":
                (updated if is_in_place else filled).add(latest.get(start, ""))
            elif step.opname in ("STORE_ATTR", "STORE_GLOBAL", "STORE_DEREF"):
                (updated if is_in_place or previous == "BINARY_OP" else assigned).add(step.argval)
            previous = step.opname
    return Writes(*map(frozenset, (filled, emptied, assigned, updated)))


@cached_by_class
def loading_code(cls: type, called: frozenset[str]) -> tuple[frozenset[str], Writes]:
    """The names that an object's methods use while a sample loads, and what they write to."""
    waiting = [method for base in cls.__mro__ for method in methods_of(base)]
    names, writes = set(called), Writes()
    while bodies := [function.__code__ for name, function in waiting if name in names]:
        waiting = [(name, function) for name, function in waiting if name not in names]
        writes = functools.reduce(Writes.__or__, map(writes_in, bodies), writes)
        names.update(*map(names_in, bodies))
    return frozenset(names), writes


@cached_by_class
def attributes_set_by(cls: type) -> frozenset[str]:
    """By the methods of this very class."""
    writes = [writes_in(function.__code__) for _, function in methods_of(cls)]
    return frozenset(name for each in writes for name in each.assigned | each.updated)


def methods_of(cls: type) -> Iterator[tuple[str, FunctionType]]:
    """Those of this very class, with the functions behind its properties and decorators."""
    for name, member in list(vars(cls).items()):
        if type(member) in (staticmethod, classmethod):
            member = member.__func__
        elif type(member) is property:
            member = member.fget
        elif type(member) is functools.cached_property:
            member = member.func
        while type(member) is FunctionType:
            yield name, member
            member = vars(member).get("__wrapped__")


def cells_of(function: FunctionType) -> Iterator[tuple[str, CellType, Any]]:
    """The variables of its closure that have a value: each one's name, cell and value."""
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):
            yield name, cell, cell.cell_contents


def _with_nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _with_nested(constant)


def _module_of(code: Any) -> str:
    if type(code) is FunctionType:  # `functools.wraps` falsifies `__module__`.
        return str(code.__globals__.get("__name__", "__main__"))
    return str(code.__module__ if isinstance(code, type) else vars(code).get("__name__"))


def _function_behind(function: Any) -> Any:
    for _ in range(8):
        if type(function) is functools.partial:
            function = function.func
        elif type(function) is FunctionType and "__wrapped__" in vars(function):
            function = vars(function)["__wrapped__"]
    return function.__func__ if type(function) is MethodType else function


def _package_of(handler: Any) -> str:
    function = _function_behind(handler)
    return _module_of(function if type(function) is FunctionType else type(function)).split(".")[0]


@functools.cache
def _is_installed(name: str) -> bool:
    if name == "__main__":
        return False
    module = sys.modules.get(name) or sys.modules.get(name.partition(".")[0])
    file = getattr(module, "__dict__", {}).get("__file__")
    if not isinstance(file, str):
        return name.partition(".")[0] in sys.stdlib_module_names or module is not None
    folders = (sysconfig.get_path("stdlib"), *site.getsitepackages())
    is_in_folder = file.startswith(tuple(folder + os.sep for folder in folders))
    return is_in_folder or bool({"site-packages", "dist-packages"} & set(file.split(os.sep)))


def code_digest(value: Any, ownership: Ownership) -> str:
    """Of a function, method, class or module. Only the user's code is hashed."""
    if type(value) is functools.partial:
        return "a partial"
    function = value.__func__ if type(value) is MethodType else value
    name = getattr(value, "__name__", "")
    if type(function) is not FunctionType or not ownership.owns(function):
        return f"{name}#"
    return f"the function {name}#{code_checksum(function.__code__)}"
