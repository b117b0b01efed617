"""ReduceOnPlateau, EarlyStopping and KeepBest."""

import copy
import itertools
import math
import warnings
import weakref

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from parts import Remote, column, echo, files_in, idle, sgd
from torch import nn
from torch.optim.lr_scheduler import ReduceLROnPlateau

from stoker import Engine, Events, report
from stoker.extensions import (
    EarlyStopping,
    Evaluate,
    KeepBest,
    LogReport,
    ObserveLR,
    ReduceOnPlateau,
)


def rates(optimizer):
    return [float(group["lr"]) for group in optimizer.param_groups]


def scripted(values, **kwargs):
    """An evaluation whose losses are these values, one after another."""
    remaining = iter(values)
    return Evaluate(None, lambda batch: next(remaining), [0], **kwargs)


def numbered_model(out):
    """A trainer whose model's bias is the number of its iteration."""
    model = nn.Linear(1, 1)

    def step(engine, batch):
        nn.init.constant_(model.bias, engine.state.iteration)
        return batch

    return model, Engine(step, out=out)


def best_iteration(path):
    return torch.load(path, weights_only=True)["bias"].item()


@pytest.mark.filterwarnings("ignore:.*is NaN")
@settings(max_examples=300)
@given(
    values=st.lists(
        st.sampled_from([0, 0.9, 0.9999, 1, 1.0001, 1.1, math.inf, math.nan]) | st.floats(0, 2),
        min_size=5,
        max_size=40,
    ),
    mode=st.sampled_from(["min", "max"]),
    options=st.fixed_dictionaries(
        {},
        optional={
            "factor": st.sampled_from([0.1, 0.5, 0.9]),
            "threshold": st.sampled_from([0, 1e-4, 0.1]),
            "threshold_mode": st.sampled_from(["rel", "abs"]),
            "cooldown": st.integers(0, 3),
            "min_lr": st.sampled_from([0, 0.05, [0.3, 0.001]]),
            "eps": st.sampled_from([1e-8, 0.04]),
        },
    ),
    patience=st.integers(0, 3),
    way=st.sampled_from(["by hand", "step", "evaluation"]),
)
def test_the_rates_are_those_of_torchs_scheduler(values, mode, options, patience, way):
    theirs, ours, expected, seen = sgd(groups=2), sgd(groups=2), [], []
    if options.get("threshold_mode") == "abs":
        values = [value - 1 for value in values]
    reference = ReduceLROnPlateau(theirs, mode, patience=patience, **options)
    for value in values:
        reference.step(value)
        expected.append(rates(theirs))

    key = {f"{mode}imize": "val/loss" if way == "evaluation" else "loss"}
    plateau = ReduceOnPlateau(ours, patience=patience, **key, **options)
    if way == "by hand":
        for value in values:
            plateau.step(value)
            seen.append(rates(ours))
    else:
        trainer = echo()
        trainer.extend(plateau, scripted(values))
        trainer.add_event_handler(
            Events.EPOCH_COMPLETED(priority=0), lambda: seen.append(rates(ours))
        )
        trainer.run(values, epoch_length=1, max_epochs=len(values))
    assert seen == expected


@pytest.mark.parametrize("shape", [(), (1,)])
@pytest.mark.parametrize("convert", [lambda x: x, lambda x: x.as_subclass(Remote)])
def test_a_sum_of_losses_with_a_graph_works_and_is_not_kept(shape, convert):
    optimizer, weight = sgd(), torch.ones(shape, requires_grad=True)
    plateau = ReduceOnPlateau(optimizer, minimize="loss", patience=0)
    for _ in range(2):
        total = convert(sum(weight * 0.5 for _ in range(40)))
        plateau.step(total)
    alive = weakref.ref(total)
    del total
    assert alive() is None
    assert (type(plateau.best), plateau.best, rates(optimizer)) == (float, 20, [0.1])


def test_step_takes_a_numpy_scalar_and_gives_the_shape_of_several():
    plateau = ReduceOnPlateau(sgd(), minimize="loss")
    plateau.step(np.float32(0.5))
    with pytest.raises(ValueError, match=r"shape \(2, 3\).*\.mean\(\)"):
        plateau.step(torch.ones(2, 3))
    assert (type(plateau.best), plateau.best) == (float, 0.5)


@pytest.mark.parametrize("direction", ["minimize", "maximize"])
def test_a_negative_constant_is_a_plateau(direction):
    optimizer, seen = sgd(), []
    plateau = ReduceOnPlateau(optimizer, **{direction: "x"}, patience=2)
    for _ in range(4):
        plateau.step(-1.0)
        seen += rates(optimizer)
    assert seen == [1, 1, 1, 0.1]


