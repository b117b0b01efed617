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
    """Sends the config and the `keys` (all by default) to MLflow, with the iteration as the step.

    A resume goes on in the same MLflow run. Inside `mlflow.start_run()` the sink joins that run.
    The loop never waits for the server, and one that was down is caught up::

        LogReport(to=[MLflow("digits", tracking_uri="http://localhost:5000")])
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
