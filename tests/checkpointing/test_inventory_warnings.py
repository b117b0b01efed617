"""What a checkpoint cannot hold is named, with a fix that works. The walk changes nothing."""

import collections
import functools
import io
import itertools
import logging
import random
import sys
import threading
import time
from types import SimpleNamespace

import pandas
import pytest
import torch
from jobs import Samples, bits, make_model, sample
from omegaconf import OmegaConf
from scripts import assert_exact, killed_and_resumed, script, warnings_of
from sklearn.preprocessing import StandardScaler
from torch import nn
from torch.nn.utils import prune
from torch.utils.data import DataLoader
from tqdm import tqdm

from stoker import Engine, Events, Extension
from stoker.extensions import Checkpoint

EACH = Events.ITERATION_COMPLETED
calls = 0


def closure(s):
    count = 0

    def scale():
        nonlocal count
        count += 1
        return count

    s.scale = scale


def global_variable(s):
    global calls
    calls = 0

    def scale():
        global calls
        calls += 1
        return calls

    s.scale = scale


def class_attribute(s):
    class Clock:
        ticks = 0

    s.on(EACH)(lambda: setattr(Clock, "ticks", Clock.ticks + 1))


def default_argument(s):
    s.on(EACH)(lambda seen=[]: seen.append(1))


def handlers_argument(s):
    s.trainer.add_event_handler(EACH, lambda history: history.append(1), [])


def partial_argument(s):
    s.on(EACH)(functools.partial(collections.Counter.update, collections.Counter(), "a"))


def extension(s):
    class Countdown(Extension):
        left = 9

        def __call__(self, engine):
            self.left -= 1

    s.extensions.append(Countdown())


def evaluators_handler(s):
    evaluator, scores = Engine(lambda batch: None), []
    evaluator.add_event_handler(Events.COMPLETED, lambda: scores.append(1))
    s.on(Events.EPOCH_COMPLETED)(lambda: evaluator.run([0]))


def long_list(s):
    labels = [0.0] * 50_000
    s.on(EACH(once=2))(lambda: labels.__setitem__(777, 1.0))


def iterator_of(make):
    def setup(s):
        source = make()
        s.on(EACH)(lambda: next(source))

    return setup


def swap(change):
    def setup(s):
        s.data.dataset.transform = abs
        model, dataset = s.model, s.data.dataset
        s.on(EACH(once=2))(lambda: change(model, dataset))

    return setup


def on_dataset(make, change):
    def setup(s):
        table = s.data.dataset.table = make()
        s.on(EACH(once=2))(lambda: change(table))

    return setup


LOST = {
    "count was 10, and is now 0. Keep it on the state: engine.state.count.": closure,
    "calls was 10, and is now 0": global_variable,
    "Clock.ticks was 10": class_attribute,
    "defaults[0] was a list of 10 items, and is now a list of 0 items": default_argument,
    "args[0] was a list of 10 items": handlers_argument,
    "was a Counter of 1 item": partial_argument,
    'countdown.left was 7, and is now missing. Name it: Checkpoint({..., "countdown"': extension,
    "scores was a list of 2 items": evaluators_handler,
    "labels is a list of 50,000 items, but not as it was": long_list,
    "source is a count": iterator_of(itertools.count),
    "source is a cycle": iterator_of(lambda: itertools.cycle([1, 2, 3])),
    "source is a list_iterator": iterator_of(lambda: iter([0] * 99)),
    "source is a zip": iterator_of(lambda: zip(range(99), itertools.repeat(0))),
    "source is a generator": iterator_of(lambda: (0 for _ in itertools.count())),
    "source is a _SingleProcess": iterator_of(lambda: iter(DataLoader(range(99)))),
    "model[1] was a Tanh, and is now a Dropout": swap(lambda m, d: m.__setitem__(1, nn.Tanh())),
    "data.dataset.transform was": swap(lambda m, d: setattr(d, "transform", lambda x: x)),
    "model[0]._forward_hooks": swap(lambda m, d: m[0].register_forward_hook(lambda *_: None)),
    "model[2].bias is weights": swap(
        lambda m, d: setattr(m[2], "bias", nn.Parameter(m[2].bias.data))
    ),
    "engine.ticks was 10": lambda s: s.on(EACH)(lambda e: setattr(e, "ticks", e.state.iteration)),
    "data.dataset.table is a DataFrame": on_dataset(
        lambda: pandas.DataFrame({"name": ["a", "b"], "label": [0, 0]}),
        lambda table: table.loc.__setitem__((1, "label"), 1),
    ),
    "data.dataset.table is a StandardScaler": on_dataset(
        StandardScaler, lambda scaler: scaler.partial_fit([[1.0]])
    ),
    "data.dataset.table is a DictConfig": on_dataset(
        lambda: OmegaConf.create({"a": {"b": 1}}), lambda config: setattr(config.a, "b", 2)
    ),
    "model[2].bias.mask": swap(lambda m, d: setattr(m[2].bias, "mask", torch.ones(1))),
    "model[2].bias.hooks": swap(lambda m, d: m[2].bias.register_hook(torch.neg)),
}


