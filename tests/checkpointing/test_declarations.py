"""A checkpoint goes by what an extension declares, and never by its class or its module."""

import pytest
import torch
import torchmetrics
from jobs import Job, Samples, checkpoints_in, make_model
from parts import echo, idle
from torch import nn
from torch.utils.data import DataLoader

from stoker import Engine, Events, Extension, report
from stoker.extensions import Checkpoint, EarlyStopping, Evaluate, LogReport, ObserveLR


def run(out, *extensions, epochs, ignore=(), **options):
    trainer = echo(out=out)
    trainer.extend(*extensions, **options)
    trainer.extend(Checkpoint({}, ignore=ignore))
    return trainer.run([1.0], max_epochs=epochs)


def calls_on_a_resume(out, base, overrides_call, **declared):
    calls = []
    members = {"__call__": lambda self, engine: calls.append(1)} if overrides_call else {}
    kind = type("Mine", (base,), members | declared)
    for epochs in (1, 2):
        calls.clear()
        extension = kind(None, calls.append, [0]) if base is Evaluate else kind()
        run(out, extension, epochs=epochs, ignore=["calls", "append*"], trigger=Events.STARTED)
    return len(calls)


@pytest.mark.parametrize(
    ("base", "overrides_call", "declared", "calls"),
    [
        (Extension, True, {}, 1),
        (Extension, True, {"runs_on_resume": False}, 0),
        (Evaluate, True, {}, 1),
        (Evaluate, True, {"runs_on_resume": False}, 0),
        (Evaluate, False, {}, 0),
        (Evaluate, False, {"runs_on_resume": True}, 1),
    ],
)
def test_an_extension_runs_again_on_a_resume_as_it_declares(
    tmp_path, base, overrides_call, declared, calls
):
    assert calls_on_a_resume(tmp_path, base, overrides_call, **declared) == calls


class Count(Extension):
    count = 0

    def __call__(self, engine):
        self.count += 1

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]


def test_a_class_that_is_renamed_keeps_its_state_by_its_key(tmp_path):
    class Renamed(Count):
        state_key = "Count"

    run(tmp_path, Count(), epochs=2)
    run(tmp_path, renamed := Renamed(), epochs=3)
    assert renamed.count == 3


def test_shared_state_is_restored_in_one_process_too(tmp_path):
    class Shared(Count):
        state_is_shared = True

    for epochs in (2, 4):
        first, second = Shared(), Shared()
        second.trigger = (2, "epoch")
        run(tmp_path, first, second, epochs=epochs)
    assert (first.count, second.count) == (4, 2)


def test_any_extension_may_check_the_parameters_and_prevent_a_save(tmp_path):
    class Guard(Extension):
        def before_save(self, engine, parameters):
            if engine.state.epoch == 2:
                raise ArithmeticError(*parameters)

    trainer = idle(out=tmp_path)
    trainer.extend(Guard(), Checkpoint({"model": nn.Linear(1, 1)}))
    with pytest.raises(ArithmeticError, match="'model.weight', 'model.bias'"):
        trainer.run([0], max_epochs=3)
    assert checkpoints_in(tmp_path) == ["000001-iteration-1"]


def test_the_generators_of_an_extensions_own_data_are_saved(tmp_path):
    class Probe(Extension):
        def __init__(self):
            generator, self.seen = torch.Generator().manual_seed(0), []
            self.owned_data = DataLoader(range(99), shuffle=True, generator=generator)

        def __call__(self, engine):
            self.seen.append(next(iter(self.owned_data)).item())

    run(tmp_path / "unbroken", unbroken := Probe(), epochs=4)
    run(tmp_path, Probe(), epochs=2)
    run(tmp_path, resumed := Probe(), epochs=4, ignore=["probe.seen"])
    assert resumed.seen == unbroken.seen[2:] != unbroken.seen[:2]


def test_a_subclass_of_a_built_in_cannot_reset_the_model_or_its_own_state_on_a_resume(tmp_path):
    class Resetting(LogReport):
        def attach(self, engine):
            super().attach(engine)
            engine.add_event_handler(Events.STARTED, self.reset_all)

        def reset_all(self):
            self.rows = 0
            nn.init.zeros_(self.model[0].weight)

        def __call__(self, engine):
            super().__call__(engine)
            self.rows += 1

        def state_dict(self):
            return super().state_dict() | {"own": self.rows}

        def load_state_dict(self, state):
            super().load_state_dict(state)
            self.rows = state["own"]

    def script(out, epochs):
        job, log = Job(lambda: DataLoader(Samples(), 5), out), Resetting(trigger=(3, "iteration"))
        log.model = job.model
        job.trainer.extend(log)
        return job.run(max_epochs=epochs), log.rows, [row["loss"] for row in log.log]

    script(tmp_path, 2)
    assert script(tmp_path, 4) == script(tmp_path / "unbroken", 4)


