"""Training and validation datasets that keep each sample once it is loaded."""

import sys

import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader, Dataset
from toy import mlp, points, seed_everything, update

from stoker import Engine
from stoker.extensions import Checkpoint, Evaluate, LogReport


class CachedDataset(Dataset):
    def __init__(self, x, y):
        self.x, self.y = x, y
        self.cache = {}

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        if index not in self.cache:
            self.cache[index] = self.x[index].tanh(), self.y[index]
        return self.cache[index]


seed_everything()
model = mlp()
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)


def train_step(batch):
    x, y = batch
    return update(optimizer, F.cross_entropy(model(x), y))


def val_step(batch):
    x, y = batch
    return {"loss": F.cross_entropy(model(x), y)}


trainer = Engine(train_step, out=sys.argv[1])
trainer.extend(Evaluate(model, val_step, DataLoader(CachedDataset(*points(16, 1)), batch_size=8)))
to_save = {"model": model, "optimizer": optimizer}
trainer.extend(LogReport(), Checkpoint(to_save, trigger=(1, "iteration")))
trainer.run(DataLoader(CachedDataset(*points()), batch_size=8, shuffle=True), max_epochs=3)
