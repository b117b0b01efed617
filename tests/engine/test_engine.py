"""Where the loop goes beyond Ignite's, or leaves it on purpose."""

import copy
import gc
import itertools
import logging
import subprocess
import sys
import weakref

import pytest
import torch
from parts import echo, idle, sgd
from torch.utils.data import DataLoader, DistributedSampler

from stoker import Engine, Events, State, extensions, sinks


def collect(**kwargs):
    seen = []
    return Engine(lambda batch: seen.append(batch), **kwargs), seen


def test_each_fresh_run_measures_its_data_again():
    evaluator = idle()
    assert [evaluator.run(i for i in range(size)).iteration for size in (3, 5, 2)] == [3, 5, 2]


def test_a_run_by_iterations_on_unsized_data_can_be_repeated_and_extended():
    class Stream:
        def __iter__(self):
            return iter(range(3))

    trainer = idle()
    assert [trainer.run(Stream(), max_iters=n).iteration for n in (6, 6, 12)] == [6, 6, 12]


def test_a_run_after_an_exception_runs():
    trainer = Engine(lambda batch: 1 / batch)
    with pytest.raises(ZeroDivisionError):
        trainer.run([1, 0])
    assert trainer.run([1, 2, 4]).iteration == 3


def test_an_exception_is_not_swallowed_once_its_handler_is_removed():
    trainer = Engine(lambda batch: 1 / batch)
    trainer.add_event_handler(Events.EXCEPTION_RAISED, lambda error: None).remove()
    with pytest.raises(ZeroDivisionError):
        trainer.run([0])


@pytest.mark.parametrize(("size", "limits"), [(3, {"epoch_length": 2}), (0, {})])
def test_data_that_runs_dry_ends_a_run_by_iterations_with_a_warning(size, limits):
    with pytest.warns(UserWarning, match="generator"):
        state = idle().run((i for i in range(size)), max_iters=100, **limits)
    assert state.iteration == size


@pytest.mark.parametrize(
    ("arguments", "error", "fix"),
    [
        ({"data": 5}, TypeError, "list of batches"),
        ({"data": torch.utils.data.TensorDataset(torch.ones(3))}, TypeError, "DataLoader"),
        ({"data": DataLoader([1], batch_size=2, drop_last=True)}, ValueError, "drop_last"),
        ({"data": [0], "max_epochs": "3"}, TypeError, "whole number"),
        ({"data": [0], "max_epochs": 2.5}, ValueError, "whole number"),
        ({"data": [0], "max_iters": -1}, ValueError, "not negative"),
        ({"data": [0], "max_iters": 1, "max_epochs": 1}, ValueError, "one of them"),
        ({}, ValueError, "epoch_length"),
    ],
)
def test_bad_arguments_of_run_are_explained_and_change_nothing(arguments, error, fix):
    trainer = idle()
    with pytest.raises(error, match=fix):
        trainer.run(**arguments)
    assert vars(trainer.state) == vars(State())


def test_limits_may_be_written_as_floats():
    assert idle().run(itertools.count(), max_iters=1e3).iteration == 1000


def test_running_an_engine_inside_its_own_run_is_explained():
    trainer = idle()
    trainer.add_event_handler(Events.EPOCH_COMPLETED, lambda: trainer.run([0]))
    with pytest.raises(RuntimeError, match="second engine"):
        trainer.run([0])


def test_user_keys_are_saved_and_a_bad_state_changes_nothing():
    first, second = idle(), idle()
    for engine in (first, second):
        engine.state_dict_user_keys.append("alpha")
    first.state.alpha = 0.5
    first.run(range(3), max_epochs=2)
    with pytest.raises(ValueError, match="'alpha'"):
        second.load_state_dict({"epoch": 1, "epoch_length": 3, "max_epochs": 2})
    assert second.state.epoch_length is None

    second.load_state_dict(first.state_dict())
    assert (second.state.alpha, second.state.epoch, second.state.iteration) == (0.5, 2, 6)


def test_a_replaced_state_is_used():
    trainer = echo()
    trainer.state = mine = State(note="mine")
    assert trainer.run([2.0]) is mine
    assert mine.metrics == {"loss": 2.0}


def test_the_logger_tells_of_each_epoch(caplog):
    trainer = idle()
    trainer.logger = logging.getLogger("mine")
    with caplog.at_level(logging.INFO, "mine"):
        state = trainer.run([0], max_epochs=2)
    assert sum(message.startswith("Epoch") for message in caplog.messages) == 2
    assert 0 < state.times["EPOCH_COMPLETED"] < state.times["COMPLETED"]


@pytest.mark.parametrize("slot", ["sampler", "batch_sampler"])
@pytest.mark.parametrize("cut_short", [False, True])
def test_samplers_are_told_the_epoch(slot, cut_short):
    def loader():
        sampler = DistributedSampler(range(8), num_replicas=1, rank=0)
        inner = torch.utils.data.BatchSampler(sampler, 1, False)
        choice = {slot: sampler if slot == "sampler" else inner}
        return sampler, DataLoader(range(8), num_workers=1, **choice)

    sampler, data = loader()
    expected = []
    for epoch in range(3):
        sampler.set_epoch(epoch)
        expected += list(data)[: 2 if cut_short else None]

    trainer, seen = collect()
    if cut_short:
        trainer.add_event_handler(Events.ITERATION_COMPLETED(every=2), trainer.terminate_epoch)
    trainer.run(loader()[1], max_epochs=3)
    assert seen == expected


