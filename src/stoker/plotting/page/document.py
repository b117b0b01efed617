"""Builds the page: one HTML file with the table, the curves, the media and the code for them."""

import functools
import html
import json
import re
import time
from collections.abc import Sequence
from importlib.resources import files
from string import Template
from typing import Any

from stoker.log.formatting import flattened, utf8, value_text
from stoker.messages import printable
from stoker.plotting.columns import Columns, x_axis
from stoker.plotting.curves import Curve, limits, page_points, panels, points_per_curve
from stoker.plotting.goals import Goals, quantity
from stoker.plotting.page.slides import labelled
from stoker.plotting.sweep import ranked, ranking_keys, setting_text, table
from stoker.reporting.keys import Keys
from stoker.storage.record import silent_at, status_of

FORMATS = ("html", "htm")

# In the order in which they import each other.
_MODULES = ("dom", "view", "axes", "paint", "zoom", "panel", "slides", "table", "live", "main")


def render_page(
    logs: Sequence[Columns],
    slides: list[dict[str, Any]],
    title: str,
    x: str | None,
    keys: Keys,
    goals: Goals,
    is_live: bool,
) -> bytes:
    """A page that `is_live` looks for a newer version of its own file while it is open."""
    x, ranking = x_axis(logs, x), ranking_keys(logs, keys, goals)
    grouped = panels(logs, x, keys, *ranking[:1])
    limit = points_per_curve([len(curve.y) for curves in grouped.values() for curve in curves])

    def series(curve: Curve) -> dict[str, Any]:
        names = {name: getattr(curve, name) for name in ("key", "label", "run", "colour", "dash")}
        best = ", ".join(goals.best_texts(logs[curve.run], curve.key, x))
        return names | {"last": value_text(curve.y[-1]), "best": best} | page_points(curve, limit)

    def panel(name: str) -> dict[str, Any]:
        ends = limits(grouped[name], goals.of(grouped[name][0].key))
        return {"name": name, "limits": ends, "curves": list(map(series, grouped[name]))}

    leading = map(quantity, ranking if len(logs) > 1 else ())  # As in the table.
    order = [name for name in dict.fromkeys([*leading, *grouped]) if name in grouped]
    data = {
        "title": printable(title),
        "written": str(time.time()),  # Also its version, which the script compares as text.
        "isLive": is_live,
        "x": x,
        "runs": list(map(_run, logs)),
        "order": ranked(logs, keys, goals),
        "columns": [column._asdict() for column in table(logs, keys, goals)],
        "panels": list(map(panel, order)),
        "slides": [labelled(slide, logs) for slide in slides],
    }
    page = Template(_asset("page.html")).substitute(
        title=html.escape(printable(title)),
        written=data["written"],
        licence=_asset("vendor/LICENSE"),
        style=_asset("vendor/uPlot.min.css") + _asset("page.css"),
        library=_asset("vendor/uPlot.iife.min.js"),
        probe=_asset("script/probe.js"),
        script=_script(),
        # With no "<" in it, no key can end the element or start a comment.
        data=json.dumps(data, separators=(",", ":"), allow_nan=False).replace("<", "\\u003c"),
    )
    return utf8(page)


def _run(log: Columns) -> dict[str, Any]:
    record = log.record
    sections = {"Config": record.get("config"), "Parent": record.get("parent")}
    sections |= {f"Start {n}": start for n, start in enumerate(record.get("starts", ()), 1)}
    return {
        "name": log.name,
        "progress": log.progress_text(),
        "status": status_of(record),
        "silentAt": silent_at(record),
        "details": [
            [name, [[key, setting_text(value)] for key, value in flattened(section).items()]]
            for name, section in sections.items()
            if section
        ],
    }


@functools.cache
def _script() -> str:
    """The modules as one script, since a page that is one file has nothing to import from."""
    modules = "\n".join(_asset(f"script/{name}.js") for name in _MODULES)
    return re.sub(r"(?m)^import [^;]*;\n|^export ", "", modules)


@functools.cache
def _asset(name: str) -> str:
    return files(__package__).joinpath(name).read_text(encoding="utf-8")
