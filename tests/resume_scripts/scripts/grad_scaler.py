"""Autocast and a named gradient scaler."""

import sys

import torch
import torch.nn.functional as F
from toy import mlp, seed_everything, train_loader

from stoker import Engine
from stoker.extensions import Checkpoint, LogReport

seed_everything()
model = mlp()
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
scaler = torch.amp.GradScaler("cpu", init_scale=4.0, growth_interval=2)


def train_step(batch):
    x, y = batch
    optimizer.zero_grad()
    with torch.autocast("cpu", dtype=torch.bfloat16):
        loss = F.cross_entropy(model(x), y)
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
    return {"loss": loss, "scale": scaler.get_scale()}


trainer = Engine(train_step, out=sys.argv[1])
to_save = {"model": model, "optimizer": optimizer, "scaler": scaler}
trainer.extend(LogReport(), Checkpoint(to_save, trigger=(1, "iteration")))
trainer.run(train_loader(), max_epochs=3)
