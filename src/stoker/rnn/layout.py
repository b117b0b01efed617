"""Where each step of each sequence lies in packed data."""

from functools import cached_property, lru_cache
from itertools import accumulate

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Indices = NDArray[np.int64]


class Layout:
    """Packed data holds step 0 of every sequence, then step 1 of those that have one, and so on.

    Sequences are numbered from the longest. Indices are computed on first use, and in NumPy, which
    takes a fraction of torch's time on arrays this small. They are shared: never change one.
    """

    def __init__(self, batch_sizes: tuple[int, ...]) -> None:
        self.sizes = list(batch_sizes)
        self.batch_sizes: Indices = np.array(batch_sizes, np.int64)
        self.steps, self.batch, self.rows = len(batch_sizes), batch_sizes[0], sum(batch_sizes)
        self.has_equal_lengths = batch_sizes[-1] == self.batch

    @staticmethod
    @lru_cache(maxsize=1)  # Packing, the layers and padding ask for the same one in turn.
    def from_batch_sizes(batch_sizes: tuple[int, ...]) -> "Layout":
        return Layout(batch_sizes)

    @classmethod
    def from_lengths(cls, lengths: list[int]) -> "Layout":
        """The lengths may be in any order. A length of zero is left out."""
        if lengths.count(lengths[0]) == len(lengths):
            return cls.from_batch_sizes((len(lengths),) * lengths[0])
        return cls.from_batch_sizes(tuple(_counts_above(np.array(lengths)).tolist()))

    @cached_property
    def lengths(self) -> Indices:
        return _counts_above(self.batch_sizes)

    @cached_property
    def starts(self) -> Indices:
        """The first row of each step."""
        return np.array([0, *accumulate(self.sizes[:-1])], np.int64)

    @cached_property
    def sequence(self) -> Indices:
        """The sequence that each row belongs to."""
        return np.arange(self.rows) - self.per_row(self.starts)

    @cached_property
    def last(self) -> Indices:
        """The last row of each sequence."""
        return self.starts[self.lengths - 1] + np.arange(self.batch)

    @cached_property
    def reversed(self) -> Indices:
        """The order of rows that reverses each sequence in time. It is its own inverse."""
        step = self.lengths[self.sequence] - self.per_row(np.arange(1, self.steps + 1))
        rows: Indices = self.starts[step] + self.sequence
        return rows

    @cached_property
    def previous(self) -> Indices:
        """For each row after those of step 0, the same sequence's row one step earlier."""
        return self.starts[:-1].repeat(self.batch_sizes[1:]) + self.sequence[self.batch :]

    def per_row(self, per_step: Indices) -> Indices:
        """Repeats each step's value for all the rows of that step."""
        return per_step.repeat(self.batch_sizes)

    def padded_rows(self, order: Indices, steps: int, batch_first: bool) -> Indices:
        """Each row's index in a flattened padded batch, in which sequence `i` is `order[i]`."""
        per_step, per_sequence = (1, steps) if batch_first else (len(order), 1)
        offsets = self.per_row(np.arange(0, self.steps * per_step, per_step))
        return offsets + (order * per_sequence)[self.sequence]


def _counts_above(values: Indices) -> Indices:
    """How many values exceed 0, 1, 2, ... This turns lengths into batch sizes, and back."""
    return np.bincount(values)[:0:-1].cumsum()[::-1]


def on_device_of(tensor: Tensor, indices: Indices) -> Tensor:
    on_cpu = torch.from_numpy(indices.astype(np.int64, copy=False))  # int32 on Windows
    return on_cpu if tensor.is_cpu else on_cpu.to(tensor.device)


def gather(data: Tensor, rows: Indices) -> Tensor:
    return data.index_select(0, on_device_of(data, rows))
