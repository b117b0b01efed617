"""A learned temperature that is a Parameter on the engine's state."""

import sys

import torch
import torch.nn.functional as F
from torch import nn
from toy import mlp, seed_everything, train_loader, update

from stoker import Engine
from stoker.extensions import Checkpoint, LogReport

seed_everything()
model = mlp()
log_scale = nn.Parameter(torch.zeros(()))
optimizer = torch.optim.Adam([*model.parameters(), log_scale], lr=0.01)


def train_step(engine, batch):
    x, y = batch
    loss = update(optimizer, F.cross_entropy(model(x) * engine.state.log_scale.exp(), y))
    return {"loss": loss, "scale": log_scale.exp()}


trainer = Engine(train_step, out=sys.argv[1])
trainer.state.log_scale = log_scale
to_save = {"model": model, "optimizer": optimizer}
trainer.extend(LogReport(), Checkpoint(to_save, trigger=(1, "iteration")))
trainer.run(train_loader(), max_epochs=3)