@pytest.mark.parametrize("expected", LOST)
def test_a_value_that_is_lost_is_named_once_at_the_resume(tmp_path, expected):
    killed, resumed = killed_and_resumed(tmp_path, LOST[expected])
    assert (killed, len(resumed)) == ([], 1)
    assert expected in resumed[0]
    path = resumed[0].rpartition("ignore=[")[2].removesuffix("]).")
    assert killed_and_resumed(tmp_path / "ignored", LOST[expected], ignore=[eval(path)]) == [[], []]


def scaler(s):
    holder = torch.amp.GradScaler("cpu", growth_interval=2)

    @s.on(EACH)
    def grow():
        holder.update(holder.scale(torch.ones(())).item() * 1.1)

    s.scale = lambda: holder.get_scale() / 65536
    return holder


def generator(s):
    holder = random.Random(0)
    s.scale = lambda: holder.random()
    return holder


def teacher(s):
    holder, model = make_model(), s.model
    s.on(EACH)(lambda: holder[2].bias.data.lerp_(model[2].bias.data, 0.5))
    s.scale = lambda: 1 + holder[2].bias.data
    return holder


@pytest.mark.parametrize("setup", [scaler, generator, teacher])
def test_a_state_that_was_not_named_is_warned_about_at_the_first_save(tmp_path, setup):
    [message] = warnings_of(script, tmp_path / "unnamed", setup, stop=1)
    assert 'Name it: Checkpoint({..., "holder": holder}).' in message
    assert len(warnings_of(script, tmp_path / "whole", setup)) == 1
    assert_exact(tmp_path, lambda s: s.named.update(holder=setup(s)), stops=(5,))


def test_a_module_that_the_run_puts_on_the_state_is_warned_about(tmp_path):
    def setup(s):
        s.on(EACH(once=2))(lambda engine: setattr(engine.state, "rival", make_model()))

    killed, resumed = killed_and_resumed(tmp_path, setup)
    assert "engine.state.rival is a Sequential" in killed[0]
    assert "engine.state.rival was a Sequential, and is now missing" in resumed[0]


def test_a_variable_that_has_become_the_named_model_is_said_to_be_that(tmp_path):
    model = make_model()

    def step(batch):
        model[2].bias.data.add_(1)

    def new_trainer():
        trainer = Engine(step, out=tmp_path)
        trainer.extend(Checkpoint({"model": model}))
        return trainer

    trainer = new_trainer()
    trainer.run(range(2), max_epochs=1)
    model = make_model()  # As when a notebook's cell is run again.
    with pytest.warns(UserWarning, match="no checkpoint holds"):
        trainer.run(range(2), max_epochs=2)
    with pytest.warns(UserWarning, match="is now the same object as Checkpoint's model"):
        new_trainer().run(range(2), max_epochs=3)


def test_a_swapped_optimizer_is_named(tmp_path):
    def setup(s):
        optimizer, model = s.optimizer, s.model

        @s.on(EACH(once=2))
        def switch():
            nonlocal optimizer
            optimizer = torch.optim.SGD(model.parameters())

    assert "optimizer was optimizer, and is now" not in killed_and_resumed(tmp_path, setup)[1][0]
    assert "optimizer was a SGD" in killed_and_resumed(tmp_path / "again", setup)[1][0]


