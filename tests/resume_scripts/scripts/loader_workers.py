"""Random augmentation in a worker of torch's loader."""

import random
import sys

import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader, Dataset
from toy import mlp, points, seed_everything, update

from stoker import Engine
from stoker.extensions import Checkpoint, LogReport


class Jittered(Dataset):
    def __init__(self):
        self.x, self.y = points()

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        return self.x[index] * random.uniform(0.8, 1.2) + 0.1 * torch.randn(6), self.y[index]


seed_everything()
model = mlp()
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)


def train_step(batch):
    x, y = batch
    return update(optimizer, F.cross_entropy(model(x), y))


trainer = Engine(train_step, out=sys.argv[1])
to_save = {"model": model, "optimizer": optimizer}
trainer.extend(LogReport(), Checkpoint(to_save, trigger=(1, "iteration")))
trainer.run(DataLoader(Jittered(), batch_size=8, shuffle=True, num_workers=1), max_epochs=3)
