"""Finds the checkpoint to load, and those to delete."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from stoker.messages import say, warn
from stoker.storage.checkpoints import Checkpoints, Stored
from stoker.storage.manifest import OBJECTS, RUN_FILES, SHARDS, Damaged, Manifest, part_of

_MOST_LOOKS = 20


class Found(NamedTuple):
    store: Checkpoints
    name: str
    manifest: Manifest
    damaged: list[str]  # The newer ones that were passed over.

    @property
    def path(self) -> Path:
        return self.store.folder / self.name

    @property
    def shown(self) -> str:
        return f"{self.store.shown}/{self.name}"


Check = Callable[[Checkpoints, str], Manifest]
"""Returns the manifest of the checkpoint with that name, or raises `Damaged`."""


def check_all(store: Checkpoints, name: str) -> Manifest:
    manifest = store.manifest(name)
    files = {f: e for f, e in manifest["files"].items() if part_of(manifest, f) != RUN_FILES}
    for problem in store.damages(name, files).values():
        raise Damaged(problem)
    return manifest


def newest_whole(
    store: Checkpoints, stored: Callable[[], list[Stored]], check: Check
) -> Found | None:
    """The newest undamaged checkpoint. None if there is none at all, and an error if all are."""
    problems: dict[str, str] = {}
    waiting, looks = stored(), 1
    while waiting:
        name = waiting.pop(0).name
        try:
            manifest = check(store, name)
        except Damaged as damage:
            if any(each.name == name for each in stored()):
                problems[name] = str(damage)
            elif looks < _MOST_LOOKS:  # A live run has just replaced it.
                problems, waiting, looks = {}, stored(), looks + 1
            else:
                raise RuntimeError(
                    f"another run is using {store.shown}, and replaces its checkpoints faster "
                    "than they can be read. Wait for it, or give it a higher keep=."
                ) from None
            continue
        for other, problem in problems.items():
            warn(f"the checkpoint {store.shown}/{other} is damaged: {problem}. Using {name}.")
        return Found(store, name, manifest, list(problems))
    if problems:
        listed = "; ".join(f"in {name}, {problem}" for name, problem in problems.items())
        raise RuntimeError(
            f"every checkpoint in {store.shown} is damaged: {listed}. Restore one from a copy, or "
            "move that folder away to start from zero."
        )
    return None


def before_ending(found: Found, stored: list[Stored], check: Check) -> Found:
    """The checkpoint from before COMPLETED's handlers, if kept. A longer run starts there."""
    for each in stored if found.manifest["status"] != "running" else ():
        if each.iteration == found.manifest["iteration"] and each.name != found.name:
            with suppress(Damaged):
                if _precedes_ending(manifest := check(found.store, each.name), found.manifest):
                    return found._replace(name=each.name, manifest=manifest)
    return found


class Pruner:
    """Keeps the newest of each of the last `keep` iterations that have one.

    One that is marked to stay gives way only to a later such one of its iteration.

    If the handlers of the run's end have changed the objects, as by loading the best weights, the
    checkpoint from before them stays too. A longer run goes on from that one.
    """

    def __init__(self, store: Checkpoints, keep: int | None) -> None:
        self._store, self._keep = store, keep
        self._open: dict[Stored, Manifest | None] | None = None  # Those that may yet be deleted.
        self._has_failed = False

    def add(self, new: Stored, manifest: Manifest) -> None:
        """A failure ends no run. What is left is tried again after the next save."""
        try:
            if self._open is None:
                stored = self._store.stored()
                if self._keep is None:
                    stored = [each for each in stored if each.iteration == new.iteration]
                self._open = {s: self._store.whole_manifest(s.name) for s in stored if s != new}
            self._open = {new: manifest} | self._open
            self._prune(self._open)
        except OSError as error:
            if not self._has_failed:
                problem = f"Could not delete an old checkpoint in {self._store.shown}: {error}"
                say(f"{problem.rstrip('.')}. Stoker will try again after each save.")
            self._has_failed = True

    def _prune(self, candidates: dict[Stored, Manifest | None]) -> None:
        kept: dict[int, Manifest] = {}
        failure = None
        for stored, manifest in list(candidates.items()):
            later, stays = kept.get(stored.iteration), bool(manifest and manifest.get("permanent"))
            is_recent = len(kept) < (self._keep or 1)
            if manifest and later is None and (is_recent or stays or self._keep is None):
                kept[stored.iteration] = manifest
                if not is_recent:
                    del candidates[stored]
            elif not (manifest and later) or not (
                _precedes_ending(manifest, later) or (stays and not later.get("permanent"))
            ):
                try:
                    self._store.delete(stored.name, manifest)
                    del candidates[stored]
                except OSError as error:
                    failure = error
            elif stays:
                del candidates[stored]
        if failure is not None:
            raise failure


def _precedes_ending(before: Manifest, after: Manifest) -> bool:
    return before["status"] == "running" != after["status"] and _objects(before) != _objects(after)


def _objects(manifest: Manifest) -> dict[str, object]:
    """The files that change if a named object does."""
    return {
        name: entry
        for name, entry in manifest["files"].items()
        if name.endswith(".distcp") or (name.endswith(".pt") and name.startswith((OBJECTS, SHARDS)))
    }
