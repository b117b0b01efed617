"""Draws the log as a picture."""

import os

from stoker.arguments import check_texts, file_name
from stoker.messages import warn
from stoker.plotting.columns import x_axis
from stoker.plotting.curves import panels
from stoker.plotting.figure import FORMATS, MAX_PANELS, format_of, render_figure
from stoker.reporting.keys import KeysLike
from stoker.sinks.file_sink import ChartSink


class Plot(ChartSink):
    """Draws the curves with matplotlib, in a panel for each quantity, such as the loss.

    It draws up to 24 panels, and up to 1,000 points of a curve. It redraws as rows come, for at
    most 1% of the run's time, and when the run ends. Letters that no installed font has are written
    as their code points.

    >>> from stoker.extensions import LogReport
    >>> log = LogReport(to=[Plot("loss.png", keys="*loss", title="Digits")])

    Args:
        filename: A file in the run's folder, which ends in `.png`, `.svg`, `.pdf` or `.jpg`.
        x: The key on the x axis. By default it is `epoch` if there is a row per epoch, and
            otherwise `iteration`.
        title: A title above the panels.
        xlabel: By default the key on the x axis.
        ylabel: By default each panel's quantity.
        keys: Names or glob patterns of the keys to draw. By default all.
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
        check_texts(x=x, title=title, xlabel=xlabel, ylabel=ylabel)
        super().__init__(file_name(self, "filename", filename, FORMATS), keys)
        self._x, self._title, self._xlabel, self._ylabel = x, title, xlabel, ylabel
        self._warned = False
        # Imported now, so that the first drawing is not charged for it.
        import matplotlib.figure  # noqa: F401

    def _render(self) -> bytes | None:
        x = x_axis([self._columns], self._x)
        drawn = panels([self._columns], x, self._keys)
        if not drawn:
            return None
        if len(drawn) > MAX_PANELS and not self._warned:
            self._warned = True
            warn(f"Plot draws only {MAX_PANELS} of {len(drawn)} panels. Pick some with keys=.")
        xlabel = x if self._xlabel is None else self._xlabel
        return render_figure(drawn, format_of(self.output_name), self._title, xlabel, self._ylabel)
