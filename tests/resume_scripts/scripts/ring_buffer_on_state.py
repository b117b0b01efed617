"""A NumPy ring buffer with its own generator, kept on the engine's state."""

import sys

import numpy as np
import torch
import torch.nn.functional as F
from toy import mlp, seed_everything, train_loader, update

from stoker import Engine
from stoker.extensions import Checkpoint, LogReport


class RingBuffer:
    def __init__(self, capacity):
        self.x, self.y = np.zeros((capacity, 6), np.float32), np.zeros(capacity, np.int64)
        self.added = 0
        self.rng = np.random.default_rng(0)

    def add(self, x, y):
        slots = (self.added + np.arange(len(x))) % len(self.x)
        self.x[slots], self.y[slots] = x.numpy(), y.numpy()
        self.added += len(x)

    def sample(self, count):
        slots = self.rng.integers(min(self.added, len(self.x)), size=count)
        return torch.from_numpy(self.x[slots]), torch.from_numpy(self.y[slots])


seed_everything()
model = mlp()
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)


def train_step(engine, batch):
    engine.state.buffer.add(*batch)
    x, y = engine.state.buffer.sample(8)
    return update(optimizer, F.cross_entropy(model(x), y))


trainer = Engine(train_step, out=sys.argv[1])
trainer.state.buffer = RingBuffer(20)
to_save = {"model": model, "optimizer": optimizer}
trainer.extend(LogReport(), Checkpoint(to_save, trigger=(1, "iteration")))
trainer.run(train_loader(), max_epochs=3)
