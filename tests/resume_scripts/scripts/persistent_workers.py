"""Stoker's loader with a persistent worker, and NumPy noise in the collate function."""

import sys

import numpy as np
import torch
import torch.nn.functional as F
from torch.utils.data import TensorDataset, default_collate
from toy import mlp, points, seed_everything, update

from stoker import Engine
from stoker.data import DataLoader
from stoker.extensions import Checkpoint, LogReport


def noisy_collate(samples):
    x, y = default_collate(samples)
    return x + torch.from_numpy(np.random.normal(0, 0.1, x.shape)).float(), y


seed_everything()
model = mlp()
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
loader = DataLoader(
    TensorDataset(*points()),
    batch_size=8,
    shuffle=True,
    collate_fn=noisy_collate,
    num_workers=1,
    persistent_workers=True,
)


def train_step(batch):
    x, y = batch
    return update(optimizer, F.cross_entropy(model(x), y))


trainer = Engine(train_step, out=sys.argv[1])
to_save = {"model": model, "optimizer": optimizer}
trainer.extend(LogReport(), Checkpoint(to_save, trigger=(1, "iteration")))
trainer.run(loader, max_epochs=3)
