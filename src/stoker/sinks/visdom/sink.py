"""The Visdom sink."""

import hashlib
from collections.abc import Iterable, Mapping
from typing import Any

from stoker.arguments import check_texts
from stoker.log.rows import Row
from stoker.log.sink import Run, Sink, SinkWarnings
from stoker.media import Histogram, Image, Text, Vector
from stoker.messages import describe
from stoker.reporting.keys import Keys, KeysLike
from stoker.sinks.visdom.client import Client
from stoker.sinks.visdom.windows import Style, Windows
from stoker.sinks.visdom.worker import BackgroundWorker


class Visdom(Sink):
    """Shows the curves and the latest media on a Visdom 0.2 or 0.3 server.

    It speaks HTTP, needs no package, and does not log in. A thread sends the data, so the loop
    never waits. A server that is down costs one warning. When it answers again, or has been
    restarted, it gets the whole curves, of up to 2,000 points, and the latest media. At its end, a
    run waits for the server for up to 10 s, or for 2 s without an answer.

    >>> sink = Visdom(keys=["loss", "val/loss"], win="loss", legend=["training", "validation"])

    Args:
        server: The address, which may include the port and a base path.
        port: By default 8097.
        env: The Visdom environment.
        win: One window for all lines. Other sinks and processes may add lines of other names to
            it, and the first one's labels stay. Media go to `win/key`, or to `win` if `keys` names
            nothing else. By default each quantity and each media key has a window, up to 48 of
            each, which is named after the run's folder, as in `digits/loss`.
        x: The key on the x axis. By default it is `epoch` if there is a row per epoch, and
            otherwise `iteration`.
        title: By default the quantity.
        xlabel: By default the key on the x axis.
        ylabel: By default the quantity.
        legend: Names for the lines: one for each of `keys`, or a dict by key. By default the keys.
        keys: Names or glob patterns of the keys to show. By default all.
    """

    media_types = (Image, Vector, Histogram, Text)
    lightweight = is_remote = True

    def __init__(
        self,
        server: str = "http://localhost",
        port: int | None = None,
        env: str = "main",
        win: str | None = None,
        x: str | None = None,
        title: str | None = None,
        xlabel: str | None = None,
        ylabel: str | None = None,
        legend: str | Iterable[str] | Mapping[str, str] | None = None,
        *,
        keys: KeysLike = None,
    ) -> None:
        self._keys = Keys(keys)
        check_texts(env=env, win=win, x=x, title=title, xlabel=xlabel, ylabel=ylabel)
        self._client = Client(server, port, env or "main")
        names = _legend(legend, self._keys)
        self._style = Style(win, x, title, xlabel, ylabel, names, prefix="", owner="")
        renamed = list(names) if isinstance(names, dict) else []
        self.key_patterns = (self._keys.patterns or ["*"]) + renamed
        self._worker: BackgroundWorker | None = None
        self._windows = Windows(self._client, self._style, self._keys, [])
        self._warnings = SinkWarnings("Visdom")

    def __call__(self, row: Row) -> None:
        self._windows.add(row)
        self._started_worker().wake()
        self._warn_of_problems(has_ended=False)

    def open(self, run: Run, rows: list[Row]) -> None:
        # The same in every process of a run, so that a resumed one knows its own lines.
        marks = repr((run.out, self._keys.patterns, self._style.win, self._style.legend))
        self._style = self._style._replace(
            prefix="" if run.out is None else f"{run.name}/",
            owner=f"stoker {hashlib.sha256(marks.encode()).hexdigest()[:12]}",
        )
        self._windows.is_current = False
        self._windows = Windows(self._client, self._style, self._keys, rows)
        self._warnings.topics.clear()
        if rows:
            self._started_worker().wake()

    def flush(self) -> None:
        if self._worker is None:
            return
        try:
            self._worker.finish(lambda: self._client.answered_at)
            self._warn_of_problems(has_ended=True)
        finally:
            self._worker = None
            self._windows.release()

    def _started_worker(self) -> BackgroundWorker:
        if self._worker is None:
            self._worker = BackgroundWorker(lambda: self._windows.sync())
        return self._worker

    def _warn_of_problems(self, has_ended: bool) -> None:
        problems = self._windows.problems
        while problems:
            self._warnings.give(problem := problems.pop(), problem)
        if self._worker is not None and (failure := self._worker.failure) is not None:
            outlook = (
                "The run has ended, so its last rows may be missing there. The log has them."
                if has_ended
                else "The run goes on, and the server gets all rows once it answers."
            )
            self._warnings.give(
                "down",
                f"cannot reach its server at {self._client.address}: {failure}. {outlook} A server "
                "is started with: python -m visdom.server",
            )


def _legend(legend: Any, keys: Keys) -> dict[str, str] | list[str]:
    """The lines' names: a dict by key if the keys are known, or else a list in their order."""
    if legend is None:
        return {}
    given = legend.values() if isinstance(legend, Mapping) else legend
    names = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    if not all(isinstance(name, str) for name in names):
        raise TypeError(f'legend= is {describe(legend)}, not names such as ["train", "val"].')
    if isinstance(legend, Mapping):
        return dict(legend)
    if keys.patterns is None or any("*" in key or "?" in key for key in keys.patterns):
        return names
    if len(names) != len(keys.patterns):
        raise ValueError(
            f"legend= has the names {names} for the keys {keys.patterns}. Give one for each, or a "
            'dict such as {"val/loss": "validation"}.'
        )
    return dict(zip(keys.patterns, names, strict=True))
