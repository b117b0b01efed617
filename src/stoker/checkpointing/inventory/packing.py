"""Turns plain objects into data that loads without running code, and back."""

import datetime
import enum
import pathlib
import sys
from collections import defaultdict, deque
from collections.abc import Callable, Mapping
from decimal import Decimal
from fractions import Fraction
from typing import Any

import numpy as np
import torch

from stoker.checkpointing.checksum import is_dense
from stoker.checkpointing.inventory import kinds
from stoker.checkpointing.inventory.code import Ownership
from stoker.checkpointing.inventory.entry import Origins
from stoker.checkpointing.inventory.kinds import is_a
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
    datetime.datetime: (str, datetime.datetime.fromisoformat),
    datetime.date: (str, datetime.date.fromisoformat),
    datetime.timedelta: (
        lambda t: [t.days, t.seconds, t.microseconds],
        lambda p: datetime.timedelta(*p),
    ),
    range: (lambda r: [r.start, r.stop, r.step], lambda parts: range(*parts)),
}
_FACTORIES = {cls.__name__: cls for cls in (int, float, bool, str, list, dict, set, deque)}
_STANDARD = ("builtins", "collections")


class NotRestorable(Exception):
    """Only the script's code can make this value."""


class Classes:
    """Names the classes whose objects are no more than their members, and makes empty ones."""

    def __init__(self, ownership: Ownership, known: Mapping[type, Any]) -> None:
        self._ownership = ownership
        self._known = {(cls.__module__, cls.__qualname__): cls for cls in known}

    def name(self, value: object) -> list[Any]:
        cls = type(value)
        if not self._is_plain(cls):
            raise NotRestorable
        option: Any = value.maxlen if is_a(value, deque) else None
        if is_a(value, defaultdict) and value.default_factory is not None:
            option = getattr(value.default_factory, "__name__", "")
            if _FACTORIES.get(option) is not value.default_factory:
                raise NotRestorable
        has_items = kinds.base_of(cls) is not object and not issubclass(cls, dict)
        return [cls.__module__, cls.__qualname__, option, "items" if has_items else "pairs"]

    def find(self, name: list[Any]) -> Any:
        """Among what the script has imported. Nothing is imported for a checkpoint."""
        module, qualname = name[:2]
        found: Any = sys.modules.get(module)
        for part in qualname.split("."):
            found = getattr(found, "__dict__", {}).get(part)
        if module == "types" and qualname == "SimpleNamespace":
            found = kinds.PLAIN_TYPES[0]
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
        is_namespace = issubclass(cls, kinds.PLAIN_TYPES[0])
        value = (kinds.PLAIN_TYPES[0] if is_namespace else base).__new__(cls)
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
        if kinds.base_of(cls) is not object:
            return (
                cls.__module__ in _STANDARD or issubclass(cls, tuple) or self._ownership.owns(cls)
            )
        bases = (
            base for base in cls.__mro__ if base.__module__ not in ("abc", "typing", "builtins")
        )
        return issubclass(cls, kinds.PLAIN_TYPES) or (
            self._ownership.owns(cls) and all(map(self._ownership.owns, bases))
        )


class Packer:
    """`key_of` gives the key of an object that is saved apart, or None."""

    def __init__(
        self, classes: Classes, key_of: Callable[[object], str | None], origins: Origins
    ) -> None:
        self._classes, self._key_of, self._origins = classes, key_of, origins
        self._numbers: dict[int, int] = {}

    def pack(self, value: Any) -> Any:
        if type(value) in _AS_IS:
            return (_TEXT, "int", hex(value)) if _is_huge(value) else value
        kind = kinds.kind_of(type(value))
        if kind == "atom":
            return self._pack_atom(value)
        if kind != "tuple" and (key := self._key_of(value)) is not None:
            return (OBJECT, key)
        if id(value) in self._numbers:
            return (_AGAIN, self._numbers[id(value)])
        is_mutable = not is_a(value, tuple | frozenset)
        number = self._numbers.setdefault(id(value), len(self._numbers)) if is_mutable else None
        origin = self._origins.key_of(value)  # If the script made it, it is filled in place.
        if kind == "tensor":
            return (_NEW, number, origin, None, pack_tensor(value))
        if kind not in ("tuple", "container", "bulk", "object"):
            raise NotRestorable
        return (_NEW, number, origin, self._classes.name(value), self.pack_members(value))

    def pack_members(self, value: Any) -> list[Any]:
        """The items in order. Keys and values take turns, as do names and attributes."""
        if kinds.base_of(type(value)) is object:
            members = [part for item in kinds.attributes_of(value).items() for part in item]
        elif is_a(value, dict):
            pairs = zip(kinds.keys_of(value), kinds.values_in(value), strict=True)
            members = [part for pair in pairs for part in pair]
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
        try:
            return encode(value)
        except TypeError:
            raise NotRestorable from None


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
            devices = self._classes is not None
            return self._made.setdefault(number, unpack_tensor(members, devices))
        return self._unpack_new(number, name, members)

    def unpack_into(self, target: Any, members: list[Any]) -> None:
        """Nothing is changed unless all members can be made."""
        is_plain = _AS_IS.issuperset(map(type, members))
        items = members if is_plain else list(map(self.unpack, members))
        base = kinds.base_of(type(target))
        if base is object or issubclass(base, dict):
            replace_items(target, list(zip(items[::2], items[1::2], strict=True)))
        else:
            replace_items(target, items)

    def _unpack_new(self, number: int | None, name: list[Any], members: list[Any]) -> Any:
        if self._classes is None:
            if number is None:
                return tuple(map(self.unpack, members))
            value: Any = {} if name[3] == "pairs" else []
        elif number is None:
            return self._classes.create(name, list(map(self.unpack, members)))
        else:
            value = self._classes.create(name)
        self._made[number] = value
        self.unpack_into(value, members)
        return value


def _is_huge(value: object) -> bool:
    """torch loads no longer integer with `weights_only=True`."""
    return type(value) is int and value.bit_length() > 2000


def pack_tensor(value: Any) -> Any:
    if is_a(value, np.ndarray):
        value = np.asarray(value)
    elif value.is_meta or value.is_nested:
        raise NotRestorable
    else:
        value = value if value.is_leaf else value.detach()
        # A view would save all of its base.
        if is_dense(value) and value.untyped_storage().nbytes() > 2 * value.nbytes:
            value = copied(value)
    try:
        return encode(value)
    except TypeError:
        raise NotRestorable from None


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
    elif (
        not is_dense(target) or 0 not in target.stride() or not torch.equal(target.cpu(), value)
    ):  # As after `expand`.
        copy_into(target, value)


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
