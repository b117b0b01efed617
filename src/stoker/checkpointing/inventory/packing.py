"""Turns plain objects into data that loads without running code, and back."""

import enum
import pathlib
import sys
from collections import defaultdict, deque
from collections.abc import Callable
from datetime import date, datetime, timedelta
from decimal import Decimal
from fractions import Fraction
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from stoker.checkpointing.checksum import is_dense
from stoker.checkpointing.inventory import kinds
from stoker.checkpointing.inventory.entry import Origins
from stoker.checkpointing.inventory.kinds import is_a
from stoker.checkpointing.inventory.walker import Walker
from stoker.checkpointing.mapped import copy_into
from stoker.checkpointing.serialization import copied, decode, encode

OBJECT = "stoker:object"
"""`(OBJECT, key)` stands for an object that has a record of its own, or that the script makes."""

_NEW, _AGAIN, _TEXT, _MEMBER = (f"stoker:{tag}" for tag in ("new", "again", "text", "member"))
_AS_IS = frozenset([int, float, bool, str, type(None)])
_AS_TEXT: dict[type, tuple[Callable[[Any], Any], Callable[[Any], Any]]] = {
    int: (hex, lambda text: int(text, 16)),
    Fraction: (str, Fraction),
    Decimal: (str, Decimal),
    type(pathlib.Path()): (str, pathlib.Path),
    datetime: (str, datetime.fromisoformat),
    date: (str, date.fromisoformat),
    timedelta: (lambda t: [t.days, t.seconds, t.microseconds], lambda parts: timedelta(*parts)),
    range: (lambda r: [r.start, r.stop, r.step], lambda parts: range(*parts)),
}
_FACTORIES = {cls.__name__: cls for cls in (int, float, bool, str, list, dict, set, deque)}
_STANDARD, _WITHOUT_STATE = ("builtins", "collections"), ("abc", "typing", "builtins")


class NotRestorable(Exception):
    """Only the script's code can make this value."""


class Classes:
    """Names the classes whose objects are no more than their members, and makes empty ones."""

    def __init__(self, walker: Walker) -> None:
        self._ownership = walker.ownership
        self._known = {(cls.__module__, cls.__qualname__): cls for cls in walker.classes}

    def name(self, value: object) -> list[Any] | None:
        """None if only the script's code can make it."""
        cls = type(value)
        if not self._is_plain(cls):
            return None
        option: Any = value.maxlen if is_a(value, deque) else None
        if is_a(value, defaultdict) and value.default_factory is not None:
            option = getattr(value.default_factory, "__name__", "")
            if _FACTORIES.get(option) is not value.default_factory:
                return None
        has_items = kinds.base_of(cls) is not object and not issubclass(cls, dict)
        return [cls.__module__, cls.__qualname__, option, "items" if has_items else "pairs"]

    def find(self, name: list[Any]) -> Any:
        """Among what the script has imported. Nothing is imported for a checkpoint."""
        module, qualname = name[:2]
        found: Any = sys.modules.get(module)
        for part in qualname.split("."):
            found = getattr(found, "__dict__", {}).get(part)
        found = self._known.get((module, qualname), found)
        if not is_a(found, type) or not self._is_plain(found):
            raise NotRestorable
        return found

    def create(self, name: list[Any], items: Any = ()) -> Any:
        """No `__init__` of the user's runs. Only an immutable one takes its `items`."""
        cls, option = self.find(name), name[2]
        base = kinds.base_of(cls)
        if base in (tuple, frozenset):
            return base.__new__(cls, items)
        value = (SimpleNamespace if issubclass(cls, SimpleNamespace) else base).__new__(cls)
        if base is deque:
            deque.__init__(value, (), option)
        elif is_a(value, defaultdict):
            value.default_factory = _FACTORIES.get(option)
        return value

    def _is_plain(self, cls: type) -> bool:
        if issubclass(cls, enum.Enum):
            return True
        if kinds.defines(cls, "__call__"):  # A layer or a transform is code.
            return False
        owns = self._ownership.owns
        if kinds.base_of(cls) is not object:
            return cls.__module__ in _STANDARD or issubclass(cls, tuple) or owns(cls)
        bases = (base for base in cls.__mro__ if base.__module__ not in _WITHOUT_STATE)
        return issubclass(cls, kinds.PLAIN_TYPES) or (owns(cls) and all(map(owns, bases)))


class Packer:
    """Packs one value. What has an entry in the walk is saved apart, and is only referred to."""

    def __init__(self, classes: Classes, walker: Walker, origins: Origins) -> None:
        self._classes, self._walker, self._origins = classes, walker, origins
        self._numbers: dict[int, int] = {}

    def pack(self, value: Any) -> Any:
        if type(value) in _AS_IS and not _is_huge(value):
            return value
        kind = kinds.kind_of(type(value))
        if kind == "atom":
            return self._pack_atom(value)
        if kind != "tuple" and (key := self._walker.seen.get(id(value))) is not None:
            if not key:  # It is ignored, or is part of the data.
                raise NotRestorable
            return (OBJECT, self._origins.record_key(self._walker.entries[key]))
        if id(value) in self._numbers:
            return (_AGAIN, self._numbers[id(value)])
        is_mutable = not is_a(value, tuple | frozenset)
        number = self._numbers.setdefault(id(value), len(self._numbers)) if is_mutable else None
        origin = self._origins.key_of(value)  # If the script made it, it is filled in place.
        if kind == "tensor":
            return (_NEW, number, origin, None, pack_tensor(value))
        name = self._classes.name(value)
        if kind not in ("tuple", "container", "bulk", "object") or name is None:
            raise NotRestorable
        return (_NEW, number, origin, name, self.pack_members(value))

    def pack_members(self, value: Any) -> list[Any]:
        """The items in order. Keys and values take turns, as do names and attributes."""
        if kinds.base_of(type(value)) is object:
            members = [part for item in kinds.attributes_of(value).items() for part in item]
        elif is_a(value, dict):
            members = [part for item in kinds.items_of(value) for part in item]
        else:
            members = list(kinds.values_in(value))
        types = set(map(type, members))
        is_plain = _AS_IS.issuperset(types) and not (int in types and any(map(_is_huge, members)))
        return members if is_plain else list(map(self.pack, members))

    def _pack_atom(self, value: Any) -> Any:
        if is_a(value, enum.Enum):
            return (_MEMBER, self._classes.name(value), value.name)
        if type(value) in _AS_TEXT:
            return (_TEXT, type(value).__name__, _AS_TEXT[type(value)][0](value))
        return _encoded(value)


