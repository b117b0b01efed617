"""What the run changes on named objects, the data and the state is restored, in place."""

import collections
import dataclasses
import datetime
import enum
import io
import os
import random
from decimal import Decimal
from fractions import Fraction
from pathlib import Path
from types import SimpleNamespace

import ignite.handlers
import numpy as np
import pytest
import torch
from jobs import Samples, make_model, sample
from scripts import assert_exact, killed_and_resumed, script, warnings_of
from torch import nn
from torch.optim.swa_utils import AveragedModel
from torch.utils.data import DataLoader, Dataset, WeightedRandomSampler
from tqdm import tqdm

from stoker import Events, Extension, load_checkpoint
from stoker.checkpointing.inventory import kinds, walker
from stoker.data import BucketBatchSampler
from stoker.extensions import Evaluate, KeepBest, Schedule

EACH = Events.ITERATION_COMPLETED
Transition = collections.namedtuple("Transition", "state reward")


class Phase(enum.Enum):
    EARLY = 1
    LATE = 2


class Buffer:
    def __init__(self):
        self.items, self.position = collections.deque(maxlen=100), 0

    def push(self):
        self.items.extend(Transition(torch.rand(2), random.random()) for _ in range(30))
        self.position += 1

    def mean(self):
        return 1 + sum(item.state[0] * item.reward for item in self.items) / 50 + self.position


@dataclasses.dataclass(slots=True)
class Meter:
    total: float = 0.0


def test_a_list_and_a_parameter_on_the_state_stay_the_scripts_own(tmp_path):
    def setup(s):
        buffer = s.buffer = s.state.buffer = []
        gain = s.state.gain = nn.Parameter(torch.ones(()))
        s.optimizer.add_param_group({"params": [gain]})
        s.on(EACH)(lambda: buffer.append(random.random()))
        s.scale = lambda: gain + sum(buffer)

    resumed = assert_exact(tmp_path, setup)
    assert resumed.state.buffer is resumed.buffer
    assert resumed.state.gain is resumed.optimizer.param_groups[1]["params"][0]


@pytest.mark.parametrize("where", ["state", "named", "module", "dataset", "started"])
def test_a_replay_buffer_is_saved_wherever_it_is(tmp_path, where):
    def setup(s):
        holder = {"module": s.model, "dataset": s.data.dataset}.get(where, s.state)
        if where == "named":
            holder = s.named["all"] = SimpleNamespace()
        if where == "started":
            s.on(Events.STARTED)(lambda: setattr(holder, "buffer", Buffer()))
        else:
            holder.buffer = Buffer()
        s.on(EACH)(lambda: holder.buffer.push())
        s.scale = lambda: holder.buffer.mean()

    assert_exact(tmp_path, setup, stops=(2, 6))


VALUES = {
    "NumPy float": (lambda: 1.0, lambda old, n: np.exp(np.float32(-n / 9)), float),
    "None": (lambda: 2.0, lambda old, n: None, lambda value: value or 0.5),
    "tensor": (lambda: None, lambda old, n: torch.rand(2), lambda v: 1 if v is None else v[0]),
    "tuple": (lambda: (1.0,), lambda old, n: (old[0] / 2, torch.rand(())), lambda v: sum(v)),
    "Fraction": (lambda: Fraction(1), lambda old, n: old * Fraction(9, 10), float),
    "Decimal": (lambda: Decimal(1), lambda old, n: old / 3, float),
    "enum": (lambda: Phase.EARLY, lambda old, n: Phase.LATE, lambda value: value.value),
    "Path": (lambda: Path("a"), lambda old, n: old / "b", lambda value: len(value.parts)),
    "time": (datetime.timedelta, lambda old, n: old + datetime.timedelta(n), lambda v: v.days),
    "huge int": (lambda: 0, lambda old, n: old | 1 << 999 * n, int.bit_count),
    "set": (set, lambda old, n: old | {n}, len),
    "slots": (Meter, lambda old, n: Meter(old.total + 1), lambda value: value.total),
    "generator": (
        lambda: np.random.default_rng(0),
        lambda old, n: np.random.default_rng(n) if n % 4 == 1 else old,
        lambda value: value.random(),
    ),
    "defaultdict": (
        dict,
        lambda old, n: collections.defaultdict(float, {**old, (n, "key"): n / 9}),
        lambda value: 1 + sum(value.values()),
    ),
}


