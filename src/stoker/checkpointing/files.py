"""Writes a checkpoint's files, whole or not at all, and reads them."""

import errno
import os
import pickle
import shutil
import threading
from collections.abc import Mapping
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import torch
import xxhash

from stoker.checkpointing import mapped, sharded
from stoker.checkpointing.run_files import RunFiles
from stoker.distributed.coordinator import Coordinator
from stoker.storage import checkpoints, manifest

_FLUSH_BYTES = 2**24


class Contents(NamedTuple):
    """One rank's part in a checkpoint."""

    summary: dict[str, Any]
    files: dict[str, Any]
    sharded: dict[str, Any]
    run_files: Mapping[str, Path] = {}


def add(
    path: Path,
    contents: Contents,
    coordinator: Coordinator,
    abandoned: threading.Event,
    copies: RunFiles | None = None,
) -> None:
    """The checkpoint takes its name only when all ranks have written, synced and checked theirs."""
    folder, is_first = path.parent, coordinator.rank == 0
    partial = folder / checkpoints.PARTIAL

    def prepare() -> None:
        if is_first:
            checkpoints.clear_up(folder)
            partial.mkdir(parents=True)

    def write() -> dict[str, Any]:
        parts = contents.files.items()
        entries = {name: _write_part(partial / name, part, abandoned) for name, part in parts}
        for pattern in (f"__{coordinator.rank}_*", ".metadata")[: 1 + is_first]:
            for shard in partial.glob(f"{sharded.FOLDER}/{pattern}"):
                entries[f"{sharded.FOLDER}/{shard.name}"] = manifest.entry_for(shard)
                manifest.sync_folder(shard.parent)
        return entries

    def commit() -> None:
        if is_first:
            summary = contents.summary | {
                "run_files": (copies or RunFiles()).add(contents.run_files, partial, path)
            }
            manifest.write_manifest(partial, summary, files)
            partial.rename(path)
            manifest.sync_folder(folder)
            manifest.sync_folder(folder.parent)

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


def _write_part(
    path: Path, content: Mapping[str, Any], abandoned: threading.Event
) -> dict[str, Any]:
    """Write, sync and read back one file. Returns its entry for the manifest."""
    with open(path, "wb") as file:
        hashing = _Hashing(file, abandoned)
        try:
            torch.save({"format": manifest.FORMAT, **content}, hashing)  # type: ignore[arg-type]
        except Exception:
            if hashing.error is None:
                raise
        if hashing.error is not None:  # torch's own error hides the cause.
            raise hashing.error
        entry = {"bytes": file.tell(), "xxh3_64": hashing.digest.hexdigest()}
        file.flush()
        os.fsync(file.fileno())
    try:
        manifest.check_file(path, entry)
    except manifest.Damaged as damage:
        raise OSError(f"{damage}, straight after it was written") from None
    return entry


def read_part(path: Path, is_mapped: bool = False) -> dict[str, Any]:
    """Copy whatever is kept of a mapped file, since it is deleted later."""
    location = mapped.mark if is_mapped else "cpu"
    try:
        content: dict[str, Any] = torch.load(path, location, weights_only=True, mmap=is_mapped)
    except pickle.UnpicklingError as error:
        raise RuntimeError(
            f"{path} holds something that cannot be loaded without running code. If the script "
            "that wrote it called torch.serialization.add_safe_globals, do the same here."
        ) from error
    return content


class _Hashing:
    """A file that computes the checksum of what is written, and remembers why a write failed."""

    def __init__(self, file: BinaryIO, abandoned: threading.Event) -> None:
        self._file, self._abandoned = file, abandoned
        self._sent = 0
        self.digest = xxhash.xxh3_64()
        self.error: BaseException | None = None

    def write(self, data: memoryview) -> int:
        if self.error is None:
            try:
                if self._abandoned.is_set():
                    raise InterruptedError("the write was abandoned")
                self._file.write(data)
                self.digest.update(data)
                self._send_ahead()
            except BaseException as error:
                self.error = error  # Raised through torch's writer, it can abort the process.
        return len(data)

    def flush(self) -> None:
        pass

    def _send_ahead(self) -> None:
        """Have the disk begin on what there is, so that less is left for `fsync` to wait for."""
        length = self._file.tell() - self._sent
        if length >= _FLUSH_BYTES and hasattr(os, "posix_fadvise"):
            # For pages that are still dirty, this starts the writing and drops nothing.
            os.posix_fadvise(self._file.fileno(), self._sent, length, os.POSIX_FADV_DONTNEED)
            self._sent += length
