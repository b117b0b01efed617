"""Opens a checkpoint without an engine."""

import os
from typing import Any

from stoker.checkpointing import sharded
from stoker.checkpointing.files import read_part
from stoker.checkpointing.inventory.records import as_plain_data
from stoker.checkpointing.serialization import decode
from stoker.messages import describe
from stoker.storage.checkpoints import OBJECTS, open_any, rank_file
from stoker.storage.folder import local_path


def load_checkpoint(out: str | os.PathLike[str]) -> dict[str, Any]:
    """The state dicts of the objects that `Checkpoint` was given, by name, on the CPU.

    `out` is a run's folder, for its newest whole checkpoint, or the folder of one checkpoint.
    A named list or dict comes back as one, and a plain object as a dict of its attributes.
    The run may be going on. Loading runs no code from the files::

        model.load_state_dict(load_checkpoint("runs/digits")["model"])
    """
    if not isinstance(out, str | os.PathLike):
        raise TypeError(f"load_checkpoint takes the path of a run's folder, not {describe(out)}.")
    out = local_path(out)
    if out.is_file():
        raise NotADirectoryError(
            f"{out} is a file. Give load_checkpoint the run's folder, as in Engine(step, out=...), "
            "or open a file of weights with torch.load."
        )
    while True:
        path = open_any(out, "load_checkpoint", str(out)).path
        try:
            content = read_part(path / OBJECTS)
            states: dict[str, Any] = sharded.put_back(content["objects"], path, {})
            plain = content.get("plain", ())
            records = read_part(path / rank_file(0), True)["inventory"]["records"] if plain else {}
        except FileNotFoundError:  # A live run has just replaced it.
            continue
        return {
            name: as_plain_data(f"named|{name}", records)
            if name in plain
            else decode(state, devices=False)
            for name, state in states.items()
        }
