"""Gets back to the saved position in a pass over the data, by the cheapest way that is exact."""

import itertools
import time
from collections.abc import Iterator, Mapping
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from stoker import data as stoker_data
from stoker import torch_internals as internals
from stoker.checkpointing.checksum import sampled_checksum
from stoker.checkpointing.data_position import EXTRA_CHECKS, trial_batch
from stoker.checkpointing.data_state import DataState, Snapshot
from stoker.checkpointing.serialization import is_same, restored
from stoker.data.parts import is_read_once, workers_of
from stoker.data.workers import start_pass
from stoker.engine import END, set_epoch
from stoker.messages import say

_LONG_SECONDS = 2.0
_IN_WORKERS = ("|data.dataset", "|data.collate_fn", "named|")


class Replay:
    """One attempt. Afterwards `why_inexact` says whether it can be trusted."""

    def __init__(self, data_state: DataState, saved: Mapping[str, Any], taken: int) -> None:
        self._data: Any = data_state.data
        self._data_state, self._pass, self._now = data_state, saved["pass"], saved["now"]
        self._taken = self._pass["offset"] + taken
        self._saved_workers = saved["shape"].get("num_workers", 0)
        self._workers, self._trial = workers_of(self._data), trial_batch(self._data)
        self._is_ours = isinstance(self._data, stoker_data.DataLoader)
        self._is_indexed = _is_indexed(self._data)
        self._checksums: dict[int, int] = self._pass["witnesses"]
        self.differs = False  # A batch has come out otherwise than it did in the run.
        self._shares_rng = False
        """The data draws as it goes from a generator that training draws from too."""
        self.starts_from_state = False  # The pass has been given a state, and has yet to begin.
        set_epoch(self._data, self._pass["epoch"] - 1)

    def enter(self) -> Iterator[Any]:
        """The rest of the pass."""
        if not self._state_may_hold_position():
            return self._walk(to_end=False)
        checks_latest = not self._is_indexed and "values" in self._now
        if (self._workers or not checks_latest) and not self._passes_trial():
            return self._walk(to_end=False)
        if checks_latest:
            # A state may leave out a shuffle buffer, and still bring back an early batch.
            latest = self._pass.get("before_latest") or self._pass["before_mark"]
            number = latest.get("number", self._trial)
            batches = self._start_from(latest, number - 1)
            if not self._is_as_it_was(number, next(batches, END)):
                return self._walk(to_end=False)
            after_latest = self._data_state.rng_state()
            next(itertools.islice(batches, self._taken - number, self._taken - number), None)
            self._note_draws(after_latest)
            if not self._shares_rng:
                return batches
            self._shares_rng = False  # Only its state can bring it to the place.
        self.starts_from_state = True
        return self._start_from(self._now, self._taken)

    def check_ended_pass(self) -> None:
        """No position is needed, but a state that nobody can save would change the next pass."""
        if self._is_indexed and (self._is_ours or not self._workers):
            self._walk(to_end=True)
        elif self._workers or not self._has_state():
            count = min(EXTRA_CHECKS if self._workers else 1, self._taken)
            self._load(self._start(), count)
            # Such a state has only now become other than a new process has it, so ask again.
            if self._pass["is_first"] and internals.has_live_workers(self._data):
                self.differs |= self._beginning(count) != self._beginning(count)
            elif self._pass["is_first"]:
                self._load(self._start(), count)
        self._shares_rng = False
        # A large value is not kept as it was then, so another batch proves nothing if it changed.
        self.differs &= self._pass["before_iter"].get("sampled") == self._now.get("sampled")

    def why_inexact(self) -> str | None:
        """Why the batches to come may differ from an unbroken run's, and what to change."""
        is_torchs = isinstance(self._data, DataLoader) and not self._is_ours
        drop_in = "Use stoker.data.DataLoader, a drop-in that seeds each batch"
        if self._workers and not self._data.in_order:
            return "with in_order=False, batches come as they are ready. Drop that argument."
        if self._shares_rng:
            own = "Give it a generator of its own, or pass a DataLoader itself, with epoch_length="
            return (
                "the data draws from a generator that training also draws from, so it cannot be "
                "read again as it was. That is harmless if each draw only augments its own sample, "
                f"but not for a shuffle buffer or a lazy sampler. {drop_in if is_torchs else own}."
            )
        if not self.differs:
            return None
        if (then := self._saved_workers) != (now := self._workers) and not self._is_ours:
            return f"batches depend on num_workers, which was {then} and is now {now}. {drop_in}."
        if getattr(self._data, "persistent_workers", False) and not self._is_ours:
            return (
                f"persistent workers keep RNG state that no checkpoint can reach. {drop_in}, or "
                "persistent_workers=False."
            )
        return (
            "loading a batch again did not give the same batch. The data has changed, or has a "
            "state that is not saved. Seed whatever builds or splits it. Give a dataset or sampler "
            "that keeps state the methods state_dict and load_state_dict, and name any other "
            "generator in Checkpoint({...})."
        )

    def _beginning(self, count: int) -> list[int]:
        """Of a further pass of the same persistent workers."""
        self._data_state.restore(self._pass["before_iter"], between_passes=True)
        return list(map(sampled_checksum, itertools.islice(start_pass(self._data), count)))

    def _state_may_hold_position(self) -> bool:
        trial = self._pass.get("before_mark")
        if trial is None or self._taken < self._trial or not self._has_state():
            return False
        if "loader" in self._now:
            is_stream = isinstance(self._data.dataset, IterableDataset)
            return "loader" in trial and (not is_stream or _holds_dataset(trial["loader"]))
        earlier = [_counters(then["states"]) for then in (self._pass["before_iter"], trial)]
        is_counting = _counters(self._now["states"]) not in earlier
        return is_counting and not self._workers and not self._is_indexed

    def _passes_trial(self) -> bool:
        """Try whether the state that it had at the trial batch brings that batch back."""
        batches = self._start_from(self._pass["before_mark"], self._trial - 1)
        last = self._trial + (EXTRA_CHECKS if self._workers else 0)
        numbers = range(self._trial, min(last, self._taken) + 1)
        return all(self._is_as_it_was(number, next(batches, END)) for number in numbers)

    def _start_from(self, snapshot: Snapshot, taken: int) -> Iterator[Any]:
        self._ready_loader(taken, None)
        if "loader" in snapshot:
            self._data_state.restore_values(snapshot, only="|data.dataset")
            self._data.load_state_dict(restored(snapshot["loader"]))
            self._data_state.set_rng_state(self._pass["before_iter"])
        else:
            self._data_state.restore(snapshot, again=True)
        batches = start_pass(self._data)
        self._data_state.set_rng_state(snapshot)
        return batches

    def _start(self, first: int = 0, again: int | None = None) -> Iterator[Any]:
        """The pass from its beginning, with everything as it was then."""
        self._ready_loader(first, again)
        if self._pass["had_workers"] and self._workers:
            if not internals.has_live_workers(self._data):
                start_pass(self._data)
        elif internals.has_live_workers(self._data):
            internals.drop_workers(self._data)  # The pass began by starting them.
        self._data_state.restore(self._pass["before_iter"], between_passes=True)
        batches = start_pass(self._data)
        self._data_state.set_rng_state(self._pass.get("before_first", self._pass["before_iter"]))
        return batches

    def _ready_loader(self, first: int, again: int | None) -> None:
        if self._is_ours and self._pass["loader"]:
            self._data.seeding.load_state_dict(self._pass["loader"])
            self._data.seeding.skip = (first, again)

    def _walk(self, to_end: bool) -> Iterator[Any]:
        taken = self._taken
        if self._is_ours and self._is_indexed and self._workers and not self._has_own_draws():
            latest = max((number for number in self._checksums if number <= taken), default=0)
            batches = self._start(taken, latest - 1 if latest else None)
            self.differs = bool(latest) and not self._is_as_it_was(latest, next(batches, END))
        else:
            batches = self._start()
            # torchdata's iterator counts what it hands out, which matters while its pass lasts.
            can_skip = to_end or internals.is_plain_iterator(batches)
            if can_skip and self._is_indexed and not self._workers:
                self._skip(batches, to_end)
                return batches
            self._load(batches, taken)
        if to_end:
            next(batches, END)
        return batches

    def _skip(self, batches: Any, to_end: bool) -> None:
        """Draw the sampler's indices, and load one batch to see that the dataset is the same."""
        if not self._taken:
            return
        sampler = internals.index_iterator(batches)
        indices = list(itertools.islice(sampler, 1))
        after_first = self._data_state.rng_state()
        indices += itertools.islice(sampler, min(self._taken, self._trial) - 1)
        if self._taken > self._trial:  # A sampler may ask again how long the dataset has grown.
            self._data_state.restore_values(self._now, only="|data.dataset")
        rest = itertools.islice(sampler, self._taken - len(indices) + to_end)
        count = len(indices) + sum(1 for _ in rest)
        self._note_draws(after_first)
        self.differs = count < self._taken
        if not self.differs and not self._shares_rng and len(indices) in self._checksums:
            if len(indices) == 1:
                self._data_state.set_rng_state(after_first)
            else:
                self._data_state.restore(self._pass["before_mark"], only="|data.dataset")
            batch = internals.dataset_fetcher(batches).fetch(indices[-1])
            self.differs = not self._is_as_it_was(len(indices), batch)

    def _load(self, batches: Iterator[Any], count: int) -> None:
        began, has_said = time.perf_counter(), False
        after_first = None
        for number in range(1, count + 1):
            batch = next(batches, END)
            self.differs |= not self._is_as_it_was(number, batch)
            if batch is END:
                break
            after_first = after_first or self._data_state.rng_state()
            if not has_said and time.perf_counter() - began > _LONG_SECONDS and number < count:
                has_said = True
                say(f"Loading {count:,} batches again, to resume after them. {self._faster_way()}")
        if after_first is not None:
            self._note_draws(after_first)

    def _note_draws(self, after_first: Snapshot) -> None:
        """A generator that the data has moved must now be where the run had it."""
        reached = self._data_state.rng_state()
        self._shares_rng = any(
            not is_same(state, after_first[kind].get(name))
            and not is_same(state, self._now[kind].get(name))
            for kind, states in reached.items()
            for name, state in states.items()
        )

    def _is_as_it_was(self, number: int, batch: Any) -> bool:
        if batch is END:
            return False
        return number not in self._checksums or self._checksums[number] == sampled_checksum(batch)

    def _has_state(self) -> bool:
        return "loader" in self._now or bool(self._data_state.stateful())

    def _has_own_draws(self) -> bool:
        """Each worker has a copy of such a generator, which only loading brings forward."""
        return any(path.startswith(_IN_WORKERS) for path in self._data_state.generators())

    def _faster_way(self) -> str:
        if self._is_indexed and not self._is_ours:
            return "stoker.data.DataLoader, a drop-in, skips them instead."
        if self._is_indexed:
            return "Without a generator of its own in the dataset, they could be skipped."
        if is_read_once(self._data):
            return "A stoker.data.DataLoader over a dataset with indices skips them instead."
        return (
            "A dataset that keeps its position in a state_dict needs no replay (with workers, in "
            "torchdata's StatefulDataLoader), nor does one with indices in stoker.data.DataLoader."
        )


def load_seeding(data: object, state: Mapping[str, Any] | None) -> None:
    if isinstance(data, stoker_data.DataLoader) and state:
        data.seeding.load_state_dict(state)


def _is_indexed(data: object) -> bool:
    """Whether it is a loader of a map-style dataset, with no way of its own to iterate."""
    if not isinstance(data, DataLoader) or isinstance(data.dataset, IterableDataset):
        return False
    return type(data).__iter__.__module__.partition(".")[0] in ("torch", "torchdata", "stoker")


def _counters(state: Any) -> Any:
    """The numbers and lengths in a state that could be a position: not those of a generator."""
    if isinstance(state, dict):
        return None if "bit_generator" in state else [_counters(item) for item in state.values()]
    if isinstance(state, list | tuple):
        is_twister = len(state) == 625 or (bool(state) and is_same(state[0], "MT19937"))
        return None if is_twister else [_counters(item) for item in state]
    return state if type(state) in (int, str) else None


def _holds_dataset(state: Any) -> bool:
    """Whether torchdata has a state of the dataset or its iterator, or would replay unchecked."""
    return isinstance(state, dict) and any(
        _holds_dataset(item)
        or (key in ("dataset_state", "dataset_iter_state") and item is not None)
        for key, item in state.items()
    )
