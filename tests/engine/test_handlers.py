"""Handlers as users write them."""

import collections
import copy
import functools
import io
from unittest.mock import MagicMock, Mock

import pytest
import torch
from parts import idle, sgd

import stoker
from stoker import Engine, EventEnum, Events, Priority, State

END = Events.EPOCH_COMPLETED


@pytest.mark.parametrize("counter", ["epoch", "iteration"])
@pytest.mark.parametrize("style", ["positional", "keyword", "partial", "two events"])
def test_a_counter_passed_by_value_stays_0_and_warns_once(counter, style):
    trainer, seen = idle(), []
    value = getattr(trainer.state, counter)

    def note(n):
        seen.append(n)

    with pytest.warns(UserWarning, match=f"trainer.live.{counter}") as caught:
        if style == "positional":
            trainer.add_event_handler(END, note, value)
        elif style == "keyword":
            trainer.add_event_handler(END, note, n=value)
        elif style == "partial":
            trainer.add_event_handler(END, functools.partial(note, value))
        else:
            trainer.add_event_handler(END(every=2) | END(once=[1, 3]), note, value)
    trainer.run([0], max_epochs=3)

    assert seen == [0, 0, 0]
    assert [warning.filename for warning in caught] == [__file__]


def test_a_literal_0_does_not_warn():
    trainer, seen = idle(), []
    trainer.add_event_handler(END, seen.append, 0)
    trainer.run([0])
    assert seen == [0]


def test_the_marked_0_does_not_reach_saved_state():
    trainer = idle()
    trainer.state.best_epoch = trainer.state.epoch
    trainer.state_dict_user_keys.append("best_epoch")
    file = io.BytesIO()
    torch.save(trainer.state_dict(), file)
    file.seek(0)

    saved = torch.load(file, weights_only=True)
    assert type(saved["iteration"]) is type(saved["best_epoch"]) is int
    assert type(copy.deepcopy(trainer.state).epoch) is int


def test_live_arguments_are_read_at_each_call():
    trainer, seen = Engine(lambda batch: batch), []
    trainer.add_event_handler(
        END,
        lambda epoch, loss, *, twice: seen.append((epoch, loss, twice)),
        trainer.live.epoch,
        trainer.live.metrics["loss"],
        twice=stoker.live(lambda: 2 * trainer.state.iteration),
    )
    trainer.run([1, 2], max_epochs=3)
    assert seen == [(1, 1.5, 4), (2, 1.5, 8), (3, 1.5, 12)]


def test_an_evaluator_can_be_given_the_trainers_live_epoch():
    trainer, evaluator, seen = idle(), idle(), []
    evaluator.add_event_handler(Events.COMPLETED, seen.append, trainer.live.epoch)
    trainer.add_event_handler(END, lambda: evaluator.run([0]))
    trainer.run([0], max_epochs=3)
    assert seen == [1, 2, 3]


def test_slips_with_live_values_are_explained():
    trainer = idle()
    with pytest.raises(TypeError, match="stoker.live"):
        f"epoch {trainer.live.epoch}"
    with pytest.raises(TypeError, match="stoker.live"):
        trainer.live.epoch + 1
    with pytest.raises(TypeError, match="lambda"):
        stoker.live(3)
    with pytest.raises(TypeError, match="List it after the handler"):
        trainer.add_event_handler(END, functools.partial(print, trainer.live.epoch))
    with pytest.warns(UserWarning, match="Did you mean live.epoch"):
        trainer.add_event_handler(END, print, trainer.live.epochs)


@pytest.mark.parametrize("result", [None, 0.5, {"loss": 1}])
def test_a_handler_that_was_called_is_explained(result):
    with pytest.raises(TypeError, match="EPOCH_COMPLETED.*drop the parentheses"):
        idle().add_event_handler(END, result)


