import collections
import dataclasses
import fractions
import math
import threading
import tracemalloc
import weakref

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from parts import column, echo, idle
from torch.nn.utils.rnn import pack_sequence

from stoker import Engine, Events, Window, report
from stoker.extensions import LogReport
from stoker.media import Histogram, Image, Text, Vector


def means_of(step, data=(0,)):
    return Engine(step).run(data).metrics


def test_means_are_weighted_by_batch_size():
    batches = torch.tensor([1.0, 1, 1, 1, 0]).split(3)
    assert means_of(lambda batch: {"x": batch.mean()}, batches) == {"x": 0.8}
    assert means_of(lambda batch: report({"x": batch.mean()}), batches) == {"x": 0.8}


Pair = collections.namedtuple("Pair", "name x")


@dataclasses.dataclass
class Record:
    name: str
    x: torch.Tensor


@pytest.mark.parametrize(
    ("batch", "size"),
    [
        (torch.zeros(3, 9), 3),
        (np.zeros((3, 9)), 3),
        ([torch.zeros(3), torch.zeros(9)], 3),
        ((["a"] * 9, torch.tensor(1), [{"x": np.zeros(3)}]), 3),
        (collections.UserDict(ids=torch.zeros(3, 9)), 3),
        (Pair("a", torch.zeros(3)), 3),
        (Record("a", torch.zeros(3)), 3),
        (pack_sequence([torch.zeros(n) for n in (5, 4, 2)]), 3),
        ([1, 2, 3], 1),
        ("text", 1),
        (None, 1),
    ],
)
def test_the_default_weight_is_the_first_tensors_dimension_0(batch, size):
    trainer, weights = Engine(lambda batch: 1.0), []
    trainer.listen(lambda key, value, weight: weights.append(weight))
    trainer.run([batch])
    assert weights == [size]


def test_handlers_weigh_by_the_batch_only_inside_an_iteration():
    trainer, weights = Engine(lambda engine, batch: engine.fire_event("own")), {}
    trainer.register_events("own")
    trainer.listen(lambda key, value, weight: weights.update({key: weight}))
    inside = ["own", "GET_BATCH_COMPLETED", "ITERATION_STARTED", "ITERATION_COMPLETED"]
    outside = ["STARTED", "EPOCH_STARTED", "GET_BATCH_STARTED", "EPOCH_COMPLETED", "COMPLETED"]
    for event in inside + outside:
        trainer.add_event_handler(event, report, {event: 0})
    trainer.add_event_handler((1, "iteration"), report, {"iteration tuple": 0})
    trainer.add_event_handler((1, "epoch"), report, {"epoch tuple": 0})
    trainer.run([torch.zeros(7)])
    assert weights == {
        **dict.fromkeys([*inside, "iteration tuple"], 7),
        **dict.fromkeys([*outside, "epoch tuple"], 1),
    }


@given(
    st.lists(
        st.tuples(st.floats(-6e4, 6e4, width=16), st.integers(1, 1000), st.booleans()), min_size=1
    ),
    st.sampled_from([torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.int32]),
)
def test_means_are_as_exact_as_float64_sums(reports, dtype):
    values = [torch.tensor(value).to(dtype) for value, _, _ in reports]

    def step(i):
        _, weight, as_tensor = reports[i]
        report({"x": values[i]}, weight=torch.tensor(weight) if as_tensor else weight)

    weights = [weight for _, weight, _ in reports]
    exact = sum(fractions.Fraction(v.item()) * w for v, w in zip(values, weights, strict=True))
    mean = means_of(step, range(len(reports)))["x"]
    assert mean == pytest.approx(float(exact / sum(weights)), rel=1e-13, abs=1e-10)


def test_ten_thousand_ones_in_bfloat16_average_to_one():
    one, three = torch.tensor([1, 3], dtype=torch.bfloat16)
    assert means_of(lambda i: one, range(10_000)) == {"loss": 1.0}
    assert means_of(lambda i: three if i % 2 else one, range(10_000)) == {"loss": 2.0}


def test_the_mean_of_a_constant_is_that_constant():
    assert means_of(lambda batch: 0.1, [torch.zeros(3)] * 45) == {"loss": 0.1}


def test_a_key_on_some_iterations_is_the_mean_of_those():
    means = means_of(lambda i: {"all": i} | ({"odd": i} if i % 2 else {}), range(4))
    assert means == {"all": 1.5, "odd": 2.0}


@pytest.mark.parametrize(
    "value",
    [
        1,
        True,
        np.float32(1),
        np.int8(1),
        np.True_,
        np.array(1.0),
        np.ones((1, 1)),
        fractions.Fraction(1),
        torch.ones(1),
        torch.ones(1, 1, 1, dtype=torch.int64),
        torch.tensor(True),
        torch.nn.Parameter(torch.ones(1)),
    ],
)
def test_report_takes_any_one_number(value):
    mean = means_of(lambda batch: report({"x": value}))["x"]
    assert (type(mean), mean) == (float, 1.0)


