"""A run on Weights & Biases."""

import html
import os
import pickle
import re
import struct
import zlib
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import wandb
from PIL import Image
from wandb.proto.wandb_internal_pb2 import Record

from stoker.log.formatting import utf8
from stoker.log.trackers.tracker import Point, Tracker, renamed

_AXIS = "iteration"
_EXIT_CODES = {"finished": 0, "stopped": 0, "failed": 1}
_INTERRUPTED = 255  # What the client itself reports after Ctrl-C.
# W&B keeps names with an underscore in front for itself, and `*` for patterns.
_NAME = re.compile(r"(?!_)[^*\0-\x1f\ud800-\udfff]{1,250}")
_FILE_NAME = re.compile(r"(?!_)[-\w .@]{1,50}(?:/[-\w .@]{1,50})*")
_BLOCK, _HEADER = 2**15, struct.Struct("<IHB")


class WandBTracker(Tracker):
    """W&B drops a step that goes back. So each row also holds its iteration, which is the x axis.

    In a joined run the steps are left to the user's own calls of `log`.
    """

    def __post_init__(self) -> None:
        self._run: Any = None
        self._is_joined = self.options["joined"] is not None
        self._names: set[str] = set()

    def connect(self) -> None:
        if self._run is not None:  # Its service retries by itself, and so must have ended.
            os._exit(1)  # A new process starts another.
        init = {"id": os.environ.get("WANDB_RUN_ID", self.run_id)} | self.options["init"]
        if self._is_joined:
            run = pickle.loads(self.options["joined"])
        else:
            if not init.keys() & {"resume_from", "fork_from"}:
                init.setdefault("resume", os.environ.get("WANDB_RESUME", "allow"))
            run = wandb.init(**{"name": os.environ.get("WANDB_NAME", self.name)} | init)
        # After a resume `run.step` is 0 until the first row, though earlier steps are dropped.
        self._last_iteration, self._next_step = -1, max(run.step, run.summary.get("_step", -1) + 1)
        # Steps in a run that the user has chosen may be another training's.
        if self.options["has_rows"] or run.id == self.run_id:
            self._read_position(run)
        self._had_steps, self._step = self._next_step, -1
        run.define_metric(_AXIS, hidden=True)
        self._run = run
        config = {utf8(key).decode(): value for key, value in self.config.items()}
        try:
            run.config.update(config, allow_val_change=True)
        except Exception as error:
            self.tell(f"could not send the config: {type(error).__name__}: {error}")

    def send(self, points: list[Point]) -> None:
        for iteration, _, numbers, media in points:
            self._step = max(iteration, self._step + 1)  # An iteration may have several rows.
            is_new = self._step >= self._had_steps and not self._is_joined
            if iteration < self._last_iteration + (not is_new) or not (numbers or media):
                continue
            row: dict[str, Any] = {self._name(key, _NAME): v for key, v in numbers.items()}
            row[_AXIS], step = iteration, max(self._step, self._next_step)
            log = partial(self._run.log, step=None if self._is_joined else step, commit=True)
            try:
                log(row | {self._name(k, _FILE_NAME): _wrapped(*v) for k, v in media.items()})
            except Exception as error:
                log(row)
                self.tell(f"could not send {list(media)}: {type(error).__name__}: {error}")
            self._next_step = step + 1

    def finish(self, status: str) -> None:
        if self._is_joined:
            self._run.summary.get(_AXIS)  # An answer shows that the service has read all before it.
        else:
            self._run.finish(_EXIT_CODES.get(status, _INTERRUPTED))

    def _read_position(self, run: Any) -> None:
        """The last iteration that the run has, and its next step. Offline, only its files know."""
        if isinstance(iteration := run.summary.get(_AXIS), int):
            self._last_iteration = iteration
        elif run.offline:
            for file in Path(run.dir).parent.parent.glob(f"*/run-{run.id}.wandb"):
                for iteration, step in _logged(file):
                    self._last_iteration = max(self._last_iteration, iteration)
                    self._next_step = max(self._next_step, step + 1)
        elif not self._is_joined:
            self._last_iteration = self._next_step - 1

    def _name(self, key: str, accepted: re.Pattern[str]) -> str:
        name = key if accepted.fullmatch(key) else renamed(key)
        if name not in self._names and name != _AXIS:
            self._run.define_metric(name, step_metric=_AXIS)
            self._names.add(name)
        return name


def _wrapped(kind: str, data: Any) -> Any:
    match kind:
        case "Image":
            return wandb.Image(Image.fromarray(data))
        case "Histogram":
            return wandb.Histogram(np_histogram=data)
        case "Text":
            return wandb.Html(f"<pre>{html.escape(data)}</pre>")
    return data.tolist()


def _logged(path: Path) -> Iterator[tuple[int, int]]:
    """The iteration and the step of each row in a run's file."""
    for history in (Record.FromString(record).history for record in _records(path)):
        for item in history.item:
            if _AXIS in (item.key, *item.nested_key[:1]) and item.value_json.isdigit():
                yield int(item.value_json), history.step.num


def _records(path: Path) -> Iterator[bytes]:
    """The whole records of a run's file, which is in LevelDB's log format after 7 bytes."""
    with open(path, "rb") as file:
        record, at = b"", 7
        while block := file.read(_BLOCK):
            while at + _HEADER.size <= len(block):
                checksum, size, kind = _HEADER.unpack_from(block, at)
                at += _HEADER.size + size
                if zlib.crc32(block[at - size - 1 : at]) != checksum:  # A kill has torn it.
                    return
                record += block[at - size : at]
                if kind in (1, 4):  # It is whole, or the last of its parts.
                    yield record
                    record = b""
            at = 0
