"""Diffusion's timesteps, drawn from a NumPy generator in a global."""

import sys

import numpy as np
import torch
import torch.nn.functional as F
from toy import mlp, seed_everything, train_loader, update

from stoker import Engine
from stoker.extensions import Checkpoint, LogReport

seed_everything()
model = mlp(7, 6)
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
timestep_rng = np.random.default_rng(0)
alphas = torch.linspace(0.99, 0.8, 20).cumprod(0)


def train_step(batch):
    x, _ = batch
    alpha = alphas[timestep_rng.integers(20, size=len(x))].unsqueeze(1)
    noise = torch.randn_like(x)
    noisy = alpha.sqrt() * x + (1 - alpha).sqrt() * noise
    return update(optimizer, F.mse_loss(model(torch.cat([noisy, alpha], 1)), noise))


trainer = Engine(train_step, out=sys.argv[1])
to_save = {"model": model, "optimizer": optimizer}
trainer.extend(LogReport(), Checkpoint(to_save, trigger=(1, "iteration")))
trainer.run(train_loader(), max_epochs=3)

# warns: timestep_rng
# fix: optimizer} -> optimizer, "timestep_rng": timestep_rng}
