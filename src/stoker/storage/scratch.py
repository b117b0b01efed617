"""The temporary folders in which runs at URLs work: one for each URL in each process."""

import concurrent.futures.thread  # noqa: F401  (See `mirror_of`.)
import os
import shutil
import tempfile
import threading
from contextlib import suppress
from pathlib import Path

from filelock import FileLock

from stoker.messages import say
from stoker.storage import disk
from stoker.storage.manifest import is_inside
from stoker.storage.mirror import LOCK, Mirror
from stoker.storage.remote import Remote
from stoker.storage.retries import retry

_PREFIX, _IN_USE = "stoker-run-", ".in-use"

_mirrors: dict[tuple[int, str], Mirror] = {}
_locks: dict[Path, FileLock] = {}  # By the folder that each shows to be in use.


def mirror_of(url: str) -> Mirror:
    if (key := (os.getpid(), url)) not in _mirrors:
        remote = Remote(url)
        _delete_abandoned()
        scratch = Path(retry(lambda: tempfile.mkdtemp(prefix=_PREFIX), tempfile.gettempdir()))
        lock = FileLock(scratch / LOCK, thread_local=False, fallback_to_soft=False)
        _locks[scratch] = lock
        with suppress(OSError):  # Without a lock, no other process deletes it.
            lock.acquire(blocking=False)
            (scratch / _IN_USE).touch()
        retry((scratch / LOCK).touch, scratch)
        name = url.rpartition("/")[2]
        is_usable = is_inside(name) and not name.startswith(".")
        mirror = _mirrors[key] = Mirror(remote, scratch / (name if is_usable else "run"))
        # Before executors are shut down, which fsspec needs. `atexit` would be after that.
        threading._register_atexit(_close, mirror, os.getpid())  # type: ignore[attr-defined]  # noqa: SLF001
    return _mirrors[key]


def url_of(path: Path) -> str | None:
    """The URL that a path in one of these folders stands for."""
    for mirror in _mirrors.values():
        if path.absolute().is_relative_to(mirror.root):
            return "/".join([mirror.url, *path.absolute().relative_to(mirror.root).parts])
    return None


def _close(mirror: Mirror, pid: int) -> None:
    """Send what the script has written since its last run, such as an exported model."""
    if pid != os.getpid():
        return
    scratch = mirror.root.parent
    try:
        if mirror.may_send and mirror.has_changes():
            mirror.claim()
            mirror.push(whole=True)
    except (OSError, RuntimeError) as error:
        if not mirror.is_superseded:
            disk.remove(scratch / _IN_USE)
            say(f"Not all files of the run were sent: {error} They are in {mirror.root}.")
            return
    _locks.pop(scratch).release()
    shutil.rmtree(scratch, ignore_errors=True)


def _delete_abandoned() -> None:
    """Those of killed processes, which would fill the disk of a job that is often requeued."""
    for marker in Path(tempfile.gettempdir()).glob(f"{_PREFIX}*/{_IN_USE}"):
        if marker.parent not in _locks:  # On NFS, a process may take its own lock twice.
            lock = FileLock(marker.with_name(LOCK), fallback_to_soft=False)
            with suppress(OSError), lock.acquire(blocking=False):
                shutil.rmtree(marker.parent)
