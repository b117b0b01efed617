"""Small jobs to stop and resume, and the datasets that make that hard."""

import io
import random
import weakref
from contextlib import suppress
from functools import partial

import numpy as np
import torch
from torch import nn
from torch.utils.data import Dataset, IterableDataset

from stoker import Engine, Events
from stoker.extensions import Checkpoint


class Killed(BaseException):
    """Ends a run on the spot, as a kill would. Real kills are in test_resume_signals.py."""


def kill():
    raise Killed


def seed_all(seed):
    torch.manual_seed(seed)
    np.random.seed(seed)
    random.seed(seed)


def noise():
    """One draw from each global stream."""
    return torch.randn(()).item() + np.random.normal() + random.gauss(0, 1)


def sample(index, jitter=0.0):
    return torch.tensor([index / 7 - 1, (index * index) % 5 / 3, 1.0]) + jitter


class Samples(Dataset):
    """Notes what it loads, in this process."""

    def __init__(self, size=10, augment=False):
        self.size, self.augment, self.loaded = size, augment, []

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        self.loaded.append(index)
        return sample(index, 0.1 * noise() if self.augment else 0.0)


class Stream(IterableDataset):
    """Has no length, and shards itself over workers."""

    def __init__(self, size=10, augment=False):
        self.samples = Samples(size, augment)

    def __iter__(self):
        worker = torch.utils.data.get_worker_info()
        start, step = (0, 1) if worker is None else (worker.id, worker.num_workers)
        for index in range(start, len(self.samples), step):
            yield self.samples[index]


def make_model():
    return nn.Sequential(nn.Linear(3, 4), nn.Dropout(0.5), nn.Linear(4, 1))


def bits(module):
    return {name: value.cpu().numpy().tobytes() for name, value in module.state_dict().items()}


class Job:
    """A script: it seeds itself, builds a model with dropout, and trains it on `make_data()`."""

    def __init__(self, make_data, out=None, trigger=(1, "iteration"), seed=0, **options):
        seed_all(seed)
        self.data = make_data()
        self.model = make_model()
        self.optimizer = torch.optim.Adam(self.model.parameters(), lr=0.05)
        # No cycle: the collector would take five seconds to end each persistent worker.
        self.trainer = Engine(partial(Job.step, weakref.proxy(self)), out=out)
        self._tally = io.StringIO()  # A counter would be state that a resume loses.
        if out is not None:
            objects = {"model": self.model, "optimizer": self.optimizer}
            self.checkpoint = Checkpoint(objects, trigger=trigger, **options)
            self.trainer.extend(self.checkpoint)

    @property
    def steps(self):
        return self._tally.tell()

    def step(self, batch):
        self._tally.write("|")
        self.optimizer.zero_grad()
        loss = (self.model(batch) - 1).square().mean()
        loss.backward()
        self.optimizer.step()
        return {"loss": loss}

    def run(self, **limits):
        self.trainer.run(self.data, **limits)
        return bits(self.model)

    def run_until(self, iteration, **limits):
        """Killed in the next iteration, so that all that is due before it has been saved."""
        self.trainer.add_event_handler(Events.ITERATION_STARTED(once=iteration + 1), kill)
        with suppress(Killed):
            self.run(**limits)
        assert self.trainer.state.iteration == iteration + 1

    def plain_loop(self, max_epochs):
        for _ in range(max_epochs):
            for batch in self.data:
                self.step(batch)
        return bits(self.model)


def checkpoints_in(out):
    return sorted(path.name for path in (out / "checkpoints").iterdir())


def contents_of(folder):
    return {
        path: path.read_bytes()
        for path in folder.rglob("*")
        if path.is_file() and path.name != "run.json"
    }
