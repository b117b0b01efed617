"""`stoker report`: one or several runs on the same axes, once or as they go on."""

import os
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from stoker.cli.runs import LoadedRun, Runs, check_keys
from stoker.log.media_log import DATA_INDEX, MediaLog, output_of, page_media_name
from stoker.log.reader import logs_in
from stoker.plotting import figure
from stoker.plotting.columns import Columns, x_axis
from stoker.plotting.curves import panels
from stoker.plotting.goals import Goals
from stoker.plotting.page import document
from stoker.plotting.page.slides import slides
from stoker.plotting.sweep import ranked, ranking_keys
from stoker.reporting.keys import Keys
from stoker.storage import disk
from stoker.storage.config import without_passwords
from stoker.storage.remote import Remote
from stoker.storage.urls import path_or_url

_MEDIA = (".media", DATA_INDEX, ".png", ".txt", ".npy")
_MIN_PAUSE, _PAUSE_PER_SECOND = 1.0, 4


@dataclass
class Report:
    paths: Sequence[str]
    output: str
    title: str | None
    x: str | None
    keys: Keys
    goals: Goals

    def __post_init__(self) -> None:
        target, self.output = path_or_url(self.output), without_passwords(self.output)
        self._format, formats = figure.format_of(self.output), (*document.FORMATS, *figure.FORMATS)
        if self._format not in formats or os.path.isdir(self.output):
            problem = f"not a file that ends in one of {', '.join(formats)}"
            raise ValueError(f"-o is {self.output!r}, {problem}.")
        self._target = Remote(target) if isinstance(target, str) else target.resolve()
        if isinstance(self._target, Path) and (parent := self._target.parent).is_file():
            raise ValueError(f"-o is {self.output!r}, but {parent} is a file, not a folder.")
        self.runs = Runs(self.paths, also=lambda name: name.endswith(_MEDIA))
        self._drawn: object = None  # What the file shows, and what the slides do.
        self._slides: tuple[object, list[dict[str, Any]]] = (None, [])

    def write(self) -> None:
        with self.runs:
            runs = self.runs.read()
            media_logs = [_media_logs(run) for run in runs]
            self._check_keys(runs, media_logs)
            self._draw(runs, media_logs, is_live=False)
        print(f"Wrote {self.output}", flush=True)

    def watch(self) -> None:
        """Until it is interrupted. It works for at most a fifth of the time."""
        with self.runs:
            self.update(is_first=True)
            print(f"Writing {self.output} as the runs go on. Ctrl-C ends it.", flush=True)
            pause = _MIN_PAUSE
            while True:
                time.sleep(pause)
                began = time.perf_counter()
                try:
                    self.update()
                except OSError as error:  # A full disk or an outage may pass.
                    self.runs.warn_once(str(error))
                pause = max(_MIN_PAUSE, _PAUSE_PER_SECOND * (time.perf_counter() - began))

    def update(self, is_first: bool = False) -> None:
        """Draw again if a run has changed. A run or a key that is not there yet may still come."""
        runs = self.runs.read(waits=True)
        media_logs = [_media_logs(run) for run in runs]
        state = [(run, run.changes) for run in runs], _signatures(media_logs)
        try:
            if state != self._drawn:
                self._draw(runs, media_logs, is_live=True)
                self._drawn = state
            if is_first:
                self._check_keys(runs, media_logs)
        except ValueError as error:
            self._drawn = state
            self.runs.warn_once(str(error))

    def _check_keys(self, runs: list[LoadedRun], media_logs: list[list[MediaLog]]) -> None:
        media = [e.metadata["key"] for logs in media_logs for log in logs for e in log.entries()]
        check_keys(self.keys, self.goals, [*(key for r in runs for key in r.log.keys), *media])

    def _draw(self, runs: list[LoadedRun], media_logs: list[list[MediaLog]], is_live: bool) -> None:
        logs = [run.log for run in runs]
        if self._format in document.FORMATS:
            if (state := _signatures(media_logs)) != self._slides[0]:
                self._slides = state, list(slides(media_logs, self.keys))
            title = self._default_title(logs) if self.title is None else self.title
            content = document.render_page(
                logs, self._slides[1], title, self.x, self.keys, self.goals, is_live
            )
        else:
            content = self._figure(logs)
        if isinstance(self._target, Remote):
            self._target.write("", content)
        else:
            disk.replace(self._target, lambda file: file.write(content), sync=False)

    def _default_title(self, logs: list[Columns]) -> str:
        if len(self.paths) == 1 and len(logs) != 1:
            return os.path.basename(os.path.abspath(without_passwords(self.paths[0])))
        return ", ".join(log.name for log in logs) if len(logs) < 4 else f"{len(logs)} runs"

    def _figure(self, logs: list[Columns]) -> bytes:
        logs = [logs[index] for index in ranked(logs, self.keys, self.goals)]
        x = x_axis(logs, self.x)
        drawn = panels(logs, x, self.keys, *ranking_keys(logs, self.keys, self.goals)[:1])
        if not drawn:
            names = ", ".join(map(without_passwords, self.paths))
            raise ValueError(f"{names}: there are no numbers to draw yet.")
        if len(drawn) > figure.MAX_PANELS:
            note = f"drawing {figure.MAX_PANELS} of {len(drawn)} panels. Pick some with --keys."
            self.runs.warn_once(note)
        return figure.render_figure(drawn, self._format, self.title, x, None, self.goals)


def _media_logs(run: LoadedRun) -> list[MediaLog]:
    """Those of its HTML and DataFiles sinks: not an earlier run's, nor one's in a subfolder."""
    folder, starts = run.folder.path, run.log.record.get("starts", ())
    patterns = (page_media_name("*"), f"*/{page_media_name('*')}", f"*/{DATA_INDEX}")
    paths = [path for pattern in patterns for path in sorted(folder.glob(pattern))]
    if starts and all("outputs" in start for start in starts):
        own = {folder / name for start in starts for name in start["outputs"]}
        return [MediaLog(path) for path in paths if output_of(path) in own]
    return [MediaLog(path) for path in paths if path.parent == folder or not logs_in(path.parent)]


def _signatures(media_logs: list[list[MediaLog]]) -> object:
    found = ([disk.status(log.path) for log in of_run] for of_run in media_logs)
    return [[each and disk.signature(each) for each in of_run] for of_run in found]
