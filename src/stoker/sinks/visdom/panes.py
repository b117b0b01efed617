"""Converts curves and media to the JSON of Visdom's panes, which Plotly draws."""

import base64
import html
from typing import Any

from stoker.media import Histogram, Image, Text
from stoker.plotting.curves import Curve, downsample, json_numbers
from stoker.sinks.bars import bars

_MAX_POINTS, _MAX_MARKERS = 2000, 60


def _escaped(text: str) -> str:
    """Plotly obeys some HTML, and takes text between dollar signs for a formula."""
    text = html.escape(text, quote=False)
    return text.replace("$", "&#36;") if text.count("$") > 1 else text


def layout(title: str, xlabel: str, ylabel: str, has_legend: bool) -> dict[str, Any]:
    return {
        "title": {"text": _escaped(title)},
        "xaxis": {"title": {"text": _escaped(xlabel)}},
        "yaxis": {"title": {"text": _escaped(ylabel)}},
        "showlegend": has_legend,
        "margin": {"l": 60, "r": 20, "t": 50, "b": 50},
        "uirevision": "kept",  # So that a redraw leaves the viewer's zoom alone.
    }


def trace(curve: Curve, name: str, owner: str) -> dict[str, Any]:
    kept = downsample(curve.y, _MAX_POINTS)
    return {
        "type": "scatter",
        "mode": "lines+markers" if len(kept) <= _MAX_MARKERS else "lines",
        "marker": {"size": 4},
        "name": _escaped(name),
        "meta": owner,
        "x": curve.x[kept].tolist(),
        "y": json_numbers(curve.y[kept]),
    }


def media_pane(value: Any, title: str, position: str) -> tuple[list[Any], dict[str, Any]]:
    """A window's data and layout."""
    if isinstance(value, Image):
        source = f"data:image/png;base64,{base64.b64encode(value.png()).decode()}"
        return [{"type": "image", "content": {"src": source, "caption": position}}], {}
    if isinstance(value, Text):
        content = f'<pre style="white-space: pre-wrap">{html.escape(value.value)}</pre>'
        return [{"type": "text", "content": content}], {}
    x, y = bars(value)
    xlabel, ylabel = ("value", "count") if isinstance(value, Histogram) else ("index", "value")
    data = [{"type": "bar", "x": x.tolist(), "y": json_numbers(y)}]
    return data, layout(title, f"{xlabel} ({position})", ylabel, has_legend=False)
