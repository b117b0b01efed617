"""`stoker show`: a run's status, values and checkpoints, or a table of several runs.

It only reads, and takes no lock. It imports no NumPy, which would take most of its time.
"""

import shutil
import time
from collections.abc import Sequence
from typing import Any

from stoker.cli.runs import LoadedRun, Runs, check_keys
from stoker.cli.tables import aligned, wrapped
from stoker.log.formatting import POSITION_KEYS, duration_text, value_text
from stoker.log.rows import encode
from stoker.messages import describe, printable
from stoker.plotting.columns import Columns, is_wanted, x_axis
from stoker.plotting.goals import Goals, best, quantity
from stoker.plotting.sweep import ranked, ranking_keys, table
from stoker.reporting.keys import Keys
from stoker.storage.checkpoints import FOLDER, Checkpoints
from stoker.storage.manifest import RUN_FILES, Damaged, Manifest, part_of
from stoker.storage.opening import Opened, opened
from stoker.storage.record import SILENT_SECONDS, silent_at, status_of

_MAX_LISTED, _MAX_BYTES_CHECKED = 10, 1 << 28
_ENDINGS = {"completed": "finished", "stopped": "stopped"}  # By a checkpoint's status.
_STATUSES = {
    "finished": "It has finished.",
    "stopped": "It has finished: it stopped early.",
    "running": "It is running.",
    "suspended": "It is suspended.",
    "failed": "It has failed.",
    "silent": "It is silent: its last sign of life was {}.",
}


def show(paths: Sequence[str], x: str | None, keys: Keys, goals: Goals, as_json: bool) -> str:
    try:
        with Runs(paths) as loader:
            runs = loader.read()
            check_keys(keys, goals, (key for run in runs for key in (*run.log.keys, *run.texts)))
            x = x_axis([run.log for run in runs], x)
            runs = [runs[index] for index in ranked([run.log for run in runs], keys, goals)]
            if as_json:
                objects = (encode(_summary(run, keys, goals)).decode() for run in runs)
                return "[\n" + ",\n".join(objects) + "\n]"
            parts = _one(runs[0], x, keys, goals) if len(runs) == 1 else _several(runs, keys, goals)
    except FileNotFoundError:
        with opened(paths[0]) as source:
            if as_json or len(paths) > 1 or not source.child(FOLDER).as_checkpoints().stored():
                raise
            run = LoadedRun(source)
            run.folder = source
            parts = _one(run, "", keys, goals)
    return "\n\n".join("\n".join(lines) for lines in parts if lines)


def _summary(run: LoadedRun, keys: Keys, goals: Goals) -> dict[str, Any]:
    log, ranking, bests = run.log, ranking_keys([run.log], keys, goals), {}
    for key in ranking:
        if found := best(log, key, goals.of(key)[0]):
            position = dict.fromkeys(POSITION_KEYS) | log.position(key, found.row)
            bests[key] = {"value": found.value, **position}
    last: dict[str, Any] = run.texts | {key: values[-1] for key, (_, values) in log.keys.items()}
    last |= log.position("iteration", log.length - 1)  # Whole numbers.
    return {
        "path": run.source.shown,
        "status": status_of(log.record),
        "config": log.record.get("config"),
        "best": bests,
        "last": {key: value for key, value in last.items() if key in keys or key in ranking},
    }


def _several(runs: list[LoadedRun], keys: Keys, goals: Goals) -> list[list[str]]:
    logs = [run.log for run in runs]
    columns = table(logs, keys, goals)
    is_ranked = bool(columns) and columns[0].kind in ("min", "max")
    ranks = [str(n + 1) * (is_ranked and bool(columns[0].cells[n].text)) for n in range(len(logs))]
    needed = [
        ["#", *ranks],
        ["run", *(log.name for log in logs)],
        ["status", *(status_of(log.record) for log in logs)],
    ]
    optional: list[list[str]] = []
    given = Keys([*goals.patterns, *(keys.patterns or ())])
    for column in columns:
        cells = [column.name, *(cell.text for cell in column.cells)]
        is_given = column.kind != "last" and column.name.partition(" ")[2] in given
        is_needed = is_given or column.kind in ("at", "setting")
        (needed if is_needed or column is columns[0] else optional).append(cells)
    tables = wrapped(needed + optional, len(needed), _terminal_width())
    advice = "Rank by another key" if is_ranked else "Rank them"
    return [*tables, [] if goals.patterns else [f"{advice} with --minimize or --maximize."]]


