"""The demo's job without its plot, and a hand-written loop that does the same work."""

import json
import math
import os
import time

import torch
from torch.nn.functional import cross_entropy
from tqdm import tqdm

from examples.digits import make_loaders, make_model
from stoker import Engine, sinks
from stoker.extensions import (
    EarlyStopping,
    Evaluate,
    KeepBest,
    LogReport,
    ProgressBar,
    ReduceOnPlateau,
)


class Job:
    def __init__(self):
        torch.manual_seed(0)
        self.train_loader, self.val_loader = make_loaders()
        self.model = make_model()
        self.optimizer = torch.optim.Adam(self.model.parameters(), lr=2e-3)

    def train_step(self, batch):
        x, y = batch
        self.optimizer.zero_grad()
        loss = cross_entropy(self.model(x), y)
        loss.backward()
        self.optimizer.step()
        return {"loss": loss}

    def val_step(self, batch):
        x, y = batch
        logits = self.model(x)
        accuracy = (logits.argmax(1) == y).float().mean()
        return {"loss": cross_entropy(logits, y), "accuracy": accuracy}


def with_stoker(epochs, out):
    job = Job()
    trainer = Engine(job.train_step, out=out)
    trainer.extend(
        Evaluate(job.model, job.val_step, job.val_loader),
        ReduceOnPlateau(job.optimizer, minimize="val/loss", patience=2),
        EarlyStopping(minimize="val/loss", patience=5),
        KeepBest(job.model, maximize="val/accuracy"),
        LogReport(to=[sinks.Table()]),
        ProgressBar(),
    )
    return lambda: trainer.run(job.train_loader, max_epochs=epochs)


def by_hand(epochs, out):
    job = Job()
    plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(job.optimizer, patience=2)

    def means(step, loader, after_batch):
        sums = {}
        for batch in loader:
            for key, value in step(batch).items():
                sums[key] = sums.get(key, 0.0) + value.item() * len(batch[0])
            after_batch()
        return {key: total / len(loader.dataset) for key, total in sums.items()}

    def run():
        log, began = [], time.perf_counter()
        best_accuracy, best_loss, bad_epochs = -math.inf, math.inf, 0
        # As rarely as Stoker's bar draws when its output is not a terminal.
        with tqdm(total=epochs * len(job.train_loader), mininterval=30) as bar:
            for epoch in range(1, epochs + 1):
                row = means(job.train_step, job.train_loader, bar.update)
                job.model.eval()
                with torch.no_grad(), torch.random.fork_rng(devices=[]):
                    results = means(job.val_step, job.val_loader, lambda: None)
                job.model.train()
                row |= {f"val/{key}": value for key, value in results.items()}
                row |= {"epoch": epoch, "iteration": epoch * len(job.train_loader)}
                log.append(row | {"elapsed_time": time.perf_counter() - began})
                (out / "log").write_text(json.dumps(log))
                print("  ".join(f"{value:9.4g}" for value in log[-1].values()))

                plateau.step(row["val/loss"])
                if row["val/accuracy"] > best_accuracy:
                    best_accuracy = row["val/accuracy"]
                    torch.save(job.model.state_dict(), out / "best.tmp")
                    os.replace(out / "best.tmp", out / "best.pt")
                bad_epochs = 0 if row["val/loss"] < best_loss else bad_epochs + 1
                best_loss = min(best_loss, row["val/loss"])
                if bad_epochs == 5:
                    break

    return run
