"""Opens a run for reading, in a local folder or at a URL."""

import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from stoker.storage import checkpoints, disk
from stoker.storage.checkpoints import Checkpoints
from stoker.storage.choosing import Check, Found, newest_whole
from stoker.storage.config import without_passwords
from stoker.storage.folder import Name
from stoker.storage.manifest import MANIFEST, Damaged
from stoker.storage.mirror import Mirror
from stoker.storage.remote import Remote
from stoker.storage.remote_checkpoints import RemoteCheckpoints
from stoker.storage.scratch import url_of
from stoker.storage.urls import path_or_url


class Opened(NamedTuple):
    """`path` is the user's own, or a temporary copy of what was fetched from the `remote`."""

    path: Path
    remote: Remote | None

    @property
    def shown(self) -> str:
        return str(self.path) if self.remote is None else self.remote.shown

    def parent(self) -> "Opened":
        return Opened(self.path.parent, self.remote and self.remote.parent())

    def child(self, name: str) -> "Opened":
        return Opened(self.path / name, self.remote and self.remote.child(name))

    def is_file(self) -> bool:
        return disk.is_file(self.path) if self.remote is None else self.remote.is_file("")

    def exists(self) -> bool:
        return disk.exists(self.path) if self.remote is None else bool(self.remote.list())

    def as_checkpoints(self) -> Checkpoints:
        if self.remote is None:
            return Checkpoints(self.path)
        return RemoteCheckpoints(self.path, self.remote)

    def fetch(self, wanted: Callable[[str], bool]) -> None:
        """Those files of the run that are wanted. If this is one file, it and those beside it."""
        if self.remote is None:
            return
        if self.is_file():
            self.parent().fetch(lambda name: name == self.path.name or wanted(name))
        elif self.exists():
            Mirror(self.remote, self.path).pull(wanted)


@contextmanager
def opened(name: Name, follows_mirror: bool = False) -> Iterator[Opened]:
    """`follows_mirror`: take a path in the working folder of a run at a URL for that URL."""
    given = path_or_url(name)
    if follows_mirror and isinstance(given, Path):
        given = url_of(given) or given
    if isinstance(given, Path):
        yield Opened(given, None)
        return
    with tempfile.TemporaryDirectory(prefix="stoker-", ignore_cleanup_errors=True) as scratch:
        parts = without_passwords(given).rpartition("://")[2].replace(":", "_").split("/")
        usable = ((part.strip(".") and part) or "_" for part in parts)
        place = Opened(Path(scratch, "_", *usable), Remote(given))
        try:
            yield place
        except (FileNotFoundError, ValueError) as error:
            if scratch in (text := str(error)):
                error.args = (text.replace(str(place.path.parent), place.shown.rpartition("/")[0]),)
            raise


def find_checkpoint(place: Opened, asker: str, check: Check) -> Found:
    """The checkpoint at this place, or the newest whole one if it is a run's folder."""
    inside = place.child(checkpoints.FOLDER).as_checkpoints()
    if found := newest_whole(inside, inside.stored, check):
        return found
    if place.child(MANIFEST).is_file():
        if place.remote is None and not place.path.name.strip("."):
            place = Opened(place.path.resolve(), None)
        store = place.parent().as_checkpoints()
        try:
            return Found(store, place.path.name, check(store, place.path.name), [])
        except Damaged as damage:
            is_bare = set(disk.names_in(place.path)) == {MANIFEST, checkpoints.MARKER}
            hint = f" In a bucket its files are in ../{checkpoints.SHARED}, so copy that too."
            problem = f"the checkpoint {place.shown} is damaged: {damage}.{hint * is_bare}"
            raise RuntimeError(problem) from None
    store = place.as_checkpoints()
    if found := newest_whole(store, store.stored, check):
        return found
    raise FileNotFoundError(
        f"{place.shown} {'has no checkpoint' if place.exists() else 'does not exist'}. Give "
        f"{asker} the folder that was given as Engine(step, out=...), with a Checkpoint attached."
    )