def test_rates_that_are_tensors_change_in_place_and_once():
    rate = torch.tensor(1.0)
    optimizer = sgd(rate, groups=2)
    plateau = ReduceOnPlateau(optimizer, minimize="x", patience=0, factor=0.5)
    plateau.step(1)
    plateau.step(1)
    assert rate.item() == 0.5
    assert all(group["lr"] is rate for group in optimizer.param_groups)


@pytest.mark.parametrize(
    ("min_lr", "expected", "warned"), [(0.3, [0.3] * 3, 0), ([0.5, 0.2], [0.5, 0.2, 0.2], 1)]
)
def test_min_lr_holds_for_a_group_that_is_added_later(min_lr, expected, warned):
    optimizer = sgd(groups=2)
    plateau = ReduceOnPlateau(optimizer, minimize="x", patience=0, min_lr=min_lr)
    optimizer.add_param_group({"params": [torch.zeros(1, requires_grad=True)]})
    with warnings.catch_warnings(record=True, action="always") as caught:
        for _ in range(3):
            plateau.step(1)
    assert (rates(optimizer), len(caught)) == (expected, warned)


@pytest.mark.parametrize(
    ("values", "arguments", "epochs"),
    [
        ([3, 2, 2, 2, 0], {"minimize": "val/loss", "patience": 2}, 4),
        ([3, 4, 2, 4, 1], {"minimize": "val/loss", "patience": 2}, 5),
        ([1, 2, 2, 9, 9], {"maximize": "val/loss", "patience": 1}, 3),
        ([3, 2.75, 2.5, 0, 0], {"minimize": "val/loss", "patience": 2, "min_delta": 0.5}, 3),
        ([3, 2.75, 2.25, 2, 0], {"minimize": "val/loss", "patience": 2, "min_delta": 0.5}, 5),
    ],
)
def test_early_stopping_ends_on_the_patience_th_bad_look(values, arguments, epochs):
    trainer, log = idle(), LogReport(log_name=None)
    trainer.extend(EarlyStopping(**arguments), scripted(values), log)
    assert trainer.run([0], max_epochs=5).epoch == epochs
    assert column(log.log, "val/loss") == values[:epochs]


@pytest.mark.parametrize(
    ("trigger", "stops_at"),
    [((2, "epoch"), 64), ((2, "iteration"), 8), (Events.EPOCH_STARTED, 24)],
)
def test_patience_counts_validations(trigger, stops_at):
    trainer = idle()
    trainer.extend(
        EarlyStopping(minimize="val/loss", patience=3), scripted([1] * 4, trigger=trigger)
    )
    assert trainer.run(range(8), max_epochs=20).iteration == stops_at


@pytest.mark.parametrize("key", ["val/loss", "score"])
def test_a_handler_may_validate_on_some_epochs_with_an_if(key):
    trainer = echo()
    trainer.extend(EarlyStopping(minimize=key, patience=2))

    @trainer.on(Events.EPOCH_COMPLETED)
    def validate():
        if trainer.state.epoch % 2 == 0:
            report({key: 1})

    assert trainer.run([1], max_epochs=20).epoch == 6


def test_a_key_of_the_step_is_looked_at_once_per_epoch_as_a_mean():
    trainer, stopper = echo(), EarlyStopping(minimize="loss", patience=2)
    trainer.extend(stopper)
    assert trainer.run([1, 5, 6], max_epochs=9).iteration == 9
    assert stopper.best == 4


@pytest.mark.parametrize("attach", ["keyword", "add_event_handler"])
def test_a_trigger_looks_at_the_mean_since_the_last_look(attach):
    trainer = idle()
    trainer.extend(scripted([5, 1, 2, 2, 0, 6, 0, 0], trigger=(1, "iteration")))
    stopper = EarlyStopping(
        minimize="val/loss", patience=1, trigger=(2, "iteration") if attach == "keyword" else None
    )
    trainer.extend(stopper) if attach == "keyword" else trainer.add_event_handler(
        (2, "iteration"), stopper
    )
    assert (trainer.run(range(8)).iteration, stopper.best) == (6, 2)


def test_a_trigger_counts_no_value_twice():
    trainer = idle()
    trainer.extend(
        scripted([1] * 9, trigger=(3, "epoch")),
        EarlyStopping(minimize="val/loss", patience=2, trigger=(1, "epoch")),
    )
    assert trainer.run([0], max_epochs=20).epoch == 9


