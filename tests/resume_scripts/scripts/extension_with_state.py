"""A user's extension that has a state_dict: Lookahead's slow weights."""

import sys

import torch
import torch.nn.functional as F
from toy import mlp, seed_everything, train_loader, update

from stoker import Engine, Extension
from stoker.extensions import Checkpoint, LogReport


class Lookahead(Extension):
    trigger = (3, "iteration")

    def __init__(self, parameters):
        self.fast = list(parameters)
        self.slow = [parameter.detach().clone() for parameter in self.fast]

    def __call__(self, engine):
        for fast, slow in zip(self.fast, self.slow, strict=True):
            fast.data.copy_(slow.lerp_(fast.data, 0.5))

    def state_dict(self):
        return {"slow": self.slow}

    def load_state_dict(self, state):
        self.slow = state["slow"]


seed_everything()
model = mlp()
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)


def train_step(batch):
    x, y = batch
    return update(optimizer, F.cross_entropy(model(x), y))


trainer = Engine(train_step, out=sys.argv[1])
trainer.extend(Lookahead(model.parameters()))
to_save = {"model": model, "optimizer": optimizer}
trainer.extend(LogReport(), Checkpoint(to_save, trigger=(1, "iteration")))
trainer.run(train_loader(), max_epochs=3)
