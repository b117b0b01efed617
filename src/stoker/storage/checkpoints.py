"""A run's `checkpoints` folder: lists, checks, adds and deletes the checkpoints in it."""

import errno
import os
import re
import threading
from collections.abc import Collection, Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from stoker.storage import disk, manifest
from stoker.storage.blocks import NewFile
from stoker.storage.manifest import MANIFEST, Damaged, Entry, Manifest
from stoker.storage.retries import retry
from stoker.storage.workers import for_each

FOLDER = "checkpoints"
MARKER = ".stoker"
SHARED = "shared"
"""Where a bucket keeps the files of all its checkpoints, since it has no links."""

_NAME = re.compile(r"(\d+)-iteration-(\d+)")
_LEFT_BY_FORMAT_1 = (".partial", ".discarded-")


class Stored(NamedTuple):
    serial: int
    iteration: int
    name: str


def stored_as(name: str) -> Stored | None:
    match = _NAME.fullmatch(name)
    return Stored(int(match[1]), int(match[2]), name) if match else None


class Checkpoints:
    """On a file system. Checkpoints are known by their names, and `shown` is for messages."""

    syncs = True

    def __init__(self, folder: Path, shown: str | None = None) -> None:
        self.folder, self.shown = folder, str(folder) if shown is None else shown
        self.abandoned = threading.Event()
        """Set it to have a save in another thread give up."""
        self._checked: dict[str, disk.Signature | None] = {}  # Of the files that were whole.
        self._passed_over: set[str] = set()

    def stored(self) -> list[Stored]:
        """Newest first. Anything else in the folder is unfinished or the user's."""
        contents = self._contents().items()
        names = {name for name, files in contents if _is_committed(files)} - self._passed_over
        return sorted(filter(None, map(stored_as, names)), reverse=True)

    def manifest(self, name: str) -> Manifest:
        try:
            content = self._read_manifest(name)
        except (FileNotFoundError, IsADirectoryError, NotADirectoryError):
            raise Damaged(f"{MANIFEST} is missing") from None
        return manifest.parse(content, f"{self.shown}/{name}")

    def whole_manifest(self, name: str) -> Manifest | None:
        with suppress(Damaged):
            return self.manifest(name)
        return None

    def saved_at(self, name: str) -> float:
        return (self.folder / name / MANIFEST).stat().st_mtime

    def sizes(self, name: str, files: Collection[str]) -> dict[str, int]:
        """Of those of these files that are there."""
        found = {file: disk.status(self.locate(name, file)) for file in files}
        return {file: each.st_size for file, each in found.items() if each}

    def locate(self, name: str, file: str) -> Path:
        """A copy of a bucket has a checkpoint's files beside it."""
        own, shared = self.folder / name / file, self.folder / SHARED / file
        return own if disk.exists(own) or not disk.exists(shared) else shared

    def fetch(self, name: str, files: Mapping[str, Entry]) -> None:
        """Make sure that `locate` finds these files, if the checkpoint has them."""

    def damages(self, name: str, files: Mapping[str, Entry]) -> dict[str, str]:
        """What is wrong with each of these files that is not whole."""
        self.fetch(name, files)
        found: dict[str, str] = {}

        def check(file: str) -> None:
            try:
                self._check(self.locate(name, file), files[file])
            except Damaged as damage:
                found[file] = str(damage)

        for_each(files, check)
        return {file: found[file] for file in files if file in found}

    def repaired(self, name: str, file: str) -> None:
        """A file in the checkpoint's own folder has been written anew."""

    def pass_over(self, name: str) -> None:
        """Rename a damaged checkpoint, so that the user can look at it and `keep` ignores it."""
        target = self.folder / f"damaged-{name}"
        while disk.exists(target):
            target = target.with_name(f"damaged-{target.name}")
        try:
            disk.move(self.folder / name, target)
        except OSError:  # A mounted bucket renames no folder.
            self._passed_over.add(name)

    def last_serial(self) -> int:
        """The user's files count, and unfinished ones: NFS may remember what a name led to."""
        names = [*self._contents(), *disk.names_in(self.folder)]
        return max((s.serial for s in map(stored_as, names) if s), default=0)

    def clear_up(self) -> None:
        """Delete what a killed run was writing or deleting."""
        for name, files in self._contents().items():
            if not files or (MARKER in files and MANIFEST not in files):
                self._remove(name)
        for name in disk.names_in(self.folder):
            if name.startswith(_LEFT_BY_FORMAT_1):
                disk.remove(self.folder / name)

    def begin(self, name: str) -> None:
        """On rank 0, before any rank adds a file."""
        disk.make_folder(self.folder / name)
        self._mark(name)

    def enter(self, name: str) -> None:
        """On each rank, before it adds its files."""
        if not disk.appears(marker := self.folder / name / MARKER):
            raise _not_shared("this rank cannot see rank 0's file", marker)

    def reuse(self, earlier: str, name: str, file: str, entry: Entry) -> bool:
        """Give a checkpoint a file of an earlier one. False if it is damaged, or links fail."""
        try:
            if self._checked.get(file) != _signature(source := self.locate(earlier, file)):
                self._check(source, entry)
            os.link(source, self.folder / name / file)
        except (Damaged, OSError):
            return False
        return True

    def add(self, name: str, new: Collection[NewFile], reused: Collection[str]) -> None:
        for_each(new, lambda file: self._write(name, file))

    def commit(self, name: str, content: Manifest) -> None:
        """On rank 0, once all ranks have added their files."""
        folder = self.folder / name
        for file in content["files"].keys() - disk.names_in(folder):
            if not disk.appears(folder / file):
                raise _not_shared("rank 0 cannot see a file that another rank wrote", folder / file)

        def attempt() -> None:
            # A new marker gives a second `fsync` of the folder something to write.
            self._mark(name)
            disk.sync_folder(folder)
            disk.replace(folder / MANIFEST, lambda file: file.write(manifest.encode(content)))
            for each in (folder, self.folder, self.folder.parent):
                disk.sync_folder(each)

        retry(attempt, folder / MANIFEST)

    def leave(self, name: str, content: Manifest) -> None:
        """On each rank, after the commit."""
        self._checked = {f: self._checked[f] for f in content["files"] if f in self._checked}

    def discard(self, name: str) -> None:
        """On rank 0, after a save has failed."""
        with suppress(OSError):
            self.delete(name, None)

    def delete(self, name: str, content: Manifest | None) -> None:
        """One without a whole manifest goes only if it is marked as Stoker's."""
        if content is not None and content["format"] == 1:
            self._mark(name)
        if disk.exists(self.folder / name / MARKER):
            self._remove(name)

    def _contents(self) -> dict[str, Collection[str]]:
        """The files in each folder that has the name of a checkpoint."""
        paths = (self.folder / name for name in disk.names_in(self.folder) if stored_as(name))
        return {path.name: disk.names_in(path) for path in paths if disk.is_folder(path)}

    def _read_manifest(self, name: str) -> bytes:
        return disk.read(self.folder / name / MANIFEST)

    def _mark(self, name: str) -> None:
        retry((marker := self.folder / name / MARKER).touch, marker)

    def _write(self, name: str, file: NewFile) -> None:
        if self.abandoned.is_set():
            raise InterruptedError("the write was abandoned")
        file.write(self.folder / name, self.syncs)
        self._checked[file.name] = _signature(self.folder / name / file.name)

    def _check(self, path: Path, entry: Entry) -> None:
        signature = _signature(path)
        manifest.check_file(path, entry)
        self._checked[path.name] = signature

    def _remove(self, name: str) -> None:
        """The manifest first and the marker last, so that a kill leaves it unfinished."""
        folder = self.folder / name
        files = [] if folder.is_symlink() else disk.names_in(folder)  # The user may have moved it.
        for file in sorted(files, key=lambda f: (f != MANIFEST, f == MARKER)):
            disk.remove(folder / file)
        disk.remove(folder)


def _is_committed(files: Collection[str]) -> bool:
    """Format 1 was renamed into place whole, so there a missing manifest is damage."""
    return MANIFEST in files or (MARKER not in files and {"objects.pt", "rank-0.pt"} <= {*files})


def _not_shared(problem: str, path: Path) -> OSError:
    fix = "out= must be on a disk that all ranks share, or be a URL"
    return FileNotFoundError(errno.ENOENT, f"{problem} ({fix})", str(path))


def _signature(path: Path) -> disk.Signature | None:
    return disk.signature(found) if (found := disk.status(path)) else None
