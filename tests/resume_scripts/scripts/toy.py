"""Data and a model for the scripts beside this file: 6 features, 3 classes, 4 batches of 8."""

import random

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


def seed_everything(seed=0):
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


def points(count=32, seed=0):
    x = torch.randn(count, 6, generator=torch.Generator().manual_seed(seed))
    return x, x[:, :3].argmax(1)


def tokens(count=32, length=6, seed=0):
    return torch.randint(1, 16, (count, length), generator=torch.Generator().manual_seed(seed))


def train_loader(**options):
    return DataLoader(TensorDataset(*points()), batch_size=8, shuffle=True, **options)


def val_loader():
    return DataLoader(TensorDataset(*points(16, seed=1)), batch_size=8)


def mlp(inputs=6, outputs=3):
    return nn.Sequential(nn.Linear(inputs, 8), nn.ReLU(), nn.Dropout(0.1), nn.Linear(8, outputs))


def update(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    return loss.detach()
