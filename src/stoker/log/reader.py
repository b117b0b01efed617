"""Finds and reads a run's log: Stoker's own, or that of another training library."""

import json
import os
import re
from contextlib import suppress
from pathlib import Path

from stoker.log.csv_rows import find_delimiter
from stoker.log.parsing import decoded, parse_log
from stoker.log.rows import Row, encode, parse_non_finite
from stoker.messages import describe, suggestion
from stoker.storage import disk
from stoker.storage.checkpoints import FOLDER
from stoker.storage.folder import RECORD
from stoker.storage.manifest import Damaged
from stoker.storage.opening import Opened, opened
from stoker.storage.record import read_record
from stoker.storage.tables import from_lines, to_lines

TRAINER_STATE = "trainer_state.json"

_USUAL, _USUAL_TABLES = ("log", "log.jsonl", "log.json"), ("log.csv", "metrics.csv")
_DOCUMENT = re.compile(
    r"(?!\.)[^/]*\.jsonl?"
    r"|log(?!\.(?:csv|tsv|txt|png|svg|pdf|html|pt|log)$)(?:[-_.\d][^./]*)?(?:\.\d+)?(?:\.ya?ml)?",
    re.IGNORECASE,
)
"""The name of a file that may be a log in JSON or YAML. `run.json` fits it too."""
_NAMED = re.compile(rf"(?i:.*log.*)|.*\.jsonl|{TRAINER_STATE}")
_TABLE = re.compile(r"(?!\.)[^/]*\.(?:csv|tsv|log)", re.IGNORECASE)  # Keras suggests training.log.
_COUNTER = re.compile(r"\b(epoch|iteration|step|global_step)[\"']?\s*[,;:\t\n]")


def read_log(path: str | os.PathLike[str]) -> list[Row]:
    """Reads a log as a list of rows, ready for `pandas.DataFrame`. It needs no torch.

    The run may still be training: rows that only its newest checkpoint has are included. The
    strings `"NaN"`, `"Infinity"` and `"-Infinity"` become floats.

    - **Formats.** A JSON array, JSON Lines, a YAML list (which needs `pyyaml`), a CSV, or Hugging
      Face's `trainer_state.json`, told apart by their contents. The text may be UTF-8, UTF-16 or
      UTF-32, with any line ends. The rows of Lightning, Keras and Hugging Face's `Trainer` get
      Stoker's `epoch` and `iteration`, which count from 1.
    - **In a folder,** the log is `log`, `log.jsonl` or `log.json`. Otherwise it is the folder's
      only log, or the largest file of a template such as `log_{epoch}`. A CSV counts only if there
      is no other log, and `log.csv` and `metrics.csv` come first.
    - **Skipped** are blank lines, a byte-order mark, and a last line of JSON Lines or of a CSV that
      is still being written.
    - **Limits.** 1 GiB, which is about three million rows of ten keys; 50 million values; 100
      levels of nesting in a row. For YAML, 32 MiB, and a million values repeated by aliases.

    >>> import tempfile
    >>> with tempfile.TemporaryDirectory() as out:
    ...     _ = Path(out, "metrics.csv").write_text("epoch,step,val_loss\\n0,99,0.25\\n")
    ...     read_log(out)
    [{'epoch': 1, 'val_loss': 0.25, 'iteration': 100}]

    Args:
        path: A run's folder or a log file, on a disk or at a URL such as `s3://bucket/run`.

    Raises:
        FileNotFoundError: There is no log.
        ValueError: The folder has several logs, or the file is no log, is ambiguous, is beyond a
            limit or does not fit in memory. The message names the file and the cause.
    """
    if not isinstance(path, str | os.PathLike):
        raise TypeError(
            f"read_log takes the path of a run's folder or log file, not {describe(path)}. For an "
            "engine, write read_log(trainer.out)."
        )
    with opened(path) as source:
        source.fetch(lambda name: bool(_DOCUMENT.fullmatch(name)))
        if source.remote and source.path.is_dir() and not _named_logs(logs_in(source.path)):
            source.fetch(lambda name: bool(_TABLE.fullmatch(name)))  # They may be large data.
        return rows_of(find_log(source))


def rows_of(log: Opened) -> list[Row]:
    """With those that the run's newest checkpoint has, and the file does not have yet."""
    rows = parse_log(log.path)
    with suppress(Damaged, OSError, RuntimeError):  # The file's own rows are an answer too.
        return _with_saved_rows(rows, log)
    return rows


def _with_saved_rows(rows: list[Row], log: Opened) -> list[Row]:
    record, store = read_record(log.path.parent), log.parent().child(FOLDER).as_checkpoints()
    if not (record and (stored := store.stored())):
        return rows
    manifest = store.manifest(name := stored[0].name)
    saved = manifest.get("logs", {}).get(log.path.name)
    if (
        not (saved and manifest["run"]["id"] == record["id"])
        or sum(saved["ends"][-1:]) + saved["tail"].count("\n") <= len(rows)
        or store.damages(name, {file: manifest["files"][file] for file in saved["files"]})
    ):
        return rows
    segments = (store.locate(name, file).read_bytes() for file in saved["files"])
    content = b"".join([*segments, saved["tail"].encode()])
    return from_lines(content) if content.startswith(to_lines(rows)) else rows


