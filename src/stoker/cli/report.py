"""`stoker report`: one or several runs on the same axes."""

import os
import sys
from collections.abc import Sequence
from pathlib import Path

from stoker.cli.runs import check_keys, open_runs
from stoker.log.media_log import DATA_INDEX, MediaLog, page_media_name
from stoker.log.reader import logs_in
from stoker.plotting import figure
from stoker.plotting.columns import Columns
from stoker.plotting.curves import panels, x_axis
from stoker.plotting.goals import Goals
from stoker.plotting.page import document
from stoker.reporting.keys import Keys
from stoker.storage.config import without_passwords
from stoker.storage.folder import RunFolder
from stoker.storage.remote import Remote
from stoker.storage.urls import path_or_url

_MEDIA = (".media", DATA_INDEX, ".png", ".txt", ".npy")


def report(
    paths: Sequence[str], output: str, title: str | None, x: str | None, keys: Keys, goals: Goals
) -> str:
    format, formats = figure.format_of(output), (*document.FORMATS, *figure.FORMATS)
    if format not in formats or os.path.isdir(output):
        raise ValueError(f"-o is {output!r}, not a file that ends in one of {', '.join(formats)}.")
    target = path_or_url(output)
    with open_runs(paths, also=lambda name: name.endswith(_MEDIA)) as runs:
        logs = [run.log for run in runs]
        media_logs = [_media_logs(run.file.path.parent) for run in runs]
        media = [e.metadata["key"] for of_run in media_logs for m in of_run for e in m.entries()]
        check_keys(keys, goals, [*(key for log in logs for key in log.keys), *media])
        if format in document.FORMATS:
            title = ", ".join(log.name for log in logs) if title is None else title
            content = document.render_page(logs, media_logs, title, x, keys, goals)
        else:
            content = _figure(logs, format, title, x, keys)
    if isinstance(target, str):
        Remote(target).write("", content)
        return f"Wrote {without_passwords(output)}"
    target = target.resolve()
    if target.parent.is_file():
        raise ValueError(f"-o is {output!r}, but {target.parent} is a file, not a folder.")
    folder = RunFolder(target.parent)
    folder.keep(target.name)
    with folder.write(target.name, sync=False) as file:
        file.write(content)
    return f"Wrote {output}"


def _media_logs(folder: Path) -> list[MediaLog]:
    """The media logs of the HTML and DataFiles sinks, but not those of a run in a subfolder."""
    patterns = (page_media_name("*"), f"*/{page_media_name('*')}", f"*/{DATA_INDEX}")
    paths = (path for pattern in patterns for path in sorted(folder.glob(pattern)))
    return [MediaLog(path) for path in paths if path.parent == folder or not logs_in(path.parent)]


def _figure(
    logs: list[Columns], format: str, title: str | None, x: str | None, keys: Keys
) -> bytes:
    x = x_axis(logs, x)
    drawn = panels(logs, x, keys)
    if not drawn:
        names = ", ".join(log.name for log in logs)
        raise ValueError(f"{names}: there are no numbers to draw yet.")
    if len(drawn) > figure.MAX_PANELS:
        note = f"drawing {figure.MAX_PANELS} of {len(drawn)} panels. Pick some with --keys."
        print(f"stoker: {note}", file=sys.stderr)
    return figure.render_figure(drawn, format, title, x, None)
