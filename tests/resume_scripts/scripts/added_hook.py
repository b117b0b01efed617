"""A forward hook that fakes quantization from the second epoch on."""

import sys
from collections import OrderedDict

import torch
import torch.nn.functional as F
from torch import nn
from toy import mlp, seed_everything, train_loader, update

from stoker import Engine, Events
from stoker.extensions import Checkpoint, LogReport


def fake_quantize(module, inputs, output):
    return output + ((output * 4).round() / 4 - output).detach()


seed_everything()
model = nn.Sequential(OrderedDict(encoder=mlp(6, 4), head=nn.Linear(4, 3)))
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)


def train_step(batch):
    x, y = batch
    return update(optimizer, F.cross_entropy(model(x), y))


trainer = Engine(train_step, out=sys.argv[1])


@trainer.on(Events.EPOCH_STARTED(once=2))
# fix: @trainer.on(Events.STARTED(event_filter=lambda engine, _: engine.state.epoch >= 2))
def start_quantizing():
    model.encoder.register_forward_hook(fake_quantize)


to_save = {"model": model, "optimizer": optimizer}
trainer.extend(LogReport(), Checkpoint(to_save, trigger=(1, "iteration")))
trainer.run(train_loader(), max_epochs=3)

# warns: encoder
