"""What a checkpoint holds, when it is taken, and what a finished run does."""

import gc
import random
import time
import weakref
from contextlib import suppress
from functools import partial
from unittest.mock import MagicMock

import ignite.handlers
import ignite.metrics
import numpy as np
import pytest
import torch
import torchmetrics
from jobs import (
    Job,
    Killed,
    Samples,
    Stream,
    bits,
    checkpoints_in,
    kill,
    make_model,
    noise,
    seed_all,
)
from parts import column, echo, files_in, idle, read_rows, timeless
from torch import nn
from torch.optim.lr_scheduler import LambdaLR, StepLR
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

import stoker
from stoker import Engine, Events, load_checkpoint, report, sinks
from stoker.extensions import (
    Checkpoint,
    EarlyStopping,
    Evaluate,
    FailOnNonFinite,
    KeepBest,
    LogReport,
    Schedule,
)


def shuffled():
    return DataLoader(Samples(augment=True), batch_size=3, shuffle=True)


def exact_at(stops, tmp_path, script, **limits):
    """`script(out)` builds a job. Returns the last one, after checking each resumed run."""
    expected = script(tmp_path / "unbroken").run(**limits)
    for stop in stops:
        script(tmp_path / str(stop)).run_until(stop, **limits)
        job = script(tmp_path / str(stop))
        assert job.run(**limits) == expected, stop
    return job


def with_objects(job, out, step=None, **objects):
    job.trainer = Engine(step or job.step, out=out)
    objects = {"model": job.model, "optimizer": job.optimizer, **objects}
    job.trainer.extend(Checkpoint(objects, trigger=(1, "iteration")))
    return job


class Counter:
    def __init__(self):
        self.count = 0

    def __call__(self):
        self.count += 1

    def add(self, amount):
        self.count += amount

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]


def test_it_is_invisible(tmp_path):
    assert Job(shuffled, tmp_path).run(max_epochs=2) == Job(shuffled).plain_loop(2)


def test_it_is_taken_after_all_handlers_of_the_moment(tmp_path):
    counter, trainer = Counter(), idle(out=tmp_path)
    trainer.extend(Checkpoint({"counter": counter}, trigger=Events.EPOCH_COMPLETED(priority=999)))
    trainer.add_event_handler(Events.EPOCH_COMPLETED(priority=-np.inf), counter)
    trainer.add_event_handler(Events.EPOCH_STARTED(once=2), kill)
    with pytest.raises(Killed):
        trainer.run([0], max_epochs=2)
    assert load_checkpoint(tmp_path) == {"counter": {"count": 1}}


@pytest.mark.parametrize(("keep", "iterations"), [(1, [16]), (2, [12, 16]), (None, [4, 8, 12, 16])])
def test_the_last_few_stay(tmp_path, keep, iterations):
    job = Job(shuffled, tmp_path, trigger=(1, "epoch"), keep=keep)
    job.trainer.add_event_handler(Events.COMPLETED, lambda: None)  # So that 16 is saved twice.
    job.run(max_epochs=4)
    assert [int(name.split("-")[-1]) for name in checkpoints_in(tmp_path)] == iterations


def test_a_time_trigger_saves(tmp_path):
    job = Job(shuffled, tmp_path, trigger=(0.01, "second"))
    job.trainer.add_event_handler(Events.ITERATION_STARTED, time.sleep, 0.02)
    job.run_until(2)
    assert checkpoints_in(tmp_path)[-1].endswith("-iteration-2")


def test_in_mid_epoch_started_fires_and_epoch_started_does_not(tmp_path, capsys):
    Job(shuffled, tmp_path).run_until(6, max_epochs=2)
    job, fired = Job(shuffled, tmp_path), []
    for event in (Events.STARTED, Events.EPOCH_STARTED, Events.EPOCH_COMPLETED, Events.COMPLETED):
        job.trainer.add_event_handler(
            event,
            lambda engine: fired.append((engine.last_event_name.name, engine.state.iteration)),
        )
    job.run(max_epochs=2)
    assert fired == [("STARTED", 6), ("EPOCH_COMPLETED", 8), ("COMPLETED", 8)]
    assert f"Continuing from {tmp_path}/checkpoints/000006-iteration-6" in capsys.readouterr().err


