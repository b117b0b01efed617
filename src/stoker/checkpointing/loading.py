"""Opens a checkpoint without an engine."""

import os
from typing import Any

from stoker.checkpointing.inventory.records import as_plain_data
from stoker.checkpointing.reading import read_part, with_shards
from stoker.checkpointing.serialization import decode
from stoker.messages import describe
from stoker.storage.checkpoints import stored_as
from stoker.storage.choosing import Found, check_all
from stoker.storage.manifest import OBJECTS, rank_part
from stoker.storage.opening import find_checkpoint, opened


def load_checkpoint(out: str | os.PathLike[str]) -> dict[str, Any]:
    """The state dicts of the objects that `Checkpoint` was given, by name, on the CPU.

    It needs no engine, runs no code from the files, and works while the run goes on. A model's
    keys are those of the bare model, without the prefixes of DDP or `torch.compile`, and sharded
    tensors come back whole. A named tensor, list or dict comes back as one, and a plain object as
    a dict of its attributes.

    >>> import tempfile, torch
    >>> from stoker import Engine
    >>> from stoker.extensions import Checkpoint
    >>> model = torch.nn.Linear(3, 1)
    >>> with tempfile.TemporaryDirectory() as out:
    ...     trainer = Engine(lambda batch: None, out=out)
    ...     _ = trainer.extend(Checkpoint({"model": model}))
    ...     _ = trainer.run([0])
    ...     model.load_state_dict(load_checkpoint(out)["model"])
    <All keys matched successfully>

    Args:
        out: A run's folder or URL, for its newest whole checkpoint, or that of one checkpoint.

    Raises:
        FileNotFoundError: There is no checkpoint there.
        RuntimeError: Every checkpoint there is damaged, or is of a newer format.
    """
    if not isinstance(out, str | os.PathLike):
        raise TypeError(f"load_checkpoint takes the path of a run's folder, not {describe(out)}.")
    with opened(out, follows_mirror=True) as place:
        if place.is_file():
            raise NotADirectoryError(
                f"{place.shown} is a file. Give load_checkpoint the run's folder, as in "
                "Engine(step, out=...), or open a file of weights with torch.load."
            )
        while True:
            found = find_checkpoint(place, "load_checkpoint", check_all)
            try:
                return _states(found)
            except (OSError, RuntimeError):
                # Or else a live run has just replaced it.
                if stored_as(found.name) in (None, *found.store.stored()):
                    raise


def _states(found: Found) -> dict[str, Any]:
    content = read_part(found, OBJECTS)
    states: dict[str, Any] = with_shards(content["objects"], found, {})
    plain = content.get("plain", ())
    records = read_part(found, rank_part(0), True)["inventory"]["records"] if plain else {}
    return {
        name: as_plain_data(f"named|{name}", records)
        if name in plain
        else decode(state, devices=False)
        for name, state in states.items()
    }
