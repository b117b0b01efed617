"""The Visdom sink."""

import hashlib
from collections.abc import Iterable, Mapping
from typing import Any

from stoker.arguments import check_texts
from stoker.engine.engine import Engine
from stoker.extensions.outlets import Sink
from stoker.extensions.rows import Row
from stoker.media import Histogram, Image, Text, Vector
from stoker.messages import describe, warn
from stoker.reporting.keys import Keys, KeysLike
from stoker.sinks.visdom.courier import Courier
from stoker.sinks.visdom.server import Server
from stoker.sinks.visdom.windows import Style, Windows


class Visdom(Sink):
    """Shows the `keys` (all by default) on a Visdom server, in the environment `env`.

    Each quantity gets a window, unless `win` names one for all the lines; other sinks may add
    theirs to it. `legend` renames the lines: a name for each of the `keys`, or a dict. The loop
    never waits for the server, and one that was down or restarted gets the whole log again::

        LogReport(to=[Visdom(keys=["loss", "val/loss"], win="loss", legend=["train", "val"])])
    """

    _shows = (Image, Vector, Histogram, Text)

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
        super().__init__(keys)
        check_texts(env=env, win=win, x=x, title=title, xlabel=xlabel, ylabel=ylabel)
        self._server = Server(server, port, env or "main")
        self._style = Style(win, x, title, xlabel, ylabel, _legend(legend, self._keys), "", "")
        self._courier: Courier | None = None
        self._windows = Windows(self._server, self._style, self._keys, [])
        self._said: set[str] = set()

    def __call__(self, row: Row) -> None:
        self._windows.add(row)
        self._running().nudge()
        self._say_problems(has_ended=False)

    def _patterns(self) -> list[str]:
        legend = self._style.legend
        return [*super()._patterns(), *(legend if isinstance(legend, dict) else ())]

    def _attach(self, engine: Engine) -> None:
        # The same in every process of a run, so that a resumed one knows its own lines.
        marks = repr((engine.out, self._keys.patterns, self._style.win, self._style.legend))
        self._style = self._style._replace(
            prefix="" if engine.out is None else f"{engine.files.root.name}/",
            owner=f"stoker {hashlib.sha256(marks.encode()).hexdigest()[:12]}",
        )

    def _start(self, rows: list[Row], owns_files: bool) -> None:
        self._windows.is_current = False
        self._windows = Windows(self._server, self._style, self._keys, rows)
        self._said.clear()
        if rows:
            self._running().nudge()

    def _flush(self) -> None:
        if self._courier is None:
            return
        try:
            self._courier.finish(lambda: self._server.answered_at)
            self._say_problems(has_ended=True)
        finally:
            self._courier = None
            self._windows.release()

    def _running(self) -> Courier:
        if self._courier is None:
            self._courier = Courier(self._deliver)
        return self._courier

    def _deliver(self) -> None:
        self._windows.deliver()

    def _say_problems(self, has_ended: bool) -> None:
        problems = self._windows.problems
        while problems:
            self._say(problem := problems.pop(), problem)
        if self._courier is not None and (failure := self._courier.failure) is not None:
            outlook = (
                "The run has ended, so its last rows may be missing there. The log has them."
                if has_ended
                else "The run goes on, and the server gets all rows once it answers."
            )
            self._say(
                "down",
                f"cannot reach its server at {self._server.address}: {failure}. {outlook} A server "
                "is started with: python -m visdom.server",
            )

    def _say(self, topic: str, problem: str) -> None:
        if topic not in self._said:
            self._said.add(topic)
            warn(f"the sink Visdom {problem}")


def _legend(legend: Any, keys: Keys) -> dict[str, str] | list[str]:
    """Names by key where the keys are known, and otherwise in the order of the lines."""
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
