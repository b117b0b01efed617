"""Opens the runs that a command names, and reads on as they grow."""

import os
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from pathlib import Path

from stoker.cli.search import TRAINER_CHECKPOINT, Fetcher, search
from stoker.log.reader import LogFollower, find_log
from stoker.messages import printable, say, suggestion
from stoker.plotting.columns import Columns
from stoker.plotting.goals import Goals
from stoker.reporting.keys import Keys
from stoker.storage import disk
from stoker.storage.folder import RECORD
from stoker.storage.opening import Opened, opened
from stoker.storage.record import read_record

_MAX_NAMED = 5


class LoadedRun:
    """`source` is the run's folder, or the file that the user named."""

    def __init__(self, source: Opened) -> None:
        self.source, self.log = source, Columns()
        self.folder = source if source.path.is_dir() else source.parent()
        self.file: Opened | None = None
        self.texts: dict[str, str] = {}  # The strings in the last row.
        self._follower = LogFollower()
        self.record_signature: disk.Signature | None = None  # None if there is no such file.
        self.changes = 0  # It grows whenever the run's rows or its record change.

    def read(self) -> None:
        status = disk.status(self.folder.path / RECORD)
        if (signature := status and disk.signature(status)) != self.record_signature:
            self.log.record, self.record_signature = read_record(self.folder.path) or {}, signature
            self.changes += 1
        self.file = find_log(self.source)
        rows, are_all = self._follower.read(self.file)
        if are_all:
            self.log, self.texts = Columns(self.log.record), {}
        self.log.extend(rows)
        for row in rows[-1:]:
            self.texts = {key: value for key, value in row.items() if isinstance(value, str)}
        self.changes += bool(rows or are_all)


class Runs(ExitStack):
    """Of a run at a URL, the logs are fetched, and the files that `also` picks."""

    def __init__(self, paths: Sequence[str], also: Callable[[str], bool] = lambda name: False):
        super().__init__()
        self._paths, self._also = paths, also
        self._fetchers: list[Fetcher] = []
        self._loaded: dict[Path, LoadedRun] = {}
        self._warned: set[str] = set()

    def read(self, waits: bool = False) -> list[LoadedRun]:
        """The runs as they are now. One that cannot be read costs a warning, if there are others.

        A damaged log that the user has named is an error, unless the command `waits`.
        """
        for path in self._paths[len(self._fetchers) :]:
            self._fetchers.append(Fetcher(self.enter_context(opened(path)), self._also))
        runs: dict[str, LoadedRun] = {}
        problems: list[tuple[Opened, Exception]] = []
        vacant: list[str] = []
        for fetcher in self._fetchers:
            fetcher.fetch()
            top = fetcher.source
            with_rows = {path for path, run in self._loaded.items() if run.log.length}
            found, empty = search(top.path, with_rows)
            vacant += [_below(top, path).shown for path in empty]
            for source in [_below(top, path) for path in found] or [top]:
                run = self._loaded.get(source.path) or LoadedRun(source)
                try:
                    run.read()
                except (OSError, ValueError) as error:
                    if source is top and not waits and not isinstance(error, FileNotFoundError):
                        raise
                    if isinstance(error, FileNotFoundError) and source.path.is_dir():
                        vacant.append(source.shown)
                    problems.append((top, error))
                    if not (run.log.length or (run.log.record and source.path.is_dir())):
                        continue
                if run.record_signature and not run.log.record:
                    record = run.folder.child(RECORD).shown
                    self.warn_once(f"{record} is damaged, or not Stoker's, and is left out.")
                self._loaded[source.path] = run
                runs.setdefault(_absolute(run.file or source), run)
        if not runs and not waits:
            raise problems[0][1]
        self._warn_of(problems, vacant)
        for run, name in zip(runs.values(), _names(list(runs.values())), strict=True):
            run.log.name = name
        return list(runs.values())

    def warn_once(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            say(f"stoker: {printable(message)}")

    def _warn_of(self, problems: list[tuple[Opened, Exception]], vacant: list[str]) -> None:
        for top, error in problems:
            if not isinstance(error, FileNotFoundError) or not top.path.exists():
                self.warn_once(str(error).replace(str(top.path), top.shown))
        if new := [path for path in vacant if path not in self._warned]:
            self._warned.update(new)
            more = f" and {len(new) - _MAX_NAMED} more" if len(new) > _MAX_NAMED else ""
            self.warn_once(f"there is no log in {', '.join(new[:_MAX_NAMED])}{more}.")


def check_keys(keys: Keys, goals: Goals, known: Iterable[str]) -> None:
    known, named = list(dict.fromkeys(known)), Keys([*(keys.patterns or ()), *goals.patterns])
    for pattern in named.unmatched(known) if known else ():
        raise ValueError(
            f"no key matches {pattern!r}. There are {known[:30]}.{suggestion(pattern, known)}"
        )


def _below(top: Opened, path: Path) -> Opened:
    return top if path == top.path else top.child(path.relative_to(top.path).as_posix())


def _absolute(source: Opened) -> str:
    return source.shown if source.remote else os.path.abspath(source.path)


def _names(runs: list[LoadedRun]) -> list[str]:
    """The paths of the runs, without the folders at the start that they all share."""
    by_folder = len({_absolute(run.folder) for run in runs}) == len(runs)
    named = [r.folder if by_folder and r.source.path.name[:3] == "log" else r.source for r in runs]
    paths = [_absolute(source).replace(os.sep, "/").split("/") for source in named]
    # Such a run keeps its name, and so its colour and the page's choices, as it moves on.
    trainers = [path[:-1] if TRAINER_CHECKPOINT.fullmatch(path[-1]) else path for path in paths]
    paths = trainers if len(set(map(tuple, trainers))) == len(runs) else paths
    shared = len(os.path.commonprefix([path[:-1] for path in paths]))  # noqa: RUF071 (Lists.)
    if shared < 2 <= len(runs):  # They are far apart, as on a disk and at a URL.
        return [source.shown for source in named]
    return ["/".join(path[shared:]) for path in paths]
