"""Draws panels of curves with matplotlib."""

import contextlib
import io
import itertools
import math
import warnings
from collections.abc import Callable
from functools import cache
from pathlib import PurePath
from typing import TYPE_CHECKING

import numpy as np

from stoker.log.formatting import shortened
from stoker.messages import printable
from stoker.plotting.curves import Curve, downsample, limits
from stoker.plotting.goals import Goals

if TYPE_CHECKING:
    from matplotlib.axes import Axes

FORMATS = ("png", "svg", "pdf", "jpg", "jpeg")
MAX_PANELS = 24

_COLOURS, _MAX_IN_LEGEND, _LONGEST_LABEL = 10, 10, 50
_MAX_MARKERS, _MAX_POINTS = 60, 1000
_LARGEST = 1e300  # Beyond it, the arithmetic of the ticks overflows.
_DASHES = ("-", "--", ":", "-.")


def format_of(name: str) -> str:
    return PurePath(name).suffix[1:].lower()


def render_figure(
    panels: dict[str, list[Curve]],
    format: str,
    title: str | None,
    xlabel: str,
    ylabel: str | None,
    goals: Goals | None = None,
) -> bytes:
    """An image file of the first `MAX_PANELS` panels. `ylabel` defaults to each panel's name."""
    import matplotlib
    from matplotlib.figure import Figure  # Not pyplot, which would pick a backend for the user.

    drawn = dict(itertools.islice(panels.items(), MAX_PANELS))
    labels = [curve.label for curves in drawn.values() for curve in curves]
    text = "".join([title or "", xlabel, ylabel or "", *labels])
    foreign = frozenset(c for c in text if not c.isascii() and c.isprintable())
    families, missing = _fonts_for(foreign, tuple(matplotlib.rcParams["font.family"]))
    viewer_has_fonts = format == "svg" and matplotlib.rcParams["svg.fonttype"] == "none"
    # A code point tells two keys apart, where empty boxes would not.
    escapes = {} if viewer_has_fonts else {ord(c): ascii(c)[1:-1] for c in missing}

    def escaped(text: str) -> str:
        return "\n".join(map(printable, text.split("\n"))).translate(escapes)

    def label_of(key: str) -> str:
        return shortened(printable(key).translate(escapes), _LONGEST_LABEL)

    # Keys are the user's text: a $ in one starts no formula.
    settings = {"text.parse_math": False, "text.usetex": False, "font.family": families}
    with matplotlib.rc_context(settings), warnings.catch_warnings():  # type: ignore[arg-type]
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        columns = 2 if len(drawn) == 4 else min(len(drawn), 3)
        lines = math.ceil(len(drawn) / columns)
        figure = Figure(figsize=(max(4.4 * columns, 6), 3.4 * lines + 0.3), layout="constrained")
        for index, (name, curves) in enumerate(drawn.items()):
            axes = figure.add_subplot(lines, columns, index + 1)
            _draw(axes, curves, label_of)
            if ends := limits(curves, (goals or Goals()).of(curves[0].key)):
                margin = (ends[1] - ends[0]) / 20 or abs(ends[0]) / 20 or 1
                axes.set_ylim(max(ends[0] - margin, -_LARGEST), min(ends[1] + margin, _LARGEST))
            axes.set_xlabel(escaped(xlabel))
            axes.set_ylabel(label_of(name) if ylabel is None else escaped(ylabel))
        if title:
            figure.suptitle(escaped(title))
        file = io.BytesIO()
        figure.savefig(file, format=format, dpi=110)
    return file.getvalue()


@cache
def _fonts_for(characters: frozenset[str], families: tuple[str, ...]) -> tuple[list[str], set[str]]:
    """Font families that cover the characters, and the characters that no installed font has."""
    from matplotlib import font_manager

    def lacking(family: str, wanted: set[str]) -> set[str]:
        with contextlib.suppress(OSError, RuntimeError, ValueError):  # Removed, or unreadable.
            properties = font_manager.FontProperties(family=[family])
            path = font_manager.findfont(properties, rebuild_if_missing=False)
            font = font_manager.get_font(path)
            return {character for character in wanted if not font.get_char_index(ord(character))}
        return wanted

    chosen, missing = list(families), set(characters)
    for family in families:
        missing = lacking(family, missing)
    installed = {
        font.name
        for font in font_manager.fontManager.ttflist
        if font.style == "normal" and font.weight in (400, "normal")
    }
    # The font "Last Resort" has a placeholder for every character, so it must not count.
    for family in sorted(name for name in installed if not name.startswith("Last Resort")):
        if missing and (left := lacking(family, missing)) != missing:
            chosen, missing = [*chosen, family], left
    return chosen, missing


def _tick_text(tick: float, position: object) -> str:
    """In full, since matplotlib would write a common factor where the legend is."""
    if 1e-4 <= abs(tick) < 1e6:
        return f"{tick:.9g}"
    return np.format_float_scientific(tick, 7, trim="-", exp_digits=1) if tick else "0"


def _draw(axes: "Axes", curves: list[Curve], label_of: Callable[[str], str]) -> None:
    from matplotlib.ticker import MaxNLocator

    lines = []
    for curve in curves:
        kept = downsample(curve.y, _MAX_POINTS)
        is_drawn = np.isfinite(curve.y[kept])
        beside = np.pad(is_drawn, 1)
        is_grey = curve.run >= _COLOURS  # The runs come best first, and no two share a colour.
        is_alone = is_drawn & ~beside[:-2] & ~beside[2:]  # Between gaps, no line would show it.
        lines += axes.plot(
            curve.x[kept].clip(-_LARGEST, _LARGEST),
            np.where(is_drawn, curve.y[kept].clip(-_LARGEST, _LARGEST), math.nan),
            color="0.8" if is_grey else f"C{curve.colour}",
            linestyle=_DASHES[curve.dash % len(_DASHES)],
            linewidth=1.4,
            # Short curves, like validation, on top.
            zorder=1.9 if is_grey else 2 + (len(kept) <= _MAX_MARKERS),
            marker="." if len(kept) <= _MAX_MARKERS or is_alone.any() else "",
            markevery=None if len(kept) <= _MAX_MARKERS else is_alone.tolist(),
        )
    if len(curves) > _MAX_IN_LEGEND and curves[-1].run:  # Name each run before any twice.
        order = sorted(range(len(curves)), key=lambda index: curves[index].dash)
        lines, curves = [lines[index] for index in order], [curves[index] for index in order]
    labels = [label_of(curve.label) for curve in curves[:_MAX_IN_LEGEND]]
    # Above the panel, where it hides no curve.
    axes.legend(
        lines[:_MAX_IN_LEGEND],
        labels,
        loc="lower left",
        bbox_to_anchor=(0, 1),
        ncols=max(1, min(3, 52 // (max(map(len, labels)) + 6))),
        borderaxespad=0,
        frameon=False,
        fontsize="small",
    )
    if not any((curve.x % 1).any() for curve in curves):
        is_short = max(abs(curve.x).max() for curve in curves) < 10_000
        axes.xaxis.set_major_locator(
            MaxNLocator("auto" if is_short else 5, integer=True, min_n_ticks=1, steps=[1, 2, 5, 10])
        )
    axes.yaxis.set_major_formatter(_tick_text)
    axes.grid(alpha=0.3)
    axes.spines[["top", "right"]].set_visible(False)