@pytest.mark.parametrize("kind", VALUES)
def test_any_attribute_of_a_named_module_is_saved(tmp_path, kind):
    first, following, number = VALUES[kind]

    def setup(s):
        layer = s.model[1]
        layer._value = first()

        @s.on(EACH)
        def change(engine):
            layer._value = following(layer._value, engine.state.iteration)

        s.scale = lambda: number(layer._value)

    assert_exact(tmp_path, setup, stops=(6,))


@pytest.mark.parametrize("persistent", [False, True])
@pytest.mark.parametrize("first", [None, torch.ones(1)], ids=["None", "tensor"])
def test_a_buffer_that_grows_is_saved(tmp_path, persistent, first):
    def setup(s):
        model = s.model
        model.register_buffer("queue", first, persistent=persistent)

        @s.on(EACH)
        def grow():
            model.queue = torch.rand(1 if model.queue is None else len(model.queue) + 1)

        s.scale = lambda: 1 if model.queue is None else model.queue.sum()

    assert_exact(tmp_path, setup, stops=(3,))


def test_what_a_handler_sets_on_the_dataset_and_the_sampler_is_saved(tmp_path):
    def setup(s):
        dataset, sampler = Samples(), WeightedRandomSampler(torch.ones(10), 10)
        s.data = DataLoader(dataset, 3, sampler=sampler)

        @s.on(Events.EPOCH_COMPLETED | EACH(once=5))
        def reweight(engine):
            sampler.weights = torch.rand(10).double() ** 4
            dataset.augment = engine.state.epoch % 2

    assert_exact(tmp_path, setup, stops=range(1, 12))


def test_a_module_that_only_extensions_were_handed_is_saved(tmp_path):
    def setup(s):
        model, average = s.model, AveragedModel(s.model)
        s.on(EACH)(lambda: average.update_parameters(model))
        s.extensions = [
            Evaluate(average, lambda x: -average(x).mean(), [torch.ones(1, 3)]),
            KeepBest(average, minimize="val/loss"),
        ]
        s.scale = lambda: 1 + average.module[2].bias.detach()

    assert list(load_checkpoint(assert_exact(tmp_path, setup).trainer.out)) == [
        "model",
        "optimizer",
    ]


def test_an_extension_that_saves_its_module_does_not_have_it_saved_twice(tmp_path):
    class Holder(Extension):
        def __init__(self):
            self.module = nn.Linear(500, 500)

        def state_dict(self):
            return self.module.state_dict()

        def load_state_dict(self, state):
            self.module.load_state_dict(state)

    script(tmp_path, lambda s: s.extensions.append(Holder()), epochs=1, keep=1)
    assert 1e6 < sum(path.stat().st_size for path in tmp_path.glob("*/*/*")) < 1.3e6


def test_ignites_ema_with_a_warm_up_is_saved(tmp_path):
    def setup(s):
        ema = ignite.handlers.EMAHandler(s.model, 0.5, momentum_warmup=0.1, warmup_iters=8)
        ema.attach(s.trainer)
        s.scale = lambda: 1 + ema.ema_model[2].bias.detach()

    assert_exact(tmp_path, setup, stops=(3,))


def test_a_named_list_may_hold_optimizers_and_an_object_a_model(tmp_path):
    def setup(s):
        other = SimpleNamespace(model=make_model())
        optimizers = [torch.optim.Adam(other.model.parameters(), lr=0.1)]
        s.named = {"other": other, "optimizers": optimizers}

        @s.on(EACH)
        def train():
            optimizers[0].zero_grad()
            other.model(torch.ones(3)).square().sum().backward()
            optimizers[0].step()

        s.scale = lambda: other.model[2].bias.detach()

    assert_exact(tmp_path, setup, stops=(3,))


