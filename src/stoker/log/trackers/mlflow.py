"""A run on MLflow."""

import json
import os
import re
from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any

from mlflow import MlflowClient
from mlflow.entities import Metric, Param, RunTag
from mlflow.exceptions import MlflowException
from PIL import Image

from stoker.log.formatting import flattened, utf8
from stoker.log.trackers.tracker import Point, Tracker, renamed

_RUN_TAG, _INVALID = "stoker.run_id", "INVALID_PARAMETER_VALUE"
_STATUSES = {"finished": "FINISHED", "stopped": "FINISHED", "failed": "FAILED"}
_PART = r"(?!\.\.|\.(?:/|\Z))[\w.\- :]+"  # Names become paths in a file store.
_NAME, _IMAGE_NAME = re.compile(rf"{_PART}(?:/{_PART})*"), re.compile(r"[-\w. /]{1,150}", re.ASCII)
_IMAGE_FILE = re.compile(r"images/(.*)[+%]step[+%](\d+)[+%]")
_MAX_NAME, _MAX_VALUE = 240, 6000


class MLflowTracker(Tracker):
    def __post_init__(self) -> None:
        self._client = MlflowClient(self.options["uri"])
        self._id: str | None = self.options["joined"]
        self._is_joined = self._id is not None

    def connect(self) -> None:
        run = self._find_or_create() if self._id is None else self._call("get_run", self._id)
        self._id = run.info.run_id
        self._read_steps(run)
        self._images: set[tuple[str, int]] | None = None
        if _RUN_TAG not in run.data.tags:
            self._call("set_tag", self._id, _RUN_TAG, self.run_id)
        if run.info.status != "RUNNING" and not self._is_joined:
            self._call("update_run", self._id, "RUNNING")
        # A parameter cannot be changed, so one that differs after a resume becomes a tag.
        had, config = run.data.params, dict(_parameters(self.config))
        params = [Param(key, text) for key, text in config.items() if key not in had]
        tags = [RunTag(f"changed.{k}", t) for k, t in config.items() if had.get(k, t) != t]
        self._unless_refused("the config", partial(self._log, params=params, tags=tags))

    def send(self, points: list[Point]) -> None:
        try:
            self._log(metrics=self._metrics(points))
        except Exception:
            self._read_steps(self._call("get_run", self._id))  # If the server is down, this raises.
            for key in dict.fromkeys(key for point in points for key in point.numbers):
                self._send_key(key, points)
        for point in points:
            for key, (kind, data) in point.media.items():
                self._unless_refused(repr(key), partial(self._send_media, key, kind, data, point))

    def finish(self, status: str) -> None:
        if not self._is_joined:
            self._call("set_terminated", self._id, _STATUSES.get(status, "KILLED"))

    def _call(self, method: str, *args: Any, **kwargs: Any) -> Any:
        result = getattr(self._client, method)(*args, **kwargs)
        self.tell(None)
        return result

    def _log(self, **entities: list[Any]) -> None:
        """The client cuts them into batches that a server takes."""
        self._call("log_batch", self._id, **entities, synchronous=True)

    def _find_or_create(self) -> Any:
        name = self.options["experiment"]
        if name is not None or not (experiment := os.environ.get("MLFLOW_EXPERIMENT_ID")):
            name = name or os.environ.get("MLFLOW_EXPERIMENT_NAME") or "Default"
            found = self._call("get_experiment_by_name", name)
            experiment = found.experiment_id if found else self._call("create_experiment", name)
        runs = self._call("search_runs", [experiment], f"tags.`{_RUN_TAG}` = '{self.run_id}'")
        tags = {_RUN_TAG: self.run_id}
        return runs[0] if runs else self._call("create_run", experiment, None, tags, self.name)

    def _read_steps(self, run: Any) -> None:
        """Each key's last step. Those of a joined run may be another training's, and not count."""
        steps = {metric.key: metric.step for metric in run.data.to_proto().metrics}
        self._stored = set(steps)
        self._steps = steps if run.data.tags.get(_RUN_TAG) == self.run_id else {}

    def _metric_name(self, key: str) -> str:
        return _flat_name(key) if _flat_name(key) in self._stored else _name(key)

    def _metrics(self, points: list[Point], only: str | None = None) -> list[Any]:
        metrics = []
        for step, time, numbers, _ in points:
            for key, value in numbers.items():
                name = self._metric_name(key)
                if only in (None, key) and step > self._steps.get(name, -1):
                    metrics.append(Metric(name, value, int(1000 * time), step))
        return metrics

    def _send_key(self, key: str, points: list[Point]) -> None:
        """A store may refuse more names. One of files cannot hold both `loss` and `loss/aux`."""
        name = _name(key)
        try:
            self._log(metrics=self._metrics(points, key))
            self._stored.add(self._metric_name(key))
        except MlflowException as error:
            stored = self._stored
            clashes = any(n.startswith(f"{name}/") or name.startswith(f"{n}/") for n in stored)
            if name in stored or not (clashes or error.error_code == _INVALID):
                raise
            stored.add(_flat_name(key))
            self._log(metrics=self._metrics(points, key))

    def _unless_refused(self, what: str, send: Callable[[], None]) -> None:
        """What a server refuses twice while it answers must not hold up the numbers."""
        for is_last in (False, True):
            try:
                send()
                return
            except Exception as error:
                self._call("get_run", self._id)
                if is_last:
                    self.tell(f"could not send {what}: {type(error).__name__}: {error}")

    def _send_media(self, key: str, kind: str, data: Any, point: Point) -> None:
        if kind == "Image":
            name = key if _IMAGE_NAME.fullmatch(key) else renamed(key, r"[^0-9A-Za-z]")
            if self._images is None:  # Its file's name is random, so a second would not replace it.
                files = self._call("list_artifacts", self._id, "images")
                found = filter(None, (_IMAGE_FILE.match(file.path) for file in files))
                self._images = {(re.sub("[~#]", "/", match[1]), int(match[2])) for match in found}
            if (name, point.step) not in self._images:
                image, time = Image.fromarray(data), int(1000 * point.time)
                self._call("log_image", self._id, image, None, name, point.step, time, True)
            return
        path = f"{kind.lower()}s/{_name(key)}/{point.step:08}"
        if kind == "Text":
            self._call("log_text", self._id, data, f"{path}.txt")
        else:
            plain = {"counts": data[0], "edges": data[1]} if kind == "Histogram" else data.tolist()
            self._call("log_text", self._id, json.dumps(plain), f"{path}.json")


@cache
def _name(key: str) -> str:
    return key if _NAME.fullmatch(key) and len(key.encode()) <= _MAX_NAME else renamed(key)


@cache
def _flat_name(key: str) -> str:
    return renamed(key).replace("/", "_")


def _parameters(config: dict[str, Any]) -> Iterator[tuple[str, str]]:
    for key, value in (flat := flattened(config)).items():
        is_folder = any(other.startswith(f"{key}/") for other in flat)
        yield _flat_name(key) if is_folder else _name(key), utf8(str(value)).decode()[:_MAX_VALUE]
