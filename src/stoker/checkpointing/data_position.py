"""Records, during a pass over the data, what a resume needs to get back into it."""

import itertools
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from stoker import data as stoker_data
from stoker.checkpointing.checksum import sampled_checksum
from stoker.checkpointing.data_state import DataState
from stoker.checkpointing.discovery import is_stateful
from stoker.checkpointing.inventory.run_inventory import RunInventory
from stoker.checkpointing.inventory.walker import Walker
from stoker.checkpointing.serialization import copied, encode_named
from stoker.data.parts import is_read_once, length_of, workers_of
from stoker.data.seeding import SeededIterableDataset
from stoker.data.workers import start_pass
from stoker.engine import Engine
from stoker.torch_internals import dataset_fetcher, has_live_workers

_WIDEST_GAP = 512
EXTRA_CHECKS = 8
"""With workers, the batches checked after the trial batch. One alone may escape augmentation."""


class DataPosition:
    """Starts the engine's passes, and keeps a record of the latest.

    The record has snapshots of the data's state before `iter`, before the first batch and before
    the trial batch, and checksums of a few batches (format 1 calls them "witnesses"). A stream
    with a `state_dict` also has a snapshot before the latest of those. The other batches reach the
    loop without a line of Python.
    """

    def __init__(
        self, engine: Engine, inventory: RunInventory, until_save: Callable[[Engine], float]
    ) -> None:
        self._engine: Engine = weakref.proxy(engine)
        self._fetcher, self._inventory = engine.loop.fetcher, inventory
        self._until_save, self._data_state = until_save, DataState(self._engine, inventory)
        self.data: Any = None
        self.record: dict[str, Any] | None = None
        self._dataset_fetcher: Callable[[], Any] | None = None

    @property
    def data_state(self) -> DataState:
        if self._data_state.data is not self._engine.state.dataloader:
            self._data_state = DataState(self._engine, self._inventory)
        return self._data_state

    def start(self, data: Any) -> Iterator[Any]:
        if self.record is not None and data is self.data and is_read_once(data):
            self.record["offset"] += self._fetcher.taken  # It goes on where it was.
            return self.follow(data, self.record, data)
        if is_sequence(data):
            return self.follow(data, None, iter(data))
        record = {
            "epoch": int(self._engine.state.epoch),
            "is_first": self.record is None or data is not self.data,
            "offset": 0,
            "loader": _seeding_state(data),
            "had_workers": has_live_workers(data),
            "before_iter": self.data_state.snapshot(),
            "witnesses": {},
        }
        return self.follow(data, record, start_pass(data))

    def follow(
        self, data: Any, record: dict[str, Any] | None, batches: Iterator[Any]
    ) -> Iterator[Any]:
        """Go on recording a pass that is under way."""
        self.data, self.record = data, record
        fetcher = dataset_fetcher(batches)
        self._dataset_fetcher = fetcher and weakref.ref(fetcher)
        if record is None:
            return batches
        # A chain never asks its source again once that has ended.
        return itertools.chain.from_iterable(self._chunks(data, record, itertools.chain(batches)))

    def save(self, is_replaced: bool, walker: Walker) -> dict[str, Any]:
        data, fetcher = self._engine.state.dataloader, self._fetcher
        record = self.record if data is self.data else None
        has_ended = fetcher.has_ended or self._has_run_dry()
        is_inside = fetcher.is_open and not has_ended
        saved = {
            "shape": shape_of(data),
            "is_replaced": is_replaced,
            **fetcher.state_dict(),
            "has_ended": has_ended,
            "pass": record and {**record, "witnesses": dict(record["witnesses"])},
            "loader": _seeding_state(data),
            "has_workers": has_live_workers(data),
            "now": self._snapshot(data, is_inside, walker),
        }
        if data is not None and is_sequence(data):
            saved["witnesses"] = list_checksums(data, fetcher.taken)
        return saved

    def _chunks(
        self, data: Any, record: dict[str, Any], batches: Iterator[Any]
    ) -> Iterator[Iterator[Any]]:
        trial, has_ended = trial_batch(data), False
        dense = trial + (EXTRA_CHECKS if workers_of(data) else 0)

        def checked_batch(_: object) -> Any:
            nonlocal has_ended
            number = record["offset"] + self._fetcher.taken + 1
            if number == 1:
                record["before_first"] = self.data_state.rng_state()
            elif number == trial:
                record["before_mark"] = self._snapshot(data, is_inside=True)
            elif _may_hold_position(data, record):
                record["before_latest"] = self._snapshot(data, is_inside=True) | {"number": number}
            try:
                batch = next(batches)
            except StopIteration:
                has_ended = True
                raise
            checksums = record["witnesses"]
            if checksums and (latest := next(reversed(checksums))) > dense:
                del checksums[latest]
            checksums[number] = sampled_checksum(batch)
            return batch

        while not has_ended:
            number = record["offset"] + self._fetcher.taken
            if number >= dense:
                gap = min(number, _WIDEST_GAP) - 1
                if _may_hold_position(data, record):  # Then a resume reads one batch again.
                    gap = int(min(gap, self._until_save(self._engine)))
                yield itertools.islice(batches, gap)
            # Not called here, where an error would end this generator.
            yield map(checked_batch, [None])

    def _has_run_dry(self) -> bool:
        """After a short last batch, an iterable dataset has already readied its next pass."""
        fetcher = self._dataset_fetcher and self._dataset_fetcher()
        if isinstance(stream := getattr(fetcher, "dataset", None), SeededIterableDataset):
            return stream.has_ended
        return getattr(fetcher, "ended", False)

    def _snapshot(self, data: Any, is_inside: bool, walker: Walker | None = None) -> dict[str, Any]:
        snapshot = self.data_state.snapshot(walker, is_quick=True)
        if is_inside and isinstance(data, DataLoader) and is_stateful(data):
            state = data.state_dict()  # type: ignore[attr-defined]
            snapshot["loader"] = copied(encode_named(f"the {type(data).__name__}", state))
        return snapshot


def is_sequence(data: object) -> bool:
    """Whether a pass over it is a matter of counting alone."""
    return data is None or type(data) in (list, tuple, range)


def list_checksums(data: Any, taken: int) -> list[int]:
    numbers = range(min(taken, len(data)))
    return [sampled_checksum(data[number]) for number in (*numbers[:4], *numbers[-4:])]


def trial_batch(data: object) -> int:
    """The batch on which a resume tests the data's state: the first that is a process's second."""
    return max(workers_of(data), 1) + 1


def shape_of(data: Any) -> dict[str, int | None]:
    """What must be the same for a position in the data to mean the same."""
    if not isinstance(data, DataLoader):
        return {"length": length_of(data)}
    size = data.batch_size or getattr(data.batch_sampler, "batch_size", None)
    return {
        "batch size": None if size is None else int(size),
        "number of samples": length_of(data.dataset),
        "length": length_of(data),
        "num_workers": data.num_workers,
    }


def _may_hold_position(data: Any, record: dict[str, Any]) -> bool:
    """Whether it is a stream whose `state_dict` this process can read."""
    trial = record.get("before_mark", {})
    is_stream = not isinstance(data, DataLoader) or isinstance(data.dataset, IterableDataset)
    return is_stream and ("loader" in trial or (bool(trial.get("states")) and not workers_of(data)))


def _seeding_state(data: object) -> dict[str, Any] | None:
    return data.seeding.state_dict() if isinstance(data, stoker_data.DataLoader) else None
