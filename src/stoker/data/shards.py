"""Splits evaluation data over the ranks, with no sample repeated."""

from collections.abc import Iterator, Sized

from torch.utils.data import DataLoader, Sampler

from stoker import distributed
from stoker.arguments import whole_number
from stoker.data.parts import length_of
from stoker.messages import describe


class RankAndSize:
    """The rank and world size. Looked up at each call: a script may join its group later."""

    def __init__(self, rank: int | None, world_size: int | None) -> None:
        self._rank = None if rank is None else whole_number("rank", rank, 0)
        self._size = None if world_size is None else whole_number("world_size", world_size, 1)

    def __call__(self) -> tuple[int, int]:
        size = self._size or distributed.world_size()
        if self._rank is None and size > 1 and distributed.world_size() == 1:
            raise ValueError(
                f"world_size is {size}, but there is no process group to ask for the rank. "
                "Give rank= too."
            )
        rank = (distributed.rank() if size > 1 else 0) if self._rank is None else self._rank
        if rank >= size:
            raise ValueError(
                f"rank is {rank}, but world_size is {size}, and ranks count from 0. Give "
                "both rank= and world_size=, or neither."
            )
        return rank, size


class ShardSampler(Sampler[int]):
    """Gives each rank every n-th sample, in order. Some ranks may get one fewer, or none.

    Use it for evaluation, where torch's `DistributedSampler` would repeat samples to even out the
    ranks. In training, all ranks need the same number of batches, so use `DistributedSampler` or
    `BucketBatchSampler` there.

    >>> [list(ShardSampler(range(5), rank=rank, world_size=2)) for rank in (0, 1)]
    [[0, 2, 4], [1, 3]]

    Args:
        dataset: Any with a length.
        rank: By default, that of the process group, which the script may join later.
        world_size: By default, that of the process group.
    """

    def __init__(
        self, dataset: Sized, *, rank: int | None = None, world_size: int | None = None
    ) -> None:
        if isinstance(dataset, DataLoader) or length_of(dataset) is None:
            raise TypeError(
                f"ShardSampler takes a dataset that has a length, not {describe(dataset)}: "
                "DataLoader(dataset, sampler=ShardSampler(dataset))."
            )
        self.dataset = dataset
        self._rank_and_size = RankAndSize(rank, world_size)

    def __iter__(self) -> Iterator[int]:
        return iter(self._indices())

    def __len__(self) -> int:
        return len(self._indices())

    def _indices(self) -> range:
        rank, world_size = self._rank_and_size()
        return range(rank, len(self.dataset), world_size)
