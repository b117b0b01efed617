"""Draws the log as a picture."""

import math
import os
from pathlib import PurePath
from typing import TYPE_CHECKING

from stoker.engine.engine import Engine
from stoker.engine.folder import RunFolder
from stoker.extensions.budget import Budget
from stoker.extensions.outlets import Sink
from stoker.extensions.rows import Row
from stoker.media import Media
from stoker.messages import describe, printable, warn
from stoker.reporting.keys import KeysLike
from stoker.sinks.panels import Curve, natural_x, panels

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_FORMATS = ("png", "svg", "pdf", "jpg", "jpeg")
_MOST_PANELS = 24
_MOST_IN_LEGEND = 10
_MOST_MARKERS = 60


class Plot(Sink):
    """Draws the `keys` (all by default) to `out/filename`, with a panel for each quantity.

    `loss` and `val/loss` share a panel. The x axis is the key `x`: by default the epoch if there is
    a row per epoch, and otherwise the iteration. The picture is redrawn as rows come, for at most
    a twentieth of the run's time, and when the run ends::

        LogReport(to=[Plot("loss.png", keys=["*loss"], title="Digits")])
    """

    def __init__(
        self,
        filename: str | os.PathLike[str] = "plot.png",
        x: str | None = None,
        title: str | None = None,
        xlabel: str | None = None,
        ylabel: str | None = None,
        *,
        keys: KeysLike = None,
    ) -> None:
        super().__init__(keys)
        suffix = PurePath(filename).suffix if isinstance(filename, str | os.PathLike) else ""
        self._format = suffix[1:].lower()
        if self._format not in _FORMATS:
            raise ValueError(
                f"the plot's filename is {describe(filename)}, but must end in one of "
                f'{", ".join(_FORMATS)}. To pick what is drawn, write Plot(keys=["loss"]).'
            )
        for name, text in {"x": x, "title": title, "xlabel": xlabel, "ylabel": ylabel}.items():
            if not isinstance(text, str | None):
                raise TypeError(f"{name}= is {describe(text)}, not a string.")
        self._filename, self._x = filename, x
        self._title, self._xlabel, self._ylabel = title, xlabel, ylabel
        self._folder = RunFolder(None)
        self._rows: list[Row] = []
        self._is_stale = self._warned = False
        self._budget = Budget(share=0.05)

    def __call__(self, row: Row) -> None:
        self._rows.append({key: v for key, v in row.items() if not isinstance(v, Media)})
        self._is_stale = True
        if not self._budget.spent:
            with self._budget:
                self._flush()

    def _attach(self, engine: Engine) -> None:
        engine.files.claim(self._filename, self)
        self._folder = engine.files
        # Loaded here, so that `import stoker` is quick and the first drawing is not charged for it.
        import matplotlib.figure  # noqa: F401

    def _start(self, rows: list[Row]) -> None:
        self._rows, self._is_stale = list(rows), bool(rows)
        if rows:
            self._folder.keep(self._filename)
        else:
            self._folder.set_aside(self._filename)

    def _flush(self) -> None:
        import matplotlib

        if not self._is_stale:
            return
        self._is_stale = False
        # Keys are the user's text: a $ in one starts no formula.
        with matplotlib.rc_context({"text.parse_math": False, "text.usetex": False}):
            figure = self._figure()
            if figure is not None:
                with self._folder.write(self._filename, sync=False) as file:
                    figure.savefig(file, format=self._format, dpi=110)

    def _figure(self) -> "Figure | None":
        from matplotlib.figure import Figure  # Not pyplot, which would pick a backend for the user.

        x = self._x or natural_x(self._rows)
        if not any(x in row for row in self._rows):
            raise ValueError(f"x= is {x!r}, but the rows have {list(self._rows[-1])}")
        drawn = list(panels(self._rows, x, self._keys).items())
        if not drawn:
            return None
        if len(drawn) > _MOST_PANELS and not self._warned:
            self._warned = True
            warn(f"Plot draws only {_MOST_PANELS} of {len(drawn)} panels. Pick some with keys=.")
        drawn = drawn[:_MOST_PANELS]
        columns = 2 if len(drawn) == 4 else min(len(drawn), 3)
        lines = math.ceil(len(drawn) / columns)
        figure = Figure(figsize=(max(4.4 * columns, 6), 3.4 * lines + 0.3), layout="constrained")
        colours: dict[str, str] = {}
        for index, (quantity, curves) in enumerate(drawn):
            axes = figure.add_subplot(lines, columns, index + 1)
            _draw(axes, quantity, curves, colours)
            axes.set_xlabel(printable(x) if self._xlabel is None else self._xlabel)
            axes.set_ylabel(printable(quantity) if self._ylabel is None else self._ylabel)
        if self._title:
            figure.suptitle(self._title)
        return figure


def _draw(axes: "Axes", quantity: str, curves: dict[str, Curve], colours: dict[str, str]) -> None:
    from matplotlib.ticker import MaxNLocator

    lines = []
    for key, curve in curves.items():
        # "val/" keeps its colour from panel to panel.
        colour = colours.setdefault(key.replace(quantity, "", 1), f"C{len(colours)}")
        marker = "." if len(curve.x) <= _MOST_MARKERS else ""
        lines += axes.plot(curve.x, curve.y, color=colour, marker=marker, linewidth=1.4)
    labels = [printable(key) for key in curves]
    # Above the panel, where it hides no curve.
    axes.legend(
        lines[:_MOST_IN_LEGEND],
        labels[:_MOST_IN_LEGEND],
        loc="lower left",
        bbox_to_anchor=(0, 1),
        ncols=max(1, min(3, 45 // (max(map(len, labels)) + 6))),
        borderaxespad=0,
        frameon=False,
        fontsize="small",
    )
    if all(isinstance(at, int) for curve in curves.values() for at in curve.x):
        axes.xaxis.set_major_locator(
            MaxNLocator("auto", integer=True, min_n_ticks=1, steps=[1, 2, 5, 10])
        )
    axes.grid(alpha=0.3)
    axes.spines[["top", "right"]].set_visible(False)
