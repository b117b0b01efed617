"""A small job with frozen weights, a best model, two logs, sinks and a file of the user's."""

from contextlib import suppress

import numpy as np
import torch
from jobs import Killed, kill, noise, seed_all
from parts import read_rows, timeless
from sink_parts import csv_rows, file_sinks, shown_in
from torch import nn

from stoker import Engine, Events, distributed, sinks
from stoker.extensions import Checkpoint, KeepBest, LogReport
from stoker.media import Image, Vector

ITERATIONS = 4


def script(out, killed_at=None, all_sinks=False, wrap=None, length=ITERATIONS, **options):
    """Returns the trainer, and a function that runs it and returns the weights."""
    seed_all(0)
    model = nn.Sequential(nn.Linear(64, 256).requires_grad_(False), nn.Dropout(), nn.Linear(256, 1))
    head, model = model[2], model if wrap is None else wrap(model)
    optimizer = torch.optim.SGD(head.parameters(), lr=0.01, momentum=0.5)
    if rank := distributed.rank():
        seed_all(rank)

    def step(engine, batch):
        optimizer.zero_grad()
        loss = (model(torch.randn(2, 64)) - noise()).square().mean()
        loss.backward()
        optimizer.step()
        picture = Image(np.full((2, 2), batch, np.uint8))
        return {"loss": loss, "score": [1, 0, 2, 3][batch % 4] + batch // 4} | (
            {"picture": picture, "scores": Vector([batch])} if batch % 2 else {}
        )

    trainer = Engine(step, out=out)
    to = file_sinks(plot=False) if all_sinks else [sinks.CSV(), sinks.DataFiles(keys="picture")]
    trainer.extend(
        KeepBest(model, maximize="score", trigger=(2, "iteration")),
        LogReport(trigger=(1, "iteration"), to=to),
        LogReport("loss", trigger=(2, "iteration"), log_name="pairs.jsonl"),
        Checkpoint(
            {"model": model, "optimizer": optimizer},
            **{"trigger": (2, "iteration"), "keep": 1} | options,
        ),
    )

    @trainer.on(Events.ITERATION_COMPLETED(once=1))
    def write_own_file():
        with trainer.files.write("notes/first.txt") as file:
            file.write(b"the first iteration")

    if killed_at is not None:
        trainer.add_event_handler(Events.ITERATION_COMPLETED(once=killed_at, priority=-9e9), kill)

    def run():
        with suppress(Killed):
            trainer.run(range(length))
        state = model.state_dict()
        return {
            name: getattr(value, "full_tensor", value.clone)().numpy().tobytes()
            for name, value in state.items()
        }

    return trainer, run


def broken_and_resumed(out, **options):
    """So that a fault may land in a fresh start, a save, a resume or the end."""
    script(out, killed_at=3, **options)[1]()
    return script(out, **options)[1]()


def results_in(folder, all_sinks=False):
    data = (path for path in (folder / "data").rglob("*") if path.is_file())
    return {
        "log": timeless(read_rows(folder / "log")),
        "pairs": timeless(read_rows(folder / "pairs.jsonl")),
        "best": {k: v.numpy().tobytes() for k, v in torch.load(folder / "best.pt").items()},
        "csv": timeless(csv_rows(folder / "log.csv")),
        "data": {path.relative_to(folder).as_posix(): path.read_bytes() for path in data},
        "own": (folder / "notes/first.txt").read_bytes(),
    } | (shown_in(folder) if all_sinks else {})
