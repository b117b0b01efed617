"""Finds and reads a log: Stoker's own, or that of another training library."""

import codecs
import io
import json
import os
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from stoker.log import counters, limits
from stoker.log.csv_rows import COUNTER_KEYS, csv_rows, find_delimiter
from stoker.log.rows import Row
from stoker.messages import describe, suggestion
from stoker.storage.checkpoints import FOLDER
from stoker.storage.folder import RECORD
from stoker.storage.manifest import Damaged
from stoker.storage.opening import Opened, opened
from stoker.storage.record import read_record
from stoker.storage.tables import from_lines, to_lines

_USUAL = ("log", "log.jsonl", "log.json")
_LIKELY = re.compile(r"(?!\.).*\.jsonl?|log(?:[-_.\d][^.]*)?(?:\.\d+)?(?:\.ya?ml)?", re.IGNORECASE)
_OTHER_SUFFIXES = (".csv", ".txt", ".png", ".svg", ".pdf", ".html", ".pt", ".log")
TRAINER_STATE, _USUAL_TABLES = "trainer_state.json", ("log.csv", "metrics.csv")
_TABLE = re.compile(r"(?!\.)[^/]*\.(?:csv|tsv|log)", re.IGNORECASE)  # Keras suggests training.log.
_YAML_LIST = re.compile(r"(?:[ ]*(?:#.*|---.*)?\n)*+- ")
_NON_FINITE = ("NaN", "Infinity", "-Infinity")
_EXPECTED = (
    "A log is a JSON array of objects, has a JSON object on each line, or is a CSV with a column "
    "epoch, iteration or step."
)
_ONE_OBJECT = f"it holds one JSON object. {_EXPECTED}"


def read_log(path: str | os.PathLike[str]) -> list[Row]:
    """The rows of a run's folder or URL, or of a log file, with non-finite numbers as floats.

    It also reads the logs of Lightning, Keras and Hugging Face's `Trainer`, and gives them Stoker's
    `epoch` and `iteration`. The run may still be training. The rows are ready for a table::

        pandas.DataFrame(read_log("runs/digits"))

    Raises `FileNotFoundError` if there is no log, and `ValueError` if the file is not a log, is
    ambiguous, or is beyond the limits: 1 GiB, 50 million values and 100 levels of nesting.
    """
    if not isinstance(path, str | os.PathLike):
        raise TypeError(
            f"read_log takes the path of a run's folder or log file, not {describe(path)}. For an "
            "engine, write read_log(trainer.out)."
        )
    with opened(path) as place:
        place.fetch(is_log_or_record)
        return rows_of(find_log(place))


def is_log_or_record(name: str) -> bool:
    return "/" not in name and bool(_LIKELY.fullmatch(name))


def rows_of(log: Opened) -> list[Row]:
    """With those that the run's newest checkpoint has, and the file does not have yet."""
    rows = _read(log.path)
    with suppress(Damaged, OSError, RuntimeError):  # The file's own rows are an answer too.
        return _with_saved_rows(rows, log)
    return rows


def _with_saved_rows(rows: list[Row], log: Opened) -> list[Row]:
    record, store = read_record(log.path.parent), log.parent().child(FOLDER).as_checkpoints()
    for _, _, name in store.stored()[:1] if record else ():
        manifest = store.manifest(name)
        saved = manifest.get("logs", {}).get(log.path.name)
        if not (saved and record and manifest["run"]["id"] == record["id"]):
            break
        if sum(saved["ends"][-1:]) + saved["tail"].count("\n") <= len(rows):
            break
        if not store.damages(name, {file: manifest["files"][file] for file in saved["files"]}):
            segments = (store.locate(name, file).read_bytes() for file in saved["files"])
            content = b"".join([*segments, saved["tail"].encode()])
            return from_lines(content) if content.startswith(to_lines(rows)) else rows
    return rows


