"""One value that the walk has found, and the rules that apply where it was found."""

import fnmatch
import re
import weakref
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from stoker.checkpointing.inventory.code import LOADING_METHODS
from stoker.checkpointing.inventory.kinds import Kind


class Rules(NamedTuple):
    """What holds for a value. Its members inherit that."""

    is_saved: bool = False  # If the run changes it. Otherwise a change is only named.
    is_saved_unchanged: bool = False
    is_limited: bool = True  # If it is large, it is sampled and not saved.
    is_compared: bool = False  # A script that starts it with another value has changed.
    is_private: bool = False  # If it is a library's object, what it shows is not read.
    in_module: bool = False  # A module's `state_dict` is saved, with any weights in it.
    in_state_dict: bool = False  # Another object's `load_state_dict` may set it.
    loading: frozenset[str] | None = None
    """On data, the names that code uses while samples load."""


WATCHED = Rules()
SAVED = Rules(is_saved=True, is_limited=False)
DATA = Rules(is_saved=True, loading=LOADING_METHODS)


@dataclass(slots=True, eq=False)
class Entry:
    key: str  # Unique, and the same in every process of the script.
    path: str  # As the user would write it.
    value: Any
    rules: Rules
    parent: str | None = None
    depth: int = 0
    kind: Kind = "skipped"
    digest: str = ""
    identity: int | None = None  # If the digest is of a sample. See `identity_of`.
    size: int = 0  # Of a tensor or a long container, in bytes.
    target: str = ""  # The key of the entry that an alias stands for.
    has_state: bool = False  # It has a `state_dict` that no enclosing module's includes.
    inner: Sequence[Any] = ()  # The mutable objects in a long container, if it is saved.
    stamp: tuple[int, int] | None = None  # Of that container. See `stamp_of`.
    members: dict[Any, "Entry"] = field(default_factory=dict)
    """By attribute, or by an index or key in brackets."""

    @property
    def has_identity(self) -> bool:
        """Whether it is an object that other names may share, and this is the entry for it."""
        return self.kind not in ("atom", "tuple", "alias", "skipped")


class Origins:
    """The objects that the script started with, and the keys that they had then."""

    def __init__(self, entries: Collection[Entry]) -> None:
        self._keys: dict[int, str] = {}
        self._objects: dict[str, Callable[[], Any]] = {}
        for entry in entries:
            if entry.has_identity:
                self._keys.setdefault(id(entry.value), entry.key)
                self._objects[entry.key] = _reference_to(entry.value)
        for entry in entries:
            for number, value in enumerate(entry.inner):
                key = self._keys.setdefault(id(value), f"{entry.key}[#{number}]")
                self._objects[key] = _reference_to(value)

    def key_of(self, value: object) -> str | None:
        key = self._keys.get(id(value))
        return key if key is not None and self._objects[key]() is value else None

    def record_key(self, entry: Entry) -> str:
        """An object that the run has made has `+` and its present key."""
        return self.key_of(entry.value) or f"+{entry.key}"

    def get(self, key: str) -> Any:
        """None if there was no such object, or it has been freed."""
        return self._objects[key]() if key in self._objects else None


def path_matcher(patterns: Iterable[str]) -> Callable[[str], object]:
    """A pattern may leave out a path's first names. Brackets stand for themselves."""
    bare = (re.sub(r"^\w+\.(?=state\.)", "", pattern) for pattern in patterns)
    globs = [fnmatch.translate(pattern.replace("[", "[[]")) for pattern in bare]
    return re.compile(rf"(?:.*\.)?(?:{'|'.join(globs)})" if globs else "(?!)").match


def _reference_to(value: object) -> Callable[[], Any]:
    """A list or a dict takes no weak reference."""
    return weakref.ref(value) if type(value).__weakrefoffset__ else lambda: value
