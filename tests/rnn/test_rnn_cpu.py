"""Each way in which a layer runs on a CPU gives torch's results, in float32 and in bfloat16."""

import math
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from sequences import (
    FEATURES,
    HIDDEN,
    KINDS,
    assert_same,
    by_lengths,
    by_packing,
    by_torch,
    padded_for,
    results,
    state_for,
    twins,
)
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._python_dispatch import TorchDispatchMode

from stoker import rnn
from stoker.rnn import fused, internals, stepping

pytestmark = pytest.mark.filterwarnings("ignore:LSTM with projections is not supported")

each_kind = pytest.mark.parametrize("kind", KINDS)
each_call = pytest.mark.parametrize("call", [by_packing, by_lengths], ids=["packed", "lengths"])
RAGGED = [6, 15, 1, 15, 9]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(params=[True, False], ids=["bfloat16 CPU", "other CPU"])
def has_bfloat16(request, monkeypatch):
    """torch can multiply in bfloat16 on any CPU, if slowly."""
    monkeypatch.setattr(internals, "HAS_FAST_BFLOAT16", request.param)
    return request.param


def spy(name):
    return mock.patch.object(fused, name, wraps=getattr(fused, name))


@settings(max_examples=40)
@given(
    lengths=st.lists(st.integers(1, 12), min_size=1, max_size=5),
    spare=st.integers(0, 2),
    switches=st.tuples(*[st.booleans()] * 4),
)
def test_one_lstm_layer_with_little_padding_runs_without_packing(lengths, spare, switches):
    bias, batch_first, has_state, with_gradients = switches
    torch.manual_seed(0)
    lengths = [*lengths, 13]
    ours, theirs = twins("LSTM", bias=bias, batch_first=batch_first)
    x, hx = padded_for(ours, lengths, spare), state_for(ours, len(lengths)) if has_state else None
    with torch.set_grad_enabled(with_gradients), spy("run_padded") as run:
        got = results(by_lengths, ours, x, lengths, hx)
        assert_same(got, results(by_torch, theirs, x, lengths, hx))
    assert run.called
    assert got[0].is_contiguous()


@pytest.mark.parametrize("size", [1e4, 1e20, 1e36])
def test_no_finite_input_or_state_moves_the_cell_state_on_padding(size):
    ours, theirs = twins("LSTM")
    for module in (ours, theirs):
        module.bias_ih_l0.data[:HIDDEN] = 1e6  # Holds the input gate open.
    x = padded_for(ours, RAGGED) * size
    hx = tuple(part * size for part in state_for(ours, len(RAGGED)))
    with spy("run_padded") as run, torch.no_grad():
        got = by_lengths(ours, x, RAGGED, hx)
    assert run.called
    torch.testing.assert_close(got, by_torch(theirs, x, RAGGED, hx), rtol=1e-4, atol=1e-4)


@each_kind
@each_call
@pytest.mark.parametrize("autocast", [False, True])
def test_no_gradient_flows_into_the_padding_or_out_of_it(kind, call, autocast):
    ours, _ = twins(kind)
    x = padded_for(ours, RAGGED, spare=1).requires_grad_()
    padding = torch.arange(len(x)).unsqueeze(1) >= torch.tensor(RAGGED)
    with torch.autocast("cpu", enabled=autocast):
        output, _ = call(ours, x, RAGGED)
    output.backward(torch.ones_like(output).masked_fill(padding.unsqueeze(2), math.nan))
    assert not x.grad[padding].any()
    assert all(each.grad.isfinite().all() for each in (x, *ours.parameters()))


@each_kind
@pytest.mark.parametrize("lengths", [RAGGED, [9, 9]], ids=["ragged", "equal"])
def test_the_input_and_the_output_may_be_changed_in_place_before_backward(kind, lengths):
    def in_place(module, x, lengths, hx):
        own = x * 1
        output, final = module(own, lengths=lengths)
        own.zero_()
        return output.mul_(2), final

    def doubled(module, x, lengths, hx):
        output, final = by_torch(module, x, lengths)
        return output * 2, final

    ours, theirs = twins(kind)
    x = padded_for(ours, lengths)
    assert_same(results(in_place, ours, x, lengths), results(doubled, theirs, x, lengths))


@each_kind
def test_inference_in_blocks_of_steps_carries_the_state_over(kind, monkeypatch):
    monkeypatch.setattr(stepping, "_BLOCK_ELEMENTS", 1)  # So a block has 8 steps.
    ours, theirs = twins(kind, bidirectional=True, dtype=torch.float64)
    lengths = [8, 33, 1, 16, 17, 9, 24]
    x, hx = padded_for(ours, lengths), state_for(ours, len(lengths))
    with torch.no_grad():
        got = results(by_packing, ours, x, lengths, hx)
        assert_same(got, results(by_torch, theirs, x, lengths, hx), 1e-12)