CHANGES = {
    "pruning": lambda model: prune.random_unstructured(model[0], "weight", 0.5),
    "a wider layer": lambda model: model.extend([nn.Linear(1, 2).requires_grad_(False)]),
}


@pytest.mark.parametrize("kind", CHANGES)
def test_layers_that_no_rerun_could_load_are_warned_about_at_the_save(tmp_path, kind):
    def setup(s, redoes=False):
        model = s.model
        s.on(EACH(once=2))(lambda: CHANGES[kind](model))
        if redoes:
            s.on(Events.STARTED)(lambda e: e.state.iteration >= 2 and CHANGES[kind](model))

    with pytest.warns(UserWarning, match="changed the layers of 'model', at [03].*STARTED"):
        expected = bits(script(tmp_path / "unbroken", setup).model)
    warnings_of(script, tmp_path, setup, stop=6)
    with pytest.raises(ValueError, match="(?s)does not fit.*had changed its layers"):
        script(tmp_path, setup)
    assert bits(script(tmp_path, lambda s: setup(s, redoes=True)).model) == expected


def test_a_swap_that_started_makes_again_is_exact_and_silent(tmp_path):
    def setup(s):
        model = s.model

        @s.on(Events.STARTED | EACH(once=2))
        def swap_layer(engine):
            if engine.state.iteration >= 2:
                model[1] = nn.Tanh()

    assert_exact(tmp_path, setup, stops=(1, 6))


def test_a_named_loader_that_the_step_reads_from_is_warned_about(tmp_path):
    def setup(s):
        other = s.named["other"] = DataLoader(Samples(99), shuffle=True)
        batches = iter(other)
        s.scale = lambda: next(batches)[0, 0]

    assert "batches is a" in killed_and_resumed(tmp_path, setup)[1][0]


def test_bars_files_loggers_and_values_that_stay_cause_no_warning(tmp_path):
    def setup(s):
        began, logger, file = time.time(), logging.getLogger("script"), io.StringIO()
        frozen, bar, stream = make_model(), None, sys.stderr

        @s.on(Events.EPOCH_STARTED)
        def open_bar():
            nonlocal bar
            bar = tqdm(total=4, file=file)

        @s.on(EACH)
        def show():
            frozen.eval()
            logger.debug("%s %s", time.time() - began, stream)
            print(frozen(torch.ones(3)), file=file)
            if bar is not None:
                bar.update()

    assert killed_and_resumed(tmp_path, setup) == [[], []]


def test_a_package_that_has_the_step_is_the_users_even_if_it_is_installed(tmp_path, monkeypatch):
    folder = tmp_path / "site-packages"
    folder.mkdir()
    source = "count = 0\ndef step(batch):\n    global count\n    count += 1\n"
    for name in ("installed_trainer", "installed_library"):
        (folder / f"{name}.py").write_text(source)
    monkeypatch.syspath_prepend(folder)

    def run(epochs):
        modules = []
        for name in ("installed_trainer", "installed_library"):
            monkeypatch.delitem(sys.modules, name, raising=False)
            modules.append(__import__(name))
        trainer = Engine(modules[0].step, out=tmp_path / "run")
        trainer.add_event_handler(EACH, lambda step=modules[1].step: step(0))
        trainer.extend(Checkpoint({}))
        trainer.run([0], max_epochs=epochs)

    run(2)
    [message] = warnings_of(run, 3)
    assert (message.count("count was 2"), "library" in message) == (1, False)


class Touchy:
    """Fails the test if any of its code runs."""

    __slots__ = ("__dict__", "slot")

    def __init__(self):
        object.__setattr__(self, "slot", 0)

    def __getattribute__(self, name):
        pytest.fail(f"{name} was read")

    def fail(self, *arguments):
        pytest.fail("a method was called")

    value = property(fail)
    __setattr__ = __len__ = __iter__ = __repr__ = __eq__ = __bool__ = __reduce_ex__ = fail
    __hash__ = object.__hash__


class TouchyList(list):
    __len__ = __iter__ = __getitem__ = __repr__ = __eq__ = Touchy.fail


