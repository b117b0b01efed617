import time

import pytest
from hypothesis import given
from hypothesis import strategies as st
from parts import idle

from stoker import Engine, Events, Priority


def firings(trigger, data, **limits):
    trainer, seen = idle(), []
    trainer.add_event_handler(
        trigger, lambda e: seen.append((e.state.iteration, e.last_event_name.name[0]))
    )
    trainer.run(data, **limits)
    return seen


class Unsized:
    def __init__(self, size):
        self.size = size

    def __iter__(self):
        return iter(range(self.size))


@given(period=st.integers(1, 7), size=st.integers(1, 6), sized=st.booleans())
def test_an_iteration_tuple_fires_once_per_period_and_waits_for_the_epochs_end(period, size, sized):
    data = range(size) if sized else Unsized(size)
    expected = [
        (n, "E" if n % size == 0 and (sized or n > size) else "I")
        for n in range(period, 4 * size + 1, period)
    ]
    assert firings((period, "iteration"), data, max_epochs=4) == expected


@pytest.mark.parametrize("trigger", [(2, "epoch"), [2, "epoch"], (2, "epochs"), (2.0, "Epoch")])
def test_spellings_of_an_epoch_trigger(trigger):
    assert firings(trigger, range(3), max_epochs=5) == [(6, "E"), (12, "E")]


@pytest.mark.parametrize(
    "trigger",
    [
        (0, "epoch"),
        (0.5, "epoch"),
        (-1, "iteration"),
        (1, "step"),
        ("epoch", 1),
        (0, "second"),
        (float("nan"), "second"),
        (1,),
        [Events.STARTED, Events.COMPLETED],
        5,
        "epoch",
        lambda trainer: True,
    ],
)
def test_a_bad_trigger_shows_the_valid_forms(trigger):
    with pytest.raises(ValueError, match=r'\((n|1), "epoch"\)'):
        idle().add_event_handler(trigger, print)


def test_a_waiting_tuple_takes_its_place_by_priority():
    trainer, seen = idle(), []

    def reader():
        seen.append("tuple")

    reader.priority = Priority.READER
    trainer.add_event_handler((2, "iteration"), reader)
    trainer.add_event_handler(Events.EPOCH_COMPLETED(priority=0), seen.append, "last")
    trainer.add_event_handler(Events.EPOCH_COMPLETED, seen.append, "editor")
    trainer.run(range(2))
    assert seen == ["editor", "tuple", "last"]


@pytest.mark.parametrize(
    ("stop", "at", "expected"),
    [
        (lambda e: e.terminate(), 4, ["iteration", "epoch", "TERMINATE"]),
        (lambda e: e.terminate(), 3, ["TERMINATE"]),
        (lambda e: e.terminate_epoch(), 4, ["iteration", "epoch", "EPOCH_COMPLETED"]),
        (lambda e: e.terminate_epoch(), 3, ["epoch", "EPOCH_COMPLETED"]),
        (lambda e: e.terminate_epoch(True), 4, ["iteration"]),
    ],
)
def test_a_waiting_tuple_fires_though_the_epoch_is_cut_off(stop, at, expected):
    trainer, seen = idle(), []
    trainer.add_event_handler((4, "iteration"), seen.append, "iteration")
    trainer.add_event_handler((1, "epoch"), seen.append, "epoch")
    for event in (Events.EPOCH_COMPLETED, Events.TERMINATE):
        trainer.add_event_handler(event, seen.append, event.name)
    trainer.add_event_handler(Events.ITERATION_COMPLETED(once=at), stop)
    trainer.run(range(4))
    assert seen == expected


def test_a_time_trigger_fires_as_each_period_passes(monkeypatch):
    now = [100.0]
    monkeypatch.setattr(time, "perf_counter", lambda: now[0])

    def step(seconds):
        now[0] += seconds

    trainer, seen = Engine(step), []
    trainer.add_event_handler((1.5, "second"), seen.append, trainer.live.iteration)
    trainer.run([1, 1, 0.5, 0.5, 10, 0.25, 1])  # The clock reads 1, 2, 2.5, 3, 13, 13.25, 14.25.
    assert seen == [2, 4, 5, 7]

    now[0] += 1000
    trainer.run([1, 1])
    assert seen[4:] == [2]


def test_removing_a_tuple_removes_both_its_halves():
    trainer, seen = idle(), []
    trainer.add_event_handler((1, "iteration"), seen.append, 1)
    trainer.remove_event_handler(seen.append, Events.ITERATION_COMPLETED)
    trainer.run(range(2))
    assert seen == []