def test_a_named_list_is_saved_even_if_the_run_never_changes_it(tmp_path):
    def run(split, epochs):
        named = {"split": list(split), "meter": Meter(1.5), "long": {"a": list(range(99))}}
        script(tmp_path, lambda s: s.named.update(named), epochs=epochs)
        return named["split"]

    run([3, 1, 2], 1)
    with pytest.warns(UserWarning, match=r"split\[0\] was 3, and is now 1 \(2 more like it\)"):
        assert run([1, 2, 3], 2) == [3, 1, 2]
    loaded = load_checkpoint(tmp_path)
    assert (loaded["split"], loaded["meter"]) == ([3, 1, 2], {"total": 1.5})
    assert loaded["long"] == {"a": list(range(99))}


def test_what_a_named_objects_state_dict_leaves_out_is_saved(tmp_path):
    class Average:
        def __init__(self):
            self.shadow, self.count = {"w": torch.zeros(100_000)}, 0

        def update(self):
            self.shadow["w"] += torch.rand(())
            self.count += 1

        def state_dict(self):
            return self.shadow

        def load_state_dict(self, state):
            self.shadow = state

    def setup(s):
        average = s.named["average"] = Average()
        s.on(EACH)(lambda: average.update())
        s.scale = lambda: average.shadow["w"][0] + average.count

    out = assert_exact(tmp_path, setup, stops=(3,), keep=1).trainer.out
    assert sum(path.stat().st_size for path in out.rglob("*.pt")) < 6e5


@pytest.mark.parametrize("key", [lambda p: p, id], ids=["parameter", "id"])
def test_a_dict_by_parameter_is_restored(tmp_path, key):
    def setup(s):
        sums, bias = s.state.__dict__.setdefault("sums", {}), s.model[2].bias
        s.on(EACH)(lambda: sums.update({key(bias): sums.get(key(bias), 1) + bias.detach()}))
        s.scale = lambda: sums.get(key(bias), 1)

    assert_exact(tmp_path, setup, stops=(3,))


def test_a_scheduler_that_its_schedule_saves_may_have_other_names(tmp_path):
    def setup(s):
        scheduler = torch.optim.lr_scheduler.StepLR(s.optimizer, 3)
        s.extensions.append(Schedule(scheduler, (1, "iteration")))
        s.scale = lambda: scheduler.get_last_lr()[0]

    assert_exact(tmp_path, setup, stops=(4,))


def test_a_change_that_a_sample_would_miss_is_saved(tmp_path):
    def setup(s):
        table = s.model.table = torch.zeros(20_000_000)
        s.on(EACH(once=2))(lambda: table.data.__setitem__(1234567, 1))
        s.scale = lambda: 1 + table[1234567]

    assert_exact(tmp_path, setup, stops=(4,), trigger=(1, "epoch"), epochs=2)


class Large(Dataset):
    def __init__(self, labels):
        self.labels = labels

    def __len__(self):
        return 10

    def __getitem__(self, index):
        return sample(index, float(self.labels[4321]))


@pytest.mark.parametrize("kind", ["list", "tensor"])
def test_a_large_value_on_the_data_is_saved_only_if_it_is_named(tmp_path, monkeypatch, kind):
    monkeypatch.setattr(kinds, "MOST_BYTES", 10**6)

    def setup(s, is_named=False):
        labels = [0.0] * 10_001 if kind == "list" else torch.zeros(300_000)
        s.data = DataLoader(Large(labels), 3)
        s.on(Events.EPOCH_COMPLETED(once=1))(lambda: labels.__setitem__(4321, 0.5))
        s.named = {"labels": labels} if is_named else {}

    killed, resumed = killed_and_resumed(tmp_path / "unnamed", setup, stop=4)
    assert killed == []
    assert 'name it: Checkpoint({..., "labels": data.dataset.labels})' in resumed[0]
    assert max(path.stat().st_size for path in (tmp_path / "unnamed").rglob("*.pt")) < 8e4
    assert_exact(tmp_path, lambda s: setup(s, is_named=True), stops=(4, 6))