@pytest.mark.parametrize("how", ["reported", "returned"])
def test_a_loss_is_logged_and_its_graph_is_freed(how):
    class Marker:
        pass

    weight, markers, alive = torch.ones(1, requires_grad=True), [], []

    def step(batch):
        alive.append(sum(marker() is not None for marker in markers))
        loss = (weight * 2).sum()
        loss.grad_fn.metadata["marker"] = marker = Marker()
        markers.append(weakref.ref(marker))
        return report({"loss": loss.reshape(1)}) if how == "reported" else {"loss": loss}

    trainer, log = Engine(step), LogReport(log_name=None)
    trainer.extend(log)
    trainer.run(range(4))
    assert alive == [0, 0, 0, 0]
    assert column(log.log, "loss") == [2.0]


@pytest.mark.parametrize("total", [torch.zeros(()), np.zeros(1)])
def test_a_value_counts_as_it_was_when_reported(total):
    def step(batch):
        total[...] += 1
        report({"x": total})

    assert means_of(step, range(3)) == {"x": 2.0}


@pytest.mark.parametrize(
    ("value", "shown"),
    [
        (torch.zeros(8), r"shape \(8,\)"),
        (np.zeros((2, 2)), r"shape \(2, 2\)"),
        (torch.zeros(0), r"shape \(0,\)"),
        (torch.tensor(1j), "complex"),
        ("hello", "'hello'"),
        (None, "None"),
        ([1.0], r"\[1.0\]"),
    ],
)
def test_what_cannot_be_averaged_is_explained(value, shown):
    with pytest.raises((TypeError, ValueError), match=rf"{shown}.* for 'x'.*\.mean\(\).*Vector"):
        means_of(lambda batch: report({"x": value}))


@pytest.mark.parametrize(
    ("call", "fix"),
    [
        (lambda: report(0.5), r'\{"loss": loss\}'),
        (lambda: report({0: 0.5}), "strings"),
        (lambda: report({"x": 1}, weight=-1), "not negative"),
        (lambda: report({"x": 1}, weight=math.nan), "finite"),
        (lambda: report({"x": 1}, weight=torch.ones(4)), r"mask.sum\(\)"),
    ],
)
def test_other_bad_reports_are_explained(call, fix):
    with pytest.raises((TypeError, ValueError), match=fix):
        means_of(lambda batch: call())


def test_a_report_without_weight_does_not_spoil_the_mean():
    assert means_of(lambda b: report({"x": b[0]}, weight=b[1]), [(math.nan, 0), (3, 2)]) == {"x": 3}


def test_only_the_numbers_in_an_output_count():
    output = {"a": 1, "b": np.float16(2), "c": torch.tensor(3), "text": "x", "none": None, 5: 1.0}
    output |= {"logits": torch.zeros(4), "prediction": torch.zeros(1), "list": [1]}
    assert means_of(lambda batch: output) == {"a": 1, "b": 2, "c": 3}
    assert means_of(lambda batch: torch.tensor(4)) == {"loss": 4}
    assert means_of(lambda batch: (1.0, 2.0)) == means_of(lambda batch: torch.ones(3)) == {}


def test_a_returned_loss_with_a_dimension_is_explained_once():
    with pytest.warns(UserWarning, match=r"'loss'.*shape \(1,\).*squeeze") as caught:
        means_of(lambda batch: {"loss": torch.ones(1)}, [torch.zeros(4)] * 3)
    assert len(caught) == 1


def test_a_loss_that_is_reported_with_a_weight_and_returned_counts_once():
    def step(batch):
        loss, tokens = batch
        report({"loss": loss}, weight=tokens)
        return loss

    assert means_of(step, [(1.0, 9), (0.0, 1)]) == {"loss": 0.9}


def test_outside_a_run_report_does_nothing():
    trainer = echo()
    trainer.add_event_handler(Events.ITERATION_COMPLETED(once=1), trainer.interrupt)
    trainer.run([1, 3])
    report({"loss": 100, "not a number": None})
    assert trainer.run([1, 3]).metrics == {"loss": 2}


def test_reports_go_to_the_innermost_engine():
    inner = Engine(lambda batch: report({"inner": 1}))

    def step(batch):
        inner.run([0])
        report({"outer": 2})

    assert means_of(step) == {"outer": 2}
    assert inner.state.metrics == {"inner": 1}


