"""What the next batch depends on, besides its number: RNG state, and the data's own state."""

import functools
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

from torch.nn import Module
from torch.utils.data import DataLoader

from stoker import rng
from stoker.checkpointing import legacy
from stoker.checkpointing.discovery import is_stateful
from stoker.checkpointing.inventory import kinds
from stoker.checkpointing.inventory.baseline import on_cpu
from stoker.checkpointing.inventory.run_inventory import RunInventory
from stoker.checkpointing.inventory.walker import Walker
from stoker.checkpointing.serialization import copied, encode, encode_named, is_same, restored
from stoker.data.parts import epoch_attributes, named_parts
from stoker.data.seeding import Seeding
from stoker.engine import END, Engine

Snapshot = dict[str, Any]


class DataState:
    """That of the training data. It is walked each time, since a pass may replace its parts."""

    def __init__(self, engine: Engine, inventory: RunInventory) -> None:
        self.data, self._inventory = engine.state.dataloader, inventory
        self._walk = functools.partial(inventory.walk_data, engine)
        self._latest: Walker | None = None

    def generators(self, walker: Walker | None = None) -> dict[str, Any]:
        """By key. A loader of ours that something else wraps has one, which numbers its passes."""
        entries = (walker or self._quick_walk()).entries.items()
        return {key: entry.value for key, entry in entries if entry.kind == "generator"}

    def stateful(self, walker: Walker | None = None) -> dict[str, Any]:
        """Not a torchdata loader, which starts a pass if it is asked for its state outside one."""
        walker = walker or self._quick_walk()
        return {
            key: entry.value
            for key, entry in walker.entries.items()
            if entry.kind in ("object", "opaque")
            and not kinds.is_a(entry.value, DataLoader | Module)
            if entry.has_state or (_is_part(entry.value, walker) and is_stateful(entry.value))
        }

    def is_readable(self) -> bool:
        """Whether the inventory sees into all of it, and into no library's table or frame."""
        entries = self._quick_walk().entries.values()
        return all(entry.kind != "opaque" or entry.rules.in_module for entry in entries)

    def rng_state(self, walker: Walker | None = None) -> dict[str, Any]:
        generators = {
            key: encode(g.state_dict() if isinstance(g, Seeding) else rng.generator_state(g))
            for key, g in self.generators(walker).items()
        }
        return {"streams": encode(rng.global_rng_state()), "generators": generators}

    def set_rng_state(self, snapshot: Snapshot) -> None:
        rng.set_global_rng_state(restored(snapshot["streams"]))
        for key, generator in self.generators().items():
            if (state := snapshot["generators"].get(key)) is None:
                continue
            if isinstance(generator, Seeding):
                generator.load_state_dict(state)
            else:
                rng.set_generator_state(generator, restored(state))

    def snapshot(self, walker: Walker | None = None, is_quick: bool = False) -> Snapshot:
        walker = self._latest = walker or self._walk(self._latest, not is_quick)
        baseline, entries, states = self._inventory.data, walker.entries.values(), {}
        snapshot = {
            **self.rng_state(walker),
            "epochs": {path: epoch_attributes(p) for path, p in named_parts(self.data).items()},
            "values": on_cpu(baseline.save(walker)),
        }
        for key, part in self.stateful(walker).items():
            # What merely lies within the data has its attributes saved, which is enough.
            with suppress(*(() if _is_part(part, walker) else (Exception,))):
                states[key] = _state_of(part)
        sampled = [baseline.digest_of(entry) for entry in entries if entry.identity is not None]
        return snapshot | {"states": states, "sampled": sampled}

    def prepare(self, snapshots: Iterable[Snapshot]) -> None:
        """Before any of these is restored, and while the data is as the script has made it."""
        walker, keys = self._walk(None), set[str]()
        for snapshot in snapshots:
            keys.update(snapshot.get("values", ()))
            if "values" not in snapshot:
                legacy.rename_paths(snapshot, self.data, walker.seen)
        self._inventory.data.keep_first(walker, keys)

    def restore(
        self,
        snapshot: Snapshot,
        *,
        between_passes: bool = False,
        again: bool = False,
        only: str = "",
    ) -> None:
        """A state is loaded if it differs, or `again` in any case, into the parts under `only`."""
        for path, part in named_parts(self.data).items():
            _set_epoch(part, snapshot["epochs"].get(path, {}))
        for name, value in snapshot.get("steered", {}).items():
            path, _, attribute = name.rpartition(":")
            if getattr(part := legacy.find(self.data, path), attribute, value) != value:
                setattr(part, attribute, value)
        self.restore_values(snapshot, only)
        has_loaded = False
        for key, part in self.stateful().items():
            state = snapshot["states"].get(key, END)
            if state is END or not key.startswith(only):
                continue
            if not again and is_same(_state_of(part), state):
                continue
            part.load_state_dict(restored(state))
            # A state that says "at the end" leaves some with one empty pass to give. Use it up.
            if between_passes and hasattr(part, "__iter__") and next(iter(part), END) is not END:
                _set_epoch(part, snapshot["epochs"].get(key.lstrip("|"), {}))
                part.load_state_dict(restored(state))
            has_loaded = True
        if has_loaded and not again:  # A state may say where every later pass is to start.
            self.restore_values(snapshot, only)
        self.set_rng_state(snapshot)

    def restore_values(self, snapshot: Snapshot, only: str = "") -> None:
        if "values" in snapshot:
            self._inventory.data.restore(self._walk(None), snapshot["values"], True, only)
            self._latest = None

    def _quick_walk(self) -> Walker:
        self._latest = self._walk(self._latest)
        return self._latest


def snapshots_in(saved: Mapping[str, Any]) -> list[Snapshot]:
    """Those of a saved position in the data."""
    names = ("before_iter", "before_first", "before_mark", "before_latest")
    return [saved["now"], *(saved["pass"][name] for name in names if name in (saved["pass"] or ()))]


def _is_part(value: object, walker: Walker) -> bool:
    return id(value) in walker.entered or issubclass(type(value), kinds.DATA_TYPES)


def _state_of(part: Any) -> Any:
    return copied(encode_named(f"the data's {type(part).__name__}", part.state_dict()))


def _set_epoch(part: Any, attributes: Mapping[str, int]) -> None:
    for name, epoch in attributes.items():
        if getattr(part, name, epoch) != epoch:
            if callable(getattr(part, "set_epoch", None)):
                part.set_epoch(epoch)
            setattr(part, name, epoch)
