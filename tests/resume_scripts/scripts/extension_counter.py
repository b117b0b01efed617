"""A user's extension with a counter and no state_dict."""

import sys

import torch
import torch.nn.functional as F
from toy import mlp, seed_everything, train_loader, update

from stoker import Engine, Extension
from stoker.extensions import Checkpoint, LogReport


class WeightNoise(Extension):
    trigger = (1, "iteration")

    def __init__(self, layer):
        self.layer = layer
        self.times_called = 0

    def __call__(self, engine):
        self.times_called += 1
        self.layer.weight.data += torch.randn_like(self.layer.weight) * 0.01 / self.times_called


seed_everything()
model = mlp()
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)


def train_step(batch):
    x, y = batch
    return update(optimizer, F.cross_entropy(model(x), y))


trainer = Engine(train_step, out=sys.argv[1])
noise = WeightNoise(model[0])
trainer.extend(noise)
to_save = {"model": model, "optimizer": optimizer}
trainer.extend(LogReport(), Checkpoint(to_save, trigger=(1, "iteration")))
trainer.run(train_loader(), max_epochs=3)

# warns: times_called
# fix: optimizer} -> optimizer, "noise": noise}
