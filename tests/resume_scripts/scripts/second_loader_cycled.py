"""A second loader that the step reads through itertools.cycle."""

import itertools
import sys

import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader
from toy import mlp, points, seed_everything, train_loader, update

from stoker import Engine
from stoker.extensions import Checkpoint, LogReport

seed_everything()
model = mlp()
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
target_loader = DataLoader(points(56, seed=2)[0] + 1, batch_size=8)
target_batches = itertools.cycle(target_loader)


def train_step(engine, batch):
    x, y = batch
    target = next(target_batches)
    logits = model(x)
    gap = F.mse_loss(logits.mean(0), model(target).mean(0))
    return update(optimizer, F.cross_entropy(logits, y) + gap)


trainer = Engine(train_step, out=sys.argv[1])
to_save = {"model": model, "optimizer": optimizer}
trainer.extend(LogReport(), Checkpoint(to_save, trigger=(1, "iteration")))
trainer.run(train_loader(), max_epochs=3)

# warns: target_batches
# fix: itertools.cycle(target_loader) -> list(target_loader)
# fix: next(target_batches) -> target_batches[(engine.state.iteration - 1) % len(target_batches)]
