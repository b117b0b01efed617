"""Writes and reads the torch files of a checkpoint."""

import os
import pickle
import threading
from collections.abc import Mapping
from pathlib import Path
from typing import Any, BinaryIO

import torch
import xxhash

from stoker.storage.manifest import FORMAT, Damaged, check_file

_FLUSH_BYTES = 2**24


def write_part(
    path: Path, content: Mapping[str, Any], abandoned: threading.Event
) -> dict[str, Any]:
    """Write, sync and read back one file. Returns its entry for the manifest."""
    with open(path, "wb") as file:
        hashing = _Hashing(file, abandoned)
        try:
            torch.save({"format": FORMAT, **content}, hashing)  # type: ignore[arg-type]
        except Exception:
            if hashing.error is None:
                raise
        if hashing.error is not None:  # torch's own error hides the cause.
            raise hashing.error
        entry = {"bytes": file.tell(), "xxh3_64": hashing.digest.hexdigest()}
        file.flush()
        os.fsync(file.fileno())
    try:
        check_file(path, entry)
    except Damaged as damage:
        raise OSError(f"{damage}, straight after it was written") from None
    return entry


def read_part(path: Path) -> dict[str, Any]:
    try:
        # Not mapped: an optimizer would keep the tensors, and the file is deleted later.
        content: dict[str, Any] = torch.load(path, "cpu", weights_only=True, mmap=False)
    except pickle.UnpicklingError as error:
        raise RuntimeError(
            f"{path} holds something that cannot be loaded without running code. If the script "
            "that wrote it called torch.serialization.add_safe_globals, do the same here."
        ) from error
    return content


class _Hashing:
    """A file that sums what is written to it, and remembers why a write failed."""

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
