"""A VAE that leaves its KL term, graph and all, on the module for the step to read."""

import sys

import torch
import torch.nn.functional as F
from torch import nn
from toy import seed_everything, train_loader, update

from stoker import Engine
from stoker.extensions import Checkpoint, LogReport


class VAE(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder, self.decoder = nn.Linear(6, 4), nn.Linear(2, 6)
        self.kl = 0

    def forward(self, x):
        mean, log_var = self.encoder(x).chunk(2, dim=1)
        self.kl = 0.5 * (mean**2 + log_var.exp() - log_var - 1).mean()
        return self.decoder(mean + torch.randn_like(mean) * (0.5 * log_var).exp())


seed_everything()
model = VAE()
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)


def train_step(engine, batch):
    x, _ = batch
    reconstruction = F.mse_loss(model(x), x)
    update(optimizer, reconstruction + min(1, engine.state.iteration / 8) * model.kl)
    return {"reconstruction": reconstruction, "kl": model.kl}


trainer = Engine(train_step, out=sys.argv[1])
to_save = {"model": model, "optimizer": optimizer}
trainer.extend(LogReport(), Checkpoint(to_save, trigger=(1, "iteration")))
trainer.run(train_loader(), max_epochs=3)
