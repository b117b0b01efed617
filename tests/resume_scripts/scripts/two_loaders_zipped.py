"""Labelled and unlabelled loaders, zipped anew for each epoch by a small class."""

import sys

import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader
from toy import mlp, points, seed_everything, train_loader, update

from stoker import Engine
from stoker.extensions import Checkpoint, LogReport


class Paired:
    def __init__(self, *loaders):
        self.loaders = loaders

    def __len__(self):
        return min(map(len, self.loaders))

    def __iter__(self):
        return zip(*self.loaders, strict=False)


seed_everything()
model = mlp()
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
unlabelled = DataLoader(points(48, seed=2)[0], batch_size=8, shuffle=True)


def train_step(batch):
    (x, y), extra = batch
    entropy = torch.special.entr(model(extra).softmax(1)).mean()
    return update(optimizer, F.cross_entropy(model(x), y) + entropy)


trainer = Engine(train_step, out=sys.argv[1])
to_save = {"model": model, "optimizer": optimizer}
trainer.extend(LogReport(), Checkpoint(to_save, trigger=(1, "iteration")))
trainer.run(Paired(train_loader(), unlabelled), max_epochs=3)
