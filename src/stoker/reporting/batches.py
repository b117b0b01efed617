"""Finds the size of a batch, the default weight of what is reported about it."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

_PLAIN = frozenset({int, float, str, bytes, type(None)})


def batch_size(batch: Any) -> int | None:
    """Dimension 0 of the first tensor or array in a batch, or None if it holds none."""
    kind = type(batch)
    parts: Iterable[Any]
    if kind is list or kind is tuple:
        parts = batch
    elif isinstance(batch, Tensor):
        return batch.size(0) if batch.ndim else None
    elif kind in _PLAIN:
        return None
    elif isinstance(batch, PackedSequence):
        return int(batch.batch_sizes[0])
    elif isinstance(batch, np.ndarray):
        return len(batch) if batch.ndim else None
    elif isinstance(batch, list | tuple):
        parts = batch
    elif isinstance(batch, Mapping):
        parts = batch.values()
    elif dataclasses.is_dataclass(batch):
        parts = _fields_of(batch)
    else:
        return None
    for part in parts:
        if type(part) is Tensor:  # The usual case, without a call.
            try:
                return part.shape[0]
            except (IndexError, RuntimeError):  # It has no dimensions, or is a nested tensor.
                pass
        if type(part) not in _PLAIN and (size := batch_size(part)) is not None:
            return size
    return None


def _fields_of(record: Any) -> list[Any]:
    return [getattr(record, field.name, None) for field in dataclasses.fields(record)]
