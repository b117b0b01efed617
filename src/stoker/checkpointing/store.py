"""Adds a checkpoint to the run's folder, whole or not at all."""

import errno
import shutil
import threading
from pathlib import Path
from typing import Any, NamedTuple

from stoker.checkpointing import sharded
from stoker.checkpointing.files import write_part
from stoker.distributed.coordinator import Coordinator
from stoker.storage.checkpoints import PARTIAL, clear_up
from stoker.storage.manifest import entry_for, sync_folder, write_manifest


class Contents(NamedTuple):
    """One rank's part in a checkpoint."""

    summary: dict[str, Any]
    files: dict[str, Any]
    sharded: dict[str, Any]


def add(
    path: Path, contents: Contents, coordinator: Coordinator, abandoned: threading.Event
) -> None:
    """The checkpoint takes its name only when all ranks have written, synced and checked theirs."""
    folder, is_first = path.parent, coordinator.rank == 0
    partial = folder / PARTIAL

    def prepare() -> None:
        if is_first:
            clear_up(folder)
            partial.mkdir(parents=True)

    def write() -> dict[str, Any]:
        parts = contents.files.items()
        entries = {name: write_part(partial / name, part, abandoned) for name, part in parts}
        for pattern in (f"__{coordinator.rank}_*", ".metadata")[: 1 + is_first]:
            for shard in partial.glob(f"{sharded.FOLDER}/{pattern}"):
                entries[f"{sharded.FOLDER}/{shard.name}"] = entry_for(shard)
                sync_folder(shard.parent)
        return entries

    def commit() -> None:
        if is_first:
            write_manifest(partial, contents.summary, files)
            partial.rename(path)
            sync_folder(folder)
            sync_folder(folder.parent)

    try:
        coordinator.run_on_all("a checkpoint's folder", prepare)
        if contents.sharded:
            sharded.write(partial, contents.sharded, coordinator.process_group)
        written = coordinator.run_on_all("a checkpoint's files", write)
        files = {name: entry for entries in written for name, entry in entries.items()}
        coordinator.run_on_all("a checkpoint's manifest", commit)
    except OSError as error:
        is_full = error.errno in (errno.ENOSPC, errno.EDQUOT)
        cause = f"the disk is full ({error.strerror})" if is_full else error.strerror or error
        raise OSError(
            error.errno or errno.EIO,
            f"could not save {path}: {cause}. Earlier checkpoints are intact."
            + (" Free some space, and run again to go on from the last." if is_full else ""),
        ) from error
    finally:
        if is_first:
            shutil.rmtree(partial, ignore_errors=True)
