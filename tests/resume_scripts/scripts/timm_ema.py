"""timm's moving average with a warm-up, named in the checkpoint and evaluated."""

import runpy
import sys
from importlib.util import find_spec
from pathlib import Path

import torch
import torch.nn.functional as F
from toy import mlp, seed_everything, train_loader, update, val_loader

from stoker import Engine
from stoker.extensions import Checkpoint, Evaluate, LogReport

# By its path, since importing timm itself takes torchvision.
model_ema = runpy.run_path(str(Path(find_spec("timm").origin).parent / "utils/model_ema.py"))
seed_everything()
model = mlp()
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
ema = model_ema["ModelEmaV3"](model, decay=0.9, use_warmup=True)


def train_step(engine, batch):
    x, y = batch
    loss = update(optimizer, F.cross_entropy(model(x), y))
    ema.update(model, step=engine.state.iteration)
    return loss


trainer = Engine(train_step, out=sys.argv[1])
trainer.extend(Evaluate(ema, lambda batch: F.cross_entropy(ema(batch[0]), batch[1]), val_loader()))
to_save = {"model": model, "optimizer": optimizer, "ema": ema}
trainer.extend(LogReport(), Checkpoint(to_save, trigger=(1, "iteration")))
trainer.run(train_loader(), max_epochs=3)
