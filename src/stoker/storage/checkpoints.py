"""A run's `checkpoints` folder: lists them, finds the newest whole one, and deletes old ones."""

import re
import shutil
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from stoker.messages import warn
from stoker.storage.manifest import MANIFEST, Damaged, check, read_manifest

FOLDER = "checkpoints"
OBJECTS = "objects.pt"

_NAME = re.compile(r"(\d+)-iteration-(\d+)")
PARTIAL, _DISCARDED = ".partial", ".discarded"


class Stored(NamedTuple):
    """A checkpoint's folder. Its name is only ever given to a complete one."""

    serial: int
    iteration: int
    path: Path


class Found(NamedTuple):
    path: Path
    manifest: dict[str, Any]
    damaged: list[Path]  # The newer ones that were passed over.


def stored_in(folder: Path) -> list[Stored]:
    """Newest first. Anything else in the folder is the user's, and is left alone."""
    matches = ((_NAME.fullmatch(path.name), path) for path in folder.glob("*-iteration-*"))
    return sorted((Stored(int(m[1]), int(m[2]), path) for m, path in matches if m), reverse=True)


def newest_whole(folder: Path) -> Found | None:
    """The newest undamaged checkpoint. None if there is none at all, and an error if all are."""
    damages: dict[Path, Damaged] = {}
    for stored in stored_in(folder):
        try:
            manifest = check(stored.path)
        except Damaged as damage:
            if not stored.path.exists():  # A live run has just replaced it.
                return newest_whole(folder)
            damages[stored.path] = damage
            continue
        for path, problem in damages.items():
            warn(f"the checkpoint {path} is damaged: {problem}. Using {stored.path.name}.")
        return Found(stored.path, manifest, list(damages))
    if damages:
        problems = "; ".join(f"in {path.name}, {problem}" for path, problem in damages.items())
        raise RuntimeError(
            f"every checkpoint in {folder} is damaged: {problems}. Restore one from a copy, or "
            "move that folder away to start from zero."
        )
    return None


def open_any(folder: Path, asker: str, shown: str) -> Found:
    """The checkpoint in this folder, or the newest whole one if it is a run's folder."""
    if (folder / MANIFEST).exists() and (folder / OBJECTS).exists():
        try:
            return Found(folder, check(folder), [])
        except Damaged as damage:
            raise RuntimeError(f"the checkpoint {shown} is damaged: {damage}.") from None
    found = newest_whole(folder / FOLDER) or newest_whole(folder)
    if found is None:
        raise FileNotFoundError(
            f"{shown} {'has no checkpoint' if folder.exists() else 'does not exist'}. Give {asker} "
            "the folder that was given as Engine(step, out=...), with a Checkpoint attached."
        )
    return found


def rename_damaged(damaged: list[Path]) -> None:
    """Rename damaged checkpoints, so that the user can look at them and `keep` ignores them."""
    for path in damaged:
        target = path.with_name(f"damaged-{path.name}")
        while target.exists():
            target = target.with_name(f"damaged-{target.name}")
        path.rename(target)


def rank_file(rank: int) -> str:
    return f"rank-{rank}.pt"


def next_name(folder: Path, iteration: int) -> str:
    serial = max((stored.serial for stored in stored_in(folder)), default=0) + 1
    return f"{serial:06}-iteration-{iteration}"


def prune(folder: Path, keep: int | None, permanent: set[str]) -> None:
    """Keep the newest of each of the last `keep` iterations that have one.

    One that is marked to stay gives way only to a later such one of its iteration. `permanent`
    remembers their names from call to call.

    If the handlers of the run's end have changed the objects, as by loading the best weights, the
    checkpoint from before them stays too. A longer run goes on from that one.
    """

    def stays(path: Path) -> bool:
        with suppress(Damaged):
            if path.name not in permanent and read_manifest(path).get("permanent"):
                permanent.add(path.name)
        return path.name in permanent

    kept: dict[int, Path] = {}
    for stored in stored_in(folder):
        later = kept.get(stored.iteration)
        if later is None and (keep is None or len(kept) < keep or stays(stored.path)):
            kept[stored.iteration] = stored.path
        elif later is None or not (
            _precedes_ending(stored.path, later) or (stays(stored.path) and not stays(later))
        ):
            # Renamed first, so that a kill leaves nothing that looks like a damaged checkpoint.
            discarded = stored.path.rename(folder / f"{_DISCARDED}-{stored.path.name}")
            shutil.rmtree(discarded, ignore_errors=True)  # NFS keeps a file that is being read.


def before_ending(found: Found) -> Found:
    """The checkpoint from before COMPLETED's handlers, if kept. A longer run starts there."""
    iteration = found.manifest["iteration"]
    for stored in stored_in(found.path.parent):
        if stored.iteration == iteration and _precedes_ending(stored.path, found.path):
            with suppress(Damaged):
                return Found(stored.path, check(stored.path), found.damaged)
    return found


def _precedes_ending(earlier: Path, later: Path) -> bool:
    try:
        before, after = read_manifest(earlier), read_manifest(later)
    except Damaged:
        return False
    shared = [name for name in after["files"] if name == OBJECTS or name.endswith(".distcp")]
    differs = any(before["files"].get(name) != after["files"][name] for name in shared)
    return differs and before["status"] == "running" != after["status"]


def clear_up(folder: Path) -> None:
    """Delete what a killed run was writing or deleting."""
    with suppress(FileNotFoundError):
        shutil.rmtree(folder / PARTIAL)
    for path in folder.glob(f"{_DISCARDED}-*"):
        shutil.rmtree(path, ignore_errors=True)
