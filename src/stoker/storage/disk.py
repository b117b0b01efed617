"""Calls to the file system that outlast a passing fault, and never take one for a missing file.

`Path.exists` and its like do, from Python 3.14.
"""

import errno
import os
import shutil
import stat
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from stoker.storage.retries import ON_SHARED_DISK, Result, patience, retry

Signature = tuple[int, int, int]

_NO_FOLDER_SYNC = (errno.EINVAL, errno.ENOTSUP, errno.ENOSYS, errno.EACCES, errno.EPERM)
_MISSING = (FileNotFoundError, NotADirectoryError)


def status(path: Path, follow_symlinks: bool = True) -> os.stat_result | None:
    try:
        return retry(lambda: os.stat(path, follow_symlinks=follow_symlinks), path)
    except _MISSING:
        return None


def exists(path: Path) -> bool:
    """Also as a dangling link."""
    return status(path, follow_symlinks=False) is not None


def is_file(path: Path) -> bool:
    return (found := status(path)) is not None and stat.S_ISREG(found.st_mode)


def is_folder(path: Path) -> bool:
    return (found := status(path)) is not None and stat.S_ISDIR(found.st_mode)


def signature(found: os.stat_result) -> Signature:
    """It changes when the file does, unless that is within one tick of the clock."""
    return found.st_size, found.st_mtime_ns, found.st_ino


def names_in(folder: Path) -> list[str]:
    try:
        return retry(lambda: os.listdir(folder), folder)
    except _MISSING:
        return []


def appears(path: Path) -> bool:
    """Wait for what another machine has made. NFS forgets that it was missing on a listing."""

    def look() -> None:
        if not exists(path):
            for folder in reversed(path.parents):
                with suppress(OSError):
                    os.listdir(folder)
            os.stat(path)

    try:
        retry(look, path, patience(ON_SHARED_DISK), lambda error: isinstance(error, _MISSING))
    except _MISSING:
        return False
    return True


def read(path: Path) -> bytes:
    return retry(path.read_bytes, path)


def read_with(path: Path, read: Callable[[BinaryIO], Result]) -> Result:
    """After a fault, `read` gets the file again from its start."""

    def attempt() -> Result:
        with open(path, "rb") as file:
            return read(file)

    return retry(attempt, path)


def make_folder(folder: Path) -> None:
    if not is_folder(folder):
        retry(lambda: folder.mkdir(parents=True, exist_ok=True), folder)


def partial_of(path: Path) -> Path:
    """A fixed name, so that the next write clears up after one that was killed."""
    return path.with_name(f".{path.name}.partial")


def replace(path: Path, write: Callable[[BinaryIO], object], sync: bool = True) -> None:
    """No reader sees a part of the new file. `write` is called again after a fault."""
    partial = partial_of(path)

    def attempt() -> None:
        try:
            with open(partial, "wb") as file:
                write(file)
                if sync:
                    file.flush()
                    os.fsync(file.fileno())
            os.replace(partial, path)
        except BaseException:
            with suppress(OSError):
                partial.unlink()
            raise

    make_folder(path.parent)
    retry(attempt, path)


def move(path: Path, target: Path) -> None:
    make_folder(target.parent)
    retry(lambda: os.rename(path, target), path)


def remove(path: Path) -> None:
    """A file, or a folder with all in it. It need not exist."""
    found = status(path, follow_symlinks=False)
    if found is not None:
        with suppress(FileNotFoundError):
            retry(lambda: (shutil.rmtree if stat.S_ISDIR(found.st_mode) else os.unlink)(path), path)


def sync_folder(folder: Path) -> None:
    """Make the names in it outlast a power cut, on file systems that can.

    It is not tried again, since a second `fsync` may succeed with nothing written.
    """
    if os.name != "posix":  # Windows cannot open a folder, and need not.
        return
    try:
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
    except OSError as error:
        if error.errno not in _NO_FOLDER_SYNC:
            error.filename = os.fspath(folder)
            raise
