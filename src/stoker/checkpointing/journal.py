"""Notes, as a pass over the data goes, what it would take to get back into it."""

import itertools
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from torch.utils.data import DataLoader

from stoker import data as stoker_data
from stoker.checkpointing.fingerprint import fingerprint
from stoker.checkpointing.plain import copied, encode_named
from stoker.checkpointing.roster import is_stateful
from stoker.checkpointing.sources import Sources
from stoker.data.parts import is_read_once, length_of
from stoker.data.seeded import Stream
from stoker.data.workers import start_pass
from stoker.engine.engine import Engine
from stoker.rng import Generator

_WIDEST_GAP = 512
WITNESSES_OF_WORKERS = 8
"""Batches noted in a row after the marked one. Augmentation may leave a single one as it is."""


class Journal:
    """Starts the engine's passes, and keeps a record of the latest.

    The record has snapshots of the sources before `iter`, before the first batch and before a
    marked one, and fingerprints of a few batches, which are called witnesses. The batches in
    between reach the loop without a line of Python.
    """

    def __init__(self, engine: Engine, generators: Mapping[str, Generator]) -> None:
        self._feed, self._state, self._generators = engine._feed, engine.state, generators
        self.data: Any = None
        self.record: dict[str, Any] | None = None
        self.steered: set[str] = set()
        self._at_rest: tuple[int, dict[str, Any]] | None = None
        self._fetcher: Callable[[], Any] | None = None

    def sources(self, data: Any) -> Sources:
        return Sources(data, self._generators, self.steered)

    def note_rest(self) -> None:
        """What changes in the data from now until the next epoch's pass is a handler's work."""
        data = self._state.dataloader
        self._at_rest = (
            None if is_sequence(data) else (self._state.iteration, self.sources(data).scalars())
        )

    def start(self, data: Any) -> Iterator[Any]:
        if self.record is not None and data is self.data and is_read_once(data):
            self.record["offset"] += self._feed.taken  # It goes on where it was.
            return self.follow(data, self.record, data)
        if is_sequence(data):
            return self.follow(data, None, iter(data))
        if self._at_rest is not None and self._at_rest[0] == self._state.iteration:
            before, now = self._at_rest[1], self.sources(data).scalars()
            self.steered.update(path for path in now if now[path] != before.get(path))
        record = {
            "epoch": int(self._state.epoch),
            "is_first": self.record is None or data is not self.data,
            "offset": 0,
            "loader": _loader_progress(data),
            "had_workers": has_live_workers(data),
            "before_iter": self.sources(data).snapshot(),
            "witnesses": {},
        }
        return self.follow(data, record, start_pass(data))

    def follow(
        self, data: Any, record: dict[str, Any] | None, batches: Iterator[Any]
    ) -> Iterator[Any]:
        """Take up a pass that is under way."""
        self.data, self.record = data, record
        fetcher = getattr(batches, "_dataset_fetcher", None)
        self._fetcher = fetcher and weakref.ref(fetcher)
        if record is None:
            return batches
        # A chain never asks its source again once that has ended.
        return itertools.chain.from_iterable(
            self._stretches(data, record, itertools.chain(batches))
        )

    def save(self, is_replaced: bool) -> dict[str, Any]:
        data, feed = self._state.dataloader, self._feed
        record = self.record if data is self.data else None
        has_ended = feed.has_ended or self._has_run_dry()
        is_inside = feed.is_open and not has_ended
        saved = {
            "shape": shape_of(data),
            "is_replaced": is_replaced,
            "is_open": feed.is_open,
            "has_ended": has_ended,
            "taken": feed.taken,
            "measured_length": feed.measured_length,
            "pass": record and {**record, "witnesses": dict(record["witnesses"])},
            "loader": _loader_progress(data),
            "has_workers": has_live_workers(data),
            "now": self._snapshot(data, is_inside),
        }
        if data is not None and is_sequence(data):
            saved["witnesses"] = sequence_witnesses(data, feed.taken)
        return saved

    def _stretches(
        self, data: Any, record: dict[str, Any], batches: Iterator[Any]
    ) -> Iterator[Iterator[Any]]:
        mark, has_ended = marked_batch(data), False
        dense = mark + (WITNESSES_OF_WORKERS if workers_of(data) else 0)

        def witness(_: object) -> Any:
            nonlocal has_ended
            number = record["offset"] + self._feed.taken + 1
            if number == 1:
                record["before_first"] = self.sources(data).streams()
            elif number == mark:
                record["before_mark"] = self._snapshot(data, is_inside=True)
            try:
                batch = next(batches)
            except StopIteration:
                has_ended = True
                raise
            witnesses = record["witnesses"]
            if witnesses and (latest := next(reversed(witnesses))) > dense:
                del witnesses[latest]
            witnesses[number] = fingerprint(batch)
            return batch

        while not has_ended:
            number = record["offset"] + self._feed.taken
            if number >= dense:
                yield itertools.islice(batches, min(number, _WIDEST_GAP) - 1)
            yield map(witness, [None])  # Not called here, where an error would end this generator.

    def _has_run_dry(self) -> bool:
        """After a short last batch, an iterable dataset has already readied its next pass."""
        fetcher = self._fetcher and self._fetcher()
        if isinstance(stream := getattr(fetcher, "dataset", None), Stream):
            return stream.has_ended
        return getattr(fetcher, "ended", False)

    def _snapshot(self, data: Any, is_inside: bool) -> dict[str, Any]:
        snapshot = self.sources(data).snapshot()
        if is_inside and isinstance(data, DataLoader) and is_stateful(data):
            state = data.state_dict()  # type: ignore[attr-defined]
            snapshot["loader"] = copied(encode_named(f"the {type(data).__name__}", state))
        return snapshot


def is_sequence(data: object) -> bool:
    """Whether a pass over it is a matter of counting alone."""
    return data is None or type(data) in (list, tuple, range)


def sequence_witnesses(data: Any, taken: int) -> list[int]:
    numbers = range(min(taken, len(data)))
    return [fingerprint(data[number]) for number in (*numbers[:4], *numbers[-4:])]


def workers_of(data: object) -> int:
    return data.num_workers if isinstance(data, DataLoader) else 0


def marked_batch(data: object) -> int:
    """The first batch that comes from a process that has already made one, counted from 1."""
    return max(workers_of(data), 1) + 1


def has_live_workers(data: object) -> bool:
    """Whether persistent workers are up, so that `iter` will draw no seed for them."""
    return isinstance(data, DataLoader) and data.persistent_workers and data._iterator is not None


def shape_of(data: Any) -> dict[str, int | None]:
    """What must be the same for a place in the data to mean the same."""
    if not isinstance(data, DataLoader):
        return {"length": length_of(data)}
    size = data.batch_size or getattr(data.batch_sampler, "batch_size", None)
    return {
        "batch size": None if size is None else int(size),
        "number of samples": length_of(data.dataset),
        "length": length_of(data),
        "num_workers": data.num_workers,
    }


def _loader_progress(data: object) -> dict[str, Any] | None:
    return data._progress() if isinstance(data, stoker_data.DataLoader) else None
