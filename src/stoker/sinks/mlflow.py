"""The MLflow sink."""

import os
import sys
from pathlib import Path
from typing import Any

from stoker.arguments import check_texts
from stoker.log.sink import Run
from stoker.reporting.keys import KeysLike
from stoker.sinks.tracker_sink import TrackerSink


class MLflow(TrackerSink):
    """Sends the config, numbers and media to MLflow, with the iteration as the step.

    It needs the extra `stoker[mlflow]`. A resume goes on in the same MLflow run, which it finds in
    the experiment by the tag `stoker.run_id`. If the script has called `mlflow.start_run()`, or
    `MLFLOW_RUN_ID` is set, the sink joins that run and leaves it open.

    - The config becomes parameters, with dotted keys, and values cut at 6,000 characters. A
      parameter cannot change, so a later value of `lr` becomes the tag `changed.lr`.
    - Numbers become metrics. A database stores infinity as the largest float.
    - An `Image` is logged under its key and step. A `Text` goes to `texts/<key>/<iteration>.txt`,
      and a `Vector` or `Histogram` to JSON in `vectors/` or `histograms/`.
    - The run ends as `FINISHED`, also after an early stop; as `FAILED` after an error; and as
      `KILLED` after a signal or a time limit.
    - MLflow's names may hold letters, digits, spaces and `_-.:/`, and its file store cannot hold
      both `loss` and `loss/aux`. A key that it would refuse gets underscores and a checksum:
      `val/acc@1` becomes `val/acc_1_a5eaa3`.

    >>> sink = MLflow("digits", tracking_uri="sqlite:///mlflow.db")  # It needs no server.

    Args:
        experiment: Its name. One that does not exist is created. By default it is that of
            `mlflow.set_experiment` or `MLFLOW_EXPERIMENT_NAME`, or else `Default`.
        tracking_uri: A server, a database or a folder. By default it is that of
            `mlflow.set_tracking_uri` or `MLFLOW_TRACKING_URI`, or else the client's own.
        run_name: By default the name of the run's folder.
        keys: Names or glob patterns of the keys to send. By default all, but `epoch` and
            `elapsed_time` are sent only if they are named.
    """

    _package, _tracker = "mlflow", "stoker.log.trackers.mlflow:MLflowTracker"
    _media_can_wait = True

    def __init__(
        self,
        experiment: str | None = None,
        *,
        tracking_uri: str | os.PathLike[str] | None = None,
        run_name: str | None = None,
        keys: KeysLike = None,
    ) -> None:
        if isinstance(tracking_uri, os.PathLike):
            tracking_uri = Path(tracking_uri).resolve().as_uri()
        check_texts(experiment=experiment, tracking_uri=tracking_uri, run_name=run_name)
        if experiment is not None and "://" in experiment:
            raise ValueError("experiment= is a URL, not a name. Write MLflow(tracking_uri=...).")
        super().__init__(keys)
        self._experiment, self._uri, self._run_name = experiment, tracking_uri, run_name

    def _destination(self, run: Run) -> tuple[str | None, dict[str, Any], dict[str, str]]:
        uri, joined = os.environ.get("MLFLOW_TRACKING_URI"), os.environ.get("MLFLOW_RUN_ID")
        mlflow = sys.modules.get("mlflow")  # Only a script that has imported it can have a run.
        if mlflow is not None and (active := mlflow.active_run()) is not None:
            uri, joined = mlflow.get_tracking_uri(), active.info.run_id
        if self._uri is not None and self._uri.rstrip("/") != (uri or "").rstrip("/"):
            uri, joined = self._uri, None
        defaults = {
            "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0",  # The sink retries, after a look at the run.
            "MLFLOW_ALLOW_FILE_STORE": "true",
        }
        options = {"uri": uri, "experiment": self._experiment, "joined": joined}
        return self._run_name or run.name, options, defaults | dict(os.environ)