class LogFollower:
    """Follows a log that grows, and reads only what it has gained.

    It remembers the last row and where it ends. If that is still there, the log has only grown.
    A log that another program has laid out in its own way is read whole whenever it changes.
    """

    def __init__(self) -> None:
        self._signature: disk.Signature | None = None
        self._last, self._end = b"", 0

    def read(self, log: Opened) -> tuple[list[Row], bool]:
        """The rows since the last call, and whether they replace all earlier ones."""
        signature = disk.signature(os.stat(log.path))
        if signature == self._signature:
            return [], False
        rows = self._new_rows(log.path) if self._last else None
        is_whole = rows is None
        if rows is None:
            self._signature, self._last = signature, b""  # So a damaged log is not tried again.
            rows = rows_of(log)
        if rows:
            self._find(log.path, rows[-1], signature[0] if is_whole else self._end)
        self._signature = signature
        return rows, is_whole

    def _new_rows(self, file: Path) -> list[Row] | None:
        """None if the earlier rows have changed, as after a resume."""
        content = _bytes_from(file, self._end - len(self._last))
        if not content.startswith(self._last):
            return None
        content = content[len(self._last) :].lstrip()
        if not content.startswith((b",", b"]")):  # JSON Lines, of which the last may be torn.
            content = b"".join(b"," + line for line in content.split(b"\n")[:-1]) + b"]"
        with suppress(ValueError, RecursionError):
            rows = parse_non_finite(json.loads(b"[0" + content)[1:])
            return rows if all(isinstance(row, dict) for row in rows) else None
        return None

    def _find(self, file: Path, row: Row, near: int) -> None:
        self._last = b""
        with suppress(TypeError, ValueError):  # A YAML log may hold what JSON cannot.
            text = encode(row)
            start = max(near - len(text) - 16, 0)
            if (offset := _bytes_from(file, start).rfind(text)) >= 0:
                self._last, self._end = text, start + offset + len(text)


def _bytes_from(file: Path, start: int) -> bytes:
    with open(file, "rb", buffering=0) as stream:
        stream.seek(start)
        return stream.readall()


def find_log(source: Opened) -> Opened:
    """The file itself, or the log in a run's folder."""
    path = source.path
    if not path.exists():
        near = [str(other) for other in path.parent.iterdir()] if path.parent.is_dir() else []
        raise FileNotFoundError(f"{path} does not exist.{suggestion(str(path), near)}")
    if not path.is_dir():
        return source
    for name in _USUAL:
        if (path / name).is_file():
            return source.child(name)
    found = logs_in(path)
    # Of the files of a template such as "log_{epoch}", the largest has all rows.
    is_template = len({re.sub(r"[\d.]+", "0", log.name) for log in found}) == 1
    if len(found) == 1 or (is_template and _DOCUMENT.fullmatch(found[0].name)):
        return source.child(max(found, key=os.path.getsize).name)
    if found:
        names = [log.name for log in found[:8]]
        raise ValueError(f"{path} holds several logs, {names}. Name one, such as {found[0]}.")
    usual = (*_USUAL, TRAINER_STATE, *_USUAL_TABLES)
    below = sorted(log for name in usual for log in path.glob(f"*/{name}") if log.is_file())
    # Of a `Trainer`'s checkpoints, the last has the largest.
    log = max(below, key=os.path.getsize, default=None)
    advice = f"It holds runs: name one, such as {log.parent}." if log else "Name the log's file."
    raise FileNotFoundError(f"{path} holds no file called log, log.jsonl or the like. {advice}")


def logs_in(folder: Path) -> list[Path]:
    """The files that may be the folder's log: those of the likeliest kind that it has."""
    files = [file for file in sorted(folder.iterdir()) if may_be_log(file.name) and file.is_file()]
    documents = [file for file in files if _DOCUMENT.fullmatch(file.name)]
    if named := _named_logs(documents):
        return [file for file in named if file.name != TRAINER_STATE] or named
    documents = [file for file in documents if file.name != RECORD or not read_record(folder)]
    if tables := [file for file in files if _TABLE.fullmatch(file.name) and has_counter(file)]:
        usual = [file for file in tables if file.name in _USUAL_TABLES]
        return list(filter(_has_rows, documents)) or usual or tables
    return documents


def may_be_log(name: str) -> bool:
    return bool(_DOCUMENT.fullmatch(name) or _TABLE.fullmatch(name))


def has_counter(file: Path) -> bool:
    """Which tells a log from predictions, a data set or settings, by the start of the file."""
    if not (os.path.isfile(file) and os.access(file, os.R_OK)):
        return False
    with open(file, "rb") as stream:
        start = decoded(stream.read(2**16), errors="replace")
    return bool(find_delimiter(start) if _TABLE.fullmatch(file.name) else _COUNTER.search(start))


def _named_logs(files: list[Path]) -> list[Path]:
    """Those whose names say so. Settings are often kept beside a log, as in args.json."""
    return [f for f in files if _NAMED.fullmatch(f.name) and _DOCUMENT.fullmatch(f.name)]


def _has_rows(file: Path) -> bool:
    with suppress(ValueError):
        return bool(parse_log(file))
    return False