CACHE = {}


def load(index):
    if index not in CACHE:
        CACHE[index] = torch.rand(50_000, generator=torch.Generator().manual_seed(index))
    return CACHE[index]


class Store:
    def __init__(self):
        self.entries = {}

    def get(self, index):
        return self.entries.setdefault(index, load(index).clone())


class Cached(Samples):
    def __init__(self):
        super().__init__()
        self.cache, self.slots, self.store = {}, [None] * 10, Store()
        self.is_open, self.file = False, None

    def __getitem__(self, index):
        if not self.is_open:
            self.file, self.is_open = memoryview(b"a"), True
        return self._read(index)[:3] * len(self.file)

    def _read(self, index):
        if index not in self.cache:
            self.cache[index] = self.slots[index] = self.store.get(index).clone()
        return self.cache[index]


def test_caches_are_neither_saved_nor_warned_about(tmp_path):
    def setup(s):
        CACHE.clear()
        s.data, model = DataLoader(Cached(), 3, shuffle=True), s.model
        other = DataLoader(Cached(), 5)
        s.extensions.append(Evaluate(model, lambda x: model(x).mean(), DataLoader(Cached(), 5)))
        s.on(Events.EPOCH_COMPLETED)(lambda: [len(CACHE) for _ in other])

    out = assert_exact(tmp_path, setup, stops=(2, 6)).trainer.out
    assert max(path.stat().st_size for path in out.rglob("*.pt")) < 1.5e5


def test_nor_is_a_dict_that_a_handler_writes_into(tmp_path):
    class Weighted(Samples):
        def __getitem__(self, index):
            return sample(index, self.shifts.setdefault(index, 0.0))

    def setup(s):
        dataset = Weighted()
        dataset.shifts, s.data = {}, DataLoader(dataset, 3)

        @s.on(Events.EPOCH_COMPLETED)
        def reweight(engine):
            dataset.shifts[engine.state.epoch] = 0.5

    assert_exact(tmp_path, setup, stops=(4, 10))


def test_what_loading_counts_is_no_cache(tmp_path):
    class Counting(Samples):
        def __init__(self):
            super().__init__()
            self.visits, self.calls = np.zeros(10), 0

        def __getitem__(self, index):
            self.visits[index] += 1
            self.calls += 1
            return sample(index, float(self.visits[index] + self.calls / 9) / 9)

    assert_exact(tmp_path, lambda s: setattr(s, "data", DataLoader(Counting(), 3, True)))


def test_a_named_dict_that_the_dataset_reads_causes_no_false_alarm(tmp_path):
    def setup(s):
        curriculum = s.named["curriculum"] = {"noise": 0.0}

        class Noisy(Samples):
            def __getitem__(self, index):
                return sample(index, curriculum["noise"])

        s.data = DataLoader(Noisy(), 3, shuffle=True)
        s.on(Events.EPOCH_COMPLETED | EACH(once=6))(
            lambda: curriculum.update(noise=random.random())
        )

    assert_exact(tmp_path, setup, stops=(4, 7))


def test_an_ignored_path_is_left_out_of_saves_and_warnings(tmp_path):
    def setup(s):
        timer, state = {"seconds": 0}, s.state
        state.timer_total = 0

        @s.on(EACH)
        def tick():
            timer["seconds"] += 1
            state.timer_total += 1

    script(tmp_path, setup, 10, ignore=["timer*"])
    assert script(tmp_path, setup, ignore=["timer*"]).state.timer_total == 2


def test_a_librarys_object_with_nothing_to_save_is_refused(tmp_path):
    with pytest.raises(TypeError, match="'lock' is an object of type .* no state_dict"):
        script(tmp_path, lambda s: s.named.update(lock=torch.distributions.Normal(0, 1)))


