"""`stoker show`: a run's status, values and checkpoints. It only reads, and takes no lock."""

import time

from tqdm.utils import disp_len

from stoker.cli.runs import LoadedRun, check_keys, open_runs
from stoker.messages import describe, number_text, printable
from stoker.plotting.curves import panels, x_axis
from stoker.plotting.goals import Goals
from stoker.plotting.progress import duration_text, progress_text
from stoker.reporting.keys import Keys
from stoker.storage.checkpoints import FOLDER, Checkpoints
from stoker.storage.config import without_passwords
from stoker.storage.manifest import RUN_FILES, Damaged, Manifest, part_of
from stoker.storage.opening import Opened, opened

_MAX_LISTED, _MAX_BYTES_CHECKED = 10, 1 << 28
_FINISHED = {"completed": "It has finished.", "stopped": "It has finished: it stopped early."}


def show(path: str, x: str | None, keys: Keys, goals: Goals) -> str:
    try:
        with open_runs([path]) as [run]:
            iterations = run.log.keys.get("iteration")
            status, saved = _checkpoints(run.file.parent(), iterations[1][-1] if iterations else 0)
            age = _age(run.file.path.stat().st_mtime)
            heading = f"{run.file.shown}: {progress_text(run.log)}, written {age}"
            values = _values(run, x, keys, goals)
    except FileNotFoundError:
        with opened(path) as place:
            status, saved = _checkpoints(place, 0)
        if not saved:
            raise
        heading, values = f"{without_passwords(path)}: no log", []
    parts = [
        [printable(heading), *filter(None, [status])],
        _table(["key", "last", "best"], values),
        _table(["checkpoint", "epoch", "iteration", "size", "saved"], saved),
    ]
    return "\n\n".join("\n".join(lines) for lines in parts if lines)


def _values(run: LoadedRun, x: str | None, keys: Keys, goals: Goals) -> list[list[str]]:
    check_keys(keys, goals, [*run.log.keys, *run.texts])
    x = x_axis([run.log], x)
    numbers = [
        [curve.key, number_text(curve.y[-1]), goals.best(curve, x)]
        for curves in panels([run.log], x, keys).values()
        for curve in curves
    ]
    texts = [[key, describe(text), "text, not a number"] for key, text in run.texts.items()]
    return numbers + [line for line in texts if line[0] in keys]


def _checkpoints(run: Opened, logged_iteration: float) -> tuple[str, list[list[str]]]:
    """A sentence on whether the run has finished, and table lines for its newest checkpoints."""
    store = run.child(FOLDER).as_checkpoints()
    lines, status, stored = [], "", store.stored()
    for each in stored[:_MAX_LISTED]:
        name, iteration = f"{FOLDER}/{each.name}", each.iteration
        try:
            manifest, size = _checked_manifest(
                store, each.name, 0 if run.remote else _MAX_BYTES_CHECKED
            )
            age = _age(store.saved_at(each.name))
        except (Damaged, OSError, RuntimeError) as error:
            if each in store.stored():  # Or else a live run has just replaced it.
                problem = f"damaged: {error}" if isinstance(error, Damaged) else str(error)
                lines.append([name, "", str(iteration), "", problem])
            continue
        lines.append([name, str(manifest["epoch"]), str(iteration), _size_text(size), age])
        if not status:
            is_last = logged_iteration <= iteration  # A finished run may have been extended since.
            status = (is_last and _FINISHED.get(manifest["status"])) or (
                f"It has not finished. A restart would go on from iteration {iteration}."
            )
    if len(stored) > _MAX_LISTED:
        lines.append([f"and {len(stored) - _MAX_LISTED} older ones", "", "", "", ""])
    return status, lines


def _checked_manifest(store: Checkpoints, name: str, most_bytes: int) -> tuple[Manifest, int]:
    """The manifest and total size. A large checkpoint is checked by its files' sizes alone."""
    manifest = store.manifest(name)
    files = {f: e for f, e in manifest["files"].items() if part_of(manifest, f) != RUN_FILES}
    total, sizes = sum(entry["bytes"] for entry in files.values()), store.sizes(name, files)
    if total > most_bytes:
        files = {file: entry for file, entry in files.items() if sizes.get(file) != entry["bytes"]}
    for problem in store.damages(name, files).values():
        raise Damaged(problem)
    return manifest, total


def _age(written: float) -> str:
    return f"{duration_text(max(time.time() - written, 0))} ago"


def _size_text(size: int) -> str:
    unit, scale = ("GB", 1e9) if size >= 1e9 else ("MB", 1e6) if size >= 1e6 else ("kB", 1e3)
    return f"{size / scale:.1f} {unit}"


def _table(header: list[str], lines: list[list[str]]) -> list[str]:
    cells = [list(map(printable, line)) for line in [header, *lines]] if lines else []
    widths = [max(map(disp_len, column)) for column in zip(*cells, strict=True)]
    return [
        "  ".join(c + " " * (w - disp_len(c)) for c, w in zip(line, widths, strict=True)).rstrip()
        for line in cells
    ]
