"""Finds the extensions and handlers that have state, and pairs them with their saved states."""

import functools
from collections import Counter
from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import Tensor
from torch.nn import Module
from torch.utils.data import DataLoader

from stoker.data.parts import parts_of
from stoker.engine import Engine, Extension
from stoker.messages import describe, name_of
from stoker.rng import Generator
from stoker.torch_internals import layer_versions


class StatefulEntry(NamedTuple):
    """An extension, or a handler or its owner if it has state."""

    label: str
    files: list[str]  # What it has claimed, which tells two of the same label apart.
    holder: Any


def is_stateful(candidate: object) -> bool:
    return all(callable(getattr(candidate, n, None)) for n in ("state_dict", "load_state_dict"))


def checked_objects(objects: Any) -> dict[str, Any]:
    example = 'Checkpoint({"model": model, "optimizer": optimizer})'
    if not isinstance(objects, Mapping):
        raise TypeError(f"Checkpoint takes objects by name, not {describe(objects)}: {example}.")
    if layer_versions(objects) is not None:
        raise TypeError(f"Checkpoint takes the model itself, not its state_dict(): {example}.")
    for name, holder in objects.items():
        if not isinstance(name, str):
            raise TypeError(f"Checkpoint takes names that are strings, not {describe(name)}.")
        if isinstance(holder, type) or not (
            is_stateful(holder) or isinstance(holder, Tensor | Generator | DataLoader)
        ):
            fix = "Keep plain values in engine.state, which is saved."
            if isinstance(holder, Mapping | type) or callable(holder):
                fix = f"Pass the object itself, not its state_dict(): {example}."
            if isinstance(holder, list | tuple):
                fix = "Give each of its members a name."
            raise TypeError(
                f"{name!r} is {describe(holder)}, which has no state_dict and load_state_dict. "
                + fix
            )
    return dict(objects)


def find_stateful(engine: Engine, named: Mapping[str, Any]) -> list[StatefulEntry]:
    """In the order of attachment, without what is named or saved with the data."""
    known = {id(holder) for holder in (*named.values(), *parts_of(engine.state.dataloader))}
    modules = (holder for holder in named.values() if isinstance(holder, Module))
    known.update(id(part) for module in modules for part in module.modules())
    entries = sorted(engine.dispatcher.entries(), key=lambda entry: entry.serial)
    found = []
    for holder in (*engine.extensions, *(_owner(entry.handler) for entry in entries)):
        # By its class, since a mock has every attribute.
        has_state = is_stateful(type(holder)) and not isinstance(holder, Engine | DataLoader)
        if has_state and id(holder) not in known:
            known.add(id(holder))
            found.append(StatefulEntry(_state_key(holder), engine.files.claimed_by(holder), holder))
    return found


def pair(
    present: list[StatefulEntry], saved: list[dict[str, Any]]
) -> tuple[list[tuple[StatefulEntry, dict[str, Any]]], list[StatefulEntry], list[dict[str, Any]]]:
    """The pairs, and what the script has gained and has lost."""
    pairs, gained, lost = [], list(present), list(saved)
    for by_files in (True, False):
        for entry in list(gained):
            for index, record in enumerate(lost):
                has_files = record["files"] == entry.files or not by_files
                if record["label"] == entry.label and has_files:
                    pairs.append((entry, lost.pop(index)))
                    gained = [other for other in gained if other is not entry]
                    break
    return pairs, gained, lost


def plain_handlers(engine: Engine) -> dict[int, str]:
    """By its serial number, a name that each of the user's handlers has in any process."""
    entries = {entry.serial: entry for entry in engine.dispatcher.entries()}
    counts: Counter[str] = Counter()
    names = {}
    for serial, entry in sorted(entries.items()):
        if entry.owner is None:
            name = f"{name_of(entry.handler)} on {getattr(entry.event, 'name', entry.event)}"
            counts[name] += 1
            names[serial] = name if counts[name] == 1 else f"{name} ({counts[name]})"
    return names


def _owner(handler: Any) -> Any:
    while isinstance(handler, functools.partial):
        handler = handler.func
    return getattr(handler, "__self__", handler)


def _state_key(holder: Any) -> str:
    kind = type(holder).__name__
    if not isinstance(holder, Extension):
        return kind
    return holder.state_key or (kind if holder.name == kind else f"{kind}(name={holder.name!r})")
