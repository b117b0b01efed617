"""Schedule, ObserveLR, FailOnNonFinite and ParameterStatistics."""

import math

import numpy as np
import pytest
import torch
from parts import column, echo, idle, sgd
from torch import nn
from torch.optim import lr_scheduler

from stoker import Engine, Events
from stoker.extensions import (
    Evaluate,
    FailOnNonFinite,
    LogReport,
    ObserveLR,
    ParameterStatistics,
    Schedule,
)


@pytest.mark.parametrize(
    ("make", "unit"),
    [
        (lambda optimizer: lr_scheduler.StepLR(optimizer, 1, 0.5), "epoch"),
        (lambda optimizer: lr_scheduler.OneCycleLR(optimizer, 1.0, total_steps=12), "iteration"),
    ],
)
def test_the_rates_that_are_used_and_logged_are_those_of_a_plain_loop(make, unit):
    optimizer, expected = sgd(), []
    scheduler = make(optimizer)
    for _ in range(3):
        for index in range(4):
            expected.append(optimizer.param_groups[0]["lr"])
            optimizer.step()
            if unit == "iteration" or index == 3:
                scheduler.step()

    optimizer, used = sgd(), []

    def step(batch):
        used.append(optimizer.param_groups[0]["lr"])
        optimizer.step()

    trainer, log = Engine(step), LogReport(trigger=(1, "iteration"), log_name=None)
    trainer.extend(Schedule(make(optimizer), (1, unit)), ObserveLR(optimizer), log)
    trainer.run(range(4), max_epochs=3)
    assert used == column(log.log, "lr") == expected


@pytest.mark.parametrize("rate", [1.0, torch.tensor(1.0)], ids=["float", "tensor"])
def test_a_step_that_steps_its_scheduler_logs_the_rate_that_it_used(rate):
    optimizer = sgd(rate)
    scheduler = lr_scheduler.ExponentialLR(optimizer, 0.5)
    trainer = Engine(lambda batch: optimizer.step() or scheduler.step())
    log = LogReport(trigger=(1, "iteration"), log_name=None)
    trainer.extend(ObserveLR(optimizer), log)
    trainer.run(range(3))
    assert column(log.log, "lr") == [1, 0.5, 0.25]
    assert not optimizer._optimizer_step_pre_hooks


def test_each_group_has_its_own_key():
    optimizer, trainer = sgd(0.1, groups=2), idle()
    optimizer.param_groups[1]["lr"] = torch.tensor(0.5)
    trainer.extend(ObserveLR(optimizer))
    assert trainer.run([0]).metrics == {"lr/0": 0.1, "lr/1": 0.5}


@pytest.mark.parametrize(
    ("make", "fix"),
    [
        (lambda: Schedule(lr_scheduler.StepLR(sgd(), 1), None), "OneCycleLR"),
        (lambda: Schedule(sgd(), (1, "epoch")), "StepLR"),
        (lambda: Schedule(lr_scheduler.ReduceLROnPlateau(sgd()), (1, "epoch")), "ReduceOnPlateau"),
        (lambda: ObserveLR(torch.optim.SGD), "optimizer"),
        (lambda: ParameterStatistics(nn.Linear(1, 1).parameters()), "Module"),
        (lambda: FailOnNonFinite(keys=3), "names or patterns"),
    ],
)
def test_bad_arguments_fail_on_attaching(make, fix):
    with pytest.raises((TypeError, ValueError), match=fix):
        idle().extend(make())


@pytest.mark.parametrize("bad", [math.nan, -math.inf, torch.tensor(math.inf)])
def test_a_non_finite_value_raises_before_any_handler_can_save_it(bad):
    trainer, saved = echo(), []
    first = Events.ITERATION_COMPLETED(priority=math.inf)
    trainer.add_event_handler(first, saved.append, trainer.live.iteration)
    trainer.extend(FailOnNonFinite())
    with pytest.raises(RuntimeError, match="'loss' is .* at iteration 3"):
        trainer.run([1, 1, bad, 1])
    assert saved == [1, 2]
    assert trainer.run([1]).iteration == 1


def test_a_swallowed_failure_still_keeps_state_from_being_saved():
    trainer, guard = echo(), FailOnNonFinite()
    trainer.extend(guard)
    trainer.add_event_handler(Events.EXCEPTION_RAISED, lambda error: None)
    assert trainer.run([math.nan], max_epochs=5).epoch == 1
    with pytest.raises(RuntimeError, match="iteration 1"):
        guard.state_dict()


def test_only_the_named_keys_must_be_finite():
    trainer = Engine(lambda batch: {"norm": math.inf})
    trainer.extend(FailOnNonFinite(keys="val/*"), Evaluate(None, echo(), [math.nan]))
    with pytest.raises(RuntimeError, match="'val/loss' is nan at iteration 2"):
        trainer.run([0, 0])


def test_statistics_match_numpy():
    model = nn.ModuleDict(
        {"big": nn.Linear(400, 400).half(), "table": nn.Embedding(5, 2, sparse=True)}
    )
    nn.init.uniform_(model.big.weight, 200, 400)  # Its norm is beyond float16.
    model.big.bias.requires_grad_(False)

    def step(batch):
        (model.big.weight.float().sum() + model.table(torch.tensor([1, 1])).sum()).backward()

    trainer, sent = Engine(step), []
    trainer.extend(ParameterStatistics(model), LogReport(log_name=None, to=sent.append))
    trainer.run([0])

    row, weight = sent[0], model.big.weight.detach().numpy().astype(np.float64)
    assert row["params/big.weight/norm"] == pytest.approx(np.linalg.norm(weight), rel=1e-4)
    assert row["params/big.weight/min"] == weight.min()
    assert row["params/big.weight/max"] == weight.max()
    assert row["params/big.weight/grad_norm"] == 400
    assert row["params/table.weight/grad_max"] == 2
    assert "params/big.bias/grad_norm" not in row
    sample = row["params/big.weight/histogram"].value
    assert 30_000 < len(sample) <= 65_536
    assert sample.mean().item() == pytest.approx(300, abs=2)


def test_gradients_that_were_cleared_are_explained_once():
    trainer = idle()
    trainer.extend(ParameterStatistics(nn.Linear(1, 1)))
    with pytest.warns(UserWarning, match="zero_grad") as caught:
        trainer.run([0], max_epochs=2)
    assert len(caught) == 1
