"""A CSV writer on a file that stays open for the whole run."""

import csv
import sys

import torch
import torch.nn.functional as F
from toy import mlp, seed_everything, train_loader, update

from stoker import Engine, Events
from stoker.extensions import Checkpoint, LogReport

seed_everything()
model = mlp()
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)


def train_step(batch):
    x, y = batch
    return update(optimizer, F.cross_entropy(model(x), y))


trainer = Engine(train_step, out=sys.argv[1])
to_save = {"model": model, "optimizer": optimizer}
trainer.extend(LogReport(), Checkpoint(to_save, trigger=(1, "iteration")))
with open("losses.csv", "a", newline="") as file:
    writer = csv.writer(file)

    @trainer.on(Events.ITERATION_COMPLETED)
    def write_row(engine):
        writer.writerow([engine.state.iteration, engine.state.output.item()])
        file.flush()

    trainer.run(train_loader(), max_epochs=3)
