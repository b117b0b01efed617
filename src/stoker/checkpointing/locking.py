"""Lets one run at a time use a folder."""

import errno
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from filelock import FileLock, Timeout

from stoker.checkpointing.ranks import run_on_rank_0
from stoker.engine import Engine
from stoker.messages import warn
from stoker.storage import disk
from stoker.storage.mirror import LOCK
from stoker.storage.retries import may_pass, retry

_NO_LOCKS = (errno.ENOSYS, errno.ENOLCK, errno.ENOTSUP)
_READ_ONLY = (errno.EROFS, errno.EACCES, errno.EPERM)


@contextmanager
def locked(engine: Engine) -> Iterator[OSError | None]:
    """Rank 0 holds the lock for all. In a read-only folder, it yields the error for a save."""
    files, coordinator = engine.files, engine.ranks.coordinator
    path = files.path(LOCK)
    # Without its fallback to a marker, which a kill would leave behind for good.
    lock = FileLock(path, fallback_to_soft=False)

    def passes(error: Exception) -> bool:
        is_answer = getattr(error, "errno", None) in (*_NO_LOCKS, *_READ_ONLY)
        # filelock makes the folder again, and from Python 3.14 `mkdir` reports a failed `stat` so.
        is_fault = may_pass(error) or isinstance(error, FileExistsError)
        return is_fault and not is_answer and not isinstance(error, Timeout)

    def take() -> OSError | None:
        disk.make_folder(path.parent)
        try:
            retry(lambda: lock.acquire(blocking=False), path, passes=passes)
        except Timeout:
            raise RuntimeError(
                f"another run is using {files.location}. Wait for it, or choose another out=."
            ) from None
        except OSError as error:
            if error.errno in _READ_ONLY:
                return OSError(
                    error.errno,
                    f"{files.location} is read-only ({error.strerror}), so the run cannot go on "
                    "there. Choose another out=, and give Checkpoint this one as start_from=.",
                )
            if error.errno not in _NO_LOCKS:
                raise
            warn(
                f"the file system of {files.location} has no locks ({error.strerror}). The run "
                "goes on without one, so take care that no second run uses that folder."
            )
            retry(path.touch, path)
        return None

    def look() -> None:
        if coordinator.rank and files.mirror is None and not disk.appears(path):
            raise ValueError(
                f"rank {coordinator.rank} has {files.root} as out=, which is not rank 0's folder. "
                "Give all ranks the same one, on a file system that they share, or a URL."
            )

    try:
        read_only = run_on_rank_0(coordinator, "the folder's lock", take)
        if read_only is None:
            coordinator.run_on_all("the folder's lock", look)
        yield read_only
    finally:
        with suppress(OSError):
            retry(lock.release, path)
