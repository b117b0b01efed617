"""Lets one run at a time use a folder."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from filelock import FileLock, Timeout

from stoker.engine import Engine


@contextmanager
def locked(engine: Engine) -> Iterator[None]:
    """Rank 0 holds the lock for all."""
    path, coordinator = engine.files.path(".lock"), engine.ranks.coordinator

    def take() -> None:
        if coordinator.rank == 0:
            path.parent.mkdir(parents=True, exist_ok=True)
            try:
                held.enter_context(FileLock(path).acquire(blocking=False))
            except Timeout:
                raise RuntimeError(
                    f"another run is using {engine.out}. Wait for it, or choose another out=."
                ) from None

    def look() -> None:
        if not path.exists():
            raise ValueError(
                f"rank {coordinator.rank} has {engine.files.root} as out=, which is not rank 0's "
                "folder. Give all ranks the same one, on a file system that they share."
            )

    with ExitStack() as held:
        coordinator.run_on_all("the folder's lock", take)
        coordinator.run_on_all("the folder's lock", look)
        yield
