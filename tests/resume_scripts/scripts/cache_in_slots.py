"""A dataset whose cache is a list of None that fills as samples load."""

import sys

import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader, Dataset
from toy import mlp, points, seed_everything, update

from stoker import Engine
from stoker.extensions import Checkpoint, LogReport


class Features(Dataset):
    def __init__(self):
        self.raw, self.labels = points()
        self.loaded = [None] * len(self.raw)

    def __len__(self):
        return len(self.raw)

    def __getitem__(self, index):
        if self.loaded[index] is None:
            self.loaded[index] = F.normalize(self.raw[index], dim=0)
        return self.loaded[index] + 0.1 * torch.randn(6), self.labels[index]


seed_everything()
model = mlp()
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)


def train_step(batch):
    x, y = batch
    return update(optimizer, F.cross_entropy(model(x), y))


trainer = Engine(train_step, out=sys.argv[1])
to_save = {"model": model, "optimizer": optimizer}
trainer.extend(LogReport(), Checkpoint(to_save, trigger=(1, "iteration")))
trainer.run(DataLoader(Features(), batch_size=8, shuffle=True), max_epochs=3)
