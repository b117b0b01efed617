"""Train a classifier of handwritten digits, in one process or in several.

    python examples/many_ranks.py [--out DIR]
    torchrun --standalone --nproc-per-node=2 examples/many_ranks.py [--out DIR]

Stop it at any moment and start it again in the same way: it goes on to the same result. Needs
scikit-learn, which ships the data: the test set of "Optical Recognition of Handwritten Digits" by
E. Alpaydin and C. Kaynak.
"""

import argparse

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DistributedSampler, TensorDataset, random_split

from stoker import create_supervised_evaluator, create_supervised_trainer, distributed, sinks
from stoker.data import DataLoader, ShardSampler
from stoker.extensions import Checkpoint, Evaluate, KeepBest, LogReport, ProgressBar


def make_datasets():
    images, labels = load_digits(return_X_y=True)
    digits = TensorDataset(torch.tensor(images / 16).float(), torch.tensor(labels))
    return random_split(digits, [1440, 357], torch.Generator().manual_seed(0))


def make_model():
    return nn.Sequential(nn.Linear(64, 256), nn.ReLU(), nn.Dropout(0.2), nn.Linear(256, 10))


def accuracy(logits, labels):
    return (logits.argmax(1) == labels).float().mean()


def main():
    parser = argparse.ArgumentParser(description="Train alone or under torchrun.")
    parser.add_argument("--out", default="runs/many-ranks", metavar="DIR", help="the run's folder")
    out = parser.parse_args().out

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
    trainer = create_supervised_trainer(model, optimizer, loss, device, out=out)
    evaluator = create_supervised_evaluator(model, {"loss": loss, "accuracy": accuracy}, device)
    keep_best = KeepBest(model, maximize="val/accuracy")
    trainer.extend(
        Evaluate(model, evaluator, val_loader),
        keep_best,
        LogReport(to=[sinks.Table()]),
        ProgressBar(),
        Checkpoint({"model": model, "optimizer": optimizer}),
    )
    trainer.run(train_loader, max_epochs=10)
    if rank == 0:
        print(f"Best validation accuracy: {keep_best.best:.1%}")


if __name__ == "__main__":
    main()