def passing_on(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        return function(*args, **kwargs)

    return wrapper


ENGINE = "the engine"
BINDINGS = [
    ("engine", (), {}, {"engine": ENGINE}),
    ("", (), {}, {}),
    ("engine, a, b", (1, 2), {}, {"engine": ENGINE, "a": 1, "b": 2}),
    ("a, b", (1, 2), {}, {"a": 1, "b": 2}),
    ("whatever", (), {}, {"whatever": ENGINE}),
    ("x, a", (1,), {}, {"x": ENGINE, "a": 1}),
    ("x, a", (), {"a": 1}, {"x": ENGINE, "a": 1}),
    ("a, x", (), {"a": 1}, {"a": 1, "x": ENGINE}),
    ("*, x", (), {}, {"x": ENGINE}),
    ("a, engine", (1,), {}, {"a": 1, "engine": ENGINE}),
    ("a, engine=None", (1,), {}, {"a": 1, "engine": ENGINE}),
    ("engine, scale=2", (1,), {}, {"engine": ENGINE, "scale": 1}),
    ("trainer, scale=2", (1,), {}, {"trainer": ENGINE, "scale": 1}),
    ("e: Engine, scale=2", (1,), {}, {"e": ENGINE, "scale": 1}),
    ("e: 'stoker.Engine', scale=2", (1,), {}, {"e": ENGINE, "scale": 1}),
    ("data, scale=2", (), {"data": 1}, {"data": 1, "scale": 2}),
    ("epoch=None", (), {}, {"epoch": None}),
    ("e=5", (), {}, {"e": 5}),
    ("a=1, b=2", (7,), {}, {"a": 7, "b": 2}),
    ("engine=None", (), {}, {"engine": ENGINE}),
    ("e: Engine | None = None", (), {}, {"e": ENGINE}),
    ("verbose=False, trainer=None", (), {}, {"verbose": False, "trainer": ENGINE}),
    ("*args", (1,), {}, {"args": (ENGINE, 1)}),
]


@pytest.mark.parametrize("decorated", [False, True])
@pytest.mark.parametrize("way", ["method", "decorator"])
@pytest.mark.parametrize(("parameters", "args", "kwargs", "expected"), BINDINGS)
def test_the_engine_goes_where_the_signature_leaves_room(
    parameters, args, kwargs, expected, way, decorated
):
    trainer, scope = idle(), {"Engine": Engine, "calls": []}
    exec(f"def f({parameters}): calls.append(dict(locals()))", scope)
    handler = passing_on(scope["f"]) if decorated else scope["f"]
    if way == "method":
        trainer.add_event_handler(END, handler, *args, **kwargs)
    else:
        assert trainer.on(END, *args, **kwargs)(handler) is handler
    trainer.run([0])

    def named(value):
        if isinstance(value, tuple):
            return tuple(map(named, value))
        return ENGINE if value is trainer else value

    assert [{key: named(v) for key, v in call.items()} for call in scope["calls"]] == [expected]


def test_partials_methods_mocks_and_builtins_work(capsys):
    trainer, seen, queue = idle(), [], collections.deque()
    mock, magic = Mock(), MagicMock()

    class Owner:
        def method(self, engine, tag):
            seen.append((engine, tag))

        def __call__(self):
            seen.append("called")

    trainer.add_event_handler(END, functools.partial(Owner().method, tag="partial"))
    trainer.add_event_handler(END, functools.partial(seen.append, "frozen"))
    trainer.add_event_handler(END, Owner().method, "method")
    trainer.add_event_handler(END, Owner())
    trainer.add_event_handler(END, mock, 1, a=2)
    trainer.add_event_handler(END, magic)
    trainer.add_event_handler(END, queue.append, 3)
    trainer.add_event_handler(END, print, "epoch", trainer.live.epoch)
    trainer.run([0])

    assert seen == [(trainer, "partial"), "frozen", (trainer, "method"), "called"]
    mock.assert_called_once_with(trainer, 1, a=2)
    magic.assert_called_once_with(trainer)
    assert list(queue) == [3]
    assert capsys.readouterr().out == "epoch 1\n"


def test_when_both_bindings_fit_the_engine_goes_first_with_a_warning():
    trainer, seen = idle(), []
    with pytest.warns(UserWarning, match="'data' gets the engine"):
        trainer.add_event_handler(END, lambda data, scale=2: seen.append((data, scale)), "rows")
    trainer.run([0])
    assert seen == [(trainer, "rows")]


def test_another_engine_is_not_displaced():
    trainer, other, seen = idle(), idle(), []
    trainer.add_event_handler(END, lambda evaluator=other: seen.append(evaluator))
    trainer.add_event_handler(END, lambda e, engine: seen.append((e, engine)), other)
    trainer.run([0])
    assert seen == [other, (trainer, other)]


def test_methods_with_optional_parameters_are_called_bare():
    optimizer, model = sgd(), torch.nn.Dropout().eval()
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    trainer = Engine(lambda batch: optimizer.step())
    trainer.add_event_handler(END, scheduler.step)
    trainer.add_event_handler(END, model.train)
    trainer.run([0], max_epochs=3)
    assert optimizer.param_groups[0]["lr"] == 0.125
    assert model.training is True


@pytest.mark.parametrize(
    ("handler", "args"), [(lambda a, b, c: 0, (1,)), (lambda: 0, (1,)), (lambda a, *, b, c: 0, ())]
)
def test_arguments_that_fit_neither_way_fail_on_attaching(handler, args):
    trainer = idle()
    with pytest.raises(ValueError, match="with or without the engine"):
        trainer.add_event_handler(END, handler, *args)
    assert not trainer.has_event_handler(handler)


def test_other_slips_in_attaching_are_explained():
    trainer = idle()

    def generator():
        yield

    async def coroutine():
        pass

    for lazy in (generator, coroutine):
        with pytest.raises(TypeError, match="none of its body"):
            trainer.add_event_handler(END, lazy)
    with pytest.raises(ValueError, match="event comes first"):
        trainer.on(lambda: None)
    with pytest.raises(ValueError, match="event comes first"):
        trainer.add_event_handler(print, END)
    with pytest.raises(ValueError, match="Did you mean 'EPOCH_COMPLETED'"):
        trainer.add_event_handler("epoch_completed", print)
    with pytest.raises(ValueError, match="no counter"):
        trainer.add_event_handler(Events.TERMINATE(every=2), print)
    with pytest.raises(TypeError, match="every=n"):
        END(5)
    with pytest.raises(TypeError, match="only events"):
        END | (1, "epoch")


@pytest.mark.parametrize(
    "arguments",
    [
        {},
        {"every": 0},
        {"every": 1.5},
        {"once": 0},
        {"once": []},
        {"once": [1, -1]},
        {"before": -1},
        {"after": "2"},
        {"every": 2, "once": 3},
        {"event_filter": lambda count: True},
    ],
)
def test_bad_filters_are_refused(arguments):
    with pytest.raises(ValueError, match="|".join(arguments) or "parentheses"):
        END(**arguments)


class Scale(torch.nn.Module):
    def forward(self, x):
        return f"batch {x}"


@pytest.mark.parametrize(
    "step",
    [
        lambda batch: f"batch {batch}",
        lambda batch, scale=1.0: f"batch {batch}",
        lambda batch=None, scale=1.0: f"batch {batch}",
        lambda batch, *rest: f"batch {batch}",
        lambda a, b: f"batch {b}",
        lambda a, b, c=1: f"batch {b}",
        lambda engine, x=None: f"batch {x}",
        lambda *args: f"batch {args[1]}",
        functools.partial(lambda word, x: f"{word} {x}", "batch"),
        passing_on(lambda x: f"batch {x}"),
        Scale(),
    ],
)
def test_the_step_gets_the_batch(step):
    assert Engine(step).run([7]).output == "batch 7"


@pytest.mark.parametrize(
    "step", [lambda: 0, lambda a, b, c: 0, lambda engine: 0, lambda batch, engine: 0]
)
def test_a_step_that_cannot_take_the_batch_is_refused(step):
    with pytest.raises(ValueError, match=r"\(batch\) or \(engine, batch\)"):
        Engine(step)


def test_a_step_that_was_called_is_explained():
    with pytest.raises(ValueError, match="without parentheses"):
        Engine(None)


@pytest.mark.parametrize(
    "handler",
    [
        "lambda engine, iter_counter: seen.append(iter_counter)",
        "lambda iter_counter: seen.append(iter_counter)",
        "lambda engine, count: seen.append(count)",
        "lambda engine: seen.append(engine.state.iteration)",
        "lambda: seen.append(2)",
    ],
)
def test_a_handler_of_a_terminated_epoch_may_take_the_count_or_not(handler):
    trainer, seen = idle(), []
    trainer.add_event_handler(Events.ITERATION_COMPLETED(once=2), trainer.terminate_epoch)
    trainer.add_event_handler(Events.TERMINATE_SINGLE_EPOCH, eval(handler, {"seen": seen}))
    trainer.run(range(5))
    assert seen == [2]


@pytest.mark.parametrize("victim", range(3))
@pytest.mark.parametrize("remover", range(3))
def test_removing_a_handler_while_firing_skips_no_other(remover, victim):
    trainer, seen = idle(), []

    def handler(index):
        seen.append(index)
        if index == remover:
            handles[victim].remove()

    handles = [trainer.add_event_handler(END, handler, index) for index in range(3)]
    trainer.run([0], max_epochs=2)
    assert seen == [0, 1, 2] + [index for index in range(3) if index != victim]


@pytest.mark.parametrize(
    ("priority", "expected"), [(300, "ab" + "Nab"), (200, "abN" * 2), (100, "abN" * 2)]
)
def test_adding_a_handler_while_firing_runs_no_other_twice(priority, expected):
    trainer, seen = idle(), []

    @trainer.on(END)
    def first():
        seen.append("a")
        if trainer.state.epoch == 1:
            trainer.add_event_handler(END(priority=priority), seen.append, "N")

    trainer.add_event_handler(END, seen.append, "b")
    trainer.run([0], max_epochs=2)
    assert "".join(seen) == expected


def test_a_handler_that_reattaches_itself_runs_once_per_event():
    trainer, seen = idle(), []

    @trainer.on(END)
    def again():
        seen.append(trainer.state.epoch)
        trainer.remove_event_handler(again, END)
        trainer.add_event_handler(END, again)

    trainer.run([0], max_epochs=3)
    assert seen == [1, 2, 3]


def test_handles_and_removal():
    trainer, seen = idle(), []
    with trainer.add_event_handler(Events.STARTED | END(every=2), seen.append, "x") as handle:
        assert trainer.has_event_handler(seen.append, END)
        assert not trainer.has_event_handler(seen.append, Events.COMPLETED)
        trainer.run([0], max_epochs=2)
        trainer.remove_event_handler(seen.append, END)
        assert trainer.has_event_handler(seen.append, Events.STARTED)
    handle.remove()
    assert not trainer.has_event_handler(seen.append)
    trainer.run([0], max_epochs=2)
    assert seen == ["x", "x"]
    with pytest.raises(ValueError, match="not found"):
        trainer.remove_event_handler(seen.append, END)


def test_higher_priority_runs_first_and_ties_in_order():
    trainer, seen = idle(), []

    def marked():
        seen.append("attribute")

    marked.priority = 250
    trainer.add_event_handler(END(priority=Priority.READER), seen.append, "reader")
    trainer.add_event_handler(END, seen.append, "plain 1")
    trainer.add_event_handler(END, marked)
    trainer.add_event_handler(END(priority=0), marked)
    trainer.add_event_handler(END(priority=Priority.EDITOR), seen.append, "plain 2")
    trainer.add_event_handler(END(every=2)(priority=Priority.WRITER), seen.append, "writer")
    trainer.run([0], max_epochs=2)

    once = ["attribute", "plain 1", "plain 2", "reader", "attribute"]
    assert seen == [*once, "writer", *once]


class Backprop(EventEnum):
    DONE = "backprop_done"


def test_own_events_count_by_their_own_attribute_and_stay_with_their_engine():
    def step(engine, batch):
        engine.state.passes += 10
        engine.fire_event(Backprop.DONE)

    trainer, seen = Engine(step), []
    trainer.register_events(*Backprop, event_to_attr={Backprop.DONE: "passes"})
    trainer.add_event_handler(Backprop.DONE(every=20), seen.append, trainer.live.passes)
    trainer.run(range(5))

    assert seen == [20, 40]
    assert trainer.state.get_event_attrib_value(Backprop.DONE) == 50
    assert trainer.has_registered_events(Backprop.DONE)
    assert not idle().has_registered_events(Backprop.DONE)
    assert not hasattr(State(), "passes")
    with pytest.raises(RuntimeError, match="Unknown event"):
        State().get_event_attrib_value(Backprop.DONE)
    with pytest.raises(ValueError, match="register_events"):
        idle().fire_event(Backprop.DONE)
    with pytest.raises(TypeError, match=r"\*MyEvents"):
        trainer.register_events(Backprop)


def test_the_step_of_a_scheduled_optimizer_is_called_bare():
    trainer, optimizer = idle(), sgd()
    torch.optim.lr_scheduler.StepLR(optimizer, 1)
    weight = optimizer.param_groups[0]["params"][0]
    weight.grad = torch.ones(1)
    trainer.add_event_handler(Events.ITERATION_COMPLETED(every=2), optimizer.step)
    trainer.run(range(4))
    assert weight.item() == -2


def test_a_modules_method_that_was_called_is_explained():
    with pytest.raises(TypeError, match="drop the parentheses"):
        idle().add_event_handler(END, torch.nn.Linear(1, 1).train())