def test_the_walk_runs_no_code_advances_no_iterator_and_draws_no_number(tmp_path):
    class Unread(Samples):
        __getitem__ = Touchy.fail

    def things():
        return [
            *(Touchy(), [Touchy() for _ in range(99)], TouchyList([1]), TouchyList(range(99))),
            *(iter([1, 2]), (n for n in (1, 2)), itertools.count(1), random.Random(1)),
            *(DataLoader(Unread()), threading.Lock(), torch.empty(2, device="meta")),
            *(torch.eye(2).to_sparse(), nn.LazyLinear(1), {Touchy(): 1}, {Touchy()}),
        ]

    def setup(s):
        s.found = [things() for _ in range(4)]
        s.state.things, s.model.things, s.data.dataset.things, hidden = s.found
        s.on(EACH)(lambda: hidden)

    script(tmp_path, setup, stop=6)
    resumed = script(tmp_path, setup)
    for found in resumed.found:
        assert [next(iterator) for iterator in found[4:7]] == [1, 1, 1]
        assert found[7].random() == random.Random(1).random()
    plain = script(tmp_path / "plain", lambda s: [things() for _ in range(4)])
    assert bits(resumed.model) == bits(plain.model)


def test_an_object_that_cannot_be_read_is_passed_over(tmp_path):
    broken = torch.amp.GradScaler("cpu")
    broken.state_dict = lambda: 1 / 0
    assert killed_and_resumed(tmp_path, lambda s: s.on(EACH)(lambda: broken)) == [[], []]


def test_a_chain_without_end_is_cut_and_named(tmp_path):
    def setup(s):
        s.state.chain = None
        for _ in range(5000):
            s.state.chain = SimpleNamespace(next=s.state.chain)

    [message] = warnings_of(script, tmp_path, setup, epochs=1)
    assert "100 deep, and reached that at engine.state.chain.next" in message


SCRIPT_CHANGES = {
    "model[1].p was 0.5, and is now 0.1": lambda s: setattr(s.model[1], "p", 0.1),
    "model[1] was a Dropout, and is now a ReLU": lambda s: s.model.__setitem__(1, nn.ReLU()),
    "data.dataset.augment was True": lambda s: setattr(s.data.dataset, "augment", False),
    "has other code": lambda s: setattr(s, "scale", LAMBDAS[1]),
}
LAMBDAS = [lambda: 1.0, lambda: 2.0]


@pytest.mark.parametrize("epochs", [1, 2], ids=["finished", "extended"])
@pytest.mark.parametrize("expected", SCRIPT_CHANGES)
def test_a_script_that_has_changed_is_told_what(tmp_path, expected, epochs):
    def setup(s):
        s.scale = LAMBDAS[0]

    def changed(s):
        setup(s)
        SCRIPT_CHANGES[expected](s)

    script(tmp_path, setup, epochs=1)
    [message] = warnings_of(script, tmp_path, changed, epochs=epochs)
    assert expected in message
    assert "allow_changes=True" in message


def test_another_folds_data_in_a_finished_folder_is_named(tmp_path):
    def fold(number):
        samples = [sample(index + number) for index in range(100)]
        return lambda s: setattr(s, "data", DataLoader(samples, 25))

    script(tmp_path, fold(1), epochs=1)
    script(tmp_path, fold(1), epochs=1)
    with pytest.warns(UserWarning, match="(?s)data.dataset is a list of 100 .*has finished"):
        script(tmp_path, fold(2), epochs=1)


def test_so_is_data_that_only_loading_can_tell_apart(tmp_path):
    class Mapped(Samples):
        def __init__(self, content):
            super().__init__()
            self.content = memoryview(content)

        def __getitem__(self, index):
            return sample(self.content[0] + index)

    def fold(content):
        return lambda s: setattr(s, "data", DataLoader(Mapped(content), 3, shuffle=True))

    script(tmp_path, fold(b"a"), epochs=1)
    script(tmp_path, fold(b"a"), epochs=1)
    with pytest.warns(UserWarning, match="the data gives other samples"):
        script(tmp_path, fold(b"b"), epochs=1)
