"""The job in `fixtures/format-2-shared`, whose checkpoints share tensors, rows and a best model.

`local` is its folder after a kill, and `bucket` a download of the same run at a URL. To have a
release write them, run this file in the target folder, with the checkout on PYTHONPATH.
"""

import multiprocessing
import os
import signal
from pathlib import Path

import torch

from stoker import Engine, Events
from stoker.extensions import Checkpoint, KeepBest, LogReport

LENGTH, SAVED_AT, KILLED_AT = 500, 400, 450


def run(out, killed_at=LENGTH + 1):
    model = torch.nn.Module()
    model.register_buffer("frozen", torch.arange(2048.0).view(32, 64).T)
    model.register_buffer("head", torch.zeros(1024, dtype=torch.int64))

    def step(batch):
        model.head[batch] = batch
        return {"loss": abs(batch - 100)}

    trainer = Engine(step, out=out, config={"length": LENGTH})
    trainer.extend(
        KeepBest(model, minimize="loss", trigger=(50, "iteration")),
        LogReport(trigger=(1, "iteration")),
        Checkpoint({"model": model}, trigger=(100, "iteration")),
    )
    dies = Events.ITERATION_STARTED(once=killed_at)
    trainer.add_event_handler(dies, signal.raise_signal, signal.SIGKILL)
    trainer.run(range(LENGTH))
    return trainer, model


if __name__ == "__main__":
    from shared_files_job import run  # A checkpoint knows the script's code by its module's name.

    from benchmarks import s3

    s3.stay_on_loopback()
    with s3.server() as os.environ["AWS_ENDPOINT_URL"]:
        for out in (Path("local"), url := f"s3://{s3.BUCKET}/run"):
            process = multiprocessing.get_context("fork").Process(target=run, args=(out, KILLED_AT))
            process.start()
            process.join()
        s3.client(os.environ["AWS_ENDPOINT_URL"]).get(url, "bucket", recursive=True)