def test_start_handlers_cannot_reset_what_was_saved(tmp_path):
    def script(out):
        job = Job(shuffled, out)

        @job.trainer.on(Events.STARTED)
        def initialise(engine):
            seed_all(5)
            nn.init.normal_(job.model[0].weight)
            for state in job.optimizer.state.values():
                state["exp_avg"].zero_()
            engine.state.seen = []

        job.trainer.add_event_handler(
            Events.ITERATION_COMPLETED, lambda e: e.state.seen.append(e.state.iteration)
        )
        return job

    assert exact_at([3], tmp_path, script, max_epochs=2).trainer.state.seen == list(range(1, 9))


def test_an_evaluation_at_the_start_is_not_logged_again(tmp_path):
    def script(out):
        job, both = Job(shuffled, out), Events.STARTED | Events.EPOCH_COMPLETED
        job.trainer.extend(
            Evaluate(job.model, lambda x: job.model(x).mean(), shuffled(), trigger=both),
            LogReport(trigger=both),
        )
        return job

    exact_at([2], tmp_path, script, max_epochs=2)
    rows = timeless(read_rows(tmp_path / "2/log"))
    assert rows == timeless(read_rows(tmp_path / "unbroken/log"))
    assert column(rows, "iteration") == [0, 4, 8]


def test_handlers_with_state_are_saved_unasked(tmp_path):
    def script(out):
        job = Job(shuffled, out)
        job.counters = [Counter() for _ in range(3)]
        scheduler = StepLR(job.optimizer, 3)
        average = ignite.metrics.RunningAverage(
            output_transform=lambda output: output["loss"].item()
        )
        average.attach(job.trainer, "loss", usage="running_batch_wise")
        for handler in (
            job.counters[0],
            partial(job.counters[1].add, 2),
            partial(job.counters[2].add, 3),
            scheduler.step,
            ignite.handlers.LinearCyclicalScheduler(job.optimizer, "eps", 1e-3, 1e-1, 6),
            MagicMock(),
            job.model.train,
        ):
            job.trainer.add_event_handler(Events.ITERATION_COMPLETED, handler)
        return job

    job = exact_at([5], tmp_path, script, max_epochs=2)
    assert [counter.count for counter in job.counters] == [8, 16, 24]
    unbroken = script(tmp_path / "again")
    unbroken.run(max_epochs=2)
    assert job.trainer.state.metrics == unbroken.trainer.state.metrics


def test_modes_and_frozen_parameters_and_groups_added_on_the_way_are_restored(tmp_path):
    def script(out):
        job = Job(shuffled)
        job.model[0].requires_grad_(False)
        job.optimizer = torch.optim.Adam(job.model[2].parameters(), lr=0.05)
        with_objects(job, out)

        @job.trainer.on(Events.ITERATION_COMPLETED(once=2))
        def thaw():
            job.model[0].requires_grad_(True)
            job.model[1].eval()
            job.model[2].bias.requires_grad_(False)
            job.optimizer.add_param_group({"params": job.model[0].parameters(), "lr": 0.2})

        return job

    job = exact_at([1, 3], tmp_path, script, max_epochs=2)
    assert [layer.training for layer in job.model] == [True, False, True]


def clear_first(job, iteration, backward):
    if iteration % 3 == 1:
        job.optimizer.zero_grad()
    backward()
    if iteration % 3 == 0:
        job.optimizer.step()


def clear_last(job, iteration, backward):
    backward()
    if iteration % 3 == 0:
        job.optimizer.step()
        job.optimizer.zero_grad(set_to_none=False)


def step_first(job, iteration, backward):
    job.optimizer.step()
    job.optimizer.zero_grad()
    backward()


def never_clear(job, iteration, backward):
    backward()
    job.optimizer.step()


@pytest.mark.parametrize("habit", [clear_first, clear_last, step_first, never_clear])
def test_gradients_that_will_be_used_are_saved(tmp_path, habit):
    def script(out):
        job = Job(shuffled)

        def step(engine, batch):
            habit(job, engine.state.iteration, lambda: job.model(batch).square().sum().backward())

        return with_objects(job, out, step)

    exact_at(range(1, 8), tmp_path, script, max_epochs=2)


