"""Gradients summed over three batches, across the ends of epochs, under a one-cycle rate."""

import sys

import torch
import torch.nn.functional as F
from torch.optim import lr_scheduler
from toy import mlp, seed_everything, train_loader

from stoker import Engine
from stoker.extensions import Checkpoint, LogReport

seed_everything()
model = mlp()
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
scheduler = lr_scheduler.OneCycleLR(optimizer, max_lr=0.05, total_steps=5)
ACCUMULATE = 3


def train_step(engine, batch):
    x, y = batch
    loss = F.cross_entropy(model(x), y)
    (loss / ACCUMULATE).backward()
    if engine.state.iteration % ACCUMULATE == 0:
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
    return loss.item()


trainer = Engine(train_step, out=sys.argv[1])
to_save = {"model": model, "optimizer": optimizer, "scheduler": scheduler}
trainer.extend(LogReport(), Checkpoint(to_save, trigger=(1, "iteration")))
trainer.run(train_loader(), max_epochs=3)
