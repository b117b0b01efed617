"""Keeps an interactive page of the run."""

import os
from typing import Any

from stoker.arguments import check_texts, file_name
from stoker.engine.engine import Engine
from stoker.extensions.outlets import Sink
from stoker.media import Histogram, Image, Text, Vector, kind_of
from stoker.messages import describe
from stoker.reporting.keys import KeysLike
from stoker.sinks.best import Goals
from stoker.sinks.drawing import Drawing
from stoker.sinks.figure import format_of
from stoker.sinks.page.document import FORMATS, document
from stoker.sinks.page.frames import payload_of, shelf_name
from stoker.sinks.shelf import Shelf


class HTML(Drawing):
    """Writes the `keys` (all by default) to `out/filename`, as one page that opens offline.

    Each quantity has a panel with hover values, zoom, a log scale, smoothing, and its best and last
    values. Media have a slider. `minimize` and `maximize` name the keys whose names do not say
    which way is better::

        LogReport(to=[HTML(title="Digits", maximize="val/score")])
    """

    _shows = (Image, Vector, Histogram, Text)

    def __init__(
        self,
        filename: str | os.PathLike[str] = "report.html",
        *,
        keys: KeysLike = None,
        x: str | None = None,
        title: str | None = None,
        minimize: KeysLike = None,
        maximize: KeysLike = None,
    ) -> None:
        super().__init__(file_name(self, "filename", filename), keys)
        if format_of(filename) not in FORMATS:
            raise ValueError(
                f"the page's filename is {describe(os.fspath(filename))}, but must end in .html. "
                'To pick what is shown, write HTML(keys=["loss"]).'
            )
        check_texts(x=x, title=title)
        self._x, self._title, self._goals = x, title, Goals(minimize, maximize)
        self._shelf_name = shelf_name(self._name)

    def _patterns(self) -> list[str]:
        return [*super()._patterns(), *self._goals.patterns]

    def _attach(self, engine: Engine, owner: Sink | None = None) -> None:
        super()._attach(engine, owner)
        self._shelf = Shelf(self._folder.path(self._shelf_name))

    def _encode(self, value: Image | Text | Vector | Histogram) -> tuple[str, bytes]:
        return kind_of(value), payload_of(value)

    def _set_aside(self) -> None:
        super()._set_aside()
        self._folder.set_aside(self._shelf_name)

    def _rewind(self, count: int) -> int:
        self._shelf.rewind(count)
        return super()._rewind(count)

    def _append(self, first: int, media: dict[str, Any]) -> None:
        for key, (kind, payload) in media.items():
            self._shelf.add(len(self._rows) - 1, self._rows[-1], payload, key=key, kind=kind)
        super()._append(first, media)

    def _render(self) -> bytes:
        title = self._folder.root.name if self._title is None else self._title
        return document([self._columns], [[self._shelf]], title, self._x, self._keys, self._goals)
