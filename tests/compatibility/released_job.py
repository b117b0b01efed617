"""The job whose folders are in `fixtures/format-*`, with every built-in extension and file sink.

Its numbers are small multiples of powers of two, so every machine computes the same bits. To have
a release write the folders, put its `src` on PYTHONPATH and run this file in the target folder:

    python released_job.py single
    torchrun --nproc-per-node=2 released_job.py ddp fsdp
"""

import io
import random
import sys
from contextlib import suppress
from pathlib import Path

import numpy as np
import torch
from jobs import Killed, kill, seed_all
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.optim.lr_scheduler import StepLR
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import stoker
from stoker import Events, Extension, extensions, report, sinks
from stoker.data import ShardSampler
from stoker.media import Histogram, Image, Text, Vector

EPOCHS = 3
SAVED_AT, KILLED_AT = 8, 13
"""The save is inside an epoch, a row and a gradient accumulation. Rows and a best model follow."""


class Patient(extensions.EarlyStopping):
    """A user's subclass, which is saved under its own name."""


class Tally(Extension):
    trigger = (1, "iteration")

    def __init__(self, name):
        self.name, self.total = name, 0

    def __call__(self, engine):
        self.total += int(torch.randint(9, ())) + np.random.randint(9) + random.randrange(9)
        report({self.name: self.total})

    def state_dict(self):
        return {"total": self.total}

    def load_state_dict(self, state):
        self.total = state["total"]


def report_media(engine):
    i = engine.state.iteration
    engine.state.pictures += 1
    report(
        {
            "picture": Image(np.full((2, 5), i, np.uint8)),
            "scores": Vector([i, engine.state.pictures]),
            "spread": Histogram([0, i]),
            "sample": Text(f"text {i}"),
        }
    )


def pairs(count):
    x = (torch.arange(count * 4.0).view(count, 4) * 7 % 5).double()
    return TensorDataset(x, x[:, :2] + 1)


def run(out, kind, epochs=EPOCHS, killed_at=None):
    """Returns the model's weights, and the number of steps that this call took."""
    rank, size = stoker.distributed.rank(), stoker.distributed.world_size()
    seed_all(1 + rank)
    model = bare = nn.Linear(4, 2, dtype=torch.float64)
    for parameter in bare.parameters():
        nn.init.ones_(parameter)
    if kind == "ddp":
        model = DistributedDataParallel(bare)
    elif kind == "fsdp":
        fully_shard(bare, mesh=init_device_mesh("cpu", (size,)))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5, momentum=0.5)
    train, held_out = pairs(10 * size), pairs(5)
    data = DataLoader(train, 2, sampler=DistributedSampler(train, size, rank))
    validation = stoker.data.DataLoader(held_out, 2, sampler=ShardSampler(held_out))

    def loss(y_pred, y):
        return (y_pred * y).mean()

    trainer = stoker.create_supervised_trainer(
        model, optimizer, loss, gradient_accumulation_steps=2, out=out
    )
    evaluator = stoker.create_supervised_evaluator(model, {"loss": loss})
    file_sinks = [
        sinks.CSV(),
        sinks.DataFiles(keys=["loss", "val/loss", "picture", "scores", "sample"]),
        sinks.HTML(title="Format 1"),
        sinks.Message(filename="train.log"),
        sinks.Plot(keys="loss"),
        sinks.TensorBoard(),
    ]
    trainer.extend(
        extensions.Evaluate(model, evaluator, validation),
        extensions.Schedule(StepLR(optimizer, 2, 0.5), (1, "epoch")),
        extensions.ReduceOnPlateau(optimizer, maximize="val/loss", patience=0, factor=0.5),
        extensions.EarlyStopping(maximize="val/loss", patience=5),
        Patient(maximize="loss", patience=9, trigger=(3, "iteration")),
        extensions.KeepBest(model, minimize="val/loss"),
        extensions.ObserveLR(optimizer),
        extensions.ParameterStatistics(bare),
        extensions.FailOnNonFinite(),
        extensions.ProgressBar(),
        Tally("draws"),
        extensions.LogReport(trigger=(3, "iteration"), to=file_sinks),
        extensions.LogReport("val/*", log_name="epochs.jsonl"),
        extensions.Checkpoint(
            {"model": model, "optimizer": optimizer}, trigger=(SAVED_AT, "iteration"), keep=1
        ),
    )
    steps = io.StringIO()  # A list would be state that a resume loses.
    trainer.state.pictures = 0
    trainer.add_event_handler(Events.ITERATION_COMPLETED(every=4), report_media)
    trainer.add_event_handler(Events.ITERATION_COMPLETED, steps.write, "|")
    trainer.add_event_handler(Events.ITERATION_STARTED(once=killed_at or 99), kill)
    with suppress(Killed):
        trainer.run(data, max_epochs=epochs)
    weights = {
        name: (value.full_tensor() if kind == "fsdp" else value).tolist()
        for name, value in bare.state_dict().items()
    }
    return weights, steps.tell()


if __name__ == "__main__":
    from released_job import run  # A checkpoint knows the script's code by its module's name.

    torch.set_num_threads(1)
    stoker.distributed.setup()
    for kind in sys.argv[1:]:
        run(Path(f"{kind}-stopped"), kind, killed_at=KILLED_AT)
        run(Path(f"{kind}-finished"), kind)
