"""Each tracker's sink, with a reader of what the tracker has stored. Also a script to kill."""

import json
import os
import signal
import sys
import time
from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

import numpy as np

from benchmarks import tracker_servers

tracker_servers.stay_on_loopback()


def eventually(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.1)


def client_processes():
    import psutil

    children = psutil.Process().children()
    return [c for c in children if is_running(c.pid) and "trackers" in " ".join(c.cmdline())]


def with_services(clients):
    return [each.pid for client in clients for each in (client, *client.children(recursive=True))]


def is_running(pid):
    import psutil

    with suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() != "zombie"
    return False


class MLflowFiles:
    """MLflow's file store, read as plain files."""

    def __init__(self, folder):
        self.root, self.folder = folder, Path(folder, "mlruns")

    def sink(self, **options):
        from stoker import sinks

        return sinks.MLflow("tests", tracking_uri=self.folder, **options)

    def open_by_hand(self):
        import mlflow

        os.environ["MLFLOW_ALLOW_FILE_STORE"] = "true"
        mlflow.set_tracking_uri(self.folder)
        mlflow.start_run(run_name="by hand")
        return lambda key, value: mlflow.log_metric(key, value), mlflow.end_run

    def runs(self):
        runs = map(self._run, self.folder.glob("*/*/meta.yaml"))
        return {run.name: run for run in runs}

    def _run(self, meta):
        import yaml

        def texts(kind):
            root = meta.parent / kind
            files = (path for path in root.rglob("*") if path.is_file())
            return {path.relative_to(root).as_posix(): path.read_text() for path in files}

        info = yaml.safe_load(meta.read_text()) or {}
        lines = {key: map(str.split, text.splitlines()) for key, text in texts("metrics").items()}
        pictures = (meta.parent / "artifacts/images").glob("picture+*.png")
        return SimpleNamespace(
            name=info.get("run_name"),
            status={1: "running", 3: "finished", 4: "failed", 5: "killed"}.get(info.get("status")),
            config=texts("params"),
            tags=texts("tags"),
            curves={key: [(int(s), float(v)) for _, v, s in each] for key, each in lines.items()},
            pictures=sorted((int(path.name.split("+")[2]), path) for path in pictures),
            artifacts=meta.parent / "artifacts",
            count=len(list(self.folder.glob("*/*/meta.yaml"))),
        )


class WandBFiles:
    """The files that W&B writes offline, which `wandb sync` would send."""

    def __init__(self, folder):
        self.root = self.folder = Path(folder)

    def sink(self, **options):
        from stoker import sinks

        return sinks.WandB("tests", dir=self.folder, **options)

    def open_by_hand(self):
        import wandb

        run = wandb.init(dir=self.folder, name="by hand")
        return lambda key, value: run.log({key: value}), run.finish

    def runs(self):
        files = defaultdict(list)
        for file in sorted(self.folder.glob("wandb/offline-run-*/*.wandb")):
            files[file.name].append(file)
        runs = [self._run(each, len(files)) for each in files.values()]
        return {run.name: run for run in runs}

    def _run(self, files, count):
        run = SimpleNamespace(name=None, config={}, curves=defaultdict(list), count=count)
        run.rows, run.pictures, run.axes = [], [], {}
        for file in files:
            run.status, run.files = "running", file.parent / "files"
            for record in wandb_records(file):
                if record.HasField("run"):
                    run.name, run.info = record.run.display_name, record.run
                if record.HasField("exit"):
                    run.status = {0: "finished", 1: "failed", 255: "killed"}[record.exit.exit_code]
                if record.HasField("metric"):
                    run.axes[record.metric.name] = record.metric.step_metric
                run.config |= nested([*record.run.config.update, *record.config.update])
                if row := nested(record.history.item):
                    run.rows.append(row)
                    for key in (key for key in row if key[0] != "_" and key != "iteration"):
                        run.curves[key].append((row.get("iteration"), row[key]))
                    if "picture" in row:
                        run.pictures.append((row["iteration"], run.files / row["picture"]["path"]))
        run.config.pop("_wandb", None)
        return run


def nested(items):
    result = {}
    for item in items:
        *path, last = list(item.nested_key) or [item.key]
        place = result
        for name in path:
            place = place.setdefault(name, {})
        place[last] = json.loads(item.value_json)
    return result


def wandb_records(file):
    from wandb.proto.wandb_internal_pb2 import Record

    content, at, parts = file.read_bytes(), len(b":W&B") + 3, []
    while at + 7 <= len(content):
        if (left := -at % 32768) and left < 7:
            at += left
            continue
        end = at + 7 + int.from_bytes(content[at + 4 : at + 6], "little")
        if end > len(content):
            return
        parts.append(content[at + 7 : end])
        if content[at + 6] not in (2, 3):  # The first and the middle parts of a long record.
            yield Record.FromString(b"".join(parts))
            parts.clear()
        at = end


TRACKERS = {"MLflow": MLflowFiles, "WandB": WandBFiles}


def train(tracker, out, kill_at=None, lr=0.1, **options):
    """20 iterations, with a row for every second one and a checkpoint for every eighth."""
    import torch

    from stoker import Engine, Events
    from stoker.extensions import Checkpoint, LogReport
    from stoker.media import Image

    def step(batch):
        return {"loss": 1 / batch, "picture": Image(np.full((2, 3), batch, np.uint8))}

    def kill():
        def has_arrived():
            run = tracker.runs().get(Path(out).name)
            return run and len(run.pictures) == len(run.curves["loss"]) == kill_at // 2

        eventually(has_arrived)
        print(*with_services(client_processes()), flush=True)
        os.kill(os.getpid(), signal.SIGKILL)

    trainer = Engine(step, out=out, config={"lr": lr})
    trainer.extend(
        LogReport(trigger=(2, "iteration"), to=tracker.sink()),
        Checkpoint({"model": torch.nn.Linear(1, 1)}, trigger=(8, "iteration"), **options),
    )
    if kill_at:
        trainer.add_event_handler(Events.ITERATION_STARTED(once=kill_at + 1), kill)
    trainer.run(range(1, 21))


def train_in_an_open_run(tracker):
    from stoker import Engine, sinks
    from stoker.extensions import LogReport
    from stoker.media import Image

    def step(engine, batch):
        return {"loss": batch, "picture": Image(np.full((1, 1), engine.state.iteration, np.uint8))}

    log, finish = tracker.open_by_hand()
    log("before", 1.0)
    trainer = Engine(step, config={"lr": 0.1})
    sink = sinks.MLflow() if isinstance(tracker, MLflowFiles) else sinks.WandB()
    trainer.extend(LogReport(log_name=None, to=sink))
    trainer.run([1.0, 2.0], max_epochs=2)
    trainer.run([1.0, 2.0], max_epochs=3)
    assert not isinstance(tracker, MLflowFiles) or tracker.runs()["by hand"].status == "running"
    log("after", 2.0)
    finish()


if __name__ == "__main__":
    chosen = TRACKERS[sys.argv[1]](sys.argv[3])
    train(chosen, "run", kill_at=12) if sys.argv[2] == "kill" else train_in_an_open_run(chosen)
