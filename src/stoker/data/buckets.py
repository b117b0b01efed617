"""Batches samples of similar length together, so that little of a batch is padding."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from heapq import heapify, heappop, heappush
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch.utils.data import Sampler

from stoker.arguments import whole_number
from stoker.data.seeding import Passes
from stoker.data.shards import RankAndSize
from stoker.lengths import read_lengths

_SIMILAR = 1.04
"""Lengths within about this factor are shuffled together, so that batches differ between epochs."""


class BucketBatchSampler(Sampler[list[int]]):
    """A `batch_sampler` that yields every sample once per pass, in batches of similar length.

    Every pass has the same number of batches. In a plain loop, passes count as epochs 0, 1, 2, so
    it gets the same batches as an engine, which calls `set_epoch`. `Checkpoint` saves the sampler
    unasked and resumes exactly, also inside a pass, and so does torchdata's `StatefulDataLoader`.

    Every rank gets the same number of batches, and at each step the ranks get neighbours in length.
    The largest batches are halved to even out the count, so no sample is repeated or dropped. Each
    rank needs the same lengths and seed.

    >>> list(BucketBatchSampler([9, 2, 8, 3, 2], max_tokens=18, shuffle=False))
    [[1, 4, 3], [2, 0]]

    Args:
        lengths: One for each sample of the dataset.
        batch_size: The most samples in a batch. Give this, `max_tokens` or both.
        max_tokens: The most that a batch holds once it is padded: its number of samples times its
            greatest length.
        shuffle: Mixes samples whose lengths are within about 4%, and shuffles the batches.
            Otherwise they come from the shortest up.
        seed: With the epoch, it decides the shuffle. No global RNG is used.
        rank: By default, that of the process group.
        world_size: By default, that of the process group. With 1, a rank gets all the data.

    Raises:
        ValueError: If a sample is longer than `max_tokens`, or if the ranks cannot get the same
            number of batches, as with five samples in batches of one on two ranks.
    """

    def __init__(
        self,
        lengths: Iterable[int],
        batch_size: int | None = None,
        *,
        max_tokens: int | None = None,
        shuffle: bool = True,
        seed: int = 0,
        rank: int | None = None,
        world_size: int | None = None,
    ) -> None:
        if isinstance(batch_size, bool):
            raise TypeError(f"batch_size= is {batch_size}. Did you mean shuffle={batch_size}?")
        if batch_size is None and max_tokens is None:
            raise TypeError(
                "BucketBatchSampler needs a limit for its batches: batch_size=, max_tokens= or "
                "both."
            )
        self.batch_size = None if batch_size is None else whole_number("batch_size", batch_size, 1)
        self.max_tokens = None if max_tokens is None else whole_number("max_tokens", max_tokens, 1)
        self.shuffle = shuffle
        self.seed = whole_number("seed", seed, 0)
        self._rank_and_size = RankAndSize(rank, world_size)
        self._passes = Passes()

        sizes = np.array(read_lengths(lengths), np.int64)
        if not len(sizes):
            raise ValueError("lengths is empty. Give one length for each sample of the dataset.")
        if self.max_tokens is not None and sizes.max() > self.max_tokens:
            raise ValueError(
                f"lengths[{sizes.argmax()}] is {sizes.max()}, which no batch of max_tokens="
                f"{self.max_tokens} can hold. Raise max_tokens, or cut or drop such samples."
            )
        self._ceilings = _ceilings(sizes) if shuffle else sizes
        self._bounds = _cut(np.sort(self._ceilings), self.batch_size, self.max_tokens)
        len(self)  # Refuses now what cannot be shared out.

    def __len__(self) -> int:
        """The number of batches that this rank gets in a pass."""
        _, world_size = self._rank_and_size()
        rounds = -(-(len(self._bounds) - 1) // world_size)
        if rounds * world_size > (count := len(self._ceilings)):
            raise ValueError(
                f"{count} samples in {len(self._bounds) - 1} batches cannot give {world_size} "
                "ranks the same number of batches without a repeat. Allow larger batches, or "
                f"make the number of samples a multiple of {world_size}."
            )
        return rounds

    def __iter__(self) -> Iterator[list[int]]:
        return _Pass(self._passes, self._batches)

    def set_epoch(self, epoch: int) -> None:
        """Make the next pass that of this epoch. Each further pass has an order of its own."""
        self._passes.set_epoch(epoch)

    def state_dict(self) -> dict[str, Any]:
        """Which pass comes next."""
        return self._passes.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on with the pass that `state_dict` named."""
        self._passes.load_state_dict(state)

    def _batches(self, epoch: int, repeat: int) -> list[NDArray[np.intp]]:
        """This rank's, for one pass. At each step the ranks get neighbours in length."""
        rank, world_size = self._rank_and_size()
        spans = np.array(_split(self._bounds, len(self) * world_size)).reshape(-1, world_size, 2)
        order = np.arange(len(self._ceilings))
        if self.shuffle:
            generator = np.random.default_rng([epoch, repeat, self.seed])
            generator.shuffle(order)
            generator.shuffle(spans)
            rank = (rank + epoch) % world_size  # So that no rank always has the longest.
        order = order[self._ceilings[order].argsort(kind="stable")]
        return [order[start:end] for start, end in spans[:, rank].tolist()]