class Products(TorchDispatchMode):
    """Collects the dtypes in which matrices are multiplied."""

    def __init__(self):
        super().__init__()
        self.dtypes = set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.overloadpacket.__name__ in ("mm", "addmm", "addmm_", "mkldnn_rnn_layer"):
            self.dtypes.add(args[1].dtype)
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize(
    ("name", "units", "lengths"),
    [
        ("LSTM", 64, [12, 11] * 4),
        ("LSTM", 384, [6] * 4 + [1, 2, 3, 4, 5] * 8),
        ("GRU", 256, [6, 5] * 12),
        ("RNN", 384, [6, 5] * 16),
    ],
)
def test_a_wide_layer_under_autocast_multiplies_in_bfloat16_where_that_is_fast(
    name, units, lengths, has_bfloat16
):
    ours, theirs = (getattr(home, name)(FEATURES, units) for home in (rnn, nn))
    ours.load_state_dict(theirs.state_dict())
    x = padded_for(ours, lengths)
    with torch.autocast("cpu"), Products() as products:
        got = results(by_packing, ours, x, lengths)
    assert products.dtypes == {torch.bfloat16 if has_bfloat16 else torch.float32}
    assert_same([each.float() for each in got], results(by_torch, theirs, x, lengths), 0.02)


def test_bfloat16_is_as_accurate_as_torchs_packed_path_on_a_long_memory(has_bfloat16):
    ours, theirs = twins("LSTM")
    for module in (ours, theirs):
        module.bias_ih_l0.data[HIDDEN : 2 * HIDDEN] = 3  # The forget gate.
    lengths = [200, 190, 185]
    x = padded_for(ours, lengths)
    exact = results(by_torch, theirs, x, lengths)

    def error(call, module):
        with torch.autocast("cpu"):
            found = zip(results(call, module, x, lengths), exact, strict=True)
        return max((got - right).norm() / right.norm() for got, right in found)

    assert error(by_lengths, ours) < 1.5 * error(by_torch, theirs)


@each_kind
@each_call
def test_a_gradient_penalty_works_under_autocast(kind, call, has_bfloat16):
    def penalty_gradients(call, module, autocast):
        with torch.autocast("cpu", enabled=autocast):
            output, _ = call(module, x, RAGGED)
        (slope,) = torch.autograd.grad(output.sum(), x, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), [module.weight_ih_l0, module.weight_hh_l0])

    ours, theirs = twins(kind)
    x = padded_for(ours, RAGGED).requires_grad_()
    expected = penalty_gradients(by_torch, theirs, False)
    assert_same(penalty_gradients(call, ours, True), expected, 0.05)


LARGE = [15, 14, 6] * 100  # Enough rows in a step for NumPy's tanh.


@each_kind
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 2e-5), (torch.float64, 1e-12)])
@pytest.mark.parametrize("scale", [1e-20, 1, 1e3])
def test_a_large_batch_is_as_precise_as_torchs_at_any_scale(kind, dtype, tolerance, scale):
    ours, theirs = twins(kind, bias=False, dtype=dtype)
    x = padded_for(ours, LARGE) * scale
    with torch.no_grad():
        got, expected = by_packing(ours, x, LARGE)[0], by_torch(theirs, x, LARGE)[0]
    assert (got - expected).abs().max() < tolerance * max(scale, 1) * expected.abs().max()


@pytest.mark.parametrize("kind", ["GRU", "tanh", "projected"])
def test_a_graph_recorded_from_real_tensors_has_every_operation(kind):
    ours, theirs = twins(kind)
    with torch.no_grad():
        graph = make_fx(lambda x: by_lengths(ours, x, LARGE))(padded_for(ours, LARGE))
        x = padded_for(ours, LARGE)
        torch.testing.assert_close(graph(x), by_torch(theirs, x, LARGE))


@each_kind
def test_a_large_batch_has_torchs_gradients(kind):
    ours, theirs = twins(kind)
    x = padded_for(ours, LARGE)
    assert_same(results(by_packing, ours, x, LARGE), results(by_torch, theirs, x, LARGE))


def test_changing_what_one_batch_returned_leaves_the_next_with_the_same_lengths_alone():
    x = torch.randn(15, len(RAGGED), FEATURES)
    expected = nn.utils.rnn.pack_padded_sequence(x, RAGGED, enforce_sorted=False)
    for _ in range(2):
        packed = rnn.pack_padded_sequence(x, RAGGED)
        _, lengths = rnn.pad_packed_sequence(packed)
        torch.testing.assert_close(tuple(packed), tuple(expected))
        assert lengths.tolist() == RAGGED
        for each in (*packed, lengths):
            each.zero_()
