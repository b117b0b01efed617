"""Loads the parts of a checkpoint without an inventory that the inventory has since replaced."""

from collections.abc import Iterable, Mapping
from typing import Any

from torch.nn import Module

from stoker.checkpointing.modules import bare_namer
from stoker.checkpointing.objects import Match
from stoker.checkpointing.serialization import restored
from stoker.data import DataLoader
from stoker.engine import Engine, Extension
from stoker.messages import warn
from stoker.rng import Generator, set_generator_state
from stoker.storage import disk, manifest
from stoker.storage.choosing import Found


def load_attributes(engine: Engine, loop: Mapping[str, Any], matches: Iterable[Match]) -> None:
    """Those of the state and of modules, and the generators of named and evaluated loaders."""
    values = vars(engine.state)
    values.update(restored(loop["attributes"]["values"]))
    for name, state in loop["attributes"]["generators"].items():
        _set_state(values.get(name), state)
    for adapter, state, extras in matches:
        holder = adapter.holder
        if isinstance(holder, Module):
            bare = bare_namer(holder)
            # A wrapper has the path of the module inside, which comes later.
            layers = {bare(path): layer for path, layer in holder.named_modules()}
            for name, value in restored(extras.get("loose", {})).items():
                path, _, key = name.rpartition(":")
                if path in layers:
                    setattr(layers[path], key, value)
        data = holder.owned_data if isinstance(holder, Extension) else holder
        states = extras.get("data", {}) if isinstance(holder, Extension) else state
        for path in states if isinstance(states, dict) else ():
            if isinstance(path, str) and path.startswith("data.0"):
                _set_state(find([data], path), states[path])
            elif isinstance(holder, Extension):
                _set_state(find(data, path), states[path])


def find(data: object, path: str) -> Any:
    """The value at a path such as `data.dataset.transforms.0.rng`, or None."""
    value: Any = data
    for step in path.split(".")[1:]:
        if isinstance(value, list | tuple):
            value = value[int(step)] if step.isdigit() and int(step) < len(value) else None
        elif isinstance(value, dict):
            value = next((item for key, item in value.items() if str(key) == step), None)
        else:
            value = getattr(value, step, None)
    return value


def rename_paths(snapshot: dict[str, Any], data: object, keys: Mapping[int, str]) -> None:
    """Such a snapshot of the data has dotted paths. Give it the inventory's `keys`, by id."""

    def key_for(path: str) -> str:
        if path.startswith("objects."):
            return path.replace("objects.", "named|", 1)
        found = find(data, path) if path.startswith("data") else None
        return keys.get(id(found.seeding if isinstance(found, DataLoader) else found), path)

    for group in snapshot.keys() & {"generators", "states"}:
        snapshot[group] = {key_for(path): state for path, state in snapshot[group].items()}


def was_stopped_early(saved: Mapping[str, Any]) -> bool:
    """Whether an `EarlyStopping` had seen no improvement. What ended the run was not recorded."""
    stoppers = (r for r in saved["handlers"] if r["label"].startswith("EarlyStopping("))
    return any(record["state"]["bad_looks"] for record in stoppers)


def _set_state(generator: object, state: Any) -> None:
    if isinstance(generator, DataLoader):
        generator.seeding.load_state_dict(state)
    elif isinstance(generator, Generator):
        set_generator_state(generator, restored(state))


def files_of_parent(engine: Engine, parent: Found, names: Mapping[str, str]) -> dict[str, Any]:
    """Such a checkpoint has no best model. Its run's folder has it, if the run ended there."""
    run, entries = parent.path.parent.parent, {}
    owned = {engine.files.path(name) for e in engine.extensions for name in e.owned_files}
    for old in (old for old, new in names.items() if engine.files.path(new) in owned):
        is_last = [stored.name for stored in parent.store.stored()[:1]] == [parent.name]
        if is_last and parent.manifest["status"] != "running" and disk.is_file(run / old):
            entries[old] = manifest.entry_for(run / old) | {"path": str((run / old).absolute())}
        else:
            warn(
                f"{parent.shown} does not hold {old}, so the branch has none until it finds "
                "a better model. Copy it from the parent's folder if it is no later than this."
            )
    return entries
