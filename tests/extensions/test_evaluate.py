import random

import ignite.engine
import numpy as np
import pytest
import torch
from parts import column, echo, idle
from torch import nn
from torch.utils.data import DataLoader

from stoker import Engine, Events, report, sinks
from stoker.extensions import (
    EarlyStopping,
    Evaluate,
    FailOnNonFinite,
    KeepBest,
    LogReport,
    ObserveLR,
    ParameterStatistics,
    ProgressBar,
)
from stoker.media import Text


class Noisy(torch.utils.data.Dataset):
    def __len__(self):
        return 12

    def __getitem__(self, index):
        return torch.randn(3) + index * random.random() + float(np.random.randn())


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("shared_generator", [False, True])
def test_the_weights_are_those_of_a_plain_loop(workers, shared_generator, tmp_path):
    def job():
        for seed in (torch.manual_seed, random.seed, np.random.seed):
            seed(0)
        generator = torch.Generator().manual_seed(1) if shared_generator else None
        loader = DataLoader(Noisy(), 4, shuffle=True, num_workers=workers, generator=generator)
        model = nn.Sequential(nn.Linear(3, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 1))
        optimizer = torch.optim.Adam(model.parameters())

        def step(x):
            optimizer.zero_grad()
            loss = model(x).square().mean()
            loss.backward()
            optimizer.step()
            return loss

        return model, optimizer, step, loader

    reference, _, step, loader = job()
    for _ in range(3):
        for batch in loader:
            step(batch)

    model, optimizer, step, loader = job()
    validation = DataLoader(Noisy(), 5, generator=loader.generator)
    trainer = Engine(step, out=tmp_path)
    trainer.extend(
        Evaluate(model, lambda x: model(x).mean(), validation, trigger=(2, "iteration")),
        KeepBest(model, minimize="val/loss"),
        EarlyStopping(minimize="loss", patience=9),
        ObserveLR(optimizer),
        ParameterStatistics(model),
        FailOnNonFinite(),
        LogReport(to=[sinks.Table(), sinks.Plot(keys="*loss")]),
        ProgressBar(),
    )
    trainer.run(loader, max_epochs=3)
    torch.testing.assert_close(model.state_dict(), reference.state_dict(), rtol=0, atol=0)


class Merging(nn.Dropout):
    """Does work in `train`, as a layer that folds its weights for inference does."""

    merged = False

    def train(self, mode=True):
        self.merged = not mode
        return super().train(mode)


@pytest.mark.parametrize("fails", [False, True])
def test_each_submodules_mode_is_put_back(fails):
    first = nn.Sequential(nn.BatchNorm1d(1).eval(), nn.Sequential(Merging()))
    second = nn.Sequential(Merging()).eval()
    second[0].train()
    modules, during = [*first.modules(), *second.modules()], []
    before = [module.training for module in modules]

    def step(batch):
        during.extend([torch.is_grad_enabled(), *(module.training for module in modules)])
        if fails:
            raise KeyError

    trainer = idle()
    trainer.extend(Evaluate([first, second], step, [0]))
    trainer.add_event_handler(Events.EXCEPTION_RAISED, lambda error: None)
    trainer.run([0])

    assert during == [False] * 7
    assert [module.training for module in modules] == before
    assert (first[1][0].merged, second[0].merged, torch.is_grad_enabled()) == (False, False, True)


def test_the_mean_is_over_samples_and_each_evaluation_counts_once():
    trainer, log, seen = idle(), LogReport(log_name=None), []
    batches = torch.tensor([1.0, 1, 1, 1, 0]).split(3)

    def step(batch):
        return {"x": batch.mean() * trainer.state.iteration}

    trainer.extend(Evaluate(None, step, batches, name="test", trigger=(1, "iteration")), log)
    trainer.add_event_handler((1, "iteration"), seen.append, trainer.live.metrics["test/x"])
    trainer.run([torch.zeros(9), torch.zeros(1)])
    assert seen == [0.8, 1.6]
    assert column(log.log, "test/x") == [pytest.approx(1.2)]


def test_an_evaluators_handlers_and_media_are_reported_and_nothing_stale():
    evaluator, trainer, sent = Engine(lambda batch: {"sample": Text(batch)}), idle(), []

    @evaluator.on(Events.COMPLETED)
    def summarise():
        if trainer.state.epoch == 1:
            report({"reported": 1})
            evaluator.state.metrics["written"] = torch.tensor([2])

    trainer.extend(Evaluate(None, evaluator, "ab"), LogReport(log_name=None, to=sent.append))
    trainer.run([0], max_epochs=2)
    assert (column(sent, "val/reported"), column(sent, "val/written")) == ([1, None], [2, None])
    assert [row["val/sample"].value for row in sent] == ["b", "b"]


def test_one_evaluator_serves_two_sets_and_may_stop_early():
    evaluator, trainer = echo(), idle()
    evaluator.add_event_handler(Events.ITERATION_COMPLETED(once=2), evaluator.terminate)
    trainer.extend(Evaluate(None, evaluator, [1, 3, 99]), Evaluate(None, evaluator, [7], name="b"))
    assert trainer.run([0], max_epochs=2).metrics == {"val/loss": 2, "b/loss": 7}


def test_sharing_persistent_workers_with_training_is_warned_about():
    trainer, loader = idle(), DataLoader([0], num_workers=1, persistent_workers=True)
    trainer.extend(Evaluate(None, idle(), loader))
    with pytest.warns(UserWarning, match="second loader"):
        trainer.run(loader)


@pytest.mark.parametrize(
    ("make", "fix"),
    [
        (lambda: [Evaluate(lambda batch: 0, [0], [0])], r"Evaluate\(model, val_step"),
        (lambda: [Evaluate(None, [0], lambda batch: 0)], "iterable"),
        (lambda: [Evaluate(None, idle(), (i for i in [0]))], "only once"),
        (lambda: [Evaluate(None, idle(), iter(DataLoader([0])))], "only once"),
        (lambda: [Evaluate(None, idle(), [])], "no batches"),
        (lambda: [Evaluate(None, idle(), [0], name="val/")], '"val"'),
        (lambda: [Evaluate(None, ignite.engine.Engine(print), [0])], "stoker.Engine"),
        (lambda: [Evaluate(None, idle(), [0]) for _ in range(2)], 'name="test"'),
    ],
)
def test_bad_arguments_fail_on_attaching(make, fix):
    with pytest.raises((TypeError, ValueError), match=fix):
        idle().extend(*make())


def test_an_engine_cannot_evaluate_itself():
    trainer = idle()
    with pytest.raises(ValueError, match="itself"):
        trainer.extend(Evaluate(None, trainer, [0]))


@pytest.mark.filterwarnings("ignore:the data gave no batch")
@pytest.mark.parametrize("starts_again", [True, False])
def test_an_iterator_of_ones_own_works_if_it_starts_again(starts_again):
    class Countdown:
        left = 2

        def __iter__(self):
            self.left = 2 if starts_again else self.left
            return self

        def __next__(self):
            if not self.left:
                raise StopIteration
            self.left -= 1
            return self.left

    trainer = idle()
    trainer.extend(Evaluate(None, echo(), Countdown()))
    if starts_again:
        assert trainer.run([0], max_epochs=2).metrics == {"val/loss": 0.5}
    else:
        with pytest.raises(ValueError, match="only once"):
            trainer.run([0], max_epochs=2)
