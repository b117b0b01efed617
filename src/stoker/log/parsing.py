"""Parses a log file of any format, and refuses one that would exhaust the time or the memory."""

import codecs
import io
import json
import math
import re
from collections.abc import Iterable
from itertools import chain
from pathlib import Path
from typing import Any

from stoker.log.csv_rows import COUNTER_KEYS, csv_rows, find_delimiter
from stoker.log.rows import NON_FINITE, Row, parse_non_finite
from stoker.messages import describe

_MAX_BYTES, _MAX_YAML_BYTES = 2**30, 2**25
_MAX_VALUES, _MAX_ALIASED_VALUES = 50_000_000, 1_000_000
_MAX_DEPTH = 100

_YAML_LIST = re.compile(r"(?:[ ]*(?:#.*|---.*)?\n)*+- ")
_EXPECTED = (
    "A log is a JSON array of objects, has a JSON object on each line, or is a CSV with a column "
    "epoch, iteration or step."
)
_ONE_OBJECT = f"it holds one JSON object. {_EXPECTED}"
_TOO_DEEP = f"it is nested too deeply: the limit is {_MAX_DEPTH} levels."


def parse_log(file: Path) -> list[Row]:
    """Raises a `ValueError` of one line, with the file and the cause."""
    try:
        return _rows(file)
    except RecursionError:
        cause = _TOO_DEEP
    except MemoryError:
        cause = "it is too large for this machine's memory."
    except UnicodeDecodeError as error:
        encoding = error.encoding.upper()
        cause = (
            f"it is not {encoding} text, from byte {error.start}. If it is a log, save it as UTF-8."
        )
    except ValueError as error:
        cause = str(error)
    raise ValueError(f"{file} cannot be read as a log: {cause}")


def decoded(content: bytes, errors: str = "strict") -> str:
    # Incremental, because a line may be torn inside a character. A crash may leave zeros.
    text = codecs.getincrementaldecoder(json.detect_encoding(content))(errors).decode(content)
    return io.StringIO(text.rstrip("\0"), newline=None).read()


def _text_of(file: Path) -> str:
    if not file.is_file():
        raise ValueError("it is not a regular file.")
    if (size := file.stat().st_size) > _MAX_BYTES:
        raise ValueError(f"it has {size / 2**30:.1f} GiB, and the limit is 1 GiB.")
    content = file.read_bytes()
    # By what separates values. A short one takes far more room in memory than in the file.
    if size > _MAX_VALUES and any(content.count(mark) > _MAX_VALUES for mark in b",;\t|\n"):
        raise ValueError(f"it has more than {_MAX_VALUES:,} values, which is the limit.")
    return decoded(content)


def _rows(file: Path) -> list[Row]:
    text = _text_of(file)
    start = "- " if _YAML_LIST.match(text) else text.lstrip()[:30]
    if not start.startswith(("[", "{", "- ")) and (delimiter := find_delimiter(text)):
        return _checked(csv_rows(text, delimiter, file.name))
    text = text.rstrip("\0 \t\n")
    match start[:1]:
        case "[":
            rows = _checked(_document(text))
        case "{" if (history := _log_history(text)) is not None:
            rows = _with_own_counters(_checked(history))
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
    has_non_finite = any(f'"{word}"' in text for word in NON_FINITE)
    return parse_non_finite(rows) if has_non_finite else rows


def _checked(rows: list[Any]) -> list[Row]:
    for number, row in enumerate(rows, 1):
        if not isinstance(row, dict):
            raise ValueError(f"row {number} is {describe(row)}. {_EXPECTED}")
    level = rows  # It goes down level by level, which leaves the loop over the numbers to C.
    for _ in range(_MAX_DEPTH):
        members = [value.values() if isinstance(value, dict) else value for value in level]
        if {dict, list}.isdisjoint(map(type, chain.from_iterable(members))):
            return rows
        level = [value for value in chain.from_iterable(members) if isinstance(value, dict | list)]
    raise ValueError(_TOO_DEEP)


def _log_history(text: str) -> list[Any] | None:
    """The rows of a Hugging Face `Trainer`, if the text is its state."""
    if '"log_history"' not in text or '\n{"' in text:  # The latter has an object on each line.
        return None
    history = _document(text).get("log_history")
    return history if isinstance(history, list) else None


def _with_own_counters(history: list[Row]) -> list[Row]:
    """Hugging Face counts epochs in fractions, so its 0.5 lies in Stoker's epoch 1."""
    for row in history:
        if isinstance(epoch := row.get("epoch"), float) and math.isfinite(epoch):
            row["epoch"] = math.ceil(epoch)
        if "step" in row:
            row["iteration"] = row.pop("step")
    return history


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


def _is_truncated(error: json.JSONDecodeError) -> bool:
    """Whether the text may be valid JSON that lacks its end."""
    rest = error.doc[error.pos :]
    is_last_word = not any(mark in rest for mark in ",}]")
    return error.msg.startswith("Unterminated") or (is_last_word and error.msg != "Extra data")


def _syntax_error(error: json.JSONDecodeError, line: int) -> str:
    near = error.doc[error.pos : error.pos + 30].partition("\n")[0]
    found = f"at {near!r}" if near else "where it ends"
    return f"line {line} is not JSON, {found} ({error.msg}). {_EXPECTED}"


def _yaml(text: str) -> Any:
    try:
        import yaml
    except ModuleNotFoundError:
        raise ValueError("it is YAML, which needs a package: pip install pyyaml") from None
    if len(text) > _MAX_YAML_BYTES:
        raise ValueError(f"it has {len(text) / 2**20:.0f} MiB, and the limit for YAML is 32 MiB.")
    try:
        _check_yaml(yaml.parse(text, yaml.SafeLoader))
        rows = yaml.safe_load(text)
    except yaml.YAMLError as error:
        raise ValueError(f"it is not YAML: {' '.join(str(error).split())}") from None
    return [{str(k): v for k, v in row.items()} if isinstance(row, dict) else row for row in rows]


def _check_yaml(events: Iterable[Any]) -> None:
    """From the parser's events, before anything is built: an alias repeats all that it names."""
    import yaml

    aliased, sizes, enclosing = 0, {}, []
    for count, event in enumerate(events):
        if isinstance(event, yaml.CollectionStartEvent):
            enclosing.append((event.anchor, count + aliased))
            sizes[event.anchor] = _MAX_ALIASED_VALUES + 1  # Inside itself, it never ends.
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, before = enclosing.pop()
            sizes[anchor] = count + aliased - before
        elif isinstance(event, yaml.AliasEvent):
            aliased += sizes.get(event.anchor, 1)
        if len(enclosing) > _MAX_DEPTH + 1:  # The list of rows is no level of theirs.
            raise ValueError(_TOO_DEEP)
        if aliased > _MAX_ALIASED_VALUES:
            raise ValueError(
                f"its aliases repeat more than {_MAX_ALIASED_VALUES:,} values, which is the limit."
            )
