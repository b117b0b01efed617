"""Each private name of torch still means what Stoker takes it to mean.

DDP's, FSDP2's and the store's are tested on real ranks, and those of workers with real signals.
"""

import random
import re

import numpy as np
import torch
from parts import ROOT, sgd
from torch import nn
from torch.optim.lr_scheduler import CosineAnnealingWarmRestarts, StepLR
from torch.utils.data import DataLoader

from stoker import torch_internals as internals


def test_a_compiled_module_holds_the_model():
    model = nn.Linear(1, 1)
    compiled = torch.compile(model, backend="eager")
    assert internals.uncompiled(compiled) is internals.uncompiled(model) is model
    assert f"{internals.COMPILED_CHILD}.bias" in compiled.state_dict()


def test_load_state_dict_reads_the_versions_of_the_layers():
    state = nn.BatchNorm1d(1).state_dict()
    assert internals.layer_versions(state)[""]["version"] >= 2
    assert internals.layer_versions(dict(state)) is None
    del state["num_batches_tracked"]  # Version 1 had none.
    assert nn.BatchNorm1d(1).load_state_dict(state, strict=False).missing_keys
    older = internals.with_layer_versions(state, {"": {"version": 1}})
    assert not nn.BatchNorm1d(1).load_state_dict(older, strict=False).missing_keys


def test_a_modules_parts_are_told_apart():
    module = torch.nn.BatchNorm1d(1)
    module.register_buffer("mask", torch.ones(1), persistent=False)
    module.register_forward_hook(print)
    module.inner = torch.nn.LazyLinear(1)
    parts = internals.module_parts(module)
    assert [*parts.weights, "inner.weight", "inner.bias"] == list(module.state_dict())
    assert (list(parts.layers), list(parts.other_buffers)) == (["inner"], ["mask"])
    assert (list(parts.hooks.values()), parts.attributes["eps"]) == ([[print]], module.eps)
    assert internals.module_parts(module.inner).hooks == {}
    assert internals.layer_class(torch.nn.LazyLinear) is torch.nn.Linear


def test_a_tensors_version_rises_with_a_change_in_place():
    tensor = torch.zeros(1)
    assert internals.tensor_version(tensor) < internals.tensor_version(tensor.add_(1))


def test_a_scheduler_marks_its_optimizer_and_sees_whether_it_has_stepped():
    optimizer = sgd()
    assert not internals.has_scheduler(optimizer)
    StepLR(optimizer, 1)
    assert internals.has_scheduler(optimizer) and not internals.has_stepped(optimizer)
    optimizer.step()
    assert internals.has_stepped(optimizer)

    scheduler = StepLR(optimizer := sgd(), 1)
    internals.mark_stepped(optimizer)
    scheduler.step()  # Otherwise this warns, which is an error here.


def test_only_a_schedulers_counters_change_as_it_steps():
    scheduler = CosineAnnealingWarmRestarts(optimizer := sgd(), 2, 2)
    before = scheduler.state_dict()
    for _ in range(3):
        optimizer.step()
        scheduler.step()
    changed = {key for key, value in scheduler.state_dict().items() if value != before[key]}
    assert changed and changed <= set(internals.SCHEDULER_COUNTERS)


def test_a_wrapper_that_skips_the_constructor_takes_no_hooks():
    assert internals.takes_step_hooks(sgd())
    assert not internals.takes_step_hooks(torch.optim.SGD.__new__(torch.optim.SGD))


def test_the_global_generators_are_those_that_the_modules_draw_from():
    of_torch, of_numpy, of_random = internals.global_generators()
    assert torch.manual_seed(0) is of_torch
    assert np.random.rand.__self__ is of_numpy and random.random.__self__ is of_random


def test_persistent_workers_are_seen_and_can_be_dropped():
    loader = DataLoader(range(2), num_workers=1, persistent_workers=True)
    assert not internals.has_live_workers(loader)
    batches = iter(loader)
    assert internals.has_live_workers(loader) and not internals.is_plain_iterator(batches)
    assert iter(loader) is batches
    internals.drop_workers(loader)
    assert iter(loader) is not batches


def test_a_loader_without_workers_skips_batches_by_their_indices():
    batches = iter(DataLoader(range(10, 16), 2))
    assert internals.is_plain_iterator(batches)
    assert next(internals.index_iterator(batches)) == [0, 1]
    assert next(batches).tolist() == [12, 13]
    assert internals.dataset_fetcher(batches).fetch([5]).tolist() == [15]
    assert internals.dataset_fetcher(iter([])) is None


def test_no_other_file_reaches_a_private_name_by_a_string():
    """ruff's SLF001 sees only attributes that are written out."""
    source = ROOT / "src/stoker"
    by_string = re.compile(r"""(?:(?:get|set|has)attr\(.*, |vars\(.*\)\[)["']_[a-z]""")
    found = {
        path.relative_to(source).as_posix()
        for path in source.rglob("*.py")
        if by_string.search(path.read_text()) and path.parent.name != "solvers"
    }
    # A named tuple's `_make` and `_fields` are public.
    assert found == {"torch_internals.py", "data/workers.py", "distributed/fsdp.py"} | {
        "checkpointing/inventory/walker.py",
        "data/padding.py",
        "rnn/internals.py",
        "supervised/batches.py",
        "supervised/inference.py",
    }
