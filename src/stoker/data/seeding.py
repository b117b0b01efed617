"""The state, datasets and sampler through which `DataLoader` seeds each batch."""

import itertools
import random
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils import data as torch_data

from stoker.arguments import whole_number
from stoker.rng import host_rng_state, set_host_rng_state

_DRAW_ONCE = (
    torch_data.SequentialSampler,
    torch_data.RandomSampler,
    torch_data.SubsetRandomSampler,
    torch_data.WeightedRandomSampler,
    torch_data.DistributedSampler,
)
_END: Any = object()


class Passes:
    """Names each pass `(epoch, repeat)`.

    Left alone, passes count as epochs 0, 1, 2, so a plain `for` loop gets what an engine would.
    After `set_epoch` they count as repeats of that epoch, so one that is longer than the data
    never meets the order of the epoch that follows.
    """

    def __init__(self) -> None:
        self.upcoming = (0, 0)
        self._was_set = False

    def set_epoch(self, epoch: int) -> None:
        self.upcoming, self._was_set = (whole_number("epoch", epoch, 0), 0), True

    def begin(self) -> tuple[int, int]:
        epoch, repeat = self.upcoming
        self.upcoming = (epoch, repeat + 1) if self._was_set else (epoch + 1, 0)
        return epoch, repeat

    def state_dict(self) -> dict[str, Any]:
        return {"upcoming": list(self.upcoming), "was_set": self._was_set}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        epoch, repeat = state["upcoming"]
        self.upcoming, self._was_set = (epoch, repeat), state["was_set"]


class Seeding:
    """`loader.seeding`: all that decides a loader's next pass."""

    def __init__(self, given_seed: int | None, default: int | None) -> None:
        self.given_seed = given_seed
        self._seed = default if given_seed is None else given_seed
        self.passes = Passes()
        self.epoch: int | None = None  # The last that `set_epoch` was told.
        self.skip: tuple[int, int | None] = (0, None)
        """`first` and `again` for the next pass, as `BatchKeySampler` takes them."""

    @property
    def seed(self) -> int:
        if self._seed is None:  # The script may seed torch after it has built its loaders.
            self._seed = torch.initial_seed()
        return self._seed

    def set_epoch(self, epoch: int) -> None:
        self.passes.set_epoch(epoch)
        self.epoch = self.passes.upcoming[0]

    def state_dict(self) -> dict[str, Any]:
        return {"seed": self.seed, "epoch": self.epoch, **self.passes.state_dict()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._seed, self.epoch = state["seed"], state["epoch"]
        self.passes.load_state_dict(state)


class Seeds(NamedTuple):
    """A seed for each library. With the same seed, torch and NumPy would draw the same bits."""

    for_torch: int
    for_numpy: int
    for_random: int

    @classmethod
    def of(cls, *key: int) -> "Seeds":
        words = np.random.SeedSequence(key[0], spawn_key=key[1:]).generate_state(3)
        return cls(*words.tolist())


@contextmanager
def seeded(seeds: Seeds, index: int) -> Iterator[None]:
    """Seed torch, NumPy and `random` for a batch. The training process's RNG state is restored."""
    rng_state = host_rng_state() if torch_data.get_worker_info() is None else None
    try:
        # torch.manual_seed would take a hundred times as long, and reseed the accelerators.
        torch.default_generator.manual_seed((seeds.for_torch + index) % 2**32)
        np.random.seed((seeds.for_numpy + index) % 2**32)
        random.seed(seeds.for_random + index)
        yield
    finally:
        if rng_state is not None:
            set_host_rng_state(rng_state)


class BatchKey(NamedTuple):
    """All that a worker needs to make one batch."""

    indices: Any
    seeds: Seeds
    number: int
    epoch: int | None
    """For a dataset in a persistent worker, which no `set_epoch` in the parent reaches."""


@dataclass
class BatchKeySampler:
    """One pass of a sampler. Batches before `first` are left out, apart from number `again`."""

    sampler: Any
    order: Seeds
    seeds: Seeds
    epoch: int | None
    first: int
    again: int | None

    def __len__(self) -> int:
        return len(self.sampler)

    def __iter__(self) -> Iterator[BatchKey]:
        sampler = self.sampler
        inner = sampler.sampler if type(sampler) is torch_data.BatchSampler else sampler
        with seeded(self.order, 0):
            batches = iter(sampler)
            indices = next(batches, _END)
        number = 0
        while indices is not _END:
            if number >= self.first or number == self.again:
                yield BatchKey(indices, self.seeds, number, self.epoch)
            number += 1
            with nullcontext() if type(inner) in _DRAW_ONCE else seeded(self.order, number):
                indices = next(batches, _END)


class SeededMapDataset(torch_data.Dataset[Any]):
    """A map-style dataset's batches, by key."""

    def __init__(self, dataset: Any, collate: Callable[[Any], Any], is_batched: bool) -> None:
        self.dataset, self._collate, self._is_batched = dataset, collate, is_batched
        self._epoch: int | None = None

    def __getitem__(self, key: BatchKey) -> Any:
        dataset = self.dataset
        if key.epoch is not None and key.epoch != self._epoch:
            self._epoch = key.epoch
            dataset.set_epoch(key.epoch)
        with seeded(key.seeds, key.number):
            if not self._is_batched:
                return self._collate(dataset[key.indices])
            if fetch_all := getattr(dataset, "__getitems__", None):
                return self._collate(fetch_all(key.indices))
            return self._collate([dataset[index] for index in key.indices])


@dataclass(eq=False)
class SeededIterableDataset(torch_data.IterableDataset[Any]):
    """An iterable dataset's batches, numbered from `first`."""

    dataset: Any
    collate: Callable[[Any], Any]
    batch_size: int | None
    drop_last: bool
    seeds: Seeds
    first: int
    has_ended: bool = False

    def __iter__(self) -> Iterator[Any]:
        worker = torch_data.get_worker_info()
        start, step = (self.first, 1) if worker is None else (worker.id, worker.num_workers)
        size, samples = self.batch_size or 1, None
        for number in itertools.count(start, step):
            with seeded(self.seeds, number):
                samples = iter(self.dataset) if samples is None else samples
                group = list(itertools.islice(samples, size))
                self.has_ended = len(group) < size
                if not group or (self.drop_last and self.has_ended):
                    return
                batch = self.collate(group[0] if self.batch_size is None else group)
            yield batch
            if self.has_ended:
                return


def init_worker(init: Callable[[int], object] | None, worker: int) -> None:
    """Show the user's dataset, not ours, in `get_worker_info()`, and call their function."""
    info: Any = torch_data.get_worker_info()
    object.__setattr__(info, "dataset", info.dataset.dataset)
    if init is not None:
        init(worker)


def no_collate(batch: Any) -> Any:
    return batch
