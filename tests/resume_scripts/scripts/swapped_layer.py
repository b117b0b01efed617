"""A smooth activation that a handler replaces with a hard one."""

import sys
from collections import OrderedDict

import torch
import torch.nn.functional as F
from torch import nn
from toy import seed_everything, train_loader, update

from stoker import Engine, Events
from stoker.extensions import Checkpoint, LogReport

seed_everything()
model = nn.Sequential(OrderedDict(stem=nn.Linear(6, 8), activation=nn.Tanh(), head=nn.Linear(8, 3)))
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)


def train_step(batch):
    x, y = batch
    return update(optimizer, F.cross_entropy(model(x), y))


trainer = Engine(train_step, out=sys.argv[1])


@trainer.on(Events.EPOCH_STARTED(once=2))
# fix: @trainer.on(Events.STARTED(event_filter=lambda engine, _: engine.state.epoch >= 2))
def harden():
    model.activation = nn.Hardtanh()


to_save = {"model": model, "optimizer": optimizer}
trainer.extend(LogReport(), Checkpoint(to_save, trigger=(1, "iteration")))
trainer.run(train_loader(), max_epochs=3)

# warns: activation