def test_gradients_that_are_spent_are_not(tmp_path):
    model = nn.Linear(1000, 1000)
    optimizer = torch.optim.SGD(model.parameters())

    def step(batch):
        optimizer.zero_grad()
        model(batch).sum().backward()
        optimizer.step()

    trainer = Engine(step, out=tmp_path)
    trainer.extend(Checkpoint({"model": model, "optimizer": optimizer}, keep=1))
    trainer.run(torch.ones(2, 1000))
    assert 4e6 < sum(path.stat().st_size for path in tmp_path.glob("*/*/*")) < 4.2e6


def test_at_the_unknown_end_of_an_epoch_handlers_find_the_last_output_and_gradients(tmp_path):
    def script(out):
        job = Job(lambda: DataLoader(Stream(9), 3), out)
        job.seen = []
        job.trainer.add_event_handler(
            Events.EPOCH_COMPLETED,
            lambda e: job.seen.append((e.state.output["loss"], job.model[2].bias.grad.item())),
        )
        return job

    unbroken = script(tmp_path / "unbroken")
    unbroken.run()
    broken = script(tmp_path)
    broken.trainer.add_event_handler(Events.EPOCH_COMPLETED(priority=999), kill)
    with pytest.raises(Killed):
        broken.run()
    job = script(tmp_path)
    job.run()
    assert (job.steps, job.seen) == (0, unbroken.seen)


@pytest.mark.parametrize("number", [np.float64, np.float32])
def test_a_rate_computed_with_numpy_is_saved_and_restored(tmp_path, number):
    def script(out):
        job = Job(shuffled, out)
        scheduler = LambdaLR(job.optimizer, lambda step: np.cos(number(step / 9)))
        job.trainer.extend(Schedule(scheduler, (1, "iteration")))
        return job

    exact_at([3], tmp_path, script, max_epochs=2)
    rate = load_checkpoint(tmp_path / "3")["optimizer"]["param_groups"][0]["lr"]
    expected = 0.05 * np.cos(number(8 / 9))  # Before NumPy 2, a float64 for either.
    assert (type(rate), rate) == (type(expected), expected)


def test_an_optimizers_state_keeps_its_precision_and_a_rate_its_tensor(tmp_path):
    def script(out):
        job = Job(lambda: [torch.ones(2, 3, dtype=torch.float64)] * 4)
        job.rate = torch.tensor(0.05)
        job.optimizer = torch.optim.NAdam(job.model.double().parameters(), lr=job.rate)
        with_objects(job, out).trainer.add_event_handler(
            Events.ITERATION_COMPLETED, lambda: job.rate.mul_(0.9)
        )
        return job

    exact_at([2], tmp_path, script, max_epochs=2)


def test_tensors_generators_and_scalers_may_be_named(tmp_path):
    def script(out):
        job, scaler = Job(shuffled), torch.amp.GradScaler("cpu", 2.0**100, growth_interval=2)
        scale = nn.Parameter(torch.ones(()))
        job.optimizer.add_param_group({"params": [scale]})
        draws = [torch.Generator().manual_seed(0), np.random.default_rng(0), random.Random(0)]

        def step(batch):
            shift = torch.rand((), generator=draws[0]) + draws[1].random() + draws[2].random()
            job.optimizer.zero_grad()
            scaler.scale((scale * job.model(batch + shift)).square().sum() * 1e7).backward()
            scaler.step(job.optimizer)
            scaler.update()

        named = {f"draws{index}": each for index, each in enumerate(draws)}
        return with_objects(job, out, step, scale=scale, scaler=scaler, **named)

    exact_at([5], tmp_path, script, max_epochs=3)


@pytest.mark.filterwarnings("ignore:'set_vital' is deprecated")
def test_naming_the_trainer_and_its_loader_does_no_harm(tmp_path):
    def script(out):
        job = Job(lambda: StatefulDataLoader(Samples(), 3, shuffle=True))
        job.trainer = Engine(job.step, out=out)
        objects = {"m": job.model, "o": job.optimizer, "trainer": job.trainer, "data": job.data}
        job.trainer.extend(Checkpoint(objects, trigger=(1, "iteration")))
        return job

    exact_at([2, 4], tmp_path, script, max_epochs=2)