def test_engines_in_threads_keep_their_reports_apart():
    in_step, results = threading.Barrier(2, timeout=30), {}

    def train(value):
        def step(batch):
            in_step.wait()
            report({"x": value})
            in_step.wait()

        results[value] = means_of(step, range(3))

    threads = [threading.Thread(target=train, args=[value]) for value in (1, 5)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert results == {1: {"x": 1}, 5: {"x": 5}}


def test_a_compiled_model_may_report_and_is_not_recompiled_for_it():
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    @torch.compile(backend=backend)
    def model(x):
        y = x * 2
        report({"mean": y.mean()})
        return y + 1

    assert means_of(model, [torch.full((2,), float(i)) for i in range(20)]) == {"mean": 19.0}
    assert len(graphs) <= 2


def test_an_epochs_means_are_there_before_its_handlers_and_replace_the_last_ones():
    def step(engine, batch):
        return {"loss": engine.state.iteration} | ({"warmup": 1} if engine.state.epoch == 1 else {})

    trainer, seen = Engine(step), []
    first = Events.EPOCH_COMPLETED(priority=math.inf)
    trainer.add_event_handler(first, lambda: seen.append(dict(trainer.state.metrics)))
    trainer.run(range(2), max_epochs=2)
    assert seen == [{"loss": 1.5, "warmup": 1}, {"loss": 3.5}]


def test_a_mean_never_replaces_what_a_handler_wrote():
    trainer, log = echo(), LogReport(log_name=None)
    trainer.extend(log)
    trainer.add_event_handler(
        Events.EPOCH_STARTED(once=2), lambda: trainer.state.metrics.update(loss="mine")
    )
    assert trainer.run([1, 3], max_epochs=3).metrics == {"loss": "mine"}
    assert column(log.log, "loss") == [2, 2, 2]


def test_later_handlers_see_what_a_handler_reported():
    trainer, seen = idle(), []
    trainer.add_event_handler(Events.EPOCH_COMPLETED, lambda e: report({"score": e.state.epoch}))
    trainer.add_event_handler(Events.EPOCH_COMPLETED, seen.append, trainer.live.metrics["score"])
    trainer.run([0], max_epochs=2)
    assert seen == [1, 2]


def test_memory_does_not_grow_with_the_window():
    loss, sizes = torch.tensor(0.5), []
    trainer = Engine(lambda i: {"loss": loss * i, "sample": Text("x" * 100)})
    trainer.extend(LogReport(log_name=None))

    @trainer.on(Events.ITERATION_COMPLETED(once=[1000, 11_000]))
    def measure():
        sizes.append(tracemalloc.get_traced_memory()[0])

    tracemalloc.start()
    try:
        trainer.run(range(11_000))
    finally:
        tracemalloc.stop()
    assert sizes[1] - sizes[0] < 5000  # Half a byte per iteration.


@given(st.lists(st.floats(-1e9, 1e9), min_size=1), st.data())
def test_a_saved_window_goes_on_to_the_same_bits(values, data):
    cut = data.draw(st.integers(0, len(values)))
    whole, first, second = Window(), Window(), Window()
    for value in values[:cut]:
        first.add("x", value, 3)
    second.load_state_dict(first.state_dict())
    for value in values[cut:]:
        second.add("x", value, 3)
    for value in values:
        whole.add("x", value, 3)
    assert second.means() == whole.means()


@pytest.mark.parametrize("wrapper", [Vector, Image, Histogram])
def test_media_hold_a_copy_without_a_graph(wrapper):
    tensor, array = torch.ones(1, 3, requires_grad=True) * 1, np.ones((1, 3))[:, ::-1]
    wrapped = [wrapper(tensor), wrapper(array)]
    tensor += 1
    array += 1
    assert [(m.value.sum().item(), m.value.requires_grad) for m in wrapped] == [(3, False)] * 2


@pytest.mark.parametrize(
    ("wrapper", "value", "fix"),
    [
        (Vector, torch.ones(2, 2), "Flatten"),
        (Image, torch.ones(4), "Reshape"),
        (Histogram, ["a"], "real numbers"),
        (Text, 3, "str"),
    ],
)
def test_media_refuse_what_they_cannot_show(wrapper, value, fix):
    with pytest.raises((TypeError, ValueError), match=fix):
        wrapper(value)


def test_the_weight_is_that_of_the_batch_as_the_step_got_it():
    batches = [{"x": x} for x in torch.tensor([1.0, 1, 1, 1, 0]).split(3)]
    assert means_of(lambda batch: batch.pop("x").mean(), batches) == {"loss": 0.8}


@pytest.mark.parametrize("trigger", [Events.ITERATION_COMPLETED, (1, "iteration")])
def test_a_handlers_reports_end_as_their_mean(trigger):
    trainer = idle()
    trainer.add_event_handler(trigger, lambda engine: report({"x": engine.state.batch}))
    assert trainer.run([1, 2, 9]).metrics == {"x": 4}


@pytest.mark.parametrize("second", [torch.tensor(2), torch.tensor(2.0).to_sparse(), 2.0])
def test_a_key_may_change_its_form_from_one_iteration_to_the_next(second):
    values = [torch.tensor(1.0), second, torch.tensor(6.0), torch.ones(9), torch.tensor(3.0)]
    state = Engine(lambda i: {"x": values[i]}).run(range(5))
    assert state.metrics == {"x": 3}
