"""The protocol that users' extensions and the built-in ones share."""

import contextlib
import io

import pytest
import torch
from parts import column, echo, files_in, idle, read_rows, timeless
from torch import nn

from stoker import Engine, Events, Extension, Priority, Window, extensions, report, sinks


class Recorder(Extension):
    def __init__(self):
        self.window, self.seen = Window(), []

    def attach(self, engine):
        engine.listen(self.window.add, "loss")
        engine.add_event_handler(Events.STARTED, self.seen.append, "start")

    def __call__(self, engine):
        self.seen.append(self.window.means().get("loss"))
        self.window.clear()

    def close(self):
        self.seen.append("close")


@pytest.mark.parametrize(
    ("attach", "means"),
    [
        (lambda engine, it: engine.extend(it), [4]),
        (lambda engine, it: it.attach(engine), [4]),
        (lambda engine, it: engine.extend(it, trigger=(2, "iteration")), [2, 6]),
        (lambda engine, it: engine.add_event_handler(Events.ITERATION_COMPLETED(every=3), it), [3]),
    ],
)
def test_an_extension_is_attached_whole_whichever_way(attach, means):
    trainer, recorder = echo(), Recorder()
    attach(trainer, recorder)
    trainer.run([1, 3, 5, 7])
    assert recorder.seen == ["start", *means, "close"]
    assert (recorder.name, trainer.has_event_handler(recorder)) == ("Recorder", True)


@pytest.mark.parametrize("by", ["handle", "remove_event_handler"])
def test_an_extension_is_removed_whole(by):
    trainer, recorder = echo(), Recorder()
    handle = trainer.add_event_handler(Events.EPOCH_COMPLETED, recorder)
    if by == "handle":
        handle.remove()
    else:
        trainer.remove_event_handler(recorder, Events.EPOCH_COMPLETED)
    trainer.run([1])
    assert (recorder.seen, recorder.window.means(), trainer.handlers()) == ([], {}, [])


@pytest.mark.parametrize("event", [Events.STARTED, Events.EPOCH_STARTED(once=2)])
def test_an_extension_that_joins_a_run_is_started_once(event, tmp_path):
    trainer, recorder = echo(out=tmp_path), Recorder()
    trainer.add_event_handler(event, lambda: trainer.extend(recorder, extensions.LogReport()))
    trainer.run([1], max_epochs=2)
    epochs = [1, 2] if event == Events.STARTED else [2]
    assert recorder.seen == ["start", *[1] * len(epochs), "close"]
    assert column(read_rows(tmp_path / "log"), "epoch") == epochs


def throw(error):
    raise error


@pytest.mark.parametrize(
    "end",
    [
        lambda engine: engine.terminate(skip_completed=True),
        lambda engine: throw(KeyError),
        lambda engine: throw(KeyboardInterrupt),
        lambda engine: throw(SystemExit),
    ],
)
@pytest.mark.parametrize("event", ["STARTED", "ITERATION_STARTED", "COMPLETED"])
def test_close_is_called_once_however_a_run_ends(end, event):
    trainer, recorder = idle(), Recorder()
    trainer.extend(recorder)
    trainer.add_event_handler(event, end)
    with contextlib.suppress(KeyError, KeyboardInterrupt, SystemExit):
        trainer.run([0])
    assert recorder.seen.count("close") == 1


def test_a_paused_run_is_closed_when_it_ends_or_is_given_up():
    trainer, recorder = idle(), Recorder()
    trainer.extend(recorder)
    trainer.add_event_handler(Events.ITERATION_COMPLETED, trainer.interrupt)
    trainer.run([0])
    assert recorder.seen == ["start"]
    trainer.state.max_epochs = None
    trainer.run([0])
    trainer.run([0])
    assert recorder.seen == ["start", "close", "start", None, "close"]


def test_one_failing_close_does_not_keep_others_from_theirs():
    class Broken(Extension):
        def close(self):
            raise OSError("full")

    trainer, before, after = idle(), Recorder(), Recorder()
    trainer.extend(before, Broken(), after)
    with pytest.raises(OSError, match="full"):
        trainer.run([0])
    assert before.seen[-1] == after.seen[-1] == "close"


def test_a_failed_extend_attaches_nothing(tmp_path):
    trainer, log = echo(out=tmp_path), extensions.LogReport()
    with pytest.raises(ValueError, match="both write"):
        trainer.extend(Recorder(), log, extensions.LogReport())
    assert trainer.handlers() == []
    trainer.extend(log)
    trainer.run([1, 2])
    assert column(log.log, "loss") == [1.5]


@pytest.mark.parametrize(
    ("slip", "fix"),
    [
        (lambda e: e.extend(Recorder), r"Create one: Recorder\(...\)"),
        (lambda e: e.add_event_handler(Events.STARTED, Recorder), "Create one"),
        (lambda e: e.extend([Recorder()]), r"extend\(\*extensions\)"),
        (lambda e: e.extend(print), "add_event_handler"),
        (lambda e: e.extend(sinks.Table()), r"LogReport\(to="),
        (lambda e: extensions.LogReport(to=[sinks.Table]), r"Create one: Table\(\)"),
        (lambda e: extensions.LogReport(to=[extensions.ProgressBar()]), "not a sink"),
        (lambda e: e.extend(*[Recorder()] * 2), "attached already"),
        (lambda e: e.add_event_handler(Events.STARTED, Recorder(), 1), "constructor"),
        (lambda e: e.extend(type("Odd", (Extension,), {"priority": "high"})()), "Priority.READER"),
        (lambda e: e.listen(Window()), "window.add"),
        (lambda e: e.listen(print, source="steps"), '"step"'),
    ],
)
def test_slips_are_explained(slip, fix):
    with pytest.raises((TypeError, ValueError), match=fix):
        slip(idle())