def test_attributes_of_the_state_are_saved_if_the_run_changed_them(tmp_path):
    def run(setting, epochs):
        trainer = idle(out=tmp_path)
        state = trainer.state
        state.setting, state.listed, state.count, state.file = [setting], setting, 0, object()
        state.first = state.iteration
        trainer.state_dict_user_keys.extend(["listed", "first"])
        trainer.extend(Checkpoint({}))
        trainer.add_event_handler(
            Events.EPOCH_COMPLETED, lambda: setattr(state, "count", state.count + 1)
        )
        trainer.run([0], max_epochs=epochs)
        return state.setting, state.listed, state.count, type(state.first)

    run("old", 2)
    assert run("new", 3) == (["new"], "old", 3, int)


def test_a_handler_that_removed_itself_stays_removed(tmp_path):
    def script(out):
        job = Job(shuffled, out)

        def warm_up(engine):
            job.optimizer.param_groups[0]["lr"] *= 1.5
            if job.optimizer.param_groups[0]["lr"] > 0.1:
                engine.remove_event_handler(warm_up, Events.ITERATION_STARTED)

        job.trainer.add_event_handler(Events.ITERATION_STARTED, warm_up)
        return job

    script(tmp_path / "twice").run_until(3, max_epochs=2)
    script(tmp_path / "twice").run_until(5, max_epochs=2)
    twice = script(tmp_path / "twice").run(max_epochs=2)
    assert twice == bits(exact_at([1, 3], tmp_path, script, max_epochs=2).model)


def test_rows_after_the_checkpoint_are_dropped_and_written_once(tmp_path):
    def script(out):
        job = Job(shuffled, out, trigger=(5, "iteration"))
        job.trainer.extend(
            LogReport(trigger=(1, "iteration"), log_name="log.jsonl"),
            LogReport(trigger=(7, "iteration"), to=sinks.Plot()),
            LogReport(trigger=(1, "epoch"), log_name="epoch-{epoch}"),
        )
        return job

    exact_at([9], tmp_path, script, max_epochs=3)
    names = ["epoch-1", "epoch-2", "epoch-3", "log", "log.jsonl"]
    for name in names:
        rows = read_rows(tmp_path / "9" / name)
        assert timeless(rows) == timeless(read_rows(tmp_path / "unbroken" / name))
        assert column(rows, "elapsed_time") == sorted(column(rows, "elapsed_time"))
    kept = [name for name in files_in(tmp_path / "9") if not name.startswith(("check", ".lock"))]
    assert kept == [*names, "plot.png"]


def test_a_long_log_comes_back_to_the_bit(tmp_path):
    losses = [1 / (number + 1) for number in range(150)] + [float("inf")]
    logs = []
    for epochs in (1, 2):
        trainer, log = echo(out=tmp_path), LogReport(trigger=(1, "iteration"))
        trainer.extend(log, Checkpoint({}))
        trainer.run(losses, max_epochs=epochs)
        logs.append(log.log)
    assert logs[1][:151] == logs[0]
    assert column(logs[1], "loss") == losses * 2


def test_the_log_of_a_run_that_used_the_folder_in_between_is_kept(tmp_path):
    def script(out):
        job = Job(shuffled, out)
        job.trainer.extend(LogReport())
        return job

    script(tmp_path).run_until(2)
    other = echo(out=tmp_path)
    other.extend(LogReport())
    other.run([7.0])
    script(tmp_path).run()
    assert column(read_rows(tmp_path / "earlier/2/log"), "loss") == [7]


def test_a_finished_run_trains_no_further_and_says_so(tmp_path, capsys):
    def script():
        job, ends = Job(shuffled, tmp_path), Counter()
        job.trainer.extend(LogReport(), best := KeepBest(job.model, minimize="loss"))
        job.trainer.add_event_handler(Events.COMPLETED, ends)
        weights = job.run(max_epochs=2)
        return job.steps, (weights, job.trainer.state.metrics, best.best, ends.count, noise())

    steps, first = script()
    files = {path: path.stat().st_mtime_ns for path in tmp_path.glob("[!.]*")}
    assert (steps, script()) == (8, (0, first))
    assert files == {path: path.stat().st_mtime_ns for path in tmp_path.glob("[!.]*")}
    said = capsys.readouterr().err
    assert "already finished, at epoch 2, iteration 8. A higher max_epochs extends it" in said
    assert f"To start afresh, delete {tmp_path}/checkpoints" in said


