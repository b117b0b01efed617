"""Everything at module level, with evaluation and the monitors."""

import sys

import torch
import torch.nn.functional as F
from toy import mlp, seed_everything, train_loader, update, val_loader

from stoker import Engine, sinks
from stoker.extensions import (
    Checkpoint,
    EarlyStopping,
    Evaluate,
    KeepBest,
    LogReport,
    ProgressBar,
    ReduceOnPlateau,
)

seed_everything()
model = mlp()
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)


def train_step(batch):
    x, y = batch
    return update(optimizer, F.cross_entropy(model(x), y))


def val_step(batch):
    x, y = batch
    return {"loss": F.cross_entropy(model(x), y)}


trainer = Engine(train_step, out=sys.argv[1])
trainer.extend(
    Evaluate(model, val_step, val_loader()),
    ReduceOnPlateau(optimizer, minimize="val/loss", patience=0, threshold=0.5),
    EarlyStopping(minimize="val/loss", patience=5),
    KeepBest(model, minimize="val/loss"),
    LogReport(to=[sinks.Table()]),
    ProgressBar(),
    Checkpoint({"model": model, "optimizer": optimizer}, trigger=(1, "iteration")),
)
trainer.run(train_loader(), max_epochs=3)
