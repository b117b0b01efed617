"""Finds the runs below a folder or a URL."""

import os
import re
from collections.abc import Callable, Container, Iterator
from pathlib import Path, PurePosixPath
from typing import Any

from stoker.log.reader import TRAINER_STATE, has_counter, may_be_log
from stoker.storage.folder import RECORD
from stoker.storage.mirror import EARLIER, Mirror
from stoker.storage.opening import Opened
from stoker.storage.record import read_record
from stoker.storage.workers import for_each

TRAINER_CHECKPOINT = re.compile(r"checkpoint-\d+")
"""Hugging Face's Trainer copies the whole log so far into each of these folders."""

_SURELY_LOG = re.compile(rf"log([-_.]?\d[\d.]*)?(\.jsonl?|\.ya?ml)?|{TRAINER_STATE}")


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
        # Nothing, if it has just been deleted or is another user's.
        _, folders, files = next(os.walk(folder), ("", [], []))
        if any(map(_SURELY_LOG.fullmatch, files)) or (RECORD in files and read_record(folder)):
            return [folder]
        seen.add(os.path.realpath(folder))
        folders.sort(key=_natural_order)
        inner = (folder / name for name in folders if not _is_skipped(name))
        runs = [r for path in inner if os.path.realpath(path) not in seen for r in runs_in(path)]
        if runs and all(TRAINER_CHECKPOINT.fullmatch(str(r.relative_to(folder))) for r in runs):
            return runs[-1:]
        if not runs and any(has_counter(folder / name) for name in filter(may_be_log, files)):
            return [folder]
        vacant.extend([] if runs else [folder])
        return runs

    runs = runs_in(top)
    depths, found = {len(run.parts) for run in runs}, set(runs)
    return runs, [v for v in vacant if len(v.parts) in depths and found.isdisjoint(v.parents)]


class Fetcher:
    """Keeps the local copy of the runs at a URL up to date. It fetches only files that changed."""

    def __init__(self, source: Opened, also: Callable[[str], bool]) -> None:
        self.source, self._also = source, also
        self._mirrors: dict[str, Mirror] = {}
        self._versions: dict[str, str] = {}

    def fetch(self) -> None:
        source, named = self.source, None
        if source.remote is None:
            return
        if source.is_file():
            source, named = source.parent(), source.path.name
        assert source.remote is not None
        versions = {name: each.version for name, each in source.remote.list().items()}
        changed = [PurePosixPath(name) for name, _ in versions.items() ^ self._versions.items()]
        touched = {str(folder) for name in changed for folder in name.parents}

        def pull(folder: str) -> None:
            if folder not in self._mirrors:
                run = source if folder == "." else source.child(folder)
                assert run.remote is not None
                self._mirrors[folder] = Mirror(run.remote, run.path)
            self._mirrors[folder].pull(lambda n: may_be_log(n) or n == named or self._also(n))

        for_each(touched & ({"."} if named else set(_folders_with_logs(versions))), pull)
        if versions:
            source.path.mkdir(parents=True, exist_ok=True)
        self._versions = versions


def _folders_with_logs(names: dict[str, str]) -> Iterator[str]:
    paths = [PurePosixPath(name) for name in names]
    runs = {p.parent for p in paths if p.name == RECORD or _SURELY_LOG.fullmatch(p.name)}
    for folder in runs | {path.parent for path in paths if may_be_log(path.name)}:
        if runs.isdisjoint(folder.parents) and not any(map(_is_skipped, folder.parts)):
            yield str(folder)


def _is_skipped(name: str) -> bool:
    return name == EARLIER or name.startswith(".")


def _natural_order(name: str) -> list[Any]:
    """A key that sorts `seed2` before `seed10`."""
    parts = re.split(r"([0-9]{1,30}(?:\.[0-9]+)?)", name)
    return [float(part) if index % 2 else part for index, part in enumerate(parts)]
