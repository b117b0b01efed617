"""Keeps a server's windows in step with one run's rows."""

from typing import Any, NamedTuple
from weakref import WeakValueDictionary

from stoker.log.formatting import position_text
from stoker.log.rows import Row
from stoker.media import Media
from stoker.plotting.columns import Columns, x_axis
from stoker.plotting.curves import Curve, panels
from stoker.plotting.goals import quantity
from stoker.reporting.keys import Keys
from stoker.sinks.visdom import panes
from stoker.sinks.visdom.client import Client

_MAX_WINDOWS = 48

# Which sink of this process draws each line, by address, environment, window and name.
_line_owners: "WeakValueDictionary[tuple[str, ...], Windows]" = WeakValueDictionary()


class Style(NamedTuple):
    win: str | None
    x: str | None
    title: str | None
    xlabel: str | None
    ylabel: str | None
    legend: dict[str, str] | list[str]
    prefix: str
    """Starts each window's name, so that runs in one environment do not draw over each other."""
    owner: str  # Marks the sink's own lines.


class Windows:
    """The loop calls `add`, and another thread `sync`.

    Lines are compared with the server's and sent whole, never appended. So a lost answer, a restart
    or a resume cannot double a point or leave one out.
    """

    def __init__(self, client: Client, style: Style, keys: Keys, rows: list[Row]) -> None:
        self._client, self._style, self._keys = client, style, keys
        self._rows, self._columns = list(rows), Columns()
        self._media: dict[str, tuple[Media, str]] = {}  # Each key's latest, and its caption.
        self._sent_media: dict[str, tuple[Media, str]] = {}
        self._sent_layouts: dict[str, object] = {}
        self.problems: set[str] = set()
        self.is_current = True

    def add(self, row: Row) -> None:
        media = [key for key, value in row.items() if isinstance(value, Media)]
        self._rows.append({key: row[key] for key in row if key not in media} if media else row)
        for key in media:
            if key in self._keys:
                self._media[key] = row[key], position_text(row)

    def release(self) -> None:
        for line, owner in list(_line_owners.items()):
            if owner is self:
                _line_owners.pop(line, None)

    def sync(self) -> None:
        with self._client.lock:
            try:
                self._sync_lines()
                self._sync_media()
            except Exception:
                self._sent_media = {}  # A restarted server may show older ones.
                raise

    def _sync_lines(self) -> None:
        style = self._style
        self._columns.extend(self._rows[self._columns.length :])
        try:
            x = x_axis([self._columns], style.x)
        except ValueError as error:
            self.problems.add(f"draws no lines: {error}")
            return
        drawn = panels([self._columns], x, self._keys)
        windows = {style.prefix + name: curves for name, curves in drawn.items()}
        if style.win is not None and drawn:
            windows = {style.win: [curve for curves in drawn.values() for curve in curves]}
        names = style.legend
        if isinstance(names, list):
            lines = {curve.key for curves in drawn.values() for curve in curves}
            names = dict(zip((k for k in self._columns.keys if k in lines), names, strict=False))

        for window in self._limited(list(windows)):
            curves = windows[window]
            what = ", ".join(dict.fromkeys(quantity(curve.key) for curve in curves))
            title = what if style.title is None else style.title
            if style.title is not None and len(windows) > 1:
                title = f"{style.title}: {what}"
            xlabel = x if style.xlabel is None else style.xlabel
            ylabel = what if style.ylabel is None else style.ylabel
            layout = panes.layout(title, xlabel, ylabel, has_legend=True)
            self._draw(window, title, layout, self._traces(window, curves, names))

    def _traces(self, window: str, curves: list[Curve], names: dict[str, str]) -> dict[str, Any]:
        traces = {}
        for curve in curves:
            name = names.get(curve.key, curve.key)
            trace = panes.trace(curve, name, self._style.owner)
            line = self._client.address, self._client.env, window, name
            owner = _line_owners.setdefault(line, self)
            if trace["name"] in traces or (owner is not self and owner.is_current):
                self.problems.add(
                    f"draws {name!r} over another line of that name, in the window {window!r}. "
                    "Give one of them another name with legend=, or another window with win=."
                )
            traces[trace["name"]] = trace
        return traces

    def _draw(self, window: str, title: str, layout: object, traces: dict[str, Any]) -> None:
        shown = {trace.get("name"): trace for trace in self._client.traces(window)}
        changed = [
            trace
            for name, trace in traces.items()
            if any(shown.get(name, {}).get(axis) != trace[axis] for axis in "xy")
        ]
        others = [trace for name, trace in shown.items() if name not in traces]
        stale = [trace for trace in others if trace.get("meta") == self._style.owner]
        if not self.is_current:
            return
        if len(others) == len(stale):
            if changed or stale or self._sent_layouts.get(window) != layout:
                self._client.replace(window, title, list(traces.values()), layout)
                self._sent_layouts[window] = layout
            return
        # Line by line, which leaves alone what another process writes meanwhile.
        for trace in changed:
            self._client.put_trace(window, trace)
        for trace in stale:
            self._client.delete_trace(window, trace["name"])

    def _sync_media(self) -> None:
        style, latest = self._style, dict(self._media)
        for key in self._limited(list(latest)):
            is_alone = self._keys.patterns == [key]
            title = style.title if is_alone and style.title is not None else key
            window = style.prefix + key
            if style.win is not None:
                window = style.win if is_alone else f"{style.win}/{key}"
            if key in map(quantity, self._columns.keys) and style.win is None:
                window += "/media"  # The plain name is taken by lines.
            if self._client.has(window) and self._sent_media.get(key) is latest[key]:
                continue
            try:
                data, layout = panes.media_pane(latest[key][0], title, latest[key][1])
            except Exception as error:
                self.problems.add(f"cannot show {key!r}: {error}.")
                continue
            if self.is_current:
                self._client.replace(window, title, data, layout)
                self._sent_media[key] = latest[key]

    def _limited(self, names: list[str]) -> list[str]:
        if len(names) > _MAX_WINDOWS:
            self.problems.add(f"shows only the first {_MAX_WINDOWS} windows. Pick some with keys=.")
        return names[:_MAX_WINDOWS]
