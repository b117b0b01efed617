"""Looks inside any loader: its length, its samplers and its dataset."""

import re
from collections.abc import Iterator
from typing import Any

from torch.utils.data import DataLoader

_EPOCH = re.compile(r"_*(cur_|current_)?epoch")


def length_of(data: Any) -> int | None:
    try:
        return len(data)
    except TypeError:  # Also from a DataLoader whose dataset has no length.
        return None


def workers_of(data: object) -> int:
    return data.num_workers if isinstance(data, DataLoader) else 0


def is_read_once(data: object) -> bool:
    """Whether it is a generator or its like. An iterator of the user's own may start again."""
    library = type(data).__module__.partition(".")[0]
    return isinstance(data, Iterator) and library in ("builtins", "itertools", "torch")


def named_parts(data: object) -> dict[str, Any]:
    """The data itself, and the samplers and dataset behind it, each once."""
    batch_sampler = getattr(data, "batch_sampler", None)
    candidates = {
        "data": data,
        "data.sampler": getattr(data, "sampler", None),
        "data.batch_sampler": batch_sampler,
        "data.batch_sampler.sampler": getattr(batch_sampler, "sampler", None),
        "data.dataset": getattr(data, "dataset", None),
    }
    parts: dict[int, tuple[str, Any]] = {}
    for name, part in candidates.items():
        if part is not None:
            parts.setdefault(id(part), (name, part))
    return dict(parts.values())


def parts_of(data: object) -> list[Any]:
    return list(named_parts(data).values())


def epoch_attributes(part: object) -> dict[str, int]:
    """Where a sampler or dataset keeps the epoch that it was told, or that it counts."""
    attributes = getattr(part, "__dict__", {})
    return {k: v for k, v in attributes.items() if type(v) is int and _EPOCH.fullmatch(k)}
