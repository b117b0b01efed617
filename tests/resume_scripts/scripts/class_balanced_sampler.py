"""Sampler weights that start class-balanced, and then follow each class's loss."""

import sys

import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader, TensorDataset, WeightedRandomSampler
from toy import mlp, points, seed_everything, update

from stoker import Engine, Events
from stoker.extensions import Checkpoint, LogReport

seed_everything()
model = mlp()
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
x, y = points()
sampler = WeightedRandomSampler(1 / y.bincount()[y], num_samples=32)


def train_step(batch):
    x, y = batch
    return update(optimizer, F.cross_entropy(model(x), y))


trainer = Engine(train_step, out=sys.argv[1])


@trainer.on(Events.EPOCH_COMPLETED)
def reweigh():
    with torch.no_grad():
        losses = F.cross_entropy(model(x), y, reduction="none")
    class_losses = y.bincount(losses) / y.bincount()
    sampler.weights = (class_losses[y] ** 4).double()


to_save = {"model": model, "optimizer": optimizer}
trainer.extend(LogReport(), Checkpoint(to_save, trigger=(1, "iteration")))
trainer.run(DataLoader(TensorDataset(x, y), batch_size=8, sampler=sampler), max_epochs=3)
