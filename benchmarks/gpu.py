"""Runs Stoker and plain PyTorch in turn on a GPU, and prints ratios of wall-clock time."""

import argparse
import os
import statistics
import time
from functools import partial

import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torch.nn.utils import rnn as torch_rnn

from benchmarks.measure import race, ratio
from stoker import Engine, create_supervised_trainer, rnn
from stoker.extensions import Checkpoint, FailOnNonFinite, LogReport

BATCH, STEPS = 64, 100


def training_job(device, width, iterations):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(width, width), nn.ReLU(), nn.Linear(width, 10)).to(device)
    x = torch.randn(iterations, BATCH, width, device=device)
    y = torch.randint(10, (iterations, BATCH), device=device)
    return model, torch.optim.SGD(model.parameters(), lr=0.01), list(zip(x, y, strict=True))


def train_with_stoker(device, width, iterations, out):
    model, optimizer, batches = training_job(device, width, iterations)
    trainer = create_supervised_trainer(model, optimizer, cross_entropy, device)
    trainer.extend(LogReport(log_name=None), FailOnNonFinite())
    return lambda: trainer.run(batches).metrics["loss"]


def train_by_hand(device, width, iterations, out):
    """Like Stoker, it keeps the loss on the device until the epoch ends."""
    model, optimizer, batches = training_job(device, width, iterations)

    def run():
        total = torch.zeros((), device=device)
        for x, y in batches:
            optimizer.zero_grad()
            loss = cross_entropy(model(x), y)
            loss.backward()
            optimizer.step()
            total += loss.detach()
        return total.item() / iterations

    return run


def lstm_job(kind, call, device, width, iterations, out):
    torch.manual_seed(0)
    lstm = kind(width // 4, width // 4, device=device)
    x = torch.randn(STEPS, BATCH, lstm.input_size, device=device)
    all_lengths = torch.randint(1, STEPS + 1, (iterations, BATCH))

    def run():
        for lengths in all_lengths:
            call(lstm, x, lengths).mean().backward()
        return lstm.weight_hh_l0.grad

    return run


def with_lengths(lstm, x, lengths):
    return lstm(x, lengths=lengths)[0]


def with_packing(lstm, x, lengths):
    output, _ = lstm(torch_rnn.pack_padded_sequence(x, lengths, enforce_sorted=False))
    return torch_rnn.pad_packed_sequence(output, total_length=STEPS)[0]


def large_model(device, width):
    torch.manual_seed(0)
    return nn.Sequential(*(nn.Linear(width, width, device=device) for _ in range(32)))


def save_with_stoker(device, width, iterations, out):
    engine = Engine(lambda batch: None, out=out)
    engine.extend(Checkpoint({"model": large_model(device, width)}, keep=None))
    return lambda: engine.run([0], max_epochs=iterations)


def save_with_torch(device, width, iterations, out):
    model = large_model(device, width)

    def run():
        for number in range(iterations):
            with open(out / f"{number}.pt", "wb") as file:
                torch.save(model.state_dict(), file)
                file.flush()
                os.fsync(file.fileno())

    return run


COMPARISONS = {
    "A training step": (train_with_stoker, "a hand-written loop", train_by_hand, 200),
    "An LSTM batch": (
        partial(lstm_job, rnn.LSTM, with_lengths),
        "torch's packed LSTM",
        partial(lstm_job, nn.LSTM, with_packing),
        5,
    ),
    "A checkpoint": (save_with_stoker, "torch.save and fsync", save_with_torch, 2),
}
"""Stoker's way, the peer's name and way, and the iterations in a round."""


def main(argv=None):
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("--device", type=torch.device, default="cuda")
    parser.add_argument("--width", type=int, default=1024, help="the size of the models' layers")
    parser.add_argument("--rounds", type=int, default=7)
    arguments = parser.parse_args(argv)
    device = arguments.device
    if device.type == "cuda" and not torch.cuda.is_available():
        parser.error(f"there is no GPU: torch {torch.__version__} finds no CUDA device.")

    torch.set_num_threads(1)

    def clock():
        torch.get_device_module(device).synchronize(device)
        return time.perf_counter()

    name = torch.cuda.get_device_name(device) if device.type == "cuda" else device
    print(f"torch {torch.__version__} on {name}, layers of width {arguments.width}")
    for title, (ours, peer, theirs, iterations) in COMPARISONS.items():
        contenders = {
            who: (partial(way, device, arguments.width), iterations)
            for who, way in (("Stoker", ours), (peer, theirs))
        }
        times = race(contenders, arguments.rounds, clock)
        print(
            f"  {title:16}{statistics.median(times['Stoker']) / 1000:9.3f} ms,"
            f"{ratio(times['Stoker'], times[peer]):6.2f} times the time of {peer}",
            flush=True,
        )


if __name__ == "__main__":
    main()
