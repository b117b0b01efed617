"""A `DataLoader` whose batches depend on its seed, the epoch and their number, and nothing else."""

import copy
import functools
import operator
from typing import Any, TypeVar

import torch
from torch.utils import data as torch_data

from stoker.data import seeding
from stoker.data.parts import epoch_attributes, parts_of
from stoker.distributed import rank
from stoker.messages import describe

Sample = TypeVar("Sample", covariant=True)

_CHOSEN_SEEDS = range(2**32)
"""Seeds that people write. Unseeded, torch starts from a larger one."""


class DataLoader(torch_data.DataLoader[Sample]):
    """torch's `DataLoader`, with the order and each batch seeded from `seed` and the epoch.

    It seeds torch, NumPy and `random` for the sampler and for each batch, and then restores the
    global RNG state. So a map-style dataset with random augmentation gives the same batches for any
    `num_workers`, persistent or not, and a resume skips batches without loading them.

    - Each pass is the next epoch, until `set_epoch` is called, as it is by an engine. After that,
      further passes in one epoch differ from each other, and from those of other epochs.
    - Ranks share the order, but not the augmentation.
    - An iterable dataset shards itself, so its batches depend on `num_workers`. Its workers start
      anew for each pass.

    >>> loader = DataLoader(range(6), batch_size=3, shuffle=True, seed=1)
    >>> first, second = torch.cat(list(loader)), torch.cat(list(loader))
    >>> loader.set_epoch(1)
    >>> torch.equal(first, second), torch.equal(second, torch.cat(list(loader)))
    (False, True)

    Args:
        *args: Those of torch's `DataLoader`.
        seed: By default that of `generator=`, or the one given to `torch.manual_seed`. Two loaders
            of one length and one seed shuffle alike, so give them different seeds if their
            samples must not pair up.
        **kwargs: Those of torch's `DataLoader`.
    """

    def __init__(self, *args: Any, seed: int | None = None, **kwargs: Any) -> None:
        if seed is not None and not hasattr(seed, "__index__"):
            raise TypeError(f"seed= is {describe(seed)}, not a whole number or None.")
        super().__init__(*args, **kwargs)
        chosen = torch.initial_seed() if torch.initial_seed() in _CHOSEN_SEEDS else None
        default = chosen if self.generator is None else self.generator.initial_seed()
        self.seeding = seeding.Seeding(None if seed is None else operator.index(seed), default)
        self._kept: torch_data.DataLoader[Any] | None = None  # It holds the persistent workers.

    @property
    def seed(self) -> int:
        """The seed in use, whether it was given or is the default."""
        return self.seeding.seed

    def set_epoch(self, epoch: int) -> None:
        """Say which epoch the next pass belongs to, counting from 0.

        The call also reaches the sampler and the dataset, even in persistent workers.
        """
        self.seeding.set_epoch(epoch)
        for part in parts_of(self)[1:]:
            if callable(getattr(part, "set_epoch", None)):
                part.set_epoch(epoch)

    def __copy__(self) -> "DataLoader[Sample]":
        """The copy counts its own passes, and starts its own workers."""
        other = object.__new__(type(self))
        vars(other).update(vars(self), seeding=copy.deepcopy(self.seeding), _kept=None)
        return other

    def __iter__(self) -> Any:
        if isinstance(self.dataset, torch_data.IterDataPipe):
            return super().__iter__()  # torch shards and seeds these by rules of their own.
        name = (self.seed % 2**64, *self.seeding.passes.begin())
        (first, again), self.seeding.skip = self.seeding.skip, (0, None)
        # Ranks share the order, as a sampler that shards it needs, but not the augmentation.
        seeds = seeding.Seeds.of(*name, 1 + rank())
        if isinstance(self.dataset, torch_data.IterableDataset):
            size, collate = self.batch_size, self.collate_fn
            stream = seeding.SeededIterableDataset(
                self.dataset, collate, size, self.drop_last, seeds, first
            )
            return iter(self._plain(stream, None, seeds, persistent=False))

        is_batched = self.batch_sampler is not None
        sampler = self.batch_sampler if is_batched else self.sampler
        keys = seeding.BatchKeySampler(
            sampler, seeding.Seeds.of(*name, 0), seeds, self._worker_epoch(), first, again
        )
        if self._kept is not None:
            vars(self._kept.sampler).update(vars(keys))
            return iter(self._kept)
        batches = seeding.SeededMapDataset(self.dataset, self.collate_fn, is_batched)
        loader = self._plain(batches, keys, seeds, self.persistent_workers)
        self._kept = loader if self.persistent_workers else None
        return iter(loader)

    def _plain(
        self,
        batches: seeding.SeededMapDataset | seeding.SeededIterableDataset,
        keys: seeding.BatchKeySampler | None,
        seeds: seeding.Seeds,
        persistent: bool,
    ) -> torch_data.DataLoader[Any]:
        return torch_data.DataLoader(
            batches,
            batch_size=None,
            sampler=keys,
            collate_fn=seeding.no_collate,
            generator=torch.Generator().manual_seed(seeds.for_torch),
            num_workers=self.num_workers,
            persistent_workers=persistent,
            prefetch_factor=self.prefetch_factor if self.num_workers else None,
            worker_init_fn=functools.partial(seeding.init_worker, self.worker_init_fn),
            multiprocessing_context=self.multiprocessing_context,
            pin_memory=self.pin_memory,
            timeout=self.timeout,
            in_order=self.in_order,
        )

    def _worker_epoch(self) -> int | None:
        if not self.persistent_workers or not callable(getattr(self.dataset, "set_epoch", None)):
            return None
        return next(iter(epoch_attributes(self.dataset).values()), self.seeding.epoch)
