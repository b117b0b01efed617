"""weight_norm and spectral_norm as parametrizations, and a layer pruned before training."""

import sys

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import prune
from torch.nn.utils.parametrizations import spectral_norm, weight_norm
from toy import seed_everything, train_loader, update

from stoker import Engine
from stoker.extensions import Checkpoint, LogReport

seed_everything()
model = nn.Sequential(
    weight_norm(nn.Linear(6, 8)), nn.Tanh(), spectral_norm(nn.Linear(8, 8)), nn.Linear(8, 3)
)
prune.l1_unstructured(model[3], "weight", amount=0.25)
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)


def train_step(batch):
    x, y = batch
    return update(optimizer, F.cross_entropy(model(x), y))


trainer = Engine(train_step, out=sys.argv[1])
to_save = {"model": model, "optimizer": optimizer}
trainer.extend(LogReport(), Checkpoint(to_save, trigger=(1, "iteration")))
trainer.run(train_loader(), max_epochs=3)