class Unpacker:
    """`resolve` gives the object for a key."""

    def __init__(
        self, classes: Classes | None, resolve: Callable[[str], Any], origins: Origins | None = None
    ) -> None:
        """Without `classes`, objects come back as dicts, and other containers as lists."""
        self._classes, self._resolve, self._origins = classes, resolve, origins or Origins(())
        self._made: dict[int, Any] = {}

    def unpack(self, packed: Any) -> Any:
        if type(packed) is not tuple:
            return packed
        tag, *fields = packed
        if tag == OBJECT:
            return self._resolve(fields[0])
        if tag == _AGAIN:
            return self._made[fields[0]]
        if tag == _MEMBER:
            return fields[1] if self._classes is None else self._classes.find(fields[0])[fields[1]]
        if tag == _TEXT:
            parse = next(pair[1] for cls, pair in _AS_TEXT.items() if cls.__name__ == fields[0])
            return parse(fields[1])
        if tag != _NEW:
            return decode(packed)
        number, origin, name, members = fields
        target = self._origins.get(origin)
        if target is not None and number is not None and _fits(target, name, members):
            self._made[number] = target
            fill_tensor(target, members) if name is None else self.unpack_into(target, members)
            return target
        if name is None:
            return self._made.setdefault(number, unpack_tensor(members, self._classes is not None))
        if number is None:  # It is immutable.
            items = tuple(map(self.unpack, members))
            return items if self._classes is None else self._classes.create(name, items)
        plain: Any = {} if name[3] == "pairs" else []
        target = self._made[number] = plain if self._classes is None else self._classes.create(name)
        self.unpack_into(target, members)
        return target

    def unpack_into(self, target: Any, members: list[Any]) -> None:
        """Nothing is changed unless all members can be made."""
        is_plain = _AS_IS.issuperset(map(type, members))
        items = members if is_plain else list(map(self.unpack, members))
        has_pairs = is_a(target, dict) or kinds.base_of(type(target)) is object
        replace_items(target, [*zip(items[::2], items[1::2], strict=True)] if has_pairs else items)


def _is_huge(value: object) -> bool:
    """torch loads no longer integer with `weights_only=True`."""
    return type(value) is int and value.bit_length() > 2000


def _encoded(value: Any) -> Any:
    try:
        return encode(value)
    except TypeError:
        raise NotRestorable from None


def pack_tensor(value: Any) -> Any:
    if is_a(value, np.ndarray):
        return _encoded(np.asarray(value))
    if value.is_meta or value.is_nested:
        raise NotRestorable
    value = value if value.is_leaf else value.detach()
    is_view = is_dense(value) and value.untyped_storage().nbytes() > 2 * value.nbytes
    return _encoded(copied(value) if is_view else value)  # A view would save all of its base.


def unpack_tensor(packed: Any, devices: bool = True) -> Any:
    with torch.inference_mode(False):
        return decode(copied(packed), devices=devices)


def fill_tensor(target: Any, packed: Any) -> None:
    value = decode(packed, devices=False)
    if is_a(target, np.ndarray):
        if target.shape != value.shape:
            target.resize(value.shape, refcheck=False)
        if target.tobytes() != value.tobytes():  # It may be read-only.
            target[...] = value
    elif (target.shape, target.dtype) != (value.shape, value.dtype):
        target.data = copied(value).to(target.device)
    elif not is_dense(target) or 0 not in target.stride() or not torch.equal(target.cpu(), value):
        copy_into(target, value)  # One from `expand` cannot be written, so only if it differs.


def _fits(target: object, name: list[Any] | None, members: Any) -> bool:
    if name is None:
        is_array = type(members) is tuple and members[0] == "stoker:array"
        return is_a(target, np.ndarray if is_array else torch.Tensor)
    return bool(name[1] == type(target).__qualname__)


def replace_items(target: Any, items: list[Any]) -> None:
    """In place. A dict takes pairs, and so does an object, for its attributes."""
    base = kinds.base_of(type(target))
    if base is object:
        for name in kinds.attributes_of(target).keys() - dict(items).keys():
            object.__delattr__(target, name)
        for name, value in items:
            set_attribute(target, name, value)
        return
    base.clear(target)
    if issubclass(base, dict):
        for key, value in items:
            base.__setitem__(target, key, value)
    else:
        (base.update if base is set else base.extend)(target, items)


def set_attribute(target: object, name: str, value: object) -> None:
    """Past any property or `__setattr__`."""
    if slot := kinds.slots_of(type(target)).get(name):
        slot.__set__(target, value)
    else:
        vars(target)[name] = value
