"""Keeps a run's local folder and its URL in step. The checkpoints go their own way."""

import os
import shutil
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

from stoker.storage import checkpoints, disk, patches
from stoker.storage.budget import TimeBudget
from stoker.storage.remote import Listed, Remote
from stoker.storage.remote_checkpoints import RemoteCheckpoints
from stoker.storage.retries import retry
from stoker.storage.workers import for_each

EARLIER, LOCK, STARTS = "earlier", ".lock", ".starts"

_NOT_MIRRORED = (checkpoints.FOLDER, STARTS, patches.FOLDER)
_BYTES_PER_SECOND = 2**17  # Of the run, that sending grown files whole may take.
_CLOCK_TICK_NS = 2 * 10**9  # The coarsest that a file system has.


@dataclass
class _Known:
    """A file as the bucket has it, with its patches."""

    version: patches.Version
    signature: disk.Signature | None  # Of the local file. None if it was too new to be trusted.
    listed: str | None  # The bucket's own word for its version. None until that is listed.
    is_sent: bool  # By this start, which may then patch it.


class Mirror:
    """Only files that it has fetched or sent are ever deleted, and only if they are gone here."""

    def __init__(self, remote: Remote, root: Path) -> None:
        self.root, self._remote = root, remote
        self.url, self.shown = remote.url, remote.shown
        self.start: int | None = None
        """The number that this process has claimed, or that its rank 0 has."""
        self.runs = 0
        """The calls of `run` that are under way. Only the outermost fetches and sends."""
        self.is_owner = True
        """Whether it claims the URL and sends patches. Only rank 0 of a training run does."""
        self.may_send = False
        """Whether the last call of `run` was accepted there."""
        self.is_superseded = False
        self._latest_start = self._patch_count = 0
        self._known: dict[str, _Known] = {}
        self._patches: dict[str, bytes | None] = {}  # Those in the bucket. None if they are ours.
        self._patched: set[str] = set()
        self._budget = TimeBudget(share=0.02, allowance=0.05)
        self._lock = threading.Lock()

    def checkpoints(self) -> RemoteCheckpoints:
        remote = self._remote.child(checkpoints.FOLDER)
        return RemoteCheckpoints(self.root / checkpoints.FOLDER, remote, self.check_claim)

    def pull(self, wanted: Callable[[str], bool] = lambda name: True) -> None:
        """Fetch what has changed in the bucket. A local change that has not been sent stays."""
        with self._lock:
            listed = self._remote.list()
            self._latest_start = _latest_start(listed, f"{STARTS}/")
            if self.start is not None and self.start != self._latest_start:
                self._forget()
            disk.make_folder(self.root)
            for folder in _left_empty(listed):
                disk.make_folder(self.root / folder)
            changed = self._differences()[0]
            for name in self._known.keys() - listed.keys() - changed:
                disk.remove(self.root / name)
                del self._known[name]
            versions = {name: known.listed for name, known in self._known.items()}
            names = (name for name in _of_the_run(listed) if wanted(name) and name not in changed)
            outdated = [name for name in names if versions.get(name) != listed[name].version]
            for_each(outdated, lambda name: self._download(name, listed[name]))
            self._apply_patches(sorted(n for n in listed if n.startswith(f"{patches.FOLDER}/")))

    def claim(self) -> None:
        """Take the next start number, which makes an earlier run that is still alive stop."""
        if self.start is not None or not self.is_owner:
            return
        number = self._latest_start + 1
        if not self._remote.create(f"{STARTS}/{number:06}", uuid.uuid4().hex.encode()):
            raise RuntimeError(
                f"another run is using {self.shown}: it has just started. Wait for it, or choose "
                "another out=."
            )
        self.start = number
        if number > 1:  # The earlier run may have sent more since.
            self.pull()
            self.check_claim()

    def check_claim(self) -> None:
        if self.is_superseded or (
            self.start is not None and _latest_start(self._remote.list(STARTS), "") > self.start
        ):
            self.is_superseded = True
            raise RuntimeError(
                f"another run is using {self.shown}: it started later, so this one stops, and has "
                "changed nothing there since. For a run of its own, choose another out=."
            )

    def has_changes(self) -> bool:
        with self._lock:
            return (self.is_owner and bool(self._patches)) or any(self._differences())

    def push(self, whole: bool = False) -> None:
        """Send what has changed. Unless `whole`, a file that has grown may be sent as a patch."""
        with self._lock:
            self._push(*self._differences(), whole)
            if whole and any(known.listed is None for known in self._known.values()):
                for name, each in self._remote.list().items():
                    if name in self._known and self._known[name].listed is None:
                        self._known[name].listed = each.version

    def _push(self, changed: set[str], gone: set[str], whole: bool) -> None:
        catches_up = self.is_owner and (whole or not self._budget.spent)
        if not (changed or gone or (catches_up and self._patches)):
            return
        self.check_claim()
        small = {} if catches_up or not self.is_owner else self._as_patches(changed)
        rest = changed - small.keys()
        if self.is_owner and self._patched & (rest | gone):  # Its patches must not stay.
            catches_up, small, rest = True, {}, changed
        rest |= self._patched - gone if catches_up else set()
        # What was moved aside goes before its place is taken, and an index before what it lists.
        moved = {name for name in rest if name.startswith(f"{EARLIER}/")}
        hidden = {name for name in rest - moved if name.rpartition("/")[2][0] == "."}
        grown = {name for name in rest if catches_up and self._is_patchable(name)}
        for_each(moved, self._upload)
        if small:
            self._send_patches(small)
        for group in (hidden, rest - moved - hidden):
            for_each(group - grown, self._upload)
            with self._budget:
                for_each(group & grown, self._upload)
        self._budget.charge(sum(self._known[n].version.size for n in grown) / _BYTES_PER_SECOND)
        for_each(gone, self._delete)
        if catches_up:
            for_each(self._patches, self._remote.delete)
            self._patches, self._patched = {}, set()

    def _is_patchable(self, name: str) -> bool:
        known = self._known.get(name)
        return known is not None and known.is_sent and known.version.size >= patches.LEAST_BYTES

    def _as_patches(self, names: set[str]) -> dict[str, tuple[_Known, patches.Patch]]:
        found = {}
        for name in filter(self._is_patchable, names):
            with suppress(FileNotFoundError):
                old, signature = self._known[name], self._signature(name)
                version, chunks = patches.compare(self.root / name, old.version)
                if chunks is not None:
                    patch = patches.Patch(name, old.version.checksum, version.size, chunks)
                    found[name] = _Known(version, signature, old.listed, True), patch
        return found

    def _send_patches(self, found: dict[str, tuple[_Known, patches.Patch]]) -> None:
        self._patch_count += 1
        name = f"{patches.FOLDER}/{self.start or 0:06}-{self._patch_count:09}"
        # Noted first: a write that fails may have arrived, and then these files must go whole.
        self._patches[name] = None
        self._patched |= found.keys()
        for each in found:
            self._known[each].is_sent = False
        self._remote.write(name, patches.encode([patch for _, patch in found.values()]))
        self._known |= {each: known for each, (known, _) in found.items()}

    def _apply_patches(self, names: list[str]) -> None:
        earlier, self._patches = self._patches, {}
        for name in names:
            with suppress(FileNotFoundError):  # A live run has caught up.
                self._patches[name] = earlier[name] if name in earlier else self._remote.read(name)
        theirs = {name: content for name, content in self._patches.items() if content is not None}
        if theirs and len(theirs) == len(self._patches):
            changed = self._differences()[0]
            self._patched = patches.apply(self.root, theirs) & self._known.keys()
            for name in self._patched - changed:
                self._note(name, self._known[name].listed)

    def _upload(self, name: str) -> None:
        """From a copy, since the run may write on."""
        with TemporaryDirectory(dir=self.root.parent, ignore_cleanup_errors=True) as staged:
            path, signature = self.root / name, self._signature(name)
            try:
                copy = retry(lambda: shutil.copyfile(path, Path(staged, path.name)), path)
            except FileNotFoundError:
                return
            self._remote.upload(copy, name)
            self._known[name] = _Known(patches.version_of(copy), signature, None, True)

    def _download(self, name: str, listed: Listed) -> None:
        with suppress(FileNotFoundError):  # A live run has just deleted it.
            self._remote.download(name, self.root / name)
            if listed.modified is not None:
                with suppress(OSError):
                    os.utime(self.root / name, (listed.modified, listed.modified))
            self._note(name, listed.version)

    def _note(self, name: str, listed: str | None) -> None:
        version = patches.version_of(self.root / name)
        self._known[name] = _Known(version, self._signature(name), listed, False)

    def _delete(self, name: str) -> None:
        self._remote.delete(name)
        del self._known[name]

    def _forget(self) -> None:
        """Another run has had the URL since, so nothing here is to be sent."""
        disk.remove(self.root)
        self.start, self.is_superseded = None, False
        self._known, self._patches, self._patched = {}, {}, set()

    def _signature(self, name: str) -> disk.Signature | None:
        found = disk.status(self.root / name)
        is_settled = found is not None and abs(time.time_ns() - found.st_mtime_ns) > _CLOCK_TICK_NS
        return disk.signature(found) if found and is_settled else None

    def _differences(self) -> tuple[set[str], set[str]]:
        """The files here that are new or have changed, and those that are gone."""
        names = list(self._local())
        return set(filter(self._has_changed, names)), self._known.keys() - names

    def _has_changed(self, name: str) -> bool:
        known, signature, path = self._known.get(name), self._signature(name), self.root / name
        if known is not None and (signature is None or signature != known.signature):
            with suppress(FileNotFoundError):
                has_size = retry(path.stat, path).st_size == known.version.size
                if not has_size or patches.version_of(path) != known.version:
                    return True
                known.signature = signature
        return known is None

    def _local(self, folder: str = "") -> Iterator[str]:
        def scan() -> list[tuple[str, bool, bool]]:
            with os.scandir(self.root / folder) as entries:
                return [(e.name, e.is_dir(follow_symlinks=False), e.is_file()) for e in entries]

        if not folder and self.start is not None and not disk.exists(self.root.parent / LOCK):
            # Then a missing file is not one that the run has deleted.
            raise FileNotFoundError(
                f"{self.root.parent}, the working folder of {self.shown}, has been deleted. Set "
                "TMPDIR to a folder that is not cleared while the run lasts, and run again."
            )
        with suppress(FileNotFoundError):
            for name, is_folder, is_file in retry(scan, self.root / folder):
                if is_folder and folder + name not in _NOT_MIRRORED:
                    yield from self._local(f"{folder}{name}/")
                elif is_file and not _stays_local(name):
                    yield folder + name


def _stays_local(name: str) -> bool:
    return name == LOCK or (name.startswith(".") and name.endswith(".partial"))


def _of_the_run(names: dict[str, Listed]) -> list[str]:
    """Without those of earlier runs, and of runs at URLs below this one."""
    below = {name.partition(f"/{STARTS}/")[0] for name in names if f"/{STARTS}/" in name}
    others = tuple(f"{folder}/" for folder in (*_NOT_MIRRORED, EARLIER, *below))
    return [n for n in names if not n.startswith(others) and not _stays_local(n.rpartition("/")[2])]


def _left_empty(names: dict[str, Listed]) -> set[str]:
    """Folders of which it matters that they exist, as for the number of the next earlier run."""
    earlier = (name.split("/") for name in names if name.startswith(f"{EARLIER}/"))
    saved = {checkpoints.FOLDER for name in names if name.startswith(f"{checkpoints.FOLDER}/")}
    return saved | {"/".join(parts[:2]) for parts in earlier if len(parts) > 2}


def _latest_start(names: dict[str, Listed], prefix: str) -> int:
    numbers = (name.removeprefix(prefix) for name in names if name.startswith(prefix))
    return max((int(number) for number in numbers if number.isdecimal()), default=0)
