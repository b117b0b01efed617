"""A GAN with two optimizers, and fixed noise for samples at each epoch's end."""

import sys

import torch
from torch import nn
from toy import mlp, seed_everything, train_loader, update

from stoker import Engine, Events, report
from stoker.extensions import Checkpoint, LogReport

seed_everything()
net_g, net_d = mlp(4, 6), mlp(6, 1)
optimizer_g = torch.optim.Adam(net_g.parameters(), lr=0.01, betas=(0.5, 0.999))
optimizer_d = torch.optim.Adam(net_d.parameters(), lr=0.01, betas=(0.5, 0.999))
criterion = nn.BCEWithLogitsLoss()
fixed_noise = torch.randn(16, 4)


def train_step(batch):
    real, _ = batch
    ones, zeros = torch.ones(len(real), 1), torch.zeros(len(real), 1)
    fake = net_g(torch.randn(len(real), 4))
    loss_d = update(
        optimizer_d, criterion(net_d(real), ones) + criterion(net_d(fake.detach()), zeros)
    )
    return {"loss_d": loss_d, "loss_g": update(optimizer_g, criterion(net_d(fake), ones))}


trainer = Engine(train_step, out=sys.argv[1])


@trainer.on(Events.EPOCH_COMPLETED)
@torch.no_grad()
def sample():
    report({"sample_std": net_g(fixed_noise).std()})


to_save = {"g": net_g, "d": net_d, "optimizer_g": optimizer_g, "optimizer_d": optimizer_d}
trainer.extend(LogReport(), Checkpoint(to_save, trigger=(1, "iteration")))
trainer.run(train_loader(), max_epochs=3)
