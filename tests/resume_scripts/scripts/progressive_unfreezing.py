"""A handler that unfreezes one more block in each epoch."""

import sys

import torch
import torch.nn.functional as F
from torch import nn
from toy import seed_everything, train_loader, update

from stoker import Engine, Events
from stoker.extensions import Checkpoint, LogReport

seed_everything()
blocks = [nn.Sequential(nn.Linear(6, 6), nn.BatchNorm1d(6), nn.Tanh()) for _ in range(2)]
model = nn.Sequential(*blocks, nn.Linear(6, 3))
for block in blocks:
    block.requires_grad_(False).eval()
optimizer = torch.optim.Adam(model[-1].parameters(), lr=0.01)


def train_step(batch):
    x, y = batch
    return update(optimizer, F.cross_entropy(model(x), y))


trainer = Engine(train_step, out=sys.argv[1])


@trainer.on(Events.EPOCH_STARTED(after=1))
def unfreeze(engine):
    block = blocks[1 - engine.state.epoch]
    block.requires_grad_(True).train()
    optimizer.add_param_group({"params": block.parameters(), "lr": 0.001})


to_save = {"model": model, "optimizer": optimizer}
trainer.extend(LogReport(), Checkpoint(to_save, trigger=(1, "iteration")))
trainer.run(train_loader(), max_epochs=3)
