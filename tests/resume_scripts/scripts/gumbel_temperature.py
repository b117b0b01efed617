"""A layer that counts its calls, anneals a NumPy temperature and has its own generator."""

import sys

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from toy import seed_everything, train_loader, update

from stoker import Engine
from stoker.extensions import Checkpoint, LogReport


class GumbelGate(nn.Module):
    def __init__(self):
        super().__init__()
        self.tau = 1.0
        self._steps = 0
        self.generator = torch.Generator().manual_seed(1)

    def forward(self, logits):
        noise = -torch.empty_like(logits).exponential_(generator=self.generator).log()
        gates = F.softmax((logits + noise) / self.tau, dim=1)
        self._steps += 1
        self.tau = np.exp(-0.05 * self._steps)
        return gates


seed_everything()
model = nn.Sequential(nn.Linear(6, 8), GumbelGate(), nn.Linear(8, 3))
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)


def train_step(batch):
    x, y = batch
    return update(optimizer, F.cross_entropy(model(x), y))


trainer = Engine(train_step, out=sys.argv[1])
to_save = {"model": model, "optimizer": optimizer}
trainer.extend(LogReport(), Checkpoint(to_save, trigger=(1, "iteration")))
trainer.run(train_loader(), max_epochs=3)