def _read(file: Path) -> list[Row]:
    try:
        return _rows(file)
    except RecursionError:
        cause = limits.TOO_DEEP
    except MemoryError:
        cause = "it is too large for this machine's memory."
    except UnicodeDecodeError as error:
        raise ValueError(
            f"{file} is not {error.encoding.upper()} text, from byte {error.start}. If it is a "
            "log, save it as UTF-8."
        ) from None
    except ValueError as error:
        cause = str(error)
    raise ValueError(f"{file} cannot be read as a log: {cause}")


def find_log(place: Opened) -> Opened:
    """The log that a place means: the file itself, or the one in a run's folder."""
    if place.remote and place.path.is_dir() and not any(map(_is_named_log, logs_in(place.path))):
        place.fetch(lambda name: bool(_TABLE.fullmatch(name)))
    file = _find(place.path)
    return place if file == place.path else place.child(file.name)


def _find(path: Path) -> Path:
    if not path.exists():
        near = [str(other) for other in path.parent.iterdir()] if path.parent.is_dir() else []
        raise FileNotFoundError(f"{path} does not exist.{suggestion(str(path), near)}")
    if not path.is_dir():
        return path
    for name in _USUAL:
        if (path / name).is_file():
            return path / name
    found = logs_in(path)
    # Settings are often kept beside a log, as in args.json.
    found = list(filter(_is_named_log, found)) or found
    found = [log for log in found if log.name != TRAINER_STATE] or found
    # Of the files of a template such as "log_{epoch}", the largest has all rows.
    if len({re.sub(r"[\d.]+", "0", log.name) for log in found}) == 1 and not _is_table(found[0]):
        return max(found, key=lambda log: log.stat().st_size)
    if len(found) == 1:
        return found[0]
    if found:
        names = [log.name for log in found[:8]]
        raise ValueError(f"{path} holds several logs, {names}. Name one, such as {found[0]}.")
    usual = (*_USUAL, TRAINER_STATE, *_USUAL_TABLES)
    below = sorted(log for name in usual for log in path.glob(f"*/{name}") if log.is_file())
    # Of a `Trainer`'s checkpoints, the last has the largest.
    log = max(below, key=lambda log: log.stat().st_size, default=None)
    advice = f"It holds runs: name one, such as {log.parent}." if log else "Name the log's file."
    raise FileNotFoundError(f"{path} holds no file called log, log.jsonl or the like. {advice}")


def logs_in(folder: Path) -> list[Path]:
    """The files in the folder that are named like logs. Tables count only if there is no other."""
    files = sorted(folder.iterdir())
    likely = [path for path in files if _LIKELY.fullmatch(path.name) and path.is_file()]
    if read_record(folder) is not None:
        likely = [path for path in likely if path.name != RECORD]
    likely = [path for path in likely if path.suffix not in _OTHER_SUFFIXES]
    if any(map(_is_named_log, likely)) or not (tables := list(filter(_is_table, files))):
        return likely
    tables = [path for path in tables if path.name in _USUAL_TABLES] or tables
    return list(filter(_has_rows, likely)) or tables


def _is_named_log(file: Path) -> bool:
    is_named = "log" in file.stem.lower() or file.suffix == ".jsonl" or file.name == TRAINER_STATE
    return is_named and not _TABLE.fullmatch(file.name)


def _is_table(file: Path) -> bool:
    """By its header, since predictions and data are kept as CSV too."""
    if not (_TABLE.fullmatch(file.name) and file.is_file()):
        return False
    with open(file, "rb") as stream:
        return find_delimiter(_decoded(stream.read(2**16), errors="replace")) is not None


def _has_rows(file: Path) -> bool:
    with suppress(ValueError):
        return bool(_read(file))
    return False


def _decoded(content: bytes, errors: str = "strict") -> str:
    # Incremental, because a line may be torn inside a character. A crash may leave zeros.
    text = codecs.getincrementaldecoder(json.detect_encoding(content))(errors).decode(content)
    return io.StringIO(text.rstrip("\0"), newline=None).read()


