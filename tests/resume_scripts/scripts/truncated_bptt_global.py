"""Truncated backpropagation, with the GRU's state in a global that the step rebinds."""

import sys

import torch
import torch.nn.functional as F
from torch import nn
from toy import seed_everything, update

from stoker import Engine
from stoker.extensions import Checkpoint, LogReport

seed_everything()
model = nn.GRU(1, 4)
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
wave = torch.linspace(0, 10, 21).sin().view(-1, 1, 1)
chunks = list(zip(wave[:-1].split(5), wave[1:].split(5), strict=True))
carry = None


def train_step(batch):
    global carry
    x, y = batch
    output, last = model(x, carry)
    carry = last.detach()
    return update(optimizer, F.mse_loss(output.sum(2, keepdim=True), y))


trainer = Engine(train_step, out=sys.argv[1])
# fix: trainer.state.carry = None
to_save = {"model": model, "optimizer": optimizer}
trainer.extend(LogReport(), Checkpoint(to_save, trigger=(1, "iteration")))
trainer.run(chunks, max_epochs=3)

# warns: carry
# fix: model(x, carry) -> model(x, trainer.state.carry)
# fix: carry = last -> trainer.state.carry = last
