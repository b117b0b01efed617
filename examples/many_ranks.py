"""Train a classifier of handwritten digits, in one process or in several.

    python examples/many_ranks.py [--out DIR]
    torchrun --standalone --nproc-per-node=2 examples/many_ranks.py [--out DIR]
    srun --ntasks=2 python examples/many_ranks.py [--out DIR]
    sbatch examples/requeue.sbatch [--out DIR]

Stop it at any moment and start it again in the same way: it goes on to the same result. Needs
scikit-learn, which ships the data: the test set of "Optical Recognition of Handwritten Digits" by
E. Alpaydin and C. Kaynak.
"""

import argparse
import math
from pathlib import Path

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DistributedSampler, TensorDataset, random_split

from stoker import create_supervised_evaluator, create_supervised_trainer, distributed, sinks
from stoker.data import DataLoader, ShardSampler
from stoker.extensions import Checkpoint, Evaluate, KeepBest, LogReport, ProgressBar, TimeLimit


def make_datasets():
    images, labels = load_digits(return_X_y=True)
    digits = TensorDataset(torch.tensor(images / 16).float(), torch.tensor(labels))
    return random_split(digits, [1440, 357], torch.Generator().manual_seed(0))


def make_model():
    return nn.Sequential(nn.Linear(64, 256), nn.ReLU(), nn.Dropout(0.2), nn.Linear(256, 10))


def accuracy(logits, labels):
    return (logits.argmax(1) == labels).float().mean()


def parse_arguments():
    parser = argparse.ArgumentParser(description="Train alone, or under torchrun or srun.")
    parser.add_argument("--out", default="runs/many-ranks", metavar="DIR", help="the run's folder")
    parser.add_argument("--epochs", type=int, default=10, metavar="N")
    parser.add_argument("--time-limit", default=math.inf, metavar="H:MM:SS", help="then save")
    parser.add_argument("--touch-if-unfinished", type=Path, metavar="FILE", help="for a job script")
    return parser.parse_args()


def main():
    arguments = parse_arguments()
    device = distributed.setup()
    rank, size = distributed.rank(), distributed.world_size()
    torch.manual_seed(rank)  # Each rank gets its own dropout. DDP gives all rank 0's weights.
    train, val = make_datasets()
    train_loader = DataLoader(train, 48 // size, sampler=DistributedSampler(train, size, rank))
    val_loader = DataLoader(val, 64, sampler=ShardSampler(val))
    model = make_model().to(device)
    if size > 1:
        model = DistributedDataParallel(model)
    optimizer = torch.optim.Adam(model.parameters(), lr=5e-3)

    loss = nn.CrossEntropyLoss()
    trainer = create_supervised_trainer(model, optimizer, loss, device, out=arguments.out)
    evaluator = create_supervised_evaluator(model, {"loss": loss, "accuracy": accuracy}, device)
    keep_best = KeepBest(model, maximize="val/accuracy")
    time_limit = TimeLimit(arguments.time_limit)
    trainer.extend(
        Evaluate(model, evaluator, val_loader),
        keep_best,
        LogReport(to=[sinks.Table()]),
        ProgressBar(),
        Checkpoint({"model": model, "optimizer": optimizer}),
        time_limit,
    )
    trainer.run(train_loader, max_epochs=arguments.epochs)
    if rank == 0 and not time_limit.reached:
        print(f"Best validation accuracy: {keep_best.best:.1%}")
    elif rank == 0 and arguments.touch_if_unfinished:
        arguments.touch_if_unfinished.touch()


if __name__ == "__main__":
    main()
