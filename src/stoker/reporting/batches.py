"""Finds the size of a batch, the default weight of what is reported about it."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

_PLAIN = frozenset({int, float, str, bytes, type(None)})


def default_weight(batch: Any) -> float:
    """Dimension 0 of the first tensor or array in a batch, or 1 if it holds none."""
    try:  # The usual (x, y), without a search.
        if (type(batch) is list or type(batch) is tuple) and type(batch[0]) is Tensor:
            return float(batch[0].shape[0])
    except (IndexError, RuntimeError):  # No part, no dimension, or a nested tensor.
        pass
    size = None if type(batch) in _PLAIN else _size(batch)
    return 1.0 if size is None else float(size)


def _size(batch: Any) -> int | None:
    parts: Iterable[Any]
    if isinstance(batch, Tensor):
        return batch.size(0) if batch.ndim else None
    if isinstance(batch, PackedSequence):
        return int(batch.batch_sizes[0])
    if isinstance(batch, np.ndarray):
        return len(batch) if batch.ndim else None
    if isinstance(batch, list | tuple):
        parts = batch
    elif isinstance(batch, dict | Mapping):
        parts = batch.values()
    elif dataclasses.is_dataclass(batch):
        parts = [getattr(batch, field.name, None) for field in dataclasses.fields(batch)]
    else:
        return None
    for part in parts:
        if type(part) not in _PLAIN and (size := _size(part)) is not None:
            return size
    return None