def _one(run: LoadedRun, x: str, keys: Keys, goals: Goals) -> list[list[str]]:
    log = run.log
    heading = f"{run.source.shown}: no log"
    if run.file is not None:
        age = _age(run.file.path.stat().st_mtime)
        heading = f"{run.file.shown}: {log.progress_text()}, written {age}"
    newest, saved = _checkpoints(run.folder)
    values = _values(run, x, keys, goals)
    return [
        [printable(heading), *filter(None, [_status_text(log, newest)])],
        aligned([["key", "last", "best"], *values] if values else []),
        aligned([["checkpoint", "epoch", "iteration", "size", "saved"], *saved] if saved else []),
    ]


def _status_text(log: Columns, newest: Manifest | None) -> str:
    """By the record, or else by the `newest` whole checkpoint, which also says where it goes on."""
    status, outlook = status_of(log.record), ""
    if newest is not None:
        # A finished run may have been extended since.
        is_last = not log.value("iteration", log.length - 1) > newest["iteration"]
        if is_last and newest["status"] in _ENDINGS:
            status = _ENDINGS[newest["status"]] if status == "unknown" else status
        else:
            outlook = "" if status in (*_ENDINGS.values(), "failed") else " It has not finished."
            outlook += f" A restart would go on from iteration {newest['iteration']}."
    said = _STATUSES.get(status, "").format(_age(silent_at(log.record) - SILENT_SECONDS))
    return (said + outlook).strip()


def _values(run: LoadedRun, x: str, keys: Keys, goals: Goals) -> list[list[str]]:
    shown = [key for key in run.log.keys if key != x and is_wanted(key, keys)]
    panels = {name: index for index, name in enumerate(dict.fromkeys(map(quantity, shown)))}
    shown.sort(key=lambda key: panels[quantity(key)])
    starts = [[key, value_text(run.log.keys[key][1][-1])] for key in shown]
    room = _terminal_width() - max(map(len, aligned([["key", "last"], *starts]))) - 2
    numbers = []
    for key, last in starts:
        bests = goals.best_texts(run.log, key, x)
        first, *others = bests if len(joined := ", ".join(bests)) > room and bests else [joined]
        numbers += [[key, last, first], *(["", "", text] for text in others)]
    texts = [[key, describe(text), "text, not a number"] for key, text in run.texts.items()]
    return numbers + [line for line in texts if line[0] in keys]


def _checkpoints(run: Opened) -> tuple[Manifest | None, list[list[str]]]:
    """The manifest of the newest whole checkpoint, and table lines for the newest ones."""
    store = run.child(FOLDER).as_checkpoints()
    lines, newest, stored = [], None, store.stored()
    for each in stored[:_MAX_LISTED]:
        name, iteration = f"{FOLDER}/{each.name}", each.iteration
        try:
            manifest, size = _checked_manifest(store, each.name, is_local=run.remote is None)
            age = _age(store.saved_at(each.name))
        except (Damaged, OSError, RuntimeError) as error:
            if each in store.stored():  # Or else a live run has just replaced it.
                problem = f"damaged: {error}" if isinstance(error, Damaged) else str(error)
                lines.append([name, "", str(iteration), "", problem])
            continue
        lines.append([name, str(manifest["epoch"]), str(iteration), _size_text(size), age])
        newest = newest or manifest
    if len(stored) > _MAX_LISTED:
        lines.append([f"and {len(stored) - _MAX_LISTED} older ones", "", "", "", ""])
    return newest, lines


def _checked_manifest(store: Checkpoints, name: str, is_local: bool) -> tuple[Manifest, int]:
    """The manifest and total size. Of a large or remote checkpoint, only sizes are checked."""
    manifest = store.manifest(name)
    files = {f: e for f, e in manifest["files"].items() if part_of(manifest, f) != RUN_FILES}
    total, sizes = sum(entry["bytes"] for entry in files.values()), store.sizes(name, files)
    if total > _MAX_BYTES_CHECKED or not is_local:
        files = {file: entry for file, entry in files.items() if sizes.get(file) != entry["bytes"]}
    for problem in store.damages(name, files).values():
        raise Damaged(problem)
    return manifest, total


def _terminal_width() -> int:
    return max(shutil.get_terminal_size().columns, 40)


def _age(written: float) -> str:
    return f"{duration_text(max(time.time() - written, 0))} ago"


def _size_text(size: int) -> str:
    unit, scale = ("GB", 1e9) if size >= 1e9 else ("MB", 1e6) if size >= 1e6 else ("kB", 1e3)
    return f"{size / scale:.1f} {unit}"