def test_a_deferred_call_runs_once_at_its_priority_in_the_same_event():
    trainer, seen = idle(), []

    def later(engine):
        seen.append("deferred")

    later.priority = Priority.READER
    for _ in range(2):
        trainer.add_event_handler(Events.STARTED(priority=300), trainer.defer, later)
    for priority in (200, 100, 0):
        trainer.add_event_handler(Events.STARTED(priority=priority), seen.append, priority)
    trainer.run([0])
    assert seen == [200, 100, "deferred", 0]


def without_times(row):
    return {key: value for key, value in row.items() if not key.startswith("time/")}


def full_job(out):
    torch.manual_seed(0)
    model = nn.Linear(2, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.4, momentum=0.9)
    data = list(torch.randn(10, 2).split(3))

    def loss_of(x):
        return (model(x) - 1).abs().mean()

    def step(x):
        optimizer.zero_grad()
        loss = loss_of(x)
        loss.backward()
        optimizer.step()
        report({"size": len(x)})
        return loss

    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.99)
    parts = [
        ema := extensions.EMA(model, optimizer, decay=0.5),
        extensions.Evaluate(ema, loss_of, data, trigger=(3, "iteration")),
        extensions.Schedule(scheduler, (1, "iteration")),
        extensions.ReduceOnPlateau(
            optimizer, minimize="val/loss", patience=1, cooldown=1, factor=0.8
        ),
        extensions.EarlyStopping(minimize="loss", patience=3, trigger=(5, "iteration")),
        extensions.KeepBest(model, minimize="val/loss"),
        extensions.ObserveLR(optimizer),
        extensions.ParameterStatistics(model),
        extensions.FailOnNonFinite(),
        extensions.ProgressBar(),
        extensions.Timing(),
        extensions.Profile(start=2, iterations=1),
        extensions.LogReport(trigger=(3, "iteration"), postprocess=without_times),
    ]
    need_checkpoints = {"Checkpoint", "TimeLimit"}
    assert {type(part).__name__ for part in parts} == set(extensions.__all__) - need_checkpoints
    trainer = Engine(step, out=out)
    trainer.extend(*parts)
    return trainer, data, [trainer, model, optimizer, *parts]


@pytest.mark.parametrize("epoch", range(1, 7))
def test_every_extension_resumes_from_plain_saved_state(epoch, tmp_path):
    trainer, data, _ = full_job(tmp_path / "unbroken")
    trainer.run(data, max_epochs=8)

    trainer, data, objects = full_job(tmp_path / "resumed")
    file = io.BytesIO()
    trainer.add_event_handler(
        Events.EPOCH_COMPLETED(once=epoch, priority=0),
        lambda: torch.save([each.state_dict() for each in objects], file),
    )
    trainer.add_event_handler(Events.ITERATION_STARTED(once=4 * epoch + 4), throw, KeyError)
    with pytest.raises(KeyError):
        trainer.run(data, max_epochs=8)
    trainer, data, objects = full_job(tmp_path / "resumed")
    states = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    for each, state in zip(objects, states, strict=True):
        each.load_state_dict(state)
    trainer.run(data)

    logs, weights = zip(
        *[
            (timeless(read_rows(tmp_path / run / "log")), torch.load(tmp_path / run / "best.pt"))
            for run in ("unbroken", "resumed")
        ],
        strict=True,
    )
    assert logs[0] == logs[1]
    torch.testing.assert_close(*weights, rtol=0, atol=0)
    profile = ["profile/table.txt", "profile/trace.json"]
    assert files_in(tmp_path / "resumed") == ["best.pt", "log", *profile]


def test_an_extension_that_is_removed_during_an_event_is_not_called_after_its_close():
    trainer, recorder = echo(), Recorder()
    handle = trainer.add_event_handler(Events.EPOCH_COMPLETED, recorder)
    trainer.add_event_handler(Events.EPOCH_COMPLETED(priority=Priority.WRITER), handle.remove)
    trainer.run([1])
    assert recorder.seen == ["start", "close"]


def test_an_extension_of_length_0_owns_the_handlers_that_it_adds():
    class Buffer(Extension):
        def __len__(self):
            return 0

        def attach(self, engine):
            engine.add_event_handler(Events.STARTED, print)

    trainer = echo()
    trainer.add_event_handler(Events.COMPLETED, Buffer()).remove()
    assert trainer.handlers() == []


def test_an_extension_may_attach_another():
    class Bundle(Extension):
        def attach(self, engine):
            recorder.attach(engine)

    trainer, recorder = echo(), Recorder()
    trainer.extend(Bundle())
    trainer.run([1], max_epochs=2)
    assert recorder.seen == ["start", 1, 1, "close"]
