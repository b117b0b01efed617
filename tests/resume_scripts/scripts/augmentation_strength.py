"""A transform inside a pipeline inside a dataset, whose strength follows the loss."""

import sys

import numpy as np
import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader, TensorDataset
from toy import mlp, points, seed_everything, update

from stoker import Engine, Events
from stoker.extensions import Checkpoint, LogReport


class RandomMask:
    def __init__(self, p):
        self.p = p
        self.rng = np.random.RandomState(0)

    def __call__(self, x):
        return x * torch.from_numpy(self.rng.rand(len(x)) > self.p)


class Transformed(TensorDataset):
    def __getitem__(self, index):
        x, y = super().__getitem__(index)
        for transform in self.transforms:
            x = transform(x)
        return x, y


seed_everything()
model = mlp()
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
dataset = Transformed(*points())
dataset.transforms = [torch.tanh, RandomMask(0.1)]


def train_step(batch):
    x, y = batch
    return update(optimizer, F.cross_entropy(model(x), y))


trainer = Engine(train_step, out=sys.argv[1])


@trainer.on(Events.EPOCH_COMPLETED)
def adapt_strength(engine):
    dataset.transforms[1].p = np.exp(-engine.state.metrics["loss"])


to_save = {"model": model, "optimizer": optimizer}
trainer.extend(LogReport(), Checkpoint(to_save, trigger=(1, "iteration")))
trainer.run(DataLoader(dataset, batch_size=8, shuffle=True), max_epochs=3)
