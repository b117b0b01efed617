"""The checkpoints under a URL. A local folder has the files of the one that is in use."""

import time
from collections import Counter
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from pathlib import Path

from stoker.storage import disk, manifest
from stoker.storage.blocks import NewFile
from stoker.storage.budget import TimeBudget
from stoker.storage.checkpoints import MARKER, SHARED, Checkpoints, stored_as
from stoker.storage.manifest import MANIFEST, Damaged, Entry, Manifest
from stoker.storage.remote import Listed, Remote
from stoker.storage.workers import for_each


class RemoteCheckpoints(Checkpoints):
    """A checkpoint's own folder has its manifest, and `shared` has the files of all.

    `check_claim` raises if a later run has started there.
    """

    syncs = False

    def __init__(
        self, folder: Path, remote: Remote, check_claim: Callable[[], None] = lambda: None
    ) -> None:
        super().__init__(folder, remote.shown)
        self._remote, self._check_claim, self.abandoned = remote, check_claim, remote.abandoned
        self._listed: dict[str, Listed] = {}
        self._sent: set[str] = set()  # Shared files that are known to be whole, and to stay.
        self._uses: Counter[str] | None = None  # How many checkpoints need each shared file.
        self._budget = TimeBudget(share=0.02, allowance=1.0)

    def saved_at(self, name: str) -> float:
        return self._listed[f"{name}/{MANIFEST}"].modified or time.time()

    def sizes(self, name: str, files: Collection[str]) -> dict[str, int]:
        places = ((file, f"{folder}/{file}") for file in files for folder in (SHARED, name))
        return {file: self._listed[place].size for file, place in places if place in self._listed}

    def fetch(self, name: str, files: Mapping[str, Entry]) -> None:
        def download(file: str) -> None:
            # A local run that was uploaded has them in each checkpoint's own folder.
            for folder in (SHARED, name) if "blocks" in files[file] else (name,):
                with suppress(FileNotFoundError, Damaged):
                    self._remote.download(f"{folder}/{file}", target := self.folder / name / file)
                    self._check(target, files[file])
                    self._sent.update([file] if folder == SHARED else [])
                    return

        for_each([f for f in files if not disk.exists(self.folder / name / f)], download)

    def repaired(self, name: str, file: str) -> None:
        self._send(name, file)

    def pass_over(self, name: str) -> None:
        self._passed_over.add(name)

    def clear_up(self) -> None:
        self._check_claim()
        self._uses = None
        contents = self._contents()
        unfinished = [n for n, has in contents.items() if MARKER in has and MANIFEST not in has]
        if unfinished:
            uses = self._count_uses()
            shared = (name.partition("/") for name in self._listed)
            self._delete([f"{SHARED}/{f}" for at, _, f in shared if at == SHARED and not uses[f]])
        for name in unfinished:
            self._delete([f"{name}/{file}" for file in contents[name] if file != MARKER])
            self._remote.delete(f"{name}/{MARKER}")

    def begin(self, name: str) -> None:
        self._mark(name)

    def enter(self, name: str) -> None:
        disk.remove(self.folder / name)
        disk.make_folder(self.folder / name)
        if self._sent and not self._budget.spent:  # A rule of the bucket may delete old files.
            with self._budget:
                self._sent &= self._remote.list(SHARED).keys()

    def add(self, name: str, new: Collection[NewFile], reused: Collection[str]) -> None:
        def add(file: NewFile) -> None:
            self._write(name, file)
            if file.name not in self._sent:
                self._send(name, file.name)

        for_each(new, add)
        for_each([f for f in reused if f not in self._sent], lambda file: self._send(name, file))

    def commit(self, name: str, content: Manifest) -> None:
        self._check_claim()
        self._remote.write(f"{name}/{MANIFEST}", manifest.encode(content))
        if self._uses is not None:
            self._uses.update(content["files"].keys())

    def leave(self, name: str, content: Manifest) -> None:
        super().leave(name, content)
        self._sent &= content["files"].keys()  # Rank 0 may prune the others.
        with suppress(OSError):  # The save is whole in the bucket.
            encoded = manifest.encode(content)
            disk.replace(self.folder / name / MANIFEST, lambda f: f.write(encoded), sync=False)
            for other in disk.names_in(self.folder):
                if other != name and stored_as(other):
                    disk.remove(self.folder / other)

    def discard(self, name: str) -> None:
        """What has reached the bucket is left for the next start."""
        with suppress(OSError):
            disk.remove(self.folder / name)

    def delete(self, name: str, content: Manifest | None) -> None:
        if content is None and f"{name}/{MARKER}" not in self._listed:
            return
        self._check_claim()
        uses = self._count_uses()
        own = [file for file in self._listed if file.startswith(f"{name}/")]
        if content is not None and content["format"] == 1:
            self._mark(name)
        self._uses = None  # After a failure they are counted again.
        self._remote.delete(f"{name}/{MANIFEST}")
        files = content["files"] if content and content["format"] > 1 else {}
        uses -= Counter(files.keys())
        own = [file for file in own if file not in (f"{name}/{MANIFEST}", f"{name}/{MARKER}")]
        self._delete([*own, *(f"{SHARED}/{file}" for file in files if not uses[file])])
        self._remote.delete(f"{name}/{MARKER}")
        self._uses = uses

    def _contents(self) -> dict[str, Collection[str]]:
        self._listed = self._remote.list()
        contents: dict[str, list[str]] = {}
        for name, _, file in (path.partition("/") for path in self._listed):
            if file and stored_as(name):
                contents.setdefault(name, []).append(file)
        return dict(contents)

    def _read_manifest(self, name: str) -> bytes:
        return self._remote.read(f"{name}/{MANIFEST}")

    def _mark(self, name: str) -> None:
        self._remote.write(f"{name}/{MARKER}", b"")

    def _send(self, name: str, file: str) -> None:
        self._remote.upload(self.folder / name / file, f"{SHARED}/{file}")
        self._sent.add(file)

    def _delete(self, names: list[str]) -> None:
        for_each(names, self._remote.delete)

    def _count_uses(self) -> Counter[str]:
        if self._uses is None:
            names = [name for name, files in self._contents().items() if MANIFEST in files]
            found: list[Manifest | None] = []
            for_each(names, lambda name: found.append(self.whole_manifest(name)))
            self._uses = Counter(file for each in found if each for file in each["files"])
        return self._uses
