"""Adam for the first epoch, and SGD after it."""

import sys

import torch
import torch.nn.functional as F
from toy import mlp, seed_everything, train_loader, update

from stoker import Engine, Events
from stoker.extensions import Checkpoint, LogReport

seed_everything()
model = mlp()
adam = torch.optim.Adam(model.parameters(), lr=0.01)
sgd = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
active_optimizer = adam


def train_step(batch):
    x, y = batch
    return update(active_optimizer, F.cross_entropy(model(x), y))


trainer = Engine(train_step, out=sys.argv[1])


@trainer.on(Events.EPOCH_STARTED(once=2))
# fix: @trainer.on(Events.STARTED(event_filter=lambda engine, _: engine.state.epoch >= 2))
def switch_to_sgd():
    global active_optimizer
    active_optimizer = sgd


to_save = {"model": model, "adam": adam, "sgd": sgd}
trainer.extend(LogReport(), Checkpoint(to_save, trigger=(1, "iteration")))
trainer.run(train_loader(), max_epochs=3)

# warns: active_optimizer