def test_nan_is_never_the_best_and_is_warned_about(tmp_path):
    model, trainer = numbered_model(tmp_path)
    keeper = KeepBest(model, minimize="val/loss")
    trainer.extend(scripted([math.nan, 2.0, 1.0, math.nan]), keeper)
    with pytest.warns(UserWarning, match="'val/loss' is NaN at iteration 1"):
        trainer.run([0], max_epochs=4)
    assert (keeper.best, best_iteration(tmp_path / "best.pt")) == (1.0, 3)


@pytest.mark.parametrize(
    ("trigger", "iteration"),
    [
        ((1, "epoch"), 6),
        ((2, "iteration"), 4),
        (Events.EPOCH_STARTED, 3),
        (Events.ITERATION_STARTED(every=2), 3),
        (Events.STARTED | Events.COMPLETED, 9),
    ],
)
def test_the_weights_that_are_kept_are_those_that_were_evaluated(trigger, iteration, tmp_path):
    model, trainer = numbered_model(tmp_path)
    trainer.extend(KeepBest(model, maximize="val/loss"), scripted([1, 5, 2, 3], trigger=trigger))
    trainer.run(range(3), max_epochs=3)
    assert best_iteration(tmp_path / "best.pt") == iteration


def test_weights_that_are_swapped_in_for_the_evaluation_are_the_ones_kept(tmp_path):
    model, trainer = numbered_model(tmp_path)
    trainer.extend(KeepBest(model, minimize="val/loss"), scripted([1]))
    for priority, bias in ((400, 77), (50, 0)):
        trainer.add_event_handler(
            Events.EPOCH_COMPLETED(priority=priority),
            lambda b: nn.init.constant_(model.bias, b),
            bias,
        )
    trainer.run([0])
    assert best_iteration(tmp_path / "best.pt") == 77


def test_the_best_file_loads_into_the_bare_model(tmp_path):
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.module = nn.Linear(2, 2)  # A name that wrappers use too.
            self.norm = nn.BatchNorm1d(2)

    bare, fresh = Net(), Net()
    inner = copy.deepcopy(bare)
    inner.norm = torch.compile(inner.norm)
    trainer = echo(out=tmp_path)
    wrapped = torch.compile(nn.DataParallel(inner))
    trainer.extend(KeepBest(wrapped, minimize="loss", filename="models/{best}.pt"))
    trainer.run([1])

    saved = torch.load(tmp_path / "models/{best}.pt", weights_only=True)
    fresh.load_state_dict(saved)
    assert torch.equal(fresh.module.weight, bare.module.weight.cpu())
    assert saved._metadata == bare.state_dict()._metadata


def test_a_failed_save_leaves_the_best_file_whole(tmp_path):
    model, trainer = numbered_model(tmp_path)
    trainer.extend(KeepBest(model, minimize="val/loss"), scripted([2, 1]))

    @trainer.on(Events.EPOCH_STARTED(once=2))
    def spoil():
        model.register_state_dict_post_hook(lambda m, state, *_: state.update(bad=lambda: 0))

    with pytest.raises(Exception, match="lambda"):
        trainer.run([0], max_epochs=2)
    assert files_in(tmp_path) == ["best.pt"]
    assert best_iteration(tmp_path / "best.pt") == 1


def test_a_fresh_run_forgets_the_best_and_an_extended_one_does_not(tmp_path):
    model, trainer = numbered_model(tmp_path)
    keeper = KeepBest(model, minimize="loss")
    trainer.extend(keeper, LogReport())
    trainer.run([1])
    trainer.run([2], max_epochs=2)
    assert (keeper.best, files_in(tmp_path)) == (1, ["best.pt", "log"])
    trainer.run([3, 3, 3])
    assert (keeper.best, best_iteration(tmp_path / "best.pt")) == (3, 3)
    assert best_iteration(tmp_path / "earlier/1/best.pt") == 1
    assert (tmp_path / "earlier/1/log").exists()


def test_the_order_of_extensions_does_not_matter():
    results = set()
    for order in itertools.permutations(range(5)):
        optimizer, log, trainer = sgd(), LogReport(log_name=None), idle()
        parts = [
            scripted([2, 1, 1, 1, 1, 1]),
            ReduceOnPlateau(optimizer, minimize="val/loss", patience=0, factor=0.5),
            EarlyStopping(minimize="val/loss", patience=3),
            ObserveLR(optimizer),
            log,
        ]
        trainer.extend(*[parts[index] for index in order])
        trainer.run([0], max_epochs=6)
        results.add(tuple(column(log.log, "lr")))
    assert results == {(1, 1, 1, 0.5, 0.25)}


