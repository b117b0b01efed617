"""Monitors beside schedulers and late triggers, and handlers that read an evaluation too early."""

import gc

import pytest
import torch
from jobs import Killed, kill
from parts import column, echo, idle, sgd
from torch.optim import lr_scheduler

from stoker import Engine, Events, live, report
from stoker.extensions import (
    Checkpoint,
    EarlyStopping,
    Evaluate,
    KeepBest,
    LogReport,
    ObserveLR,
    ReduceOnPlateau,
    Schedule,
)

VALUES = [0.1, 0.2, 0.3, 5, 4, 3, 2, 2.5, 2.6, 2.7, 2.8, 2.9]


@pytest.mark.parametrize("key", ["loss", "val/loss"])
@pytest.mark.parametrize("late", [{"trigger": Events.EPOCH_COMPLETED(after=3)}, {"after": 3}])
def test_a_monitor_that_starts_late_has_not_seen_the_earlier_epochs(tmp_path, key, late):
    def step(batch):
        return {"loss": VALUES[trainer.state.epoch - 1]}

    trainer, optimizer = Engine(step, out=tmp_path), sgd()
    stopper = EarlyStopping(minimize=key, patience=3, **late)
    best = KeepBest(torch.nn.ReLU(), minimize=key, filename="{epoch}.pt", **late)
    plateau = ReduceOnPlateau(optimizer, minimize=key, patience=1, factor=0.5, **late)
    trainer.extend(Evaluate(None, step, [0]), stopper, best, plateau)
    assert trainer.run([0, 1], max_epochs=12).epoch == 10
    assert stopper.best == best.best == plateau.best == 2
    assert best.paths == [tmp_path / "7.pt"] and optimizer.param_groups[0]["lr"] == 0.5


def test_after_is_checked_and_warns_if_it_outlasts_the_run():
    with pytest.raises(ValueError, match="after= is -1"):
        EarlyStopping(minimize="loss", patience=1, after=-1)
    (trainer := echo()).extend(EarlyStopping(minimize="loss", patience=1, after=5))
    with pytest.warns(UserWarning, match="after=5 ignored all 2 checks"):
        trainer.run([1.0], max_epochs=2)


SCHEDULERS = {
    "warm-up": lambda it: lr_scheduler.LambdaLR(it, lambda n: min(1, (n + 1) / 5)),
    "exponential": lambda it: lr_scheduler.ExponentialLR(it, 0.9),
    "cosine": lambda it: lr_scheduler.CosineAnnealingLR(it, 20),
    "restarts": lambda it: lr_scheduler.CosineAnnealingWarmRestarts(it, 5),
    "one cycle": lambda it: lr_scheduler.OneCycleLR(it, 1.0, total_steps=20),
    "cyclic": lambda it: lr_scheduler.CyclicLR(it, 0.1, 1.0, 3),
    "sequence": lambda it: lr_scheduler.SequentialLR(
        it, [lr_scheduler.LinearLR(it, total_iters=6), lr_scheduler.StepLR(it, 2, 0.9)], [6]
    ),
}


