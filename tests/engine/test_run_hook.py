"""A user's own extension saves and resumes a run, through the interfaces that Checkpoint uses."""

import itertools

import pytest
import torch
from jobs import Killed, bits, kill, make_model, sample
from parts import echo, idle, read_rows, timeless

from stoker import Engine, Events, Extension
from stoker.engine import RunHook
from stoker.extensions import Checkpoint, EarlyStopping, LogReport

BATCHES = [sample(index)[None] for index in range(4)]


class SaveToOneFile(Extension, RunHook):
    trigger = (3, "iteration")

    def __init__(self, *objects):
        self.objects, self.run_hook = objects, self

    def __call__(self, engine):
        engine.control.request("save")

    def parts(self, engine):
        return [*self.objects, engine.loop.state, engine.loop.reports, *engine.extensions]

    def has_saved_run(self, engine):
        return (engine.out / "run.pt").exists()

    def restore(self, engine, data):
        if self.has_saved_run(engine):
            states, fetcher, rng_state = torch.load(engine.out / "run.pt")
            for part, state in zip(self.parts(engine), states, strict=True):
                part.load_state_dict(state)
            engine.loop.fetcher.restore(fetcher, itertools.islice(data, fetcher["taken"], None))
            torch.set_rng_state(rng_state)
        return True

    def safe_point(self, engine, save):
        if save:
            states = [part.state_dict() for part in self.parts(engine)]
            with engine.files.write("run.pt") as file:
                torch.save([states, engine.loop.fetcher.state_dict(), torch.get_rng_state()], file)
        return save


class Script:
    def __init__(self, out):
        torch.manual_seed(0)
        self.model, self.steps = make_model(), 0
        self.optimizer = torch.optim.Adam(self.model.parameters(), lr=0.1)
        self.trainer = Engine(self.step, out=out)
        saver = SaveToOneFile(self.model, self.optimizer)
        self.trainer.extend(LogReport(trigger=(5, "iteration")), saver)

    def step(self, batch):
        self.steps += 1
        self.optimizer.zero_grad()
        loss = self.model(batch).square().mean()
        loss.backward()
        self.optimizer.step()
        return loss

    def run(self):
        metrics = self.trainer.run(BATCHES, max_epochs=4).metrics
        return bits(self.model), metrics, timeless(read_rows(self.trainer.out / "log"))


@pytest.mark.parametrize("killed_at", range(2, 17))
def test_a_users_extension_resumes_a_run_exactly(tmp_path, killed_at):
    broken = Script(tmp_path / "broken")
    broken.trainer.add_event_handler(Events.ITERATION_STARTED(once=killed_at), kill)
    with pytest.raises(Killed):
        broken.run()
    resumed = Script(tmp_path / "broken")
    result = resumed.run()
    assert result == Script(tmp_path / "unbroken").run()
    assert resumed.steps == 16 - (killed_at - 1) // 3 * 3
    plain = Script(tmp_path / "plain")
    for batch in BATCHES * 4:
        plain.step(batch)
    assert result[0] == bits(plain.model)


class Closes(Extension):
    count = 0

    def close(self):
        self.count += 1


@pytest.mark.parametrize("stop", [2, 4])
def test_a_request_to_suspend_saves_closes_and_returns_without_an_event(tmp_path, stop):
    first, closes, fired = Script(tmp_path), Closes(), []
    trainer = first.trainer
    trainer.extend(closes)
    trainer.add_event_handler(
        Events.ITERATION_STARTED(once=stop), trainer.control.request, reason="suspend"
    )
    for event in (Events.TERMINATE, Events.INTERRUPT, Events.COMPLETED, Events.EXCEPTION_RAISED):
        trainer.add_event_handler(event, lambda *_: fired.append(trainer.last_event_name))
    assert trainer.run(BATCHES, max_epochs=4).iteration == stop
    assert (closes.count, fired) == (1, [])

    second = Script(tmp_path)
    second.trainer.extend(Closes())
    assert second.run() == Script(tmp_path / "unbroken").run()
    assert second.steps == 16 - stop


def test_checkpoint_suspends_too_and_the_same_engine_goes_on(tmp_path):
    trainer = echo(out=tmp_path)
    trainer.extend(Checkpoint({}, trigger=(9, "epoch")))
    trainer.add_event_handler(
        Events.ITERATION_STARTED(once=2), trainer.control.request, reason="suspend"
    )
    assert trainer.run([1.0, 2.0, 6.0]).iteration == 2
    assert trainer.run([1.0, 2.0, 6.0]).metrics == {"loss": 3}


def test_the_hook_is_called_in_order_and_only_at_safe_points():
    calls = []

    class Hook(RunHook):
        def restore(self, engine, data):
            calls.append("restore")
            return True

        def after_started(self, engine):
            calls.append("started")

        def safe_point(self, engine, save):
            calls.append((engine.state.iteration, engine.last_event_name.name, save))

        def finish(self, engine, stopped_early):
            calls.append(("finish", stopped_early))

    trainer, extension = idle(), Extension()
    extension.run_hook = Hook()
    trainer.extend(extension)
    trainer.add_event_handler(
        Events.ITERATION_STARTED(once=[1, 3]), trainer.control.request, reason="save"
    )
    trainer.run(range(3), max_epochs=2)
    points = [(1, "ITERATION_COMPLETED", True), (3, "EPOCH_COMPLETED", True)]
    assert calls == [
        "restore",
        "started",
        *points,
        (6, "EPOCH_COMPLETED", False),
        ("finish", False),
    ]


def test_slips_are_explained(tmp_path):
    trainer = idle(out=tmp_path)
    with pytest.raises(ValueError, match="'halt', not one of .*'stop'"):
        trainer.control.request("halt")
    trainer.extend(SaveToOneFile())
    with pytest.raises(ValueError, match="has a SaveToOneFile already"):
        trainer.extend(Checkpoint({}))


def test_the_record_says_how_each_run_began(tmp_path):
    starts = []

    def make(*extensions):
        trainer = idle(out=tmp_path)
        trainer.extend(*extensions)
        trainer.add_event_handler(Events.STARTED, lambda e: starts.append(e.run_record.start))
        return trainer

    trainer = make()
    for epochs in (1, 2, 2):
        trainer.run([0], max_epochs=epochs)
    for epochs in (1, 2):
        make(Checkpoint({}, ignore=["starts"])).run([0], max_epochs=epochs)
    assert starts == ["fresh", "continued", "fresh", "fresh", "resumed"]


def test_a_monitor_that_is_attached_again_in_one_run_keeps_its_progress():
    trainer, stopper = echo(), EarlyStopping(minimize="loss", patience=3)
    trainer.extend(stopper)

    @trainer.on(Events.EPOCH_STARTED(once=3))
    def attach_again():
        trainer.remove_event_handler(stopper, Events.EPOCH_COMPLETED)
        trainer.extend(stopper)

    assert trainer.run([1.0], max_epochs=9).epoch == 4