def error_at(trainer, key, match, **limits):
    trainer.extend(EarlyStopping(minimize=key, patience=99))
    with pytest.raises(ValueError, match=f"EarlyStopping: '{key}'.*{match}"):
        trainer.run([1, 1, 1, 1], **(limits or {"max_epochs": 6}))
    return trainer.state.iteration


@pytest.mark.parametrize("key", ["los", "accuracy", "val/loss"])
def test_without_handlers_a_missing_key_fails_after_the_first_epoch(key):
    trainer = echo()
    trainer.extend(LogReport(log_name=None), ObserveLR(sgd()))
    assert error_at(trainer, key, r"\['loss', 'lr'\]") == 4


@pytest.mark.parametrize(
    ("key", "trigger", "iteration"),
    [
        ("val/acc", (1, "epoch"), 4),
        ("val/acc", (3, "epoch"), 12),
        ("val/acc", (2, "iteration"), 2),
        ("val_loss", (2, "epoch"), 8),
        ("validation/loss", (1, "epoch"), 4),
    ],
)
def test_a_slip_in_an_evaluations_key_fails_at_the_first_evaluation(key, trigger, iteration):
    trainer = echo()
    trainer.extend(Evaluate(None, echo(), [1], trigger=trigger))
    trainer.add_event_handler(Events.ITERATION_COMPLETED, lambda: None)
    assert error_at(trainer, key, "'val/loss'") == iteration


def test_a_key_that_a_handler_might_yet_report_warns_early_and_fails_at_the_end():
    trainer, log = echo(), LogReport(log_name=None)
    trainer.extend(log)
    trainer.add_event_handler(Events.EPOCH_COMPLETED, lambda: None)
    with pytest.warns(UserWarning, match="so far 'score'") as caught:
        assert error_at(trainer, "score", "'loss'") == 24
    assert (len(caught), len(log.log)) == (1, 6)


def test_a_missing_key_fails_at_the_end_of_a_run_without_whole_epochs():
    assert error_at(echo(), "los", "Did you mean 'loss'", max_iters=3) == 3


@pytest.mark.parametrize("key", ["loss", "val/loss"])
def test_a_run_too_short_for_a_look_warns(key):
    trainer = echo()
    trainer.extend(EarlyStopping(minimize=key, patience=1), scripted([]))
    with pytest.warns(UserWarning, match="did nothing"):
        trainer.run([1, 1, 1], max_iters=2)


def test_a_trigger_can_put_off_the_first_look_at_a_late_key():
    trainer = Engine(lambda engine, batch: {"late": 1} if engine.state.epoch > 3 else {})
    late = Events.EPOCH_COMPLETED(after=3)
    trainer.extend(EarlyStopping(minimize="late", patience=1, trigger=late))
    assert trainer.run([0], max_epochs=9).epoch == 5


def test_saved_state_is_progress_and_not_settings():
    first = ReduceOnPlateau(sgd(), minimize="x", patience=9)
    for value in (1, 2, 2):
        first.step(value)
    optimizer = sgd()
    second = ReduceOnPlateau(optimizer, minimize="x", patience=2, factor=0.5)
    second.load_state_dict(first.state_dict())
    second.step(1.5)
    assert rates(optimizer) == [0.5]


@pytest.mark.parametrize(
    ("make", "fix"),
    [
        (lambda: EarlyStopping(patience=1), "exactly one"),
        (lambda: EarlyStopping(minimize="a", maximize="b", patience=1), "exactly one"),
        (lambda: EarlyStopping(minimize=True, patience=1), 'minimize="val/loss"'),
        (lambda: EarlyStopping(minimize="a", patience=0), "from 1 up"),
        (lambda: EarlyStopping(minimize="a", patience=1.5), "whole number"),
        (lambda: EarlyStopping(minimize="a", patience=1, min_delta=-1), "from 0 up"),
        (lambda: ReduceOnPlateau(nn.Linear(1, 1), minimize="a"), "optimizer"),
        (lambda: ReduceOnPlateau(sgd(), minimize="a", factor=2), "factor=0.5"),
        (lambda: ReduceOnPlateau(sgd(), minimize="a", threshold_mode="relative"), '"rel"'),
        (lambda: ReduceOnPlateau(sgd(), minimize="a", min_lr=[0, 0]), "2 entries.*1 groups"),
        (lambda: ReduceOnPlateau(sgd(), minimize="a", cooldown=-1), "from 0 up"),
        (lambda: KeepBest(nn.Linear(1, 1).state_dict(), minimize="a"), "Module"),
        (lambda: KeepBest(nn.Linear(1, 1), minimize="a"), "out="),
    ],
)
def test_bad_arguments_fail_on_attaching(make, fix):
    with pytest.raises((TypeError, ValueError), match=fix):
        idle().extend(make())


