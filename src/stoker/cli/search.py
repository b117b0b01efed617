"""Finds the runs below a folder or a URL."""

import os
import re
from collections.abc import Callable, Container, Iterator
from pathlib import Path, PurePosixPath

from stoker.log.reader import TRAINER_STATE, is_log_or_record
from stoker.plotting.sweep import natural_order
from stoker.storage.folder import RECORD
from stoker.storage.mirror import EARLIER, Mirror
from stoker.storage.opening import Opened
from stoker.storage.record import read_record
from stoker.storage.workers import for_each

TRAINER_CHECKPOINT = re.compile(r"checkpoint-\d+")
"""Hugging Face's Trainer copies the whole log so far into each of these folders."""

_SURELY_LOG = re.compile(rf"log([-_.]?\d[\d.]*)?(\.jsonl?|\.ya?ml)?|{TRAINER_STATE}")
_PERHAPS_LOG = re.compile(r"(?i)(?!\.).*\.([ct]sv|jsonl?)|log[-_.].*")
_COUNTER = re.compile(rb"\b(epoch|iteration|step|global_step)[\"']?\s*[,;:\t\n]")


def search(top: Path, known: Container[Path] = ()) -> tuple[list[Path], list[Path]]:
    """The folders of runs, and folders beside those that have no log, as of runs in a queue.

    It looks neither inside a run, nor into `earlier` and hidden folders. No file of the `known`
    runs is read.
    """
    seen: set[str] = set()
    vacant: list[Path] = []

    def runs_in(folder: Path) -> list[Path]:
        if folder in known:
            return [folder]
        files, folders = _entries(folder)
        if any(map(_SURELY_LOG.fullmatch, files)) or (RECORD in files and read_record(folder)):
            return [folder]
        seen.add(os.path.realpath(folder))
        inner = (folder / name for name in folders if not _is_skipped(name))
        runs = [r for path in inner if os.path.realpath(path) not in seen for r in runs_in(path)]
        if runs and all(TRAINER_CHECKPOINT.fullmatch(str(r.relative_to(folder))) for r in runs):
            return runs[-1:]
        if not runs and any(
            _has_counter(folder / n) for n in filter(_PERHAPS_LOG.fullmatch, files)
        ):
            return [folder]
        vacant.extend([] if runs else [folder])
        return runs

    runs = runs_in(top)
    depths, found = {len(run.parts) for run in runs}, set(runs)
    return runs, [v for v in vacant if len(v.parts) in depths and found.isdisjoint(v.parents)]


class Fetcher:
    """Keeps the local copy of the runs at a URL up to date. It fetches only files that changed."""

    def __init__(self, place: Opened, also: Callable[[str], bool]) -> None:
        self._place, self._also = place, also
        self._mirrors: dict[str, Mirror] = {}
        self._versions: dict[str, str] = {}

    def fetch(self) -> None:
        place, named = self._place, None
        if place.remote is None:
            return
        if place.is_file():
            place, named = place.parent(), place.path.name
        assert place.remote is not None
        versions = {name: each.version for name, each in place.remote.list().items()}
        changed = [PurePosixPath(name) for name, _ in versions.items() ^ self._versions.items()]
        touched = {str(folder) for name in changed for folder in name.parents}

        def is_wanted(name: str) -> bool:
            is_log = is_log_or_record(name) or ("/" not in name and _PERHAPS_LOG.fullmatch(name))
            return bool(is_log) or name == named or self._also(name)

        def pull(folder: str) -> None:
            if folder not in self._mirrors:
                run = place if folder == "." else place.child(folder)
                assert run.remote is not None
                self._mirrors[folder] = Mirror(run.remote, run.path)
            self._mirrors[folder].pull(is_wanted)

        for_each(touched & ({"."} if named else set(_folders_with_logs(versions))), pull)
        if versions:
            place.path.mkdir(parents=True, exist_ok=True)
        self._versions = versions


def _folders_with_logs(names: dict[str, str]) -> Iterator[str]:
    paths = [PurePosixPath(name) for name in names]
    runs = {p.parent for p in paths if p.name == RECORD or _SURELY_LOG.fullmatch(p.name)}
    for folder in runs | {path.parent for path in paths if _PERHAPS_LOG.fullmatch(path.name)}:
        if runs.isdisjoint(folder.parents) and not any(map(_is_skipped, folder.parts)):
            yield str(folder)


def _is_skipped(name: str) -> bool:
    return name == EARLIER or name.startswith(".")


def _entries(folder: Path) -> tuple[list[str], list[str]]:
    """The files and the folders in it. None if it has just been deleted, or is another user's."""
    _, folders, files = next(os.walk(folder), ("", [], []))
    return files, sorted(folders, key=natural_order)


def _has_counter(file: Path) -> bool:
    """Which tells a log from a data set or from settings, whatever its format."""
    if not os.path.isfile(file) or not os.access(file, os.R_OK):
        return False
    with open(file, "rb") as opened:
        return bool(_COUNTER.search(opened.read(1 << 16)))
