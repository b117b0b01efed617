"""What the next batch depends on, besides its number: RNG state, and the data's `state_dict`s."""

import random
import types
from collections.abc import Container, Iterable, Mapping
from typing import Any

import torch
from torch.nn import Module
from torch.utils.data import DataLoader

from stoker import data as stoker_data
from stoker import rng
from stoker.checkpointing.attributes import scalars_of
from stoker.checkpointing.discovery import is_stateful
from stoker.checkpointing.serialization import copied, decode, encode, encode_named, is_same
from stoker.data.parts import epoch_attributes, named_parts
from stoker.engine import END, Engine
from stoker.torch_internals import global_generators

Snapshot = dict[str, Any]

_DEEPEST, _LONGEST, _MOST_OBJECTS = 7, 32, 500
_OPAQUE = (str, int, float, type, types.ModuleType, types.FunctionType, torch.Tensor, Engine)


class DataState:
    """That of one loader. Its parts are searched for each time, since a pass may replace them."""

    def __init__(
        self, data: Any, named: Mapping[str, rng.Generator], set_by_handlers: Container[str] = ()
    ) -> None:
        """`set_by_handlers` has the paths of the attributes that handlers set between epochs."""
        self._data, self._named, self._set_by_handlers = data, named, set_by_handlers

    def generators(self) -> dict[str, Any]:
        """Those among the attributes of the loader, its dataset and transforms, by their paths.

        A loader of ours that something else wraps counts as one, since it numbers its passes.
        """
        found: dict[str, Any] = {}
        seen = set(map(id, global_generators()))
        level = [(f"objects.{name}", generator) for name, generator in self._named.items()]
        level += named_parts(self._data).items()
        for _ in range(_DEEPEST):
            level, below = [], level
            for path, value in below:
                if id(value) in seen or len(seen) > _MOST_OBJECTS:
                    continue
                seen.add(id(value))
                if isinstance(value, stoker_data.DataLoader) and value is not self._data:
                    found[path] = value
                if not isinstance(value, rng.Generator):
                    level += ((f"{path}.{key}", item) for key, item in _members(value))
                elif not isinstance(value, random.SystemRandom):
                    found[path] = value
        return found

    def stateful(self) -> dict[str, Any]:
        """Not a torchdata loader, which starts a pass if it is asked for its state outside one."""
        parts = self._parts().items()
        return {k: p for k, p in parts if is_stateful(p) and not isinstance(p, DataLoader | Module)}

    def generator_states(self) -> dict[str, Any]:
        ours = stoker_data.DataLoader
        return {
            path: encode(g.seeding.state_dict() if isinstance(g, ours) else rng.generator_state(g))
            for path, g in self.generators().items()
        }

    def set_generator_states(self, states: Mapping[str, Any]) -> None:
        for path, generator in self.generators().items():
            if path in states and isinstance(generator, stoker_data.DataLoader):
                generator.seeding.load_state_dict(states[path])
            elif path in states:
                rng.set_generator_state(generator, decode(states[path]))

    def rng_state(self) -> dict[str, Any]:
        return {"streams": encode(rng.global_rng_state()), "generators": self.generator_states()}

    def set_rng_state(self, snapshot: Snapshot) -> None:
        rng.set_global_rng_state(decode(snapshot["streams"]))
        self.set_generator_states(snapshot["generators"])

    def scalars(self) -> dict[str, Any]:
        parts = self._parts().items()
        return {f"{path}:{k}": v for path, part in parts for k, v in scalars_of(part).items()}

    def snapshot(self) -> Snapshot:
        epochs = {path: epoch_attributes(part) for path, part in self._parts().items()}
        attributes = {
            path: v for path, v in self.scalars().items() if path in self._set_by_handlers
        }
        states = {path: _state_of(part) for path, part in self.stateful().items()}
        return {**self.rng_state(), "epochs": epochs, "steered": attributes, "states": states}

    def restore(
        self,
        snapshot: Snapshot,
        *,
        between_passes: bool = False,
        again: bool = False,
        only: str = "",
    ) -> None:
        """A state is loaded if it differs, or `again` in any case, into the parts under `only`."""
        parts = self._parts()
        for path, part in parts.items():
            _set_epoch(part, snapshot["epochs"].get(path, {}))
        for name, value in snapshot["steered"].items():
            path, _, key = name.rpartition(":")
            if path in parts and getattr(parts[path], key, None) != value:
                setattr(parts[path], key, value)
        for path, part in self.stateful().items():
            state = snapshot["states"].get(path, END)
            if state is END or not path.startswith(only):
                continue
            if not again and is_same(_state_of(part), state):
                continue
            part.load_state_dict(decode(copied(state)))
            # A state that says "at the end" leaves some with one empty pass to give. Use it up.
            if between_passes and hasattr(part, "__iter__") and next(iter(part), END) is not END:
                _set_epoch(part, snapshot["epochs"].get(path, {}))
                part.load_state_dict(decode(copied(state)))
        self.set_rng_state(snapshot)

    def _parts(self) -> dict[str, Any]:
        parts = named_parts(self._data)
        inner = [("data.dataset", parts["data.dataset"])] if "data.dataset" in parts else []
        for path, dataset in inner:  # Through Subset, ConcatDataset and their like.
            for key, value in getattr(dataset, "__dict__", {}).items():
                if key == "dataset" and len(inner) < _MOST_OBJECTS:
                    inner.append((f"{path}.dataset", value))
                elif key == "datasets" and isinstance(value, list | tuple):
                    inner += ((f"{path}.datasets.{i}", item) for i, item in enumerate(value))
        return parts | dict(inner)


def _members(value: Any) -> Iterable[tuple[Any, Any]]:
    members: Iterable[tuple[Any, Any]]
    if isinstance(value, list | tuple | dict):
        if len(value) > _LONGEST:
            return ()
        members = value.items() if isinstance(value, dict) else enumerate(value)
    elif isinstance(value, types.MethodType):
        members = [("__self__", value.__self__)]
    else:
        members = getattr(value, "__dict__", {}).items()
    return [
        (key, item)
        for key, item in members
        if item is not None
        and not isinstance(item, _OPAQUE)
        and key not in ("_iterator", "_kept", "seeding")
    ]


def _state_of(part: Any) -> Any:
    return copied(encode_named(f"the data's {type(part).__name__}", part.state_dict()))


def _set_epoch(part: Any, attributes: Mapping[str, int]) -> None:
    for name, epoch in attributes.items():
        if getattr(part, name, epoch) != epoch:
            if callable(getattr(part, "set_epoch", None)):
                part.set_epoch(epoch)
            setattr(part, name, epoch)
