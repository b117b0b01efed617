"""A job with every extension, stopped in every handler, against a plain `for` loop."""

import copy
import itertools
from contextlib import suppress

import pytest
import torch
from jobs import Killed, Samples, bits, make_model, noise, seed_all
from parts import files_in, read_rows, timeless
from torch.optim.lr_scheduler import ExponentialLR, LambdaLR, ReduceLROnPlateau
from torch.utils.data import DataLoader

from stoker import Engine, Events, Extension, create_trainer, report
from stoker.extensions import (
    EMA,
    Checkpoint,
    EarlyStopping,
    Evaluate,
    FailOnNonFinite,
    KeepBest,
    LogReport,
    ObserveLR,
    ParameterStatistics,
    Profile,
    ProgressBar,
    ReduceOnPlateau,
    Schedule,
    Timing,
)

EPOCHS, ACCUMULATED = 3, 3  # With four batches, groups and epochs do not line up.
EVENTS = [
    Events.STARTED,
    Events.EPOCH_STARTED,
    Events.GET_BATCH_STARTED,
    Events.DATALOADER_STOP_ITERATION,
    Events.GET_BATCH_COMPLETED,
    Events.ITERATION_STARTED,
    Events.ITERATION_COMPLETED,
    Events.EPOCH_COMPLETED,
    Events.COMPLETED,
]


class Parts:
    def __init__(self):
        seed_all(0)
        self.loader = DataLoader(Samples(11, augment=True), batch_size=3, shuffle=True)
        self.val_loader = DataLoader(Samples(4), batch_size=3)
        self.model = torch.nn.Sequential(torch.nn.BatchNorm1d(3), make_model())
        self.optimizer = torch.optim.Adam(self.model.parameters(), lr=0.3)
        self.scheduler = ExponentialLR(self.optimizer, 0.95)

    def loss(self, batch):
        return (self.model(batch) - 1).square().mean()

    def learn(self, batch, iteration):
        if iteration % ACCUMULATED == 1:
            self.optimizer.zero_grad()
        loss = self.loss(batch + 0.01 * noise())
        loss.backward()
        if iteration % ACCUMULATED == 0:
            self.optimizer.step()
        return loss

    def shrink(self):
        with torch.no_grad():
            self.model[0].bias.mul_(0.9 + 0.01 * noise())


def plain_loop():
    """The final weights and the best ones."""
    parts, iterations, scores = Parts(), itertools.count(1), []
    plateau = ReduceLROnPlateau(parts.optimizer, mode="min", patience=0, threshold=0.9)
    for _ in range(EPOCHS):
        for batch in parts.loader:
            parts.learn(batch, next(iterations))
        parts.model.eval()
        with torch.no_grad():
            score = parts.loss(torch.stack([Samples()[index] for index in range(4)])).item()
        parts.model.train()
        parts.scheduler.step()
        parts.shrink()
        plateau.step(score)
        scores.append((score, bits(copy.deepcopy(parts.model))))
    assert parts.optimizer.param_groups[0]["lr"] < 0.03  # The plateau has had its say.
    return bits(parts.model), min(scores)[1]


class Tally(Extension):
    """Counts the events that must happen once, and resets itself as handlers from Ignite do."""

    trigger = None

    def attach(self, engine):
        engine.add_event_handler(Events.STARTED, self.reset)
        for event in EVENTS[1:]:
            engine.add_event_handler(event, self.count, event.name)

    def reset(self):
        self.counts = {}

    def count(self, name):
        self.counts[name] = self.counts.get(name, 0) + 1

    def state_dict(self):
        return {"counts": self.counts}

    def load_state_dict(self, state):
        self.counts = state["counts"]


def run(out, trigger, fuse=None, **options):
    """Returns what the run ends with. The `fuse`-th call of a handler or a step kills it."""
    parts, calls = Parts(), itertools.count(1)

    def burn():
        if next(calls) == fuse:
            raise Killed

    def step(engine, batch):
        loss = parts.learn(batch, engine.state.iteration)
        burn()
        return {"loss": loss}

    def val_step(batch):
        burn()
        return {"loss": parts.loss(batch)}

    trainer, tally = Engine(step, out=out), Tally()
    trainer.extend(
        Checkpoint(
            {"model": parts.model, "optimizer": parts.optimizer},
            trigger=trigger,
            ignore=["calls"],
            **options,
        ),
        Evaluate(parts.model, val_step, parts.val_loader),
        Schedule(parts.scheduler, (1, "epoch")),
        ReduceOnPlateau(parts.optimizer, minimize="val/loss", patience=0, threshold=0.9),
        EarlyStopping(minimize="val/loss", patience=5),
        KeepBest(parts.model, minimize="val/loss"),
        ObserveLR(parts.optimizer),
        FailOnNonFinite(),
        ParameterStatistics(parts.model[0]),
        LogReport(trigger=(5, "iteration"), to=lambda row: burn()),
        LogReport(log_name="log.jsonl"),
        ProgressBar(),
        tally,
    )
    trainer.add_event_handler(Events.EPOCH_COMPLETED, parts.shrink)
    trainer.add_event_handler(Events.STARTED, report, {"at_start": 1})
    for event in EVENTS:
        trainer.add_event_handler(event, burn)
    for event in (Events.ITERATION_COMPLETED, Events.EPOCH_COMPLETED):
        trainer.add_event_handler(event(priority=0), burn)
    state = trainer.run(parts.loader, max_epochs=EPOCHS)

    best = copy.deepcopy(parts.model)
    best.load_state_dict(torch.load(out / "best.pt"))
    return next(calls), {
        "weights": (bits(parts.model), bits(best)),
        "logs": [timeless(read_rows(out / name)) for name in ("log", "log.jsonl")],
        "events": tally.counts,
        "metrics": state.metrics,
        "next draw": noise(),
    }


