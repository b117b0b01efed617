"""Finds the extensions and handlers that have state, and pairs them with their saved states."""

from collections import Counter, OrderedDict
from collections.abc import Mapping
from typing import Any, NamedTuple

from torch.nn import Module
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from stoker.checkpointing.inventory.kinds import kind_of
from stoker.checkpointing.inventory.roots import owner_of
from stoker.data.parts import parts_of
from stoker.engine import Engine, Extension
from stoker.events import CountFilter, Events
from stoker.messages import describe, name_of
from stoker.torch_internals import layer_versions, step_hooks

_KEYS_OF_STATES = frozenset(["param_groups", "last_epoch", "_growth_tracker"])
"""Those that show a dict to be the `state_dict` of an optimizer, a scheduler or a scaler."""


class StatefulEntry(NamedTuple):
    """An extension, or a handler or its owner if it has state."""

    label: str
    files: list[str]  # What it has claimed, which tells two of the same label apart.
    holder: Any


def is_stateful(candidate: object) -> bool:
    if isinstance(candidate, dict):  # Some give their items as attributes, or a KeyError.
        candidate = type(candidate)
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
        kind = kind_of(type(holder))
        is_state = (type(holder) is OrderedDict and layer_versions(holder) is not None) or (
            type(holder) is dict and not _KEYS_OF_STATES.isdisjoint(holder)
        )
        if kind == "code" or is_state:
            given = "a state dict" if is_state else describe(holder)
            raise TypeError(
                f"{name!r} is {given}. Pass the object itself, not its state_dict(): {example}."
            )
        if kind in ("atom", "skipped"):
            raise TypeError(
                f"{name!r} is {describe(holder)}, which has no state_dict, and cannot be restored "
                "in place. Keep such values in engine.state, which is saved."
            )
    return dict(objects)


def find_stateful(engine: Engine, named: Mapping[str, Any]) -> list[StatefulEntry]:
    """In the order of attachment, without what is named or saved with the data."""
    known = {id(holder) for holder in (*named.values(), *parts_of(engine.state.dataloader))}
    modules = (holder for holder in named.values() if isinstance(holder, Module))
    known.update(id(part) for module in modules for part in module.modules())
    entries = sorted(engine.dispatcher.entries(), key=lambda entry: entry.serial)
    # An extension such as EMA follows an optimizer, whether or not it is attached.
    hooks = (hook for it in named.values() if isinstance(it, Optimizer) for hook in step_hooks(it))
    hooked = [it.__self__ for it in hooks if isinstance(getattr(it, "__self__", None), Extension)]
    found = []
    for holder in (*engine.extensions, *(owner_of(entry.handler) for entry in entries), *hooked):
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


def check_handlers(engine: Engine) -> None:
    """Refuse a search for a rate. It would be saved as the run, or would resume and spoil it."""
    for entry in engine.dispatcher.entries():
        if hasattr(type(owner := owner_of(entry.handler)), "lr_suggestion"):
            raise RuntimeError(
                f"{type(owner).__name__} is attached to an engine that has a Checkpoint, so its "
                "search would be saved as the run. Use stoker.find_lr(trainer, model, optimizer, "
                "data), or give the finder an engine of its own, without extensions."
            )


def start_may_modify(engine: Engine) -> bool:
    """Whether STARTED has handlers that may change the saved objects on a resume."""
    return any(
        entry.owner is None
        or (
            entry.owner.runs_on_resume
            if entry.handler is entry.owner
            else entry.owner.modifies_objects
        )
        for entry in engine.dispatcher.entries(Events.STARTED)
    )


def steps_due(engine: Engine, holder: object) -> int:
    """How often an extension, or a method of this object, would have been called by now."""
    state, count = engine.state, 0
    ended = state.epoch - engine.loop.state.in_epoch
    for entry in engine.dispatcher.entries():
        if owner_of(entry.handler) is holder and entry.event != Events.STARTED:
            is_epoch = entry.event in (Events.EPOCH_STARTED, Events.EPOCH_COMPLETED)
            last = ended if entry.event == Events.EPOCH_COMPLETED else state.epoch
            if is_epoch and entry.unit not in (None, "epoch"):  # The last iteration's part.
                continue
            if isinstance(entry.filter, CountFilter):
                due = entry.filter.next_due(0)
                while due <= (last if is_epoch else state.iteration):
                    count, due = count + 1, entry.filter.next_due(int(due))
            elif entry.filter is None:
                count += last if is_epoch else state.iteration
    return count


def _state_key(holder: Any) -> str:
    kind = type(holder).__name__
    if not isinstance(holder, Extension):
        return kind
    return holder.state_key or (kind if holder.name == kind else f"{kind}(name={holder.name!r})")
