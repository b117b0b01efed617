"""An AveragedModel that only Evaluate and KeepBest are given."""

import sys

import torch
import torch.nn.functional as F
from torch.optim.swa_utils import AveragedModel
from toy import mlp, seed_everything, train_loader, update, val_loader

from stoker import Engine, Events
from stoker.extensions import Checkpoint, Evaluate, KeepBest, LogReport

seed_everything()
model = mlp()
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
swa_model = AveragedModel(model)


def train_step(batch):
    x, y = batch
    return update(optimizer, F.cross_entropy(model(x), y))


def val_step(batch):
    x, y = batch
    return F.cross_entropy(swa_model(x), y)


trainer = Engine(train_step, out=sys.argv[1])
trainer.add_event_handler(Events.ITERATION_COMPLETED, lambda: swa_model.update_parameters(model))
trainer.extend(
    Evaluate(swa_model, val_step, val_loader()), KeepBest(swa_model, minimize="val/loss")
)
to_save = {"model": model, "optimizer": optimizer}
trainer.extend(LogReport(), Checkpoint(to_save, trigger=(1, "iteration")))
trainer.run(train_loader(), max_epochs=3)