def _rows(file: Path) -> list[Row]:
    if not file.is_file():
        raise ValueError("it is not a regular file.")
    limits.check_size(file.stat().st_size)
    limits.check_value_count(content := file.read_bytes())
    text = _decoded(content)
    del content

    start = "- " if _YAML_LIST.match(text) else text.lstrip()[:30]
    if not start.startswith(("[", "{", "- ")) and (delimiter := find_delimiter(text)):
        rows = counters.from_table(file.name, *csv_rows(text, delimiter))
        limits.check_depth(rows)
        return rows
    text = text.rstrip("\0 \t\n")
    match start[:1]:
        case "[":
            rows = _checked(_document(text))
        case "{" if (history := _log_history(text)) is not None:
            rows = counters.from_trainer_state(_checked(history))
        case "{":
            rows = _checked(_lines(text))
            if file.suffix == ".json" and len(rows) == 1 and not rows[0].keys() & COUNTER_KEYS:
                raise ValueError(_ONE_OBJECT)  # Settings, as in args.json.
        case "-" if start.startswith("- "):
            rows = _checked(_yaml(text))
        case "" if file.suffix == ".jsonl":
            rows = []
        case "":
            raise ValueError("it is empty.")
        case _:
            raise ValueError(f"it begins with {start.rstrip()!r}. {_EXPECTED}")
    has_non_finite = any(f'"{word}"' in text for word in _NON_FINITE)
    return [_parse_non_finite(row) for row in rows] if has_non_finite else rows


def _checked(rows: list[Any]) -> list[Row]:
    for number, row in enumerate(rows, 1):
        if not isinstance(row, dict):
            raise ValueError(f"row {number} is {describe(row)}. {_EXPECTED}")
    limits.check_depth(rows)
    return rows


def _log_history(text: str) -> list[Any] | None:
    """The rows of a Hugging Face `Trainer`, if the text is its state."""
    if '"log_history"' not in text or '\n{"' in text:  # The latter has an object on each line.
        return None
    history = _document(text).get("log_history")
    return history if isinstance(history, list) else None


def _document(text: str) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        if _is_truncated(error):
            raise ValueError(f"it is cut short, at line {error.lineno}.") from None
        raise ValueError(_syntax_error(error, error.lineno)) from None


def _lines(text: str) -> list[Any]:
    rows, lines = [], text.split("\n")
    for number, line in enumerate(lines, 1):
        try:
            if line.strip():
                rows.append(json.loads(line))
        except json.JSONDecodeError as error:
            is_torn = line.lstrip().startswith("{") and _is_truncated(error)
            if is_torn and number == len(lines):
                break
            if is_torn and not rows and line.strip() == "{":
                raise ValueError(_ONE_OBJECT) from None
            raise ValueError(_syntax_error(error, number)) from None
    return rows


def _yaml(text: str) -> Any:
    try:
        import yaml
    except ModuleNotFoundError:
        raise ValueError("it is YAML, which needs a package: pip install pyyaml") from None
    try:
        limits.check_yaml(len(text), yaml.parse(text, yaml.SafeLoader))
        rows = yaml.safe_load(text)
    except yaml.YAMLError as error:
        raise ValueError(f"it is not YAML: {' '.join(str(error).split())}") from None
    return [{str(k): v for k, v in row.items()} if isinstance(row, dict) else row for row in rows]


def _is_truncated(error: json.JSONDecodeError) -> bool:
    """Whether the text may be valid JSON that lacks its end."""
    rest = error.doc[error.pos :]
    is_last_word = not any(mark in rest for mark in ",}]")
    return error.msg.startswith("Unterminated") or (is_last_word and error.msg != "Extra data")


def _syntax_error(error: json.JSONDecodeError, line: int) -> str:
    near = error.doc[error.pos : error.pos + 30].partition("\n")[0]
    found = f"at {near!r}" if near else "where it ends"
    return f"line {line} is not JSON, {found} ({error.msg}). {_EXPECTED}"


def _parse_non_finite(value: Any) -> Any:
    if isinstance(value, dict):
        return {
            key: item if type(item) is float else _parse_non_finite(item)
            for key, item in value.items()
        }
    if isinstance(value, list):
        return [_parse_non_finite(item) for item in value]
    return float(value) if isinstance(value, str) and value in _NON_FINITE else value
