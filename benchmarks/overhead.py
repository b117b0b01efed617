"""Three jobs with next to no work in the step, each written as a library's users would write it."""

import itertools
import json
import logging
import warnings

import ignite.engine
import ignite.metrics
import lightning
import pytorch_pfn_extras as ppe
import torch
from lightning.pytorch.loggers import CSVLogger

import stoker
from stoker.extensions import LogReport

PERIODS = range(95, 105)
EPOCH = 1000
"""Iterations per epoch, and per row of the log."""
BATCHES = [(torch.zeros(32, 8), torch.zeros(32))] * EPOCH
LOSS, ACCURACY = torch.tensor(0.5), torch.tensor(0.9)

logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
warnings.filterwarnings("ignore", module="lightning")


def nothing(*args):
    pass


def empty_step(engine, batch):
    pass


def two_tensors(engine, batch):
    return {"loss": LOSS, "accuracy": ACCURACY}


def two_reported(engine, batch):
    stoker.report({"loss": LOSS, "accuracy": ACCURACY})


def bare(work):
    def contender(iterations, out):
        def empty():
            for _ in range(iterations // EPOCH):
                for batch in BATCHES:
                    empty_step(None, batch)

        def handlers():
            count = itertools.count(1)
            for _ in range(iterations // EPOCH):
                for batch, iteration in zip(BATCHES, count, strict=False):
                    empty_step(None, batch)
                    for period in PERIODS:
                        if iteration % period == 0:
                            nothing()

        def logged():
            with open(out / "log", "w") as file:
                for _ in range(iterations // EPOCH):
                    sums, samples = {"loss": 0.0, "accuracy": 0.0}, 0
                    for batch in BATCHES:
                        size = batch[0].size(0)
                        samples += size
                        for key, value in two_tensors(None, batch).items():
                            sums[key] += value.item() * size
                    print(json.dumps({key: sums[key] / samples for key in sums}), file=file)

        return {"empty": empty, "handlers": handlers, "logged": logged}[work]

    return contender


def engine_of(library, work):
    engine = library.Engine(empty_step)
    for period in PERIODS if work == "handlers" else ():
        engine.add_event_handler(library.Events.ITERATION_COMPLETED(every=period), nothing)
    return engine


def with_stoker(work, step=two_tensors):
    def contender(iterations, out):
        engine = engine_of(stoker, work)
        if work == "logged":
            engine = stoker.Engine(step, out=out)
            engine.extend(LogReport())
        return lambda: engine.run(BATCHES, max_epochs=iterations // EPOCH)

    return contender


def with_ignite(work):
    def contender(iterations, out):
        engine = engine_of(ignite.engine, work)
        if work == "logged":
            engine = ignite.engine.Engine(two_tensors)
            for key in ("loss", "accuracy"):
                ignite.metrics.Average(lambda output, key=key: output[key]).attach(engine, key)

            @engine.on(ignite.engine.Events.EPOCH_COMPLETED)
            def write_row():
                with open(out / "log", "a") as file:
                    print(json.dumps(engine.state.metrics), file=file)

        return lambda: engine.run(BATCHES, max_epochs=iterations // EPOCH)

    return contender


def with_pfn_extras(work, trigger=(1, "epoch")):
    def contender(iterations, out):
        length = min(iterations, EPOCH)
        manager = ppe.training.ExtensionsManager(
            {}, {}, iterations // length, iters_per_epoch=length, out_dir=str(out)
        )
        for period in PERIODS if work == "handlers" else ():
            manager.extend(lambda manager: None, name=str(period), trigger=(period, "iteration"))
        if work == "logged":
            manager.extend(ppe.training.extensions.LogReport(trigger=trigger))

        def job():
            while not manager.stop_trigger:
                for batch in BATCHES[:length]:
                    with manager.run_iteration():
                        if work == "logged":
                            ppe.reporting.report(two_tensors(None, batch))
                        else:
                            empty_step(None, batch)

        return job

    return contender


class Module(lightning.LightningModule):
    def __init__(self, logs):
        super().__init__()
        self.logs = logs
        self.automatic_optimization = False

    def training_step(self, batch):
        if self.logs:
            self.log_dict(two_tensors(None, batch), on_step=False, on_epoch=True, batch_size=32)

    def configure_optimizers(self):
        return None


class Every(lightning.Callback):
    def __init__(self, period):
        self.period = period

    def on_train_batch_end(self, trainer, module, output, batch, index):
        if (index + 1) % self.period == 0:
            nothing()


def with_lightning(work):
    def contender(iterations, out):
        trainer = lightning.Trainer(
            accelerator="cpu",
            max_epochs=max(iterations // EPOCH, 1),
            callbacks=[Every(period) for period in PERIODS] if work == "handlers" else [],
            logger=CSVLogger(out) if work == "logged" else False,
            enable_checkpointing=False,
            enable_model_summary=False,
            enable_progress_bar=False,
        )
        # Given a list, Lightning would take each batch for a loader of its own.
        loader = type(
            "Batches", (), {"__iter__": lambda _: iter(BATCHES), "__len__": lambda _: EPOCH}
        )
        return lambda: trainer.fit(Module(work == "logged"), loader())

    return contender


def contenders(work):
    """Each with as many iterations as take a time of the same order."""
    by_report = {"by report()": (with_stoker(work, two_reported), 100_000)}
    return {
        "bare loop": (bare(work), 100_000),
        "Stoker": (with_stoker(work), 100_000),
        **(by_report if work == "logged" else {}),
        "Ignite": (with_ignite(work), 10_000),
        "pfn-extras": (with_pfn_extras(work), 10_000),
        "Lightning": (with_lightning(work), 1000),
    }
