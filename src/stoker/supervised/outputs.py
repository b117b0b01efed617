"""Joins the outputs of many batches along their first dimension."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from stoker.messages import describe


class Outputs:
    """Each tensor goes into one buffer. Many small ones would keep the heap from shrinking."""

    def __init__(self, batches: int | None) -> None:
        self._batches = batches or 1
        self._buffers: Any = None
        self.sizes: list[int] = []
        """The rows of each batch's first part."""

    def add(self, output: Any) -> None:
        if self._buffers is None:
            self._buffers = _map(lambda path, _: _Buffer(path, self._batches), [output])
        sizes: list[int] = []
        _map(lambda _, buffer, part: sizes.append(buffer.add(part)), [self._buffers, output])
        self.sizes += sizes[:1]

    def result(self) -> Any:
        """None if there was no batch."""
        buffers, self._buffers = self._buffers, None
        return None if buffers is None else _map(lambda _, buffer: buffer.result(), [buffers])

    @staticmethod
    def in_order(shares: Sequence[tuple[Any, Any]]) -> Any:
        """Joins results that come with their rows' indices. Of ranks, each index counts once."""
        shares = [share for share in shares if share[0] is not None]
        if len(shares) == 1 and (shares[0][1] is None or (np.diff(shares[0][1]) >= 0).all()):
            return shares[0][0]
        joined = Outputs(len(shares))
        for result, _ in shares if len(shares) > 1 else ():
            joined.add(result)
        result = shares[0][0] if len(shares) == 1 else joined.result()
        if any(indices is None for _, indices in shares):
            return result
        indices = np.concatenate([indices for _, indices in shares])
        order = np.argsort(indices, kind="stable")
        if len(shares) > 1:  # A sampler may repeat samples, to give each rank as many.
            owners = np.repeat(np.arange(len(shares)), [len(each) for _, each in shares])[order]
            order = order[owners == owners[np.searchsorted(indices[order], indices[order])]]

        def pick(path: str, rows: Any) -> Any:
            if len(rows) != len(indices):
                raise ValueError(
                    f"{path} has {len(rows)} rows for {len(indices)} samples, so they cannot be "
                    "put in the dataset's order. Return one row for each sample."
                )
            return rows[order] if isinstance(rows, Tensor) else [rows[index] for index in order]

        return _map(pick, [result])


class _Buffer:
    def __init__(self, path: str, batches: int) -> None:
        self._path, self._batches = path, batches
        self._rows: Any = None
        self._count = 0

    def add(self, part: Any) -> int:
        if _is_texts(part) and not isinstance(self._rows, Tensor):
            self._rows = self._rows or []
            self._rows += part
            return len(part)
        part = torch.as_tensor(part) if isinstance(part, np.ndarray) else part
        if not isinstance(part, Tensor) or not part.ndim:
            raise TypeError(
                f"{self._path} is {describe(part)}, not a tensor with a row for each sample. "
                "Return only such tensors, as in model(**batch).logits. For means, use evaluate."
            )
        form = (part.dtype, part.shape[1:])
        if self._rows is None:
            self._rows = _empty(len(part) * self._batches, part)
        elif not isinstance(self._rows, Tensor) or form != (self._rows.dtype, self._rows.shape[1:]):
            raise ValueError(
                f"{self._path} is {describe(part)}, which cannot be joined to the earlier batches, "
                f"{describe(self._rows[: self._count])}. Pad them to one size, or reduce them."
            )
        start, self._count = self._count, self._count + len(part)
        if self._count > len(self._rows):
            rows, self._rows = self._rows, _empty(2 * self._count, part)
            self._rows[:start] = rows[:start]
        self._rows[start : self._count] = part.detach()
        return len(part)

    def result(self) -> Any:
        rows, self._rows = self._rows, None
        if not isinstance(rows, Tensor):
            return rows
        if self._count < 0.9 * len(rows):
            return rows[: self._count].clone()
        rows[self._count :] = 0  # `torch.save` writes a view's whole storage.
        return rows[: self._count]


def _empty(count: int, like: Tensor) -> Tensor:
    return torch.empty((count, *like.shape[1:]), dtype=like.dtype, device="cpu")


def _is_texts(value: object) -> bool:
    return isinstance(value, list | tuple) and bool(value) and isinstance(value[0], str)


def _map(function: Callable[..., Any], trees: list[Any], path: str = "the step's output") -> Any:
    """`function(path, *leaves)` of each leaf of trees that have the same structure."""
    first = trees[0]
    if not isinstance(first, Mapping | list | tuple) or _is_texts(first):
        return function(path, *trees)
    keys = [
        tree.keys() if isinstance(tree, Mapping) else range(len(tree))
        for tree in trees
        if isinstance(tree, Mapping | list | tuple)
    ]
    if len(keys) < len(trees) or any(each != keys[0] for each in keys):
        raise ValueError(
            f"{path} has other parts than for the first batch, {describe(list(keys[0]))}. Return "
            "the same for each, and stack a list of samples into one tensor."
        )
    parts = [_map(function, [tree[key] for tree in trees], f"{path}[{key!r}]") for key in keys[0]]
    if isinstance(first, Mapping):
        return dict(zip(keys[0], parts, strict=True))
    return getattr(first, "_make", list if isinstance(first, list) else tuple)(parts)
