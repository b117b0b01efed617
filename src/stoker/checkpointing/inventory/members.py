"""Which of an object's members the walk follows, and which it leaves to their owner."""

from collections.abc import Collection, Iterator, Mapping
from typing import Any

from torch.nn import Module
from torch.utils.data import DataLoader

from stoker.checkpointing.inventory import code, digests, kinds
from stoker.checkpointing.inventory.kinds import is_a
from stoker.engine import Engine, State

_SEARCH_ITEMS, _SEARCH_OBJECTS = 32, 300
_OF_LOADER = ("dataset", "sampler", "batch_sampler", "collate_fn", "generator", "worker_init_fn")


def own_attributes(ownership: code.Ownership, value: object, is_users: bool) -> dict[str, Any]:
    """Without those that a library's base class keeps for itself."""
    attributes, cls = kinds.attributes_of(value), type(value)
    is_loader = issubclass(cls, DataLoader)
    if not is_users and not is_loader:
        return attributes
    theirs: set[str] = set()
    for base in cls.__mro__:
        is_open = issubclass(base, kinds.DATA_TYPES + kinds.PLAIN_TYPES) and not is_loader
        if not is_open and not ownership.owns(base):
            theirs |= code.attributes_set_by(base)
    wanted = (*_OF_LOADER, "batch_size", "drop_last", "seeding") if is_loader else ()
    first = {name: attributes[name] for name in wanted if name in attributes}
    rest = (name for name in attributes if is_users and name not in theirs)
    return first | {name: attributes[name] for name in rest if not name.startswith("__")}


def caches_among(
    ownership: code.Ownership, values: Mapping[str, Any], writes: code.Writes
) -> set[str]:
    """What loading a sample fills or opens, and the flags that it sets to say so."""
    caches, theirs = set(), ownership.writes.filled | ownership.writes.updated
    for name in values.keys() & (writes.filled | writes.assigned) - writes.updated - theirs:
        value, kind = values[name], kinds.kind_of(type(values[name]))
        if name in writes.filled and kind in ("container", "bulk", "tensor"):
            is_queue = name in writes.emptied | writes.assigned and not is_a(value, dict)
            caches |= set() if is_queue else {name}
        elif name in writes.assigned and (
            (kind == "object" and not ownership.owns(type(value)))
            or (kind == "tensor" and digests.bytes_in(value) > kinds.MOST_BYTES)
            or (kind == "container" and kinds.length_of(value) > kinds.MOST_ITEMS)
        ):
            caches.add(name)
    flags = (name for name in writes.assigned - writes.updated if name in values)
    return caches and caches | {n for n in flags if kinds.kind_of(type(values[n])) == "atom"}


def is_machinery(ownership: code.Ownership, cls: type) -> bool:
    """Whether it is a function or a library's object, which a library's layer may replace."""
    is_plain = ownership.owns(cls) or issubclass(cls, kinds.PLAIN_TYPES)
    return kinds.kind_of(cls) in ("object", "code") and not is_plain and not kinds.has_state(cls)


def held_by(holder: object, depth: int, without: Collection[str] = ()) -> Iterator[tuple[str, Any]]:
    """The modules, generators and engines up to `depth` attributes away, with the way to each."""
    attributes = kinds.attributes_of(holder).items()
    queue = [(f".{name}", value, depth - 1) for name, value in attributes if name not in without]
    seen = {id(holder)}
    for step, value, left in queue:
        cls = type(value)
        kind = kinds.kind_of(cls)
        if kind == "atom" or id(value) in seen:
            continue
        seen.add(id(value))
        if kind == "generator" or issubclass(cls, Module | Engine):
            yield step, value
        elif len(seen) > _SEARCH_OBJECTS:
            continue
        elif kind in ("container", "tuple") and kinds.length_of(value) <= _SEARCH_ITEMS:
            items = enumerate(list(kinds.values_in(value)))
            queue += ((f"{step}[{number}]", item, left) for number, item in items)
        elif kind == "object" and left and not issubclass(cls, State):
            members = kinds.attributes_of(value).items()
            queue += ((f"{step}.{name}", item, left - 1) for name, item in members)
