"""`stoker report`: one or several runs on the same axes."""

import os
import sys
from collections.abc import Sequence
from pathlib import Path

from stoker.cli.runs import check_keys, open_runs
from stoker.extensions.log_search import logs_in
from stoker.reporting.keys import Keys
from stoker.sinks import figure
from stoker.sinks.best import Goals
from stoker.sinks.columns import Columns
from stoker.sinks.data_files import INDEX
from stoker.sinks.page import document
from stoker.sinks.page.frames import shelf_name
from stoker.sinks.panels import panels, x_axis
from stoker.sinks.shelf import Shelf
from stoker.storage.folder import RunFolder


def report(
    paths: Sequence[str], output: str, title: str | None, x: str | None, keys: Keys, goals: Goals
) -> str:
    format, formats = figure.format_of(output), (*document.FORMATS, *figure.FORMATS)
    if format not in formats or os.path.isdir(output):
        raise ValueError(f"-o is {output!r}, not a file that ends in one of {', '.join(formats)}.")
    runs = open_runs(paths)
    logs, shelves = [run.log for run in runs], [_shelves(run.file.parent) for run in runs]
    media = [e.facts["key"] for of_run in shelves for shelf in of_run for e in shelf.entries()]
    check_keys(keys, goals, [*(key for log in logs for key in log.keys), *media])
    if format in document.FORMATS:
        title = ", ".join(log.name for log in logs) if title is None else title
        content = document.document(logs, shelves, title, x, keys, goals)
    else:
        content = _picture(logs, format, title, x, keys)

    target = Path(output).expanduser().resolve()
    if target.parent.is_file():
        raise ValueError(f"-o is {output!r}, but {target.parent} is a file, not a folder.")
    target.parent.mkdir(parents=True, exist_ok=True)
    folder = RunFolder(target.parent)
    folder.keep(target.name)
    with folder.write(target.name, sync=False) as file:
        file.write(content)
    return f"Wrote {output}"


def _shelves(folder: Path) -> list[Shelf]:
    """The media that the HTML and DataFiles sinks have kept, but not those of a run inside."""
    patterns = (shelf_name("*"), f"*/{shelf_name('*')}", f"*/{INDEX}")
    paths = (path for pattern in patterns for path in sorted(folder.glob(pattern)))
    return [Shelf(path) for path in paths if path.parent == folder or not logs_in(path.parent)]


def _picture(
    logs: list[Columns], format: str, title: str | None, x: str | None, keys: Keys
) -> bytes:
    x = x_axis(logs, x)
    drawn = panels(logs, x, keys)
    if not drawn:
        raise ValueError(
            f"{', '.join(log.name for log in logs)}: there are no numbers to draw yet."
        )
    if len(drawn) > figure.MOST_PANELS:
        note = f"drawing {figure.MOST_PANELS} of {len(drawn)} panels. Pick some with --keys."
        print(f"stoker: {note}", file=sys.stderr)
    return figure.picture(drawn, format, title, x, None)