def test_two_keepers_need_two_files(tmp_path):
    model = nn.Linear(1, 1)
    with pytest.raises(ValueError, match="both write 'best.pt'"):
        idle(out=tmp_path).extend(KeepBest(model, minimize="a"), KeepBest(model, maximize="b"))


def test_a_validation_that_reports_each_batch_is_one_look():
    trainer, stopper = idle(), EarlyStopping(minimize="val/loss", patience=1)
    trainer.extend(stopper)

    @trainer.on(Events.EPOCH_COMPLETED)
    def validate():
        for loss, size in [(4, 3), (8, 1)]:
            report({"val/loss": loss / trainer.state.epoch}, weight=size)

    state = trainer.run([0], max_epochs=4)
    assert (state.epoch, stopper.best, state.metrics["val/loss"]) == (4, 1.25, 1.25)


@pytest.mark.parametrize("key", ["top5", "loss_ema", "test/loss"])
def test_a_further_key_beside_similar_ones_may_come_late(key):
    trainer = Engine(lambda batch: {"loss": 1, "top1": 1})
    trainer.extend(scripted([1] * 9), EarlyStopping(maximize=key, patience=1))
    trainer.add_event_handler(
        Events.EPOCH_COMPLETED, lambda e: e.state.epoch % 2 or report({key: 1})
    )
    assert trainer.run([0], max_epochs=9).epoch == 4


def test_a_rarer_handler_may_add_to_an_evaluations_keys():
    trainer = idle()
    trainer.extend(scripted([1] * 9), EarlyStopping(maximize="val/bleu", patience=1))
    trainer.add_event_handler(Events.EPOCH_COMPLETED(every=4), report, {"val/bleu": 1})
    assert trainer.run([0], max_epochs=9).epoch == 8


def test_a_step_may_report_more_rarely_than_the_trigger_looks():
    trainer = Engine(lambda i: None if (i + 1) % 8 else 1.0)
    trainer.extend(EarlyStopping(minimize="loss", patience=1, trigger=(5, "iteration")))
    assert trainer.run(range(40)).iteration == 20


def test_a_slip_is_not_hidden_by_a_rare_handler_and_an_early_stop():
    trainer = idle()
    trainer.add_event_handler(Events.EPOCH_COMPLETED(every=20), lambda: None)
    trainer.extend(scripted([1] * 9), EarlyStopping(minimize="val/loss", patience=2))
    with pytest.warns(UserWarning, match="so far 'val/los'"):
        assert error_at(trainer, "val/los", "'val/loss'") == 12


def test_a_rare_evaluation_of_another_name_does_not_put_the_error_off():
    trainer = idle()
    trainer.extend(scripted([1]), scripted([], name="test", trigger=(10, "epoch")))
    assert error_at(trainer, "val/f1", "'val/loss'") == 4


def test_a_key_that_is_only_in_the_metrics_is_explained():
    trainer = echo()
    trainer.add_event_handler(Events.STARTED, lambda: trainer.state.metrics.update(average=1))
    assert error_at(trainer, "average", "only in state.metrics") == 4


def test_the_last_row_is_written_before_a_missing_key_fails_the_run():
    trainer, log = echo(), LogReport(log_name=None)
    trainer.extend(EarlyStopping(minimize="f1", patience=1), log)
    with pytest.raises(ValueError, match="'f1'"):
        trainer.run([1, 1, 1], max_iters=2)
    assert column(log.log, "iteration") == [2]


def test_counters_set_back_to_0_start_from_scratch(tmp_path):
    model, trainer = numbered_model(tmp_path)
    trainer.extend(KeepBest(model, minimize="loss"), LogReport())
    trainer.run([1], max_epochs=2)
    trainer.load_state_dict({"epoch": 0, "epoch_length": 1, "max_epochs": 2})
    trainer.run([9])
    assert files_in(tmp_path) == ["best.pt", "earlier/1/best.pt", "earlier/1/log", "log"]
