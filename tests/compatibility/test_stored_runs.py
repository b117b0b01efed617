"""A run that a released Stoker stored still opens, and goes on. Never rewrite a fixture."""

import collections
import json
import random
import shutil
from contextlib import suppress
from fractions import Fraction

import numpy as np
import torch
from jobs import Killed, kill, seed_all
from parts import ROOT, column, files_in, read_rows, sgd, timeless

from stoker import Engine, Events, load_checkpoint, sinks
from stoker.extensions import (
    Checkpoint,
    EarlyStopping,
    Evaluate,
    KeepBest,
    LogReport,
    ReduceOnPlateau,
)

LOSSES = [4, 4, 2, 2, 3, 3, 3, 3, 3, 3, 3, 3]


def job(out):
    model, optimizer = torch.nn.Linear(1, 1), sgd()

    def step(engine, batch):
        torch.nn.init.constant_(model.bias, engine.state.iteration)
        return LOSSES[engine.state.iteration - 1]

    trainer = Engine(step, out=out)
    parts = {
        "array": LogReport(trigger=(4, "iteration")),
        "lines": LogReport(log_name="log.jsonl"),
        "best": KeepBest(model, minimize="loss"),
        "plateau": ReduceOnPlateau(optimizer, minimize="loss", patience=1, cooldown=5),
        "stopper": EarlyStopping(minimize="loss", patience=3),
    }
    trainer.extend(*parts.values())
    return trainer, optimizer, parts | {"trainer": trainer}


def test_logs_and_saved_state_of_three_epochs_go_on(tmp_path):
    out = shutil.copytree(ROOT / "tests/fixtures/logs-and-state", tmp_path / "run")
    trainer, optimizer, parts = job(out)
    for name, state in torch.load(out / "state.pt", weights_only=True).items():
        parts[name].load_state_dict(state)

    assert trainer.run(range(2), max_epochs=6).epoch == 5
    assert column(read_rows(out / "log"), "loss") == [3, 3, 3]
    assert column(read_rows(out / "log"), "iteration") == [4, 8, 10]
    assert column(read_rows(out / "log.jsonl"), "loss") == [4, 2, 3, 3, 3]
    assert torch.load(out / "best.pt", weights_only=True)["bias"] == 4
    assert optimizer.param_groups[0]["lr"] == 0.1
    assert files_in(out) == ["best.pt", "log", "log.jsonl", "state.pt"]


def checkpointed_job(out, stop=None):
    """Its sums are of whole numbers, so that they are the same on any machine."""
    seed_all(0)
    model = torch.nn.Linear(2, 1, bias=False)
    torch.nn.init.zeros_(model.weight)
    optimizer = torch.optim.SGD(model.parameters(), lr=np.float64(1), momentum=0.5)
    loader = torch.utils.data.DataLoader(torch.arange(20.0).view(10, 2), 2, shuffle=True)

    def step(engine, batch):
        draws = torch.randint(9, ()) + np.random.randint(9) + random.randrange(9)
        model(batch + draws).sum().backward()
        if engine.state.iteration % 2 == 0:
            optimizer.step()
            optimizer.zero_grad()
        engine.state.total += int(draws)
        return draws.float()

    trainer = Engine(step, out=out)
    trainer.state.total = 0
    trainer.extend(
        KeepBest(model, minimize="loss"),
        LogReport(trigger=(3, "iteration"), to=sinks.CSV(keys="loss")),
        Checkpoint({"model": model, "optimizer": optimizer}, trigger=(7, "iteration")),
    )
    trainer.add_event_handler(Events.ITERATION_STARTED(once=stop or 99), kill)
    with suppress(Killed):
        trainer.run(loader, max_epochs=3)
    best = torch.load(out / "best.pt")["weight"].tolist()
    rows = timeless(read_rows(out / "log")), (out / "log.csv").read_text()
    return model.weight.tolist(), best, rows, trainer.state.total


def test_a_checkpoint_of_format_1_goes_on_exactly(tmp_path, capsys):
    """The fixture is `checkpointed_job(out, stop=10)`, inside an epoch, a row and a group."""
    out = shutil.copytree(ROOT / "tests/fixtures/checkpoint-1", tmp_path / "run")
    assert list(load_checkpoint(out)) == ["model", "optimizer"]
    assert checkpointed_job(out) == checkpointed_job(tmp_path / "unbroken")
    assert "000001-iteration-7: epoch 2, iteration 7" in capsys.readouterr().err
    assert not (out / "earlier").exists()


