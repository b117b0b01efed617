"""Opens the runs that a command names."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple

from stoker.log.reader import find_log, is_log_or_record, rows_of
from stoker.messages import suggestion
from stoker.plotting.columns import Columns
from stoker.plotting.goals import Goals
from stoker.reporting.keys import Keys
from stoker.storage.opening import Opened, opened


class LoadedRun(NamedTuple):
    file: Opened
    log: Columns
    texts: dict[str, str]  # The strings in the last row.


@contextmanager
def open_runs(
    paths: Sequence[str], also: Callable[[str], bool] = lambda name: False
) -> Iterator[list[LoadedRun]]:
    """Of a run at a URL, the logs are fetched, and the files that `also` picks."""
    with ExitStack() as stack:
        files = {}
        for path in paths:
            place = stack.enter_context(opened(path))
            place.fetch(lambda name: is_log_or_record(name) or also(name))
            file = find_log(place)
            files[file.shown if file.remote else os.path.abspath(file.path)] = file
        names = _names([Path(path) for path in files])
        yield [_loaded(file, name) for file, name in zip(files.values(), names, strict=True)]


def check_keys(keys: Keys, goals: Goals, known: Iterable[str]) -> None:
    known, named = list(dict.fromkeys(known)), Keys([*(keys.patterns or ()), *goals.patterns])
    for pattern in named.unmatched(known) if known else ():
        raise ValueError(
            f"no key matches {pattern!r}. There are {known[:30]}.{suggestion(pattern, known)}"
        )


def _loaded(file: Opened, name: str) -> LoadedRun:
    rows = rows_of(file)
    texts = {key: v for row in rows[-1:] for key, v in row.items() if isinstance(v, str)}
    return LoadedRun(file, Columns(rows, name), texts)


def _names(files: list[Path]) -> list[str]:
    """The shortest ends of the paths that tell the runs apart."""
    by_folder = len({file.parent for file in files}) == len(files)
    paths = [file.parent if by_folder and file.stem.startswith("log") else file for file in files]
    for length in range(1, max(len(path.parts) for path in paths)):
        if len(set(names := ["/".join(path.parts[-length:]) for path in paths])) == len(paths):
            return names
    return [str(path) for path in paths]
