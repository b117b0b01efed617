"""A dataset whose noise a handler raises after each epoch."""

import sys

import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader, Dataset
from toy import mlp, points, seed_everything, update

from stoker import Engine, Events
from stoker.extensions import Checkpoint, LogReport


class NoisyPoints(Dataset):
    def __init__(self):
        self.x, self.y = points()
        self.difficulty = 0.0

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        return self.x[index] + self.difficulty * torch.randn(6), self.y[index]


seed_everything()
model = mlp()
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
dataset = NoisyPoints()


def train_step(batch):
    x, y = batch
    return update(optimizer, F.cross_entropy(model(x), y))


trainer = Engine(train_step, out=sys.argv[1])


@trainer.on(Events.EPOCH_COMPLETED)
def make_harder():
    dataset.difficulty += 0.25


to_save = {"model": model, "optimizer": optimizer}
trainer.extend(LogReport(), Checkpoint(to_save, trigger=(1, "iteration")))
trainer.run(DataLoader(dataset, batch_size=8, shuffle=True), max_epochs=3)
