"""A DistributedSampler that is told the epoch, and a dropout rate that a handler raises."""

import sys

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset
from toy import mlp, points, seed_everything, update

from stoker import Engine, Events
from stoker.extensions import Checkpoint, LogReport

seed_everything()
model = mlp()
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
dataset = TensorDataset(*points(64))
sampler = DistributedSampler(dataset, num_replicas=2, rank=0)


def train_step(batch):
    x, y = batch
    return update(optimizer, F.cross_entropy(model(x), y))


trainer = Engine(train_step, out=sys.argv[1])


@trainer.on(Events.EPOCH_STARTED)
def begin_epoch(engine):
    sampler.set_epoch(engine.state.epoch)
    for module in model.modules():
        if isinstance(module, nn.Dropout):
            module.p = 0.15 * engine.state.epoch


to_save = {"model": model, "optimizer": optimizer}
trainer.extend(LogReport(), Checkpoint(to_save, trigger=(1, "iteration")))
trainer.run(DataLoader(dataset, batch_size=8, sampler=sampler), max_epochs=3)
