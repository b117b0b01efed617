"""Ignite's EMAHandler, whose momentum warms up."""

import sys

import torch
import torch.nn.functional as F
from ignite.handlers import EMAHandler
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
ema = EMAHandler(model, momentum=0.1, momentum_warmup=0.5, warmup_iters=6)
ema.attach(trainer, name="ema_momentum", event=Events.ITERATION_COMPLETED)
to_save = {"model": model, "optimizer": optimizer, "ema_model": ema.ema_model}
trainer.extend(LogReport(), Checkpoint(to_save, trigger=(1, "iteration")))
trainer.run(train_loader(), max_epochs=3)
