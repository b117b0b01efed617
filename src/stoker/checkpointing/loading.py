"""Opens a checkpoint without an engine."""

import os
from pathlib import Path
from typing import Any

from stoker.checkpointing import sharded
from stoker.checkpointing.files import read_part
from stoker.checkpointing.serialization import decode
from stoker.messages import describe
from stoker.storage.checkpoints import FOLDER, OBJECTS, newest_whole
from stoker.storage.folder import local_path
from stoker.storage.manifest import MANIFEST, Damaged, check


def load_checkpoint(out: str | os.PathLike[str]) -> dict[str, Any]:
    """The state dicts of the objects that `Checkpoint` was given, by name, on the CPU.

    `out` is a run's folder, for its newest whole checkpoint, or the folder of one checkpoint.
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
        path = _whole_one(out)
        try:
            states: dict[str, Any] = read_part(path / OBJECTS)["objects"]
            states = sharded.put_back(states, path, {})
        except FileNotFoundError:  # A live run has just replaced it.
            continue
        return {name: decode(state, devices=False) for name, state in states.items()}


def _whole_one(out: Path) -> Path:
    if (out / MANIFEST).exists() and (out / OBJECTS).exists():
        try:
            check(out)
        except Damaged as damage:
            raise RuntimeError(f"the checkpoint {out} is damaged: {damage}.") from None
        return out
    found = newest_whole(out / FOLDER) or newest_whole(out)
    if found is None:
        raise FileNotFoundError(
            f"{out} {'has no checkpoint' if out.exists() else 'does not exist'}. Name the folder "
            "that was given as Engine(step, out=...), with a Checkpoint attached."
        )
    return found.path
