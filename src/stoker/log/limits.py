"""The limits on a log that is read. Each check raises a `ValueError` of one line."""

from collections.abc import Iterable
from itertools import chain
from typing import Any

_MAX_BYTES, _MAX_YAML_BYTES = 2**30, 2**25
_MAX_VALUES, _MAX_ALIASED_VALUES = 50_000_000, 1_000_000
_MAX_DEPTH = 100

TOO_DEEP = f"it is nested too deeply: the limit is {_MAX_DEPTH} levels."


def check_size(size: int) -> None:
    if size > _MAX_BYTES:
        raise ValueError(f"it has {size / 2**30:.1f} GiB, and the limit is 1 GiB.")


def check_value_count(content: bytes) -> None:
    """By what separates values. A short one takes far more room in memory than in the file."""
    if len(content) > _MAX_VALUES and any(content.count(s) > _MAX_VALUES for s in b",;\t|\n"):
        raise ValueError(f"it has more than {_MAX_VALUES:,} values, which is the limit.")


def check_depth(values: list[Any]) -> None:
    """It goes down level by level, which leaves the loop over a row's numbers to C."""
    for _ in range(_MAX_DEPTH):
        members = [v.values() if isinstance(v, dict) else v for v in values]
        if {dict, list}.isdisjoint(map(type, chain.from_iterable(members))):
            return
        values = [v for v in chain.from_iterable(members) if isinstance(v, dict | list)]
    raise ValueError(TOO_DEEP)


def check_yaml(size: int, events: Iterable[Any]) -> None:
    """From the parser's events, before anything is built: an alias repeats all that it names."""
    import yaml

    if size > _MAX_YAML_BYTES:
        raise ValueError(f"it has {size / 2**20:.0f} MiB, and the limit for YAML is 32 MiB.")
    aliased, sizes, enclosing = 0, {}, []
    for count, event in enumerate(events):
        if isinstance(event, yaml.CollectionStartEvent):
            enclosing.append((event.anchor, count + aliased))
            sizes[event.anchor] = _MAX_ALIASED_VALUES + 1  # Inside itself, it never ends.
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, before = enclosing.pop()
            sizes[anchor] = count + aliased - before
        elif isinstance(event, yaml.AliasEvent):
            aliased += sizes.get(event.anchor, 1)
        if len(enclosing) > _MAX_DEPTH + 1:  # The list of rows is no level of theirs.
            raise ValueError(TOO_DEEP)
        if aliased > _MAX_ALIASED_VALUES:
            raise ValueError(
                f"its aliases repeat more than {_MAX_ALIASED_VALUES:,} values, which is the limit."
            )