def test_the_same_engine_stays_finished_too(tmp_path):
    job = Job(shuffled, tmp_path)
    assert job.run(max_epochs=2) == job.run(max_epochs=2) == job.run(max_epochs=1)
    assert (job.steps, job.trainer.state.epoch) == (8, 2)


@pytest.mark.parametrize("killed_at", [None, Events.TERMINATE, Events.COMPLETED])
@pytest.mark.parametrize("trigger", [(1, "epoch"), (3, "iteration")])
def test_an_early_stopped_run_stays_stopped_even_with_a_higher_limit(
    tmp_path, capsys, killed_at, trigger
):
    def script(patience):
        trainer, ends = echo(out=tmp_path), Counter()
        trainer.extend(EarlyStopping(minimize="loss", patience=patience, trigger=trigger))
        trainer.extend(Checkpoint({"ends": ends}))
        trainer.add_event_handler(Events.COMPLETED(priority=0), ends)
        return trainer

    stopped_at = 2 * (4 if trigger[1] == "epoch" else 3)
    if killed_at:
        trainer = script(1)
        trainer.add_event_handler(killed_at, kill)
        with pytest.raises(Killed):
            trainer.run([1.0] * 4, max_epochs=2)
    assert script(1).run([1.0] * 4, max_epochs=2).iteration == stopped_at
    assert script(9).run([1.0] * 4, max_epochs=9).iteration == stopped_at
    assert "already finished: it stopped early" in capsys.readouterr().err
    assert load_checkpoint(tmp_path)["ends"] == {"count": 1}


@pytest.mark.parametrize("same_engine", [False, True])
@pytest.mark.parametrize(
    "limits",
    [
        [{"max_epochs": 1}, {"max_epochs": 3}],
        [{"max_iters": 2}, {"max_iters": 4}, {"max_iters": 7}, {"max_iters": 12}],
        [{"max_iters": 10}, {"max_epochs": 3}],
    ],
    ids=["max_epochs", "max_iters", "both"],
)
def test_a_higher_limit_extends_a_run_as_if_it_had_never_stopped(tmp_path, limits, same_engine):
    def script(out):
        job = Job(shuffled, out, trigger=(9, "epoch"))
        job.trainer.extend(LogReport(trigger=(3, "iteration")))
        return job

    job = script(tmp_path)
    for limit in limits:
        job = job if same_engine else script(tmp_path)
        weights = job.run(**limit)
    assert weights == script(tmp_path / "unbroken").run(max_epochs=3)
    assert timeless(read_rows(tmp_path / "log")) == timeless(read_rows(tmp_path / "unbroken/log"))


@pytest.mark.parametrize("stop", [2, 4, 6, 9])
def test_a_script_that_changes_the_model_between_runs_resumes_in_any_phase(tmp_path, stop):
    def script(out, stop=None):
        job = Job(shuffled, out)
        if stop:
            job.trainer.add_event_handler(Events.ITERATION_STARTED(once=stop + 1), kill)
        for epochs in (1, 2, 3):
            job.run(max_epochs=epochs)
            job.optimizer.param_groups[0]["lr"] /= 2
            job.model[0].bias.data += noise()
        return bits(job.model)

    plain = Job(shuffled)
    for _ in range(3):
        plain.plain_loop(1)
        plain.optimizer.param_groups[0]["lr"] /= 2
        plain.model[0].bias.data += noise()
    with pytest.raises(Killed):
        script(tmp_path, stop)
    assert script(tmp_path) == bits(plain.model)


def test_after_an_error_the_same_engine_goes_back_to_the_checkpoint(tmp_path):
    job = Job(shuffled, tmp_path, trigger=(3, "iteration"))
    job.trainer.extend(LogReport())
    fault = job.trainer.add_event_handler(Events.ITERATION_COMPLETED(once=8), lambda: 1 / 0)
    with fault, pytest.raises(ZeroDivisionError):
        job.run(max_epochs=3)
    assert job.run(max_epochs=3) == Job(shuffled).plain_loop(3)
    assert column(read_rows(tmp_path / "log"), "iteration") == [4, 8, 12]


def test_an_error_at_the_very_end_does_not_cost_the_training(tmp_path):
    job = Job(shuffled, tmp_path, trigger=(9, "epoch"))
    job.trainer.add_event_handler(Events.EPOCH_COMPLETED, report, {"other": 1})
    job.trainer.extend(EarlyStopping(minimize="never", patience=1))
    with pytest.raises(ValueError, match="'never' has not been reported"):
        job.run(max_epochs=2)
    again = make_model()
    again.load_state_dict(load_checkpoint(tmp_path)["model"])
    assert bits(again) == bits(job.model)


