"""functools caches in the dataset and in the step."""

import functools
import sys

import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader, Dataset
from toy import mlp, points, seed_everything, update

from stoker import Engine
from stoker.extensions import Checkpoint, LogReport


@functools.lru_cache(maxsize=16)
def load_sample(index):
    x, y = points(1, seed=index)
    return x[0], y[0]


@functools.cache
def class_weights(count):
    return torch.linspace(0.5, 1.5, count)


class Files(Dataset):
    def __len__(self):
        return 32

    def __getitem__(self, index):
        return load_sample(index)


seed_everything()
model = mlp()
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)


def train_step(batch):
    x, y = batch
    return update(optimizer, F.cross_entropy(model(x), y, weight=class_weights(3)))


trainer = Engine(train_step, out=sys.argv[1])
to_save = {"model": model, "optimizer": optimizer}
trainer.extend(LogReport(), Checkpoint(to_save, trigger=(1, "iteration")))
trainer.run(DataLoader(Files(), batch_size=8, shuffle=True), max_epochs=3)
