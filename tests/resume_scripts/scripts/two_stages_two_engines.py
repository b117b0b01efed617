"""An autoencoder is pretrained, and its encoder fine-tuned, each in a folder of its own."""

import sys
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn
from toy import mlp, seed_everything, train_loader, update

from stoker import Engine
from stoker.extensions import Checkpoint, LogReport


def fit(stage, model, compute_loss, epochs):
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    out = Path(sys.argv[1], stage)
    trainer = Engine(lambda batch: update(optimizer, compute_loss(model, *batch)), out=out)
    to_save = {"model": model, "optimizer": optimizer}
    trainer.extend(LogReport(), Checkpoint(to_save, trigger=(1, "iteration")))
    trainer.run(train_loader(), max_epochs=epochs)


seed_everything()
encoder = mlp(6, 4)
fit("pretrain", nn.Sequential(encoder, nn.Linear(4, 6)), lambda net, x, y: F.mse_loss(net(x), x), 1)
classifier = nn.Sequential(encoder, nn.Linear(4, 3))
fit("finetune", classifier, lambda net, x, y: F.cross_entropy(net(x), y), 2)