class Seasonal(torch.utils.data.Dataset):
    epoch = None

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __len__(self):
        return 2

    def __getitem__(self, index):
        return self.epoch


def test_the_users_own_set_epoch_wins():
    trainer, seen = collect()
    dataset = Seasonal()
    trainer.add_event_handler(Events.EPOCH_STARTED(once=2), dataset.set_epoch, 50)
    trainer.run(DataLoader(dataset, batch_size=None), max_epochs=3)
    assert seen == [0, 0, 50, 50, 2, 2]


def test_an_evaluation_leaves_the_epoch_of_a_shared_dataset_alone():
    trainer, seen = collect()
    loader = DataLoader(Seasonal(), batch_size=None)
    trainer.extend(extensions.Evaluate(None, idle(), loader, trigger=(1, "iteration")))
    trainer.run(loader, max_epochs=3)
    assert seen == [0, 0, 1, 1, 2, 2]


def test_a_loaders_generator_is_drawn_from_as_in_a_for_loop():
    def loader():
        return DataLoader(range(6), 2, shuffle=True, generator=torch.Generator().manual_seed(0))

    data, expected = loader(), []
    for _ in range(4):
        expected += [batch.tolist() for batch in data]
        expected.append(torch.rand(1, generator=data.generator).item())

    data, seen = loader(), []
    trainer = Engine(lambda batch: seen.append(batch.tolist()))
    trainer.add_event_handler(
        Events.EPOCH_COMPLETED, lambda: seen.append(torch.rand(1, generator=data.generator).item())
    )
    trainer.run(data, max_epochs=2)
    trainer.run(data, max_epochs=4)
    assert seen == expected


@pytest.mark.parametrize("ending", ["completed", "terminated", "raised"])
def test_an_engine_is_freed_without_the_collector_once_its_run_has_ended(ending, tmp_path):
    model, optimizer = torch.nn.Linear(1, 1).requires_grad_(False), sgd()

    def step(engine, batch):
        if batch and ending == "terminated":
            engine.terminate()
        if batch and ending == "raised":
            raise KeyError
        return 1.0

    # The first use of Matplotlib or the profiler leaves garbage that holds every calling frame.
    first_use = echo(out=tmp_path / "first use")
    first_use.extend(extensions.LogReport(to=sinks.Plot()), extensions.Profile(start=1))
    first_use.run([0])
    gc.collect()
    gc.disable()
    try:
        trainer = Engine(step, out=tmp_path)
        trainer.extend(
            extensions.Evaluate(model, lambda batch: 1.0, [0]),
            extensions.ReduceOnPlateau(optimizer, minimize="val/loss"),
            extensions.EarlyStopping(minimize="loss", patience=9),
            extensions.KeepBest(model, minimize="val/loss"),
            extensions.ObserveLR(optimizer),
            extensions.ParameterStatistics(model),
            extensions.FailOnNonFinite(),
            extensions.LogReport(to=[sinks.Table(), sinks.Plot(keys="loss")]),
            extensions.ProgressBar(),
            extensions.Timing(),
            extensions.Profile(start=1, iterations=1),
        )
        handle = trainer.add_event_handler((1, "second"), lambda e, n: None, trainer.live.epoch)
        try:
            trainer.run([0, 1], max_epochs=2)
        except KeyError:
            assert ending == "raised"
        alive = weakref.ref(trainer)
        del trainer
        assert alive() is None
        handle.remove()
    finally:
        gc.enable()


def test_importing_stoker_loads_no_optional_or_slow_package():
    code = "import sys, stoker; print(*{name.split('.')[0] for name in sys.modules})"
    loaded = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, check=True
    )
    assert "stoker" in loaded.stdout.split()
    assert not {"ignite", "matplotlib", "sklearn", "tensorboard"} & set(loaded.stdout.split())


def test_a_pass_over_unsized_data_ends_before_the_epochs_handlers_as_in_a_for_loop():
    trainer, seen = collect()

    class Stream:
        def __iter__(self):
            yield from "ab"
            seen.append("|")

    trainer.add_event_handler(Events.EPOCH_COMPLETED, seen.append, " ")
    trainer.run(Stream(), max_epochs=3)
    assert "".join(seen) == "ab| " * 3


def test_the_loop_follows_a_state_that_a_handler_has_replaced():
    seen = []
    engine = Engine(lambda engine, batch: seen.append(engine.state.iteration))

    @engine.on(Events.STARTED)
    def replace():
        engine.state = copy.copy(engine.state)

    assert engine.run(range(3), max_iters=5).iteration == 5
    assert seen == [1, 2, 3, 4, 5]
