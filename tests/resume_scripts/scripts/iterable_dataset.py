"""An iterable dataset that shuffles with a generator seeded from the epoch."""

import random
import sys

import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader, IterableDataset
from toy import mlp, points, seed_everything, update

from stoker import Engine
from stoker.extensions import Checkpoint, LogReport


class Shards(IterableDataset):
    def __init__(self):
        self.shards = list(range(4))
        self.epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        for shard in random.Random(self.epoch).sample(self.shards, len(self.shards)):
            yield from zip(*points(8, seed=shard), strict=True)


seed_everything()
model = mlp()
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)


def train_step(batch):
    x, y = batch
    return update(optimizer, F.cross_entropy(model(x), y))


trainer = Engine(train_step, out=sys.argv[1])
to_save = {"model": model, "optimizer": optimizer}
trainer.extend(LogReport(), Checkpoint(to_save, trigger=(1, "iteration")))
trainer.run(DataLoader(Shards(), batch_size=8), max_epochs=3)
