"""A layer that builds its table of positions on first use, and keeps it."""

import sys

import torch
import torch.nn.functional as F
from torch import nn
from toy import seed_everything, tokens, update

from stoker import Engine
from stoker.extensions import Checkpoint, LogReport


class Positions(nn.Module):
    def __init__(self):
        super().__init__()
        self.cached_length = 0
        self.register_buffer("table", None, persistent=False)

    def forward(self, x):
        if x.size(1) > self.cached_length:
            self.cached_length = x.size(1)
            self.table = torch.outer(torch.arange(x.size(1)), 0.5 ** torch.arange(8)).sin()
        return x + self.table[: x.size(1)]


seed_everything()
layer = nn.TransformerEncoderLayer(8, nhead=2, dim_feedforward=8, batch_first=True)
model = nn.Sequential(nn.Embedding(16, 8), Positions(), layer, nn.Linear(8, 16))
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)


def train_step(ids):
    return update(optimizer, F.cross_entropy(model(ids).transpose(1, 2), ids.flip(1)))


trainer = Engine(train_step, out=sys.argv[1])
to_save = {"model": model, "optimizer": optimizer}
trainer.extend(LogReport(), Checkpoint(to_save, trigger=(1, "iteration")))
trainer.run([tokens(4, length) for length in (3, 4, 6, 5)], max_epochs=3)
