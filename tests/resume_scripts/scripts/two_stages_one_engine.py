"""The head first, and then the backbone too, in a second call of run."""

import sys

import torch
import torch.nn.functional as F
from torch import nn
from toy import seed_everything, train_loader, update

from stoker import Engine
from stoker.extensions import Checkpoint, LogReport

seed_everything()
backbone, head = nn.Linear(6, 8).requires_grad_(False), nn.Linear(8, 3)
model = nn.Sequential(backbone, nn.ReLU(), head)
optimizer = torch.optim.Adam(head.parameters(), lr=0.01)
loader = train_loader()


def train_step(batch):
    x, y = batch
    return update(optimizer, F.cross_entropy(model(x), y))


trainer = Engine(train_step, out=sys.argv[1])
to_save = {"model": model, "optimizer": optimizer}
trainer.extend(LogReport(), Checkpoint(to_save, trigger=(1, "iteration")))
trainer.run(loader, max_epochs=1)

backbone.requires_grad_(True)
optimizer.add_param_group({"params": backbone.parameters(), "lr": 0.001})
trainer.run(loader, max_epochs=3)