@pytest.mark.parametrize("by_hand", [False, True])
@pytest.mark.parametrize("kind", SCHEDULERS)
def test_reductions_last_beside_a_scheduler_and_through_a_resume(tmp_path, kind, by_hand):
    def script(stop=99):
        optimizer = sgd()
        scheduler = SCHEDULERS[kind](optimizer)

        def step(batch):
            optimizer.step()
            return (by_hand and scheduler.step()) or 1.0

        trainer = Engine(step, out=tmp_path)
        weight = optimizer.param_groups[0]["params"][0]
        named = {"weight": weight, "optimizer": optimizer, "scheduler": scheduler}
        trainer.extend(
            ReduceOnPlateau(optimizer, minimize="loss", patience=0, factor=0.5),
            ObserveLR(optimizer),
            log := LogReport(trigger=(1, "iteration")),
            Checkpoint(named, allow_changes=True),
            *[] if by_hand else [Schedule(scheduler, (1, "iteration"))],
        )
        trainer.add_event_handler(Events.ITERATION_STARTED(once=stop), kill)
        trainer.run(range(2), max_epochs=5)
        return column(log.log, "lr")

    optimizer, expected = sgd(), []
    scheduler = SCHEDULERS[kind](optimizer)
    for iteration in range(10):
        expected.append(optimizer.param_groups[0]["lr"] * 0.5 ** max(0, iteration // 2 - 1))
        optimizer.step()
        scheduler.step()
    with pytest.raises(Killed):
        script(stop=7)
    assert script() == pytest.approx(expected, rel=1e-12)


def test_after_gc_freeze_a_reduction_lasts_or_is_warned_about():
    optimizer = sgd()
    warm_up = lr_scheduler.LambdaLR(optimizer, lambda n: 1.0)
    scheduler = lr_scheduler.SequentialLR(optimizer, [warm_up], [])
    trainer = Engine(lambda batch: optimizer.step() or 1.0)
    trainer.extend(
        Schedule(scheduler, (1, "iteration")),
        ReduceOnPlateau(optimizer, minimize="loss", patience=0, factor=0.5),
    )
    gc.freeze()  # As scripts do before they fork their workers.
    trainer.run(range(2), max_epochs=3)
    assert optimizer.param_groups[0]["lr"] == 0.25

    by_hand = ReduceOnPlateau(optimizer, minimize="loss", patience=0)
    by_hand.step(1.0)
    with pytest.warns(UserWarning, match=r"after gc.freeze\(\).*Schedule\(scheduler"):
        by_hand.step(1.0)


def test_the_habits_of_other_libraries_get_an_error_that_shows_minimize():
    optimizer, theirs = sgd(), lr_scheduler.ReduceLROnPlateau(sgd())
    ours = ReduceOnPlateau(optimizer, minimize="loss")
    (trainer := idle()).add_event_handler(Events.EPOCH_COMPLETED, ours.step)
    for slip in (
        lambda: ReduceOnPlateau(optimizer, "min"),
        lambda: ReduceOnPlateau(optimizer, mode="min", minimize="loss"),
        lambda: EarlyStopping(monitor="val_loss", patience=3),
        lambda: EarlyStopping("val/loss", 3),
        lambda: KeepBest(torch.nn.ReLU(), "val/loss"),
        lambda: idle().add_event_handler(Events.EPOCH_COMPLETED, theirs.step),
        lambda: trainer.run([0]),
    ):
        with pytest.raises(TypeError, match="minimize="):
            slip()
    trainer = idle()
    trainer.add_event_handler(Events.EPOCH_COMPLETED, theirs.step, metrics=live(lambda: 2.0))
    trainer.run([0])
    assert theirs.best == 2


def evaluated(handler, trigger, *arguments):
    trainer = idle()
    evaluate = Evaluate(
        None, lambda _: {"at": trainer.state.iteration}, [0], trigger=(2, "iteration")
    )
    trainer.extend(evaluate)
    trainer.add_event_handler(trigger, handler, *(each(trainer, evaluate) for each in arguments))
    return trainer.run(range(4), max_epochs=2)


@pytest.mark.parametrize(
    "read",
    [
        lambda trainer, _: live(lambda: trainer.state.metrics["val/at"]),
        lambda trainer, _: live(lambda: trainer.state.metrics.get("val/at")),
        lambda _, evaluate: live(lambda: evaluate.evaluator.state.metrics["at"]),
    ],
)
def test_reading_an_evaluation_that_waits_for_the_epochs_end_is_warned_about_once(read):
    seen = []
    with pytest.warns(UserWarning, match=r'before iteration 4.* \(2, "iteration"\)') as caught:
        evaluated(seen.append, Events.ITERATION_COMPLETED(every=2), read)
    assert seen == [2, 2, 6, 6] and len(caught) == 1
    seen.clear()
    evaluated(seen.append, (2, "iteration"), read)
    assert seen == [2, 4, 6, 8]


def test_a_handler_that_reads_other_metrics_is_not_warned_about_and_keeps_its_writes():
    def count(engine):
        engine.state.metrics["calls"] = engine.state.metrics.get("calls", 0) + 1

    metrics = evaluated(count, Events.ITERATION_COMPLETED(every=2)).metrics
    assert type(metrics) is dict and metrics["calls"] == 4


@pytest.mark.parametrize("kind", [tuple, list])
def test_a_step_that_returns_a_tuple_is_warned_about_unless_something_reports_it(kind):
    def run(step, handler=None):
        (trainer := Engine(step)).extend(LogReport(log_name=None), Evaluate(None, float, [1]))
        if handler:
            trainer.add_event_handler(Events.ITERATION_COMPLETED, handler)
        return trainer.run([1.0], max_epochs=2).metrics

    with pytest.warns(UserWarning, match=f'returns a {kind.__name__}.* {{"loss": loss}}') as caught:
        run(lambda x: kind([x, x]))
    assert len(caught) == 1
    assert run(lambda x: report({"loss": x}) or kind([x, x]))["loss"] == 1
    assert run(lambda x: kind([x, x]), lambda it: report({"loss": it.state.output[0]}))["loss"] == 1


def test_a_run_that_is_stopped_before_a_key_could_come_only_warns():
    trainer = echo()
    trainer.extend(EarlyStopping(minimize="score", patience=1))
    trainer.add_event_handler(Events.ITERATION_COMPLETED, trainer.terminate)
    with pytest.warns(UserWarning, match="did nothing: 'score' has not been reported") as caught:
        trainer.run([1.0] * 3)
    assert caught[0].filename == __file__