def test_loading_copies_into_the_optimizers_tensors_and_the_gradients(tmp_path):
    """A captured CUDA graph holds their addresses."""

    def setup(s):
        s.optimizer.zero_grad = lambda clear=s.optimizer.zero_grad: clear(set_to_none=False)
        s.model(torch.ones(3)).sum().backward()
        s.optimizer.step()
        s.addresses = lambda optimizer=s.optimizer: [
            tensor.data_ptr()
            for parameter, state in optimizer.state.items()
            for tensor in (parameter.grad, *state.values())
        ]
        s.at_first = s.addresses()

    resumed = assert_exact(tmp_path, setup, stops=(3,))
    assert resumed.addresses() == resumed.at_first


def test_the_walk_has_a_bound_and_says_when_it_is_reached(tmp_path, monkeypatch):
    monkeypatch.setattr(walker, "MOST_ENTRIES", 300)

    def setup(s):
        s.state.grid = [[Meter() for _ in range(30)] for _ in range(30)]

    [message] = warnings_of(script, tmp_path, setup)
    assert "engine.state.grid[" in message


@pytest.mark.parametrize(
    "kind",
    [
        "parametrized",
        *(pytest.param(it, marks=pytest.mark.torchscript) for it in ("script", "trace")),
    ],
)
def test_modules_that_torch_has_rebuilt_resume(tmp_path, kind):
    def setup(s):
        s.model[1].p = 0.2
        if kind == "parametrized":
            nn.utils.parametrizations.spectral_norm(s.model[0])
        else:
            layers = s.model[0], torch.ones(1, 3)
            s.model[0] = (
                torch.jit.script(layers[0]) if kind == "script" else torch.jit.trace(*layers)
            )
        s.optimizer = torch.optim.Adam(s.model.parameters(), lr=0.05)

    assert_exact(tmp_path, setup, stops=(6,))


def test_a_progress_bar_may_stand_in_for_the_loader(tmp_path):
    def setup(s):
        s.data = tqdm(DataLoader(Samples(), 3), file=io.StringIO(), ncols=os.urandom(1)[0])

    assert_exact(tmp_path, setup, stops=(4, 6))


def test_a_dict_whose_items_are_attributes_may_be_named(tmp_path):
    class Attributes(dict):
        __getattr__, __setattr__ = dict.__getitem__, dict.__setitem__

    def setup(s):
        stats = s.named["stats"] = Attributes(count=0)
        s.on(EACH)(lambda: setattr(stats, "count", stats.count + 1))
        s.scale = lambda: stats.count

    assert_exact(tmp_path, setup, stops=(6,))


def test_an_evaluations_bucket_sampler_keeps_its_place(tmp_path):
    def setup(s):
        state = s.state
        loader = DataLoader(range(12), batch_sampler=BucketBatchSampler(range(1, 13), 2))
        s.extensions.append(Evaluate(None, lambda batch: setattr(state, "last", batch[0]), loader))
        s.scale = lambda: getattr(state, "last", 1)

    assert_exact(tmp_path, setup, stops=(4,), epochs=4)


def test_a_long_list_of_objects_opens_as_plain_data(tmp_path):
    def setup(s):
        s.named["rows"] = [SimpleNamespace(pair=(n, 2**3000), seen=[n]) for n in range(100)]

    script(tmp_path, setup, epochs=1)
    expected = [{"pair": (n, 2**3000), "seen": [n]} for n in range(100)]
    assert load_checkpoint(tmp_path)["rows"] == expected


def test_an_allowed_change_replaces_only_the_setting_that_the_script_changed(tmp_path):
    def setup(s, limits):
        counter = s.named["counter"] = SimpleNamespace(limits=limits, steps=0)
        s.on(EACH)(lambda: setattr(counter, "steps", counter.steps + 1))

    script(tmp_path, lambda s: setup(s, (0, 1)), stop=6)
    counter = script(tmp_path, lambda s: setup(s, (0, 5)), allow_changes=True).named["counter"]
    assert vars(counter) == {"limits": (0, 5), "steps": 12}