@pytest.mark.parametrize(
    ("trigger", "stride", "background"),
    [
        ((1, "iteration"), 1, False),
        (Events.ITERATION_COMPLETED(every=2), 3, True),
        ((1, "epoch"), 5, False),
    ],
    ids=["each iteration", "background", "each epoch"],
)
def test_stopped_anywhere_a_run_ends_with_the_same_bits(tmp_path, trigger, stride, background):
    calls, unbroken = run(tmp_path / "unbroken", trigger, background=background)
    assert unbroken["weights"] == plain_loop()
    assert unbroken["events"]["EPOCH_STARTED"] == unbroken["events"]["EPOCH_COMPLETED"] == EPOCHS

    for fuse in range(1, calls, stride):
        out = tmp_path / str(fuse)
        with pytest.raises(Killed):
            run(out, trigger, fuse, background=background)
        had_checkpoint = (out / "checkpoints").exists()
        assert run(out, trigger, background=background)[1] == unbroken, f"stopped at call {fuse}"
        if had_checkpoint:
            assert not [name for name in files_in(out) if "earlier" in name]


def run_updates(out, trigger, fuse=None, **options):
    """As `run`, with `create_trainer` and the extensions that a fine-tune has."""
    parts, calls = Parts(), itertools.count(1)
    model, optimizer = parts.model, parts.optimizer

    def burn():
        if next(calls) == fuse:
            raise Killed

    def loss_step(batch):
        burn()
        return parts.loss(batch + 0.01 * noise())

    def val_step(batch):
        burn()
        return {"loss": parts.loss(batch)}

    def save(folder):
        torch.save(model.state_dict(), folder / "weights.pt")
        burn()

    warm_up = parts.scheduler = LambdaLR(optimizer, lambda n: min(1, (n + 1) / 3))
    settings = {"accumulate": ACCUMULATED, "scheduler": warm_up, "clip_grad_norm": 1.0, "out": out}
    trainer, ema = create_trainer(model, optimizer, loss_step, **settings), EMA(model, optimizer)
    objects = {"model": model, "optimizer": optimizer}
    trainer.extend(
        Checkpoint(objects, trigger=trigger, ignore=["calls"], **options),
        ema,
        Evaluate(ema, val_step, parts.val_loader, trigger=(2, "iteration"), at_end=True),
        ReduceOnPlateau(optimizer, minimize="val/loss", patience=0, threshold=0.9),
        KeepBest(ema, maximize="val/loss", keep=2, restore=True, save=save, filename="worst"),
        KeepBest(ema, minimize="val/loss", keep=2, after=1, filename="{iteration}.safetensors"),
        timing := Timing(),
        Profile(start=7, iterations=1),
        LogReport(trigger=(3, "iteration"), to=lambda row: burn()),
    )
    for event in (Events.ITERATION_COMPLETED, Events.EPOCH_COMPLETED, Events.COMPLETED):
        trainer.add_event_handler(event(priority=0), burn)
    state = trainer.run(parts.loader, max_iters=7)

    def untimed(row):
        return {key: key in timing.timed_keys or value for key, value in row.items()}

    kept = [name for name in files_in(out) if not name.startswith(("checkpoints", "log", "prof"))]
    return next(calls), {
        "weights": (bits(model), ema.updates, optimizer.param_groups[0]["lr"]),
        "files": {name: (out / name).read_bytes() for name in kept},
        "log": list(map(untimed, timeless(read_rows(out / "log")))),
        "metrics": untimed(state.metrics),
        "next draw": noise(),
    }


@pytest.mark.parametrize(
    ("trigger", "stride", "background"),
    [((1, "iteration"), 1, False), ((3, "iteration"), 4, True)],
    ids=["each iteration", "background"],
)
def test_stopped_anywhere_a_fine_tune_ends_the_same(tmp_path, trigger, stride, background):
    calls, unbroken = run_updates(tmp_path / "unbroken", trigger, background=background)
    assert len([name for name in unbroken["files"] if name != ".lock"]) == 4
    assert unbroken["log"][-1].keys() >= {"val/loss", "time/step"}
    for fuse in range(1, calls, stride):
        out = tmp_path / str(fuse)
        with pytest.raises(Killed):
            run_updates(out, trigger, fuse, background=background)
        had_checkpoint = (out / "checkpoints").exists()
        resumed = run_updates(out, trigger, background=background)[1]
        if not had_checkpoint:
            resumed["files"] = {k: v for k, v in resumed["files"].items() if "earlier" not in k}
        assert resumed == unbroken, f"stopped at call {fuse}"


def test_a_run_that_is_stopped_again_and_again_ends_the_same(tmp_path):
    calls, unbroken = run(tmp_path / "unbroken", (1, "iteration"))
    results = []
    while not results:
        with suppress(Killed):
            results.append(run(tmp_path / "broken", (1, "iteration"), fuse=17))
    assert results[0][0] < 17 < calls / 5
    assert results[0][1] == unbroken
