"""Attributes of `engine.state`, and other plain values that no `state_dict` holds."""

from collections import deque
from collections.abc import Mapping
from typing import Any

import torch

from stoker.checkpointing.checksum import full_checksum, sampled_checksum
from stoker.checkpointing.serialization import copied, decode, encode, encode_named, leaves
from stoker.distributed.fsdp import is_sharded
from stoker.engine import Engine, State
from stoker.messages import warn
from stoker.rng import Generator, generator_state, set_generator_state

_ENGINES_OWN = {*vars(State()), "event_to_attr"} - {"seed"}
_LARGEST_COPY = 2**24
_MISSING: Any = object()


class StateAttributes:
    """The user's attributes of `engine.state`. One is saved once the run has changed it."""

    def __init__(self) -> None:
        self._settings: dict[str, tuple[int | None, Any]] = {}  # A sum, and a copy if it is small.
        self._left: dict[str, int | None] = {}  # The sums when `run` last returned.
        self._unsaved: dict[str, int] = {}

    def note_settings(self, state: State) -> None:
        # Once `vars` has been called, Python 3.11 reads attributes slowly until it is a new dict.
        state.__dict__ = dict(vars(state).items())
        for name, value in _users(state).items():
            if (total := _checksum(value)) != self._left.get(name, _MISSING):
                self._settings[name] = (total, encode_savable({name: value}, _LARGEST_COPY))

    def note_start(self, state: State) -> None:
        values = _users(state).items()
        self._unsaved = {
            name: _outline(value) for name, value in values if _checksum(value) is None
        }

    def note_end(self, state: State) -> None:
        self._left = {name: _checksum(value) for name, value in _users(state).items()}

    def save(self, engine: Engine) -> dict[str, Any]:
        values, generators = {}, {}
        for name, value in _users(engine.state).items():
            if isinstance(value, Generator):
                generators[name] = encode(generator_state(value))
            elif (total := _checksum(value)) is None:
                self._check_unsaved(name, value)
            elif total != self._settings.get(name, (None,))[0]:
                values[name] = encode(value)
        for key in engine.state_dict_user_keys:
            values[key] = encode_named(f"the engine, in state.{key},", getattr(engine.state, key))
        return {"values": values, "generators": generators}

    def load(self, state: State, saved: Mapping[str, Any]) -> None:
        # One that was unchanged then may since have been changed, by STARTED or a later iteration.
        for name, (total, copy) in self._settings.items():
            if copy and name not in saved["values"] and _checksum(vars(state).get(name)) != total:
                vars(state).update(decode(copied(copy)))
        vars(state).update(decode(copied(saved["values"])))
        for name, rng_state in saved["generators"].items():
            if isinstance(generator := vars(state).get(name), Generator):
                set_generator_state(generator, decode(rng_state))

    def _check_unsaved(self, name: str, value: object) -> None:
        outline = _outline(value)
        if outline and self._unsaved.get(name) not in (outline, -1):
            self._unsaved[name] = -1
            warn(
                f"the run changes state.{name}, a {type(value).__name__}, which a checkpoint "
                "cannot hold, so a resume would not be exact. Use a plain list or dict."
            )


def scalars_of(holder: object) -> dict[str, Any]:
    """An object's public numbers and strings, such as a dropout's rate, which handlers may set."""
    attributes = getattr(holder, "__dict__", {}).items()
    return {k: v for k, v in attributes if type(v) in (int, float, bool, str) and k[0] != "_"}


def encode_savable(values: Mapping[Any, Any], most_bytes: int) -> dict[Any, Any]:
    """Encoded copies of those values that are small and can be saved. The others are left out."""
    kept: dict[Any, Any] = {}
    for key, value in values.items():
        plain = _encoded({key: value})
        tensors = [leaf for leaf in leaves(plain) if isinstance(leaf, torch.Tensor)]
        size = sum(tensor.numel() * tensor.element_size() for tensor in tensors)
        if plain is not _MISSING and size <= most_bytes and not any(map(is_sharded, tensors)):
            kept |= copied(plain)  # A view would save all of its base.
    return kept


def _users(state: State) -> dict[str, Any]:
    return {name: value for name, value in vars(state).items() if name not in _ENGINES_OWN}


def _encoded(value: object) -> Any:
    try:
        return encode(value)
    except (TypeError, RecursionError):
        return _MISSING


def _checksum(value: object) -> int | None:
    """None unless a checkpoint can hold the value."""
    plain = _encoded(value)
    return None if plain is _MISSING else full_checksum(plain)


def _outline(value: object) -> int:
    """A sampled checksum of a container that cannot be saved. 0 for anything else."""
    if isinstance(value, dict | list | deque) and value:
        items = list(value.values() if isinstance(value, dict) else value)
        return sampled_checksum([len(items), items[:32], items[-32:]])
    return 0