class _Pass(Iterator[list[int]]):
    """It begins at its first batch, since a DataLoader makes iterators that it never uses.

    Its state is what torchdata's `StatefulDataLoader` resumes from.
    """

    def __init__(self, passes: Passes, draw: Callable[..., list[NDArray[np.intp]]]) -> None:
        self._passes, self._draw = passes, draw
        self._name: list[int] = []
        self._batches: list[NDArray[np.intp]] = []
        self._given = 0

    def __next__(self) -> list[int]:
        if not self._batches:
            self._name = self._name or list(self._passes.begin())
            self._batches = self._draw(*self._name)
        if self._given >= len(self._batches):
            raise StopIteration
        self._given += 1
        batch: list[int] = self._batches[self._given - 1].tolist()
        return batch

    def state_dict(self) -> dict[str, Any]:
        return {"name": list(self._name), "given": self._given}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._name, self._given, self._batches = list(state["name"]), state["given"], []


def _ceilings(lengths: NDArray[np.int64]) -> NDArray[np.int64]:
    """For each length, the greatest of those that count as similar to it."""
    classes = (np.log1p(lengths) / np.log(_SIMILAR)).astype(np.int64)
    greatest = np.zeros(classes.max() + 1, np.int64)
    np.maximum.at(greatest, classes, lengths)
    return np.asarray(greatest[classes])


def _cut(ascending: NDArray[np.int64], batch_size: int | None, max_tokens: int | None) -> list[int]:
    """The bounds of the batches. They hold for any order among equal values, so for every pass."""
    room = np.full(len(ascending), min(batch_size or len(ascending), len(ascending)))
    if max_tokens is not None:
        room = np.minimum(room, max_tokens // np.maximum(ascending, 1))
    # A batch that ends with sample i begins no earlier than here. This only rises with i.
    earliest = np.arange(1, len(room) + 1) - room
    bounds = [0]
    while bounds[-1] < len(room):
        bounds.append(int(earliest.searchsorted(bounds[-1], side="right")))
    return bounds


def _split(bounds: list[int], count: int) -> list[tuple[int, int]]:
    """So many batches as (start, end), by halving the largest."""
    heap = [(start - end, start, end) for start, end in pairwise(bounds)]
    heapify(heap)
    while len(heap) < count:
        _, start, end = heappop(heap)
        middle = (start + end) // 2
        heappush(heap, (start - middle, start, middle))
        heappush(heap, (middle - end, middle, end))
    return sorted((start, end) for _, start, end in heap)
