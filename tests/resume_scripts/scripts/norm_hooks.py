"""The older weight_norm and spectral_norm, whose hooks set `weight` in each forward pass."""

import sys

import torch
import torch.nn.functional as F
from torch import nn
from toy import seed_everything, train_loader, update, val_loader

from stoker import Engine
from stoker.extensions import Checkpoint, Evaluate, LogReport

seed_everything()
model = nn.Sequential(
    nn.utils.weight_norm(nn.Linear(6, 8)), nn.ReLU(), nn.utils.spectral_norm(nn.Linear(8, 3))
)
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)


def train_step(batch):
    x, y = batch
    return update(optimizer, F.cross_entropy(model(x), y))


def val_step(batch):
    x, y = batch
    return {"loss": F.cross_entropy(model(x), y)}


trainer = Engine(train_step, out=sys.argv[1])
trainer.extend(Evaluate(model, val_step, val_loader()))
to_save = {"model": model, "optimizer": optimizer}
trainer.extend(LogReport(), Checkpoint(to_save, trigger=(1, "iteration")))
trainer.run(train_loader(), max_epochs=3)
