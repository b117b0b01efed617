"""Prints rows as aligned columns."""

import sys

from tqdm import tqdm

from stoker.log.formatting import POSITION_KEYS, cell_text, display_width, shown_keys
from stoker.log.rows import Row
from stoker.log.sink import Run, Sink
from stoker.media import Media
from stoker.messages import printable
from stoker.reporting.keys import Keys, KeysLike, matches

_NUMBER_WIDTH = 9


class Table(Sink):
    """Prints the rows on stdout, in aligned columns that begin with `epoch` and `iteration`.

    The header is printed again when a column appears or has to widen. Media are not shown.

    >>> Table()({"loss": 0.25, "epoch": 1, "iteration": 45})
    epoch  iteration       loss
        1         45     0.2500

    Args:
        keys: Names or glob patterns of the keys to print, in that order. By default all.
    """

    media_types = ()
    lightweight = True

    def __init__(self, keys: KeysLike = None) -> None:
        self._keys = Keys(keys)
        self.key_patterns = self._keys.patterns or ["*"]
        self._widths: dict[str, int] = {}

    def __call__(self, row: Row) -> None:
        shown = (key for key in shown_keys(row, self._keys) if not isinstance(row[key], Media))
        cells = {key: cell_text(key, row[key]) for key in shown}
        lines = []
        if any(display_width(cell) > self._widths.get(key, -1) for key, cell in cells.items()):
            self._widen(cells)
            lines.append(self._line({key: printable(key) for key in self._widths}))
        lines.append(self._line(cells))
        # Through tqdm, which keeps its progress bars below the table.
        tqdm.write("\n".join(lines), file=sys.stdout, nolock=True)
        sys.stdout.flush()

    def open(self, run: Run, rows: list[Row]) -> None:
        self._widths = {}

    def _widen(self, cells: dict[str, str]) -> None:
        for key, cell in cells.items():
            least = max(display_width(printable(key)), 0 if key in POSITION_KEYS else _NUMBER_WIDTH)
            self._widths[key] = max(self._widths.get(key, least), display_width(cell))
        self._widths = {key: self._widths[key] for key in sorted(self._widths, key=self._order)}

    def _order(self, key: str) -> int:
        if key in POSITION_KEYS:
            return POSITION_KEYS.index(key) - len(POSITION_KEYS)
        if self._keys.patterns is None:
            return key == "elapsed_time"
        return [matches(key, pattern) for pattern in self._keys.patterns].index(True)

    def _line(self, cells: dict[str, str]) -> str:
        texts = ((cells.get(key, ""), width) for key, width in self._widths.items())
        return "  ".join(" " * (n - display_width(text)) + text for text, n in texts).rstrip()
