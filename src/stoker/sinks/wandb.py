"""The Weights & Biases sink."""

import inspect
import os
import pickle
import sys
from typing import Any

from stoker.arguments import check_texts
from stoker.log.sink import Run
from stoker.messages import describe, suggestion
from stoker.reporting.keys import KeysLike
from stoker.sinks.tracker_sink import TrackerSink
from stoker.storage.config import plain_config


class WandB(TrackerSink):
    """Sends the config, numbers and media to Weights & Biases, with `iteration` as the x axis.

    It needs the extra `stoker[wandb]`. It cannot ask for an API key, so run `wandb login` first, or
    set `WANDB_API_KEY`. A resume goes on in the same W&B run. If the script has called
    `wandb.init()`, the sink joins that run and leaves it open.

    - An `Image` becomes a `wandb.Image`, a `Histogram` a `wandb.Histogram`, a `Vector` a list, and
      a `Text` a `wandb.Html` that shows it as plain text.
    - The exit code is 0, also after an early stop; 1 after an error; and 255 after a signal or a
      time limit.
    - W&B reserves `*` and a leading `_`. A key that it would refuse gets underscores and a
      checksum.
    - With `mode="offline"`, each start writes a folder in `./wandb`, with the same id. `wandb sync`
      joins them.

    >>> sink = WandB("digits", keys=["loss", "val/*"])

    Args:
        project: The W&B project.
        keys: Names or glob patterns of the keys to send. By default all, but `epoch` and
            `elapsed_time` are sent only if they are named.
        **init: Arguments for `wandb.init`. By default `name` is the name of the run's folder, `id`
            the run's own, and `resume` is `"allow"`.
    """

    _package, _tracker = "wandb", "stoker.log.trackers.wandb:WandBTracker"

    def __init__(self, project: str | None = None, *, keys: KeysLike = None, **init: Any) -> None:
        check_texts(project=project)
        super().__init__(keys)
        if not isinstance(init.get("config", ""), str):  # A string is the name of a file.
            init["config"] = plain_config(init["config"])
        for name, value in init.items():
            _check_argument(name, value)
        self._init = {k: v for k, v in {"project": project, **init}.items() if v is not None}

    def _destination(self, run: Run) -> tuple[str | None, dict[str, Any], dict[str, str]]:
        defaults = {
            "WANDB_CONSOLE": "off",
            "WANDB_PROGRAM": sys.argv[0] if sys.argv else "",
            "WANDB_X_STATS_PID": str(os.getpid()),
            "WANDB_X_TRANSACTION_LOG_FLUSH_INTERVAL": "1",  # What a kill can lose, in seconds.
        }
        environment, init, joined = defaults | dict(os.environ), self._init, None
        active = getattr(sys.modules.get("wandb"), "run", None)
        if active is not None and active.disabled:
            init = {"mode": "disabled"}
        elif active is not None:
            joined = pickle.dumps(active)  # W&B's way to share a run with another process.
            environment["WANDB_X_FILES_DIR"] = active.dir  # It does not bring its folder along.
        if joined is None:
            environment.pop("WANDB_SERVICE", None)  # The script's would wait for the run at exit.
        return run.name, {"init": init, "joined": joined}, environment


def _check_argument(name: str, value: object) -> None:
    import wandb

    if name not in (known := inspect.signature(wandb.init).parameters):
        raise TypeError(f"neither WandB nor wandb.init takes {name}=.{suggestion(name, known)}")
    try:
        pickle.dumps(value)
    except (pickle.PicklingError, TypeError, AttributeError) as error:
        raise TypeError(
            f"{name}= is {describe(value)}, which cannot be sent to the client's process: {error}. "
            "Call wandb.init() with it yourself, and the sink joins that run."
        ) from None