@pytest.mark.parametrize("stop", [3, 4])
def test_an_interrupted_run_can_be_taken_up_by_this_engine_or_another(tmp_path, stop):
    def interrupted(out):
        job = Job(lambda: DataLoader(Samples(), 3, True, num_workers=1), out, trigger=(9, "epoch"))
        for handler in (job.checkpoint.__call__, job.trainer.interrupt):
            job.trainer.add_event_handler(Events.ITERATION_COMPLETED(once=stop), handler)
        job.run(max_epochs=2)
        return job

    expected = interrupted(tmp_path / "same").run(max_epochs=2)
    first, second = interrupted(tmp_path), interrupted(tmp_path)
    assert (bits(second.model), second.steps) == (expected, 8 - stop)
    with pytest.raises(RuntimeError, match="another run has used"):
        first.run(max_epochs=2)


def test_poisoned_weights_never_replace_a_good_checkpoint(tmp_path):
    job = Job(shuffled, tmp_path, keep=1)
    job.trainer.extend(FailOnNonFinite())
    job.trainer.add_event_handler(
        Events.ITERATION_COMPLETED(once=3), lambda: job.model[2].bias.data.fill_(np.inf)
    )
    with pytest.raises(RuntimeError, match="model.2.bias holds NaN or infinity at iteration 3"):
        job.run()
    assert checkpoints_in(tmp_path) == ["000002-iteration-2"]


def test_a_lazy_module_resumes(tmp_path):
    def script(out):
        job = Job(shuffled)
        job.model = nn.Sequential(nn.LazyLinear(1))
        job.optimizer = torch.optim.Adam(job.model.parameters())
        return with_objects(job, out)

    exact_at([2], tmp_path, script)


@pytest.mark.parametrize("ending", ["finished", "resumed", "background"])
def test_no_cycle_outlives_the_run(tmp_path, ending):
    def run(epochs):
        trainer, data = idle(out=tmp_path), shuffled()
        trainer.extend(Checkpoint({"model": make_model()}, background=ending == "background"))
        trainer.run(data, max_epochs=epochs)
        return [weakref.ref(trainer), weakref.ref(data)]

    if ending == "resumed":
        run(1)
    gc.disable()
    try:
        assert [reference() for reference in run(2)] == [None, None]
    finally:
        gc.enable()