def test_a_subclass_of_a_built_in_may_report_a_monitored_key_late():
    class Later(Evaluate):
        def __call__(self, engine):
            if engine.state.epoch > 1:
                report({"score": 1})

    trainer = idle()
    trainer.extend(Later(None, float, [0]), EarlyStopping(maximize="score", patience=1))
    assert trainer.run([0], max_epochs=9).epoch == 3


@pytest.mark.parametrize("saves_it", [False, True])
def test_an_extension_that_holds_the_optimizer_counts_only_if_it_saves_it(
    tmp_path, recwarn, saves_it
):
    class Saving(ObserveLR):
        def state_dict(self):
            return {"optimizer": optimizer.state_dict()}

    model = make_model()
    optimizer = torch.optim.SGD(model.parameters())
    trainer = Engine(lambda batch: optimizer.step(), out=tmp_path)
    trainer.extend((Saving if saves_it else ObserveLR)(optimizer), Checkpoint({"model": model}))
    trainer.run([0, 0])
    assert ["not given to Checkpoint" in str(w.message) for w in recwarn] == [True] * (not saves_it)


@pytest.mark.parametrize("is_in_model", [False, True])
@pytest.mark.parametrize("method", ["update", "forward"])
def test_a_metric_collection_is_saved(tmp_path, is_in_model, method):
    scores, labels = torch.rand(2, 6, 8, generator=torch.Generator().manual_seed(0))
    batches = list(zip(scores, (labels > 0.5).long(), strict=True))

    def collection():
        kinds = torchmetrics.Accuracy, torchmetrics.Precision, torchmetrics.AUROC
        return torchmetrics.MetricCollection([kind("binary") for kind in kinds])

    for iterations in (2, 4, 6):
        metrics = collection()
        trainer = Engine(lambda batch, m=metrics: getattr(m, method)(*batch), out=tmp_path)
        trainer.extend(Checkpoint({"it": nn.ModuleList([metrics]) if is_in_model else metrics}))
        trainer.run(batches, max_iters=iterations)
    expected = collection()
    expected.update(scores.flatten(), (labels > 0.5).long().flatten())
    torch.testing.assert_close(metrics.compute(), expected.compute())


def test_a_subclass_of_a_built_in_does_not_cut_short_the_wait_for_a_key():
    class Mine(LogReport):
        pass

    trainer = Engine(lambda engine, batch: {"reward": 1} if engine.state.epoch > 1 else {"x": 0})
    trainer.extend(Mine(log_name=None), EarlyStopping(maximize="reward", patience=1))
    assert trainer.run([0], max_epochs=9).epoch == 3


def test_a_monitor_that_is_renamed_keeps_its_best(tmp_path):
    class Renamed(EarlyStopping):
        state_key = "EarlyStopping"

    run(tmp_path, EarlyStopping(minimize="loss", patience=3), epochs=2)
    assert run(tmp_path, Renamed(minimize="loss", patience=3), epochs=9).epoch == 4


def test_an_evaluators_handler_may_ask_for_a_checkpoint(tmp_path):
    trainer, evaluator = idle(out=tmp_path), echo()
    checkpoint = Checkpoint({}, trigger=(9, "epoch"), keep=None)
    evaluator.add_event_handler(Events.COMPLETED, checkpoint.__call__)
    trainer.extend(Evaluate(None, evaluator, [1.0]), checkpoint)
    trainer.run([0], max_epochs=3)
    assert [name[-1] for name in checkpoints_in(tmp_path)] == ["1", "2", "3"]


def test_on_an_extended_run_started_sees_the_log_without_the_row_that_is_taken_back(tmp_path):
    seen = []
    for epochs in (1, 2):
        trainer, log = echo(out=tmp_path), LogReport(trigger=(2, "iteration"))
        trainer.extend(log, Checkpoint({}, ignore=["seen"]))
        trainer.add_event_handler(Events.STARTED, lambda log=log: seen.append(len(log.log)))
        trainer.run([1.0] * 3, max_epochs=epochs)
    assert seen == [0, 1]
