"""A GAN whose discriminator also sees old fakes, from a NumPy ring buffer in a global."""

import sys

import numpy as np
import torch
from toy import mlp, seed_everything, train_loader, update

from stoker import Engine
from stoker.extensions import Checkpoint, LogReport


class Pool:
    def __init__(self, capacity):
        self.fakes = np.zeros((capacity, 6), np.float32)
        self.added = 0

    def exchange(self, fake):
        self.fakes[(self.added + np.arange(len(fake))) % len(self.fakes)] = fake.detach().numpy()
        self.added += len(fake)
        return torch.from_numpy(self.fakes[np.random.choice(min(self.added, len(self.fakes)), 8)])


seed_everything()
net_g, net_d, fake_pool = mlp(4, 6), mlp(6, 1), Pool(20)
opt_g, opt_d = (torch.optim.RMSprop(net.parameters()) for net in (net_g, net_d))


def train_step(batch):
    fake = net_g(torch.randn(8, 4))
    loss_d = (net_d(batch[0]) - 1).square() + net_d(fake_pool.exchange(fake)).square()
    update(opt_d, loss_d.mean())
    return update(opt_g, (net_d(fake) - 1).square().mean())


trainer = Engine(train_step, out=sys.argv[1])
to_save = {"g": net_g, "d": net_d, "opt_g": opt_g, "opt_d": opt_d}
trainer.extend(LogReport(), Checkpoint(to_save, trigger=(1, "iteration")))
trainer.run(train_loader(), max_epochs=3)

# warns: fake_pool
# fix: opt_d} -> opt_d, "fake_pool": fake_pool}