class Scaled(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner, self.setting, self.mean = make_model(), 1.0, torchmetrics.MeanMetric()

    def forward(self, batch):
        self.mean.update(batch.mean())
        return self.inner(batch) * self.setting + self.mean.compute()


def test_what_handlers_set_on_modules_and_datasets_is_saved(tmp_path):
    def script(out):
        job = Job(shuffled)
        job.model = Scaled()
        job.optimizer = torch.optim.Adam(job.model.parameters())

        @with_objects(job, out).trainer.on(Events.EPOCH_STARTED)
        def anneal(engine):
            job.model.inner[1].p = 0.1 * engine.state.epoch
            job.data.dataset.augment = engine.state.epoch == 1

        return job

    exact_at([2, 4, 6], tmp_path, script, max_epochs=3)
    job = script(tmp_path / "2")
    job.model.setting = 2.0
    with pytest.warns(UserWarning, match="model.setting was 1.0, and is now 2.0"):
        job.run(max_epochs=4)
    assert job.model.setting == 2.0


def test_changes_to_the_states_attributes_are_seen_however_they_are_made(tmp_path):
    def script(out):
        job = Job(shuffled, out)
        state = job.trainer.state
        state.losses, state.mean, state.rng = np.zeros(20_000), torch.zeros(2), random.Random(0)
        state.is_early = False
        job.trainer.add_event_handler(Events.STARTED, setattr, state, "is_early", True)

        @job.trainer.on(Events.ITERATION_COMPLETED)
        def note():
            state.losses[state.iteration] = state.rng.random()
            state.mean.data += 1
            job.model[0].bias.data += state.losses.sum() + state.mean[0] + state.is_early
            state.is_early = False

        return job

    exact_at([3], tmp_path, script, max_epochs=2)


def test_a_counter_goes_back_with_the_rest_when_the_same_engine_runs_again(tmp_path):
    job = Job(shuffled, tmp_path, trigger=(4, "iteration"))
    state = job.trainer.state
    state.count = 0
    job.trainer.add_event_handler(
        Events.ITERATION_COMPLETED(once=5), lambda: setattr(state, "count", state.count + 1)
    )
    with job.trainer.add_event_handler(Events.ITERATION_STARTED(once=7), kill), suppress(Killed):
        job.run(max_epochs=2)
    job.run(max_epochs=2)
    assert state.count == 1


def test_loaders_that_the_script_reads_or_evaluates_keep_their_streams(tmp_path):
    def script(out):
        job = Job(shuffled)
        second = stoker.data.DataLoader(Samples(augment=True), 10, shuffle=True)
        held_out = Samples(2)
        held_out.rng = random.Random(0)
        with_objects(job, out, lambda batch: job.step(batch + next(iter(second))[0]), other=second)
        job.trainer.extend(
            Evaluate(None, lambda batch: held_out.rng.random(), DataLoader(held_out)), LogReport()
        )
        return job

    exact_at([5], tmp_path, script, max_epochs=2)
    assert timeless(read_rows(tmp_path / "5/log")) == timeless(read_rows(tmp_path / "unbroken/log"))


def test_a_handler_of_the_end_finds_the_last_batch_after_a_resume(tmp_path):
    batches = []
    for fails in (True, False):
        job = Job(shuffled, tmp_path)
        job.trainer.add_event_handler(Events.COMPLETED, batches.append, job.trainer.live.batch)
        job.trainer.add_event_handler(Events.COMPLETED, kill if fails else lambda: None)
        with suppress(Killed):
            job.run()
    assert job.steps == 0
    assert torch.equal(*batches)


def test_a_longer_run_goes_on_from_before_a_handler_of_the_end_changed_the_model(tmp_path):
    for epochs in (1, 1, 3):
        job = Job(shuffled, tmp_path, keep=1)
        job.trainer.add_event_handler(Events.COMPLETED, job.model[2].bias.data.zero_)
        weights = job.run(max_epochs=epochs)
        assert job.model[2].bias == 0
    assert weights["0.weight"] == Job(shuffled).plain_loop(3)["0.weight"]


@pytest.mark.parametrize("stop", [None, 2, 4, 5])
def test_a_second_phase_may_have_data_of_its_own(tmp_path, stop):
    def script(job):
        job.run(max_epochs=1)
        job.data = DataLoader(
            Samples(), 5, shuffle=True, generator=torch.Generator().manual_seed(1)
        )
        return job.run(max_epochs=3)

    job = Job(shuffled, tmp_path)
    job.trainer.add_event_handler(Events.ITERATION_STARTED(once=(stop or 99) + 1), kill)
    with suppress(Killed):
        script(job)
    plain = Job(shuffled)
    plain.plain_loop(1)
    plain.data = DataLoader(Samples(), 5, shuffle=True, generator=torch.Generator().manual_seed(1))
    expected = plain.plain_loop(2)
    assert script(Job(shuffled, tmp_path)) == expected


def test_objects_on_the_state_and_in_batches_are_not_pickled_or_searched_for_ever(tmp_path):
    class Tangle:
        def __init__(self):
            self.links = [self] * 50

        def __reduce__(self):
            raise AssertionError

    for epochs in (1, 2):
        trainer = Engine(lambda batch: batch, out=tmp_path)
        trainer.state.writer = Tangle()
        trainer.extend(Checkpoint({}))
        assert trainer.run([Tangle()], max_epochs=epochs).iteration == epochs


def test_a_handler_replaces_what_it_wrote_since_the_checkpoint_but_not_an_earlier_runs(tmp_path):
    def script():
        job = Job(shuffled, tmp_path, trigger=(2, "iteration"))

        @job.trainer.on(Events.ITERATION_COMPLETED)
        def note(engine):
            with engine.files.write(f"{engine.state.iteration}.txt") as file:
                file.write(b"ours")

        return job

    (tmp_path / "4.txt").write_text("an earlier run's")
    script().run_until(3)
    script().run()
    assert files_in(tmp_path / "earlier") == ["1/4.txt"]