class Tally:
    def __init__(self):
        self.recent, self.best = collections.deque(maxlen=3), None


def job_with_an_inventory(out, stop=None):
    """It has each kind of record, a config, and a best model in its checkpoint."""
    seed_all(0)
    model, totals, samples = torch.nn.Linear(1, 1), {"seen": 0}, list(range(8))
    torch.nn.init.zeros_(model.weight)
    model.rng, model.hidden = random.Random(0), torch.zeros(2)

    def step(engine, batch):
        draw = model.rng.randrange(9) + int(batch.sum())
        torch.nn.init.constant_(model.bias, draw)
        model.hidden += draw
        totals["seen"] += draw
        samples.append(samples.pop(0) + 1)
        tally.recent.append((draw, Fraction(draw, 3)))
        tally.best, engine.state.history = Tally(), [[n + draw] for n in range(70)]
        return float(totals["seen"] % 7)

    trainer = Engine(step, out=out, config={"seed": 0})
    tally = trainer.state.tally = Tally()
    trainer.extend(
        KeepBest(model, minimize="loss"),
        Checkpoint({"model": model, "totals": totals}, trigger=(6, "iteration")),
    )
    trainer.add_event_handler(Events.ITERATION_STARTED(once=stop or 99), kill)
    with suppress(Killed):
        trainer.run(torch.utils.data.DataLoader(samples, 2), max_epochs=2)
    best = torch.load(out / "best.pt")["bias"].item()
    return model.hidden.tolist(), totals, samples, list(tally.recent), best


def test_a_checkpoint_with_an_inventory_goes_on_exactly(tmp_path):
    """The fixture is `job_with_an_inventory(out, stop=8)`, without its `best.pt`."""
    out = shutil.copytree(ROOT / "tests/fixtures/checkpoint-1-inventory", tmp_path / "run")
    assert list(load_checkpoint(out)["totals"]) == ["seen"]
    first_id = json.loads((out / "run.json").read_text())["id"]
    assert job_with_an_inventory(out) == job_with_an_inventory(tmp_path / "unbroken")
    record = json.loads((out / "run.json").read_text())
    assert (record["id"], [start["iteration"] for start in record["starts"]]) == (first_id, [0, 6])


class Jittered(torch.utils.data.Dataset):
    def __init__(self):
        self.transforms, self.shift = [{"rng": random.Random(5)}], 0

    def __len__(self):
        return 8

    def __getitem__(self, index):
        return index + self.shift + self.transforms[0]["rng"].randrange(99)


def job_with_attributes(out, stop=None):
    """It has each value that a checkpoint without an inventory holds outside a `state_dict`."""
    seed_all(0)
    model = torch.nn.Identity()
    loader, held_out, other = (torch.utils.data.DataLoader(Jittered(), 2) for _ in range(3))

    def step(engine, batch):
        state = engine.state
        state.total += int(batch.sum() + next(iter(other))[0]) + model.gain + state.rng.randrange(9)

    trainer = Engine(step, out=out)
    model.gain, trainer.state.total, trainer.state.rng = 0, 0, random.Random(1)

    @trainer.on(Events.EPOCH_STARTED(after=1))
    def shift(engine):
        model.gain = loader.dataset.shift = int(engine.state.metrics["val/loss"])

    trainer.extend(
        Evaluate(None, lambda batch: float(batch.sum()), held_out),
        Checkpoint({"model": model, "other": other}, trigger=(7, "iteration")),
    )
    trainer.add_event_handler(Events.ITERATION_STARTED(once=stop or 99), kill)
    with suppress(Killed):
        trainer.run(loader, max_epochs=3)
    return trainer.state.total


def test_attributes_and_generators_from_before_the_inventory_come_back(tmp_path, capsys):
    """The fixture is `job_with_attributes(out, stop=8)` on da33741."""
    out = shutil.copytree(ROOT / "tests/fixtures/checkpoint-1-attributes", tmp_path / "run")
    job_with_attributes(out, stop=9)  # It saves nothing, so the old one is resumed twice.
    assert job_with_attributes(out) == job_with_attributes(tmp_path / "unbroken")
    assert capsys.readouterr().err.count("000001-iteration-7: epoch 2") == 2
