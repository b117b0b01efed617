"""Opens the runs that a command names."""

import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from stoker.log.reader import find_log, read_log
from stoker.messages import suggestion
from stoker.plotting.columns import Columns
from stoker.plotting.goals import Goals
from stoker.reporting.keys import Keys


class LoadedRun(NamedTuple):
    file: Path
    log: Columns
    texts: dict[str, str]  # The strings in the last row.


def open_runs(paths: Sequence[str]) -> list[LoadedRun]:
    files = {os.path.abspath(file): file for file in map(find_log, paths)}
    names = _names([Path(path) for path in files])
    return [_opened(file, name) for file, name in zip(files.values(), names, strict=True)]


def check_keys(keys: Keys, goals: Goals, known: Iterable[str]) -> None:
    known, named = list(dict.fromkeys(known)), Keys([*(keys.patterns or ()), *goals.patterns])
    for pattern in named.unmatched(known) if known else ():
        raise ValueError(
            f"no key matches {pattern!r}. There are {known[:30]}.{suggestion(pattern, known)}"
        )


def _opened(file: Path, name: str) -> LoadedRun:
    rows = read_log(file)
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
