"""Sparse Jacobians and Hessians from autograd's products, by colouring.

Rows that share no column get the same colour, and one vector-Jacobian product gives them all. A
dense column would give each row a colour of its own, so it gets a Jacobian-vector product instead.
All members of a batch share one pattern.
"""

import contextlib
import math
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np
import scipy.sparse
import torch
from torch import Tensor

from stoker.solvers.arrays import Array, Indices, Mask

_SMALL = 10_000
"""Up to this many entries, looking for zeros costs more than it saves."""
_PRODUCTS_AT_ONCE, _SPLIT = 128, 4


class TooDense(ValueError):
    """A matrix is past its limit."""


class Jacobian:
    """The Jacobian of `output` in `x`, for each member of a batch, known through its products.

    A product takes vectors as rows, and returns an array indexed by vector, member and entry.
    """

    def __init__(self, output: Tensor, x: Tensor, members: int, is_symmetric: bool = False) -> None:
        self.output, self._x, self._is_symmetric = output, x, is_symmetric
        self.members, self.shape = members, (output.numel() // members, x.numel() // members)

    def vjp(self, vectors: Array) -> Array:
        output, shape = self.output, (len(vectors), self.members, self.shape[1])
        if not output.requires_grad:
            return np.zeros(shape)

        def product(upstream: Tensor, is_batched: bool) -> Array:
            (result,) = torch.autograd.grad(
                output, self._x, upstream, True, allow_unused=True, is_grads_batched=is_batched
            )
            rows = (len(upstream) if is_batched else 1, *shape[1:])
            return np.zeros(rows) if result is None else result.numpy(force=True).reshape(rows)

        tiled = vectors.repeat(self.members, 0).reshape(len(vectors), *output.shape)
        upstream = torch.from_numpy(tiled).to(output.device)
        if len(vectors) > 2:
            with contextlib.suppress(RuntimeError):  # A backward pass in NumPy takes no batch.
                return product(upstream, True)
        return np.concatenate([product(each, False) for each in upstream.unbind()])

    def jvp(self, vectors: Array) -> Array:
        return (self if self._is_symmetric else self._transposed).vjp(vectors)

    @cached_property
    def _transposed(self) -> "Jacobian":
        """A vjp is linear in its vector, so the vjp of a vjp is a jvp."""
        vector = torch.ones_like(self.output, requires_grad=True)
        (product,) = torch.autograd.grad(self.output, self._x, vector, create_graph=True)
        return Jacobian(product, vector, self.members)

    def has_jvp(self) -> bool:
        """A backward pass that leaves torch gives an error for it, or a wrong answer."""
        left, right = (_weights(size) for size in self.shape)
        with contextlib.suppress(RuntimeError):
            terms = np.append(self.vjp(left[None]) * right, -self.jvp(right[None]) * left)
            return bool(abs(terms.sum()) <= 1e-11 * np.abs(terms).sum())
        return False


def _by_group(
    product: Callable[[Array], Array], groups: Indices, weights: Array, *extra: Array
) -> Array:
    """The products with each group's part of `weights`, and then those with the `extra` vectors."""
    count, results = groups.max(initial=0) + 1, []
    at_once = min(max(100_000 // len(groups), 8), _PRODUCTS_AT_ONCE)  # To stay in the CPU's cache
    for first in range(0, count, at_once):
        last = min(first + at_once, count)
        vectors = (groups == np.arange(first, last)[:, None]) * weights
        results.append(product(np.vstack([vectors, *extra]) if last == count else vectors))
    return np.concatenate(results)


def _weights(size: int) -> Array:
    """No two are alike, so that no two entries cancel."""
    return np.random.default_rng(size).uniform(1, 2, size)


def _one_each(chosen: Indices, size: int) -> Indices:
    """Groups with one of the chosen entries in each."""
    groups = np.full(size, -1, np.int64)
    groups[chosen] = np.arange(len(chosen))
    return groups


def _dense_columns(columns: Indices, width: int) -> Mask:
    """Those that save more colours than the one product that each of them costs."""
    counts = np.bincount(columns, minlength=width)
    ranked = np.append(np.sort(counts)[::-1], 0)
    return counts > int(ranked[np.argmin(2 * np.arange(width + 1) + ranked)])


def _colour(rows: Indices, columns: Indices, shape: tuple[int, int]) -> Indices:
    """Give each row the lowest colour that none of its columns has yet. `rows` is sorted."""
    if np.bincount(columns).max(initial=0) == shape[0]:
        return np.arange(shape[0], dtype=np.int64)
    taken, colours, listed = [0] * shape[1], [], columns.tolist()  # A set of colours is an int.
    for start, end in pairwise(np.searchsorted(rows, np.arange(shape[0] + 1)).tolist()):
        used = 0
        for column in listed[start:end]:
            used |= taken[column]
        lowest = ~used & (used + 1)
        for column in listed[start:end]:
            taken[column] |= lowest
        colours.append(lowest.bit_length() - 1)
    return np.array(colours, np.int64)


class Pattern:
    """Where a matrix may be nonzero. `keys` are the sorted positions in the flattened matrix."""

    def __init__(self, keys: Indices, shape: tuple[int, int], has_jvp: bool) -> None:
        self.keys, self.shape, (height, width) = keys, shape, shape
        self.rows, self.columns = np.divmod(keys, width)
        self.weights = _weights(height)
        is_dense = _dense_columns(self.columns, width) if has_jvp else np.zeros(width, bool)
        self._by_jvp, self._groups = is_dense[self.columns], _one_each(is_dense.nonzero()[0], width)
        self._colours = _colour(self.rows[~self._by_jvp], self.columns[~self._by_jvp], shape)
        self.size = (self._colours.max(initial=0) + 1) * width + is_dense.sum() * height
        """The entries of all the products that it takes."""

    @cached_property
    def _weighted_sum(self) -> Any:
        entries = self.weights[self.rows], (self.columns, np.arange(len(self.keys)))
        return scipy.sparse.csr_array(entries, shape=(self.shape[1], len(self.keys)))

    def read(self, jacobian: Jacobian) -> tuple[Array, float]:
        """Each member's entries, and the share of one more product that they do not explain."""
        height, width = self.shape
        is_full = len(self.keys) == height * width
        if is_full and height <= min(width, _PRODUCTS_AT_ONCE):
            return jacobian.vjp(np.eye(height)).swapaxes(0, 1).reshape(jacobian.members, -1), 0.0
        products = _by_group(jacobian.vjp, self._colours, np.ones(1), self.weights)
        values, check = products[self._colours[self.rows], :, self.columns], products[-1].T
        if self._by_jvp.any():
            dense, chosen = _by_group(jacobian.jvp, self._groups, np.ones(1)), self._by_jvp
            values[chosen] = dense[self._groups[self.columns[chosen]], :, self.rows[chosen]]
        if is_full or not np.isfinite(check).all():
            return values.T, 0.0
        sizes = self._weighted_sum @ np.abs(values) + np.abs(check)
        misses = np.abs(self._weighted_sum @ values - check)
        misses[misses <= 1e-12 * sizes] = 0  # Each column's own rounding
        return values.T, float((misses.max(0) / (sizes.max(0) + 1e-300)).max())


class SparseDerivative:
    """Evaluates one matrix at any point. Its pattern grows when a point shows new entries."""

    _is_constant, _noise = True, 0.0
    _first: tuple[Array, Array] | None = None

    def __init__(self, first: Jacobian, probes: Iterable[Jacobian], limit: int, what: str) -> None:
        """The `probes`, at other points, are drawn only if the matrix is not small."""
        self._shape, size = first.shape, first.shape[0] * first.shape[1]
        self._limit = max(limit, 100 * sum(first.shape))
        self._refusal = what.format(
            f"is dense. It would need {size:,} entries ({size / 125_000:,.0f} MB), and may have "
            f"{self._limit:,}"
        )
        probes = [] if first.members * size <= _SMALL else list(probes) or [first]
        self._has_jvp = any(each.has_jvp() for each in probes)
        self._set_pattern(self._find(probes) if probes else np.arange(size, dtype=np.int64))

    def _set_pattern(self, keys: Indices) -> None:
        self._check_size((pattern := Pattern(keys, self._shape, self._has_jvp)).size)
        self.pattern = pattern

    def _check_size(self, size: float) -> None:
        if min(size, self._shape[0] * self._shape[1]) > self._limit:
            raise TooDense(self._refusal)

    def read(self, jacobian: Jacobian) -> tuple[Pattern, Array]:
        if not jacobian.shape[0]:
            return self.pattern, np.zeros((jacobian.members, 0))
        # The matrix of a linear or quadratic function never changes, which one product shows.
        if is_constant := self._is_constant and jacobian.shape[0] > 1:
            product = jacobian.vjp(self.pattern.weights[None])
            if self._first is not None and np.array_equal(product, self._first[0]):
                return self.pattern, self._first[1]
        values, miss = self.pattern.read(jacobian)
        if miss > self._noise:
            keys = np.union1d(self.pattern.keys, self._find([jacobian]))
            if len(keys) > len(self.pattern.keys):
                self._set_pattern(keys)
                values, miss = self.pattern.read(jacobian)
            self._noise = 100 * miss  # What is left is rounding, as in float32 or a cancellation.
        self._is_constant = is_constant and self._first is None
        self._first = (product, values) if self._is_constant else None
        return self.pattern, values

    def _find(self, probes: Sequence[Jacobian]) -> Indices:
        """The keys of the entries that are nonzero at any probe, in O(log(rows)) rounds.

        Each column has a list of the blocks of rows that may hold its entries. A round splits the
        blocks, deals them into random groups, and keeps a block if its group's product is nonzero
        in that column. A block that is kept by chance goes in a later round.
        """
        (height, width), rng = probes[0].shape, np.random.default_rng(0)
        vjps, jvps = [each.vjp for each in probes], [each.jvp for each in probes]
        # A sample of rows shows a dense matrix at once. The longest may be the only dense ones.
        sample = _one_each(rng.choice(height, min(height, 16), replace=False), height)
        lengths = np.sort(_nonzero(vjps[:1], sample).sum(1))
        estimate = height * lengths[: max(len(lengths) - 2, 1)].mean()
        self._check_size(estimate)
        if estimate > height * width / 2 and height * width <= self._limit:
            return np.arange(height * width, dtype=np.int64)

        blocks, columns = np.zeros(width, np.int64), np.arange(width, dtype=np.int64)
        found, size = [], _SPLIT ** math.ceil(math.log(height + 1, _SPLIT))
        while size > 1 and len(columns):
            size //= _SPLIT
            total, count = -(-height // size), _SPLIT * np.bincount(columns).max()
            self._check_size(min(count, total) * width / (2 * _SPLIT))
            blocks = (_SPLIT * blocks[:, None] + np.arange(_SPLIT)).ravel()
            blocks, columns = blocks[blocks < total], columns.repeat(_SPLIT)[blocks < total]
            groups = rng.permutation(total) % count
            is_kept = _nonzero(vjps, groups.repeat(size)[:height])[groups[blocks], columns]
            is_dense = _dense_columns(columns[is_kept], width) & self._has_jvp
            if len(dense := is_dense.nonzero()[0]):
                index, rows = _nonzero(jvps, _one_each(dense, width)).nonzero()
                found.append(rows * width + dense[index])
            is_kept &= ~is_dense[columns]
            blocks, columns = blocks[is_kept], columns[is_kept]
        keys = np.sort(blocks * width + columns)
        rows, columns = np.divmod(keys, width)
        colours = _colour(rows, columns, (height, width))
        found.append(keys[_nonzero(vjps, colours)[colours[rows], columns]])
        return np.sort(np.concatenate(found))


def _nonzero(products: Sequence[Callable[[Array], Array]], groups: Indices) -> Mask:
    """Where each group's product is nonzero, at any probe and for any member. NaN is not."""

    def hits(vectors: Array) -> Any:
        return np.any([(np.abs(each(vectors)) > 0).any(1) for each in products], 0)

    return _by_group(hits, groups, _weights(len(groups))).astype(bool, copy=False)
