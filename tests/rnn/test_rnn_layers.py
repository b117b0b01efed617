"""The recurrent layers give what torch's give, by each of their methods."""

import copy
import io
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
    parts,
    results,
    state_for,
    twins,
)
from torch import nn
from torch.autograd import forward_ad
from torch.nn.utils import rnn as torch_rnn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

from stoker import rnn
from stoker.rnn import cpu, fused

# torch says this, once, about its own projected LSTM.
pytestmark = pytest.mark.filterwarnings("ignore:LSTM with projections is not supported")

each_kind = pytest.mark.parametrize("kind", KINDS)
each_call = pytest.mark.parametrize("call", [by_packing, by_lengths], ids=["packed", "lengths"])
RAGGED = [6, 15, 1, 15, 9]
LONG = [90, 150, 1, 149, 30]  # Long and narrow: an LSTM takes it in fused segments.


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@st.composite
def options(draw):
    layers = draw(st.integers(1, 3))
    return {
        "num_layers": layers,
        "dropout": draw(st.sampled_from([0, 0.4])) if layers > 1 else 0,
        **{name: draw(st.booleans()) for name in ("bias", "batch_first", "bidirectional")},
    }


some_lengths = st.lists(st.integers(1, 24), min_size=1, max_size=6)
equal_lengths = st.builds(lambda n, batch: [n] * batch, st.integers(1, 16), st.integers(1, 3))


@each_kind
@settings(max_examples=60)
@given(
    options=options(),
    lengths=st.one_of(some_lengths, some_lengths, equal_lengths),
    dtype=st.sampled_from([torch.float32, torch.float64]),
    call=st.sampled_from([by_packing, by_lengths]),
    spare=st.integers(0, 2),
    switches=st.tuples(st.booleans(), st.booleans(), st.sampled_from([True, True, False])),
)
def test_outputs_states_and_gradients_are_torchs(
    kind, options, lengths, dtype, call, spare, switches
):
    has_state, training, with_gradients = switches
    torch.manual_seed(0)
    ours, theirs = (module.train(training) for module in twins(kind, dtype=dtype, **options))
    x = padded_for(ours, lengths, spare)
    hx = state_for(ours, len(lengths)) if has_state else None
    with torch.set_grad_enabled(with_gradients):
        got, expected = (
            results(call, ours, x, lengths, hx),
            results(by_torch, theirs, x, lengths, hx),
        )
    assert_same(got, expected, 1e-12 if dtype == torch.float64 else 2e-5)


@settings(max_examples=60)
@given(options=options(), lengths=some_lengths, cuts=st.sets(st.integers(1, 24), max_size=4))
def test_fused_segments_are_exact_wherever_time_is_cut(options, lengths, cuts):
    torch.manual_seed(0)
    lengths = [*lengths, 25]
    ours, theirs = twins("LSTM", **options)
    x, hx = padded_for(ours, lengths), state_for(ours, len(lengths))
    with mock.patch.object(cpu, "plan_segments", return_value=[*sorted(cuts), 25]) as plan:
        got = results(by_packing, ours, x, lengths, hx)
    assert plan.called
    assert_same(got, results(by_torch, theirs, x, lengths, hx))


@pytest.mark.parametrize("size", [1e4, 1e20, 1e36])
def test_no_finite_input_or_state_moves_a_frozen_sequence(size):
    ours, theirs = twins("LSTM", bidirectional=True)
    for module in (ours, theirs):
        module.bias_ih_l0.data[:HIDDEN] = 1e6  # Holds the input gate open,
        module.bias_hh_l0_reverse.data[HIDDEN : 2 * HIDDEN] = -1e6  # and the forget gate shut.
    x = padded_for(ours, LONG) * size
    hx = tuple(part * size for part in state_for(ours, len(LONG)))
    with mock.patch.object(fused, "run_packed", wraps=fused.run_packed) as run, torch.no_grad():
        got, expected = by_packing(ours, x, LONG, hx), by_torch(theirs, x, LONG, hx)
    assert run.call_count == 2
    torch.testing.assert_close(got, expected, rtol=1e-4, atol=1e-4)


@each_kind
@each_call
@pytest.mark.parametrize("lengths", [[2, 3], RAGGED, LONG], ids=["few", "ragged", "long"])
def test_nan_and_infinity_in_the_padding_change_nothing(kind, call, lengths):
    ours, _ = twins(kind, bidirectional=True)
    clean = padded_for(ours, lengths, spare=1)
    dirty = clean.clone()
    for column, length in enumerate(lengths):
        dirty[length:, column] = math.inf if column == 1 else math.nan
    assert_same(results(call, ours, dirty, lengths), results(call, ours, clean, lengths), 0)


@each_kind
@pytest.mark.parametrize("lengths", [[0, 14, 3, 0], [7, 0, 7], [0, 1]])
def test_an_empty_sequence_gives_zeros_and_keeps_its_initial_state(kind, lengths):
    ours, theirs = twins(kind, num_layers=2, bidirectional=True)
    x, hx = padded_for(ours, lengths), state_for(ours, len(lengths))

    def one_by_one(module, x, lengths, hx):
        outputs, finals = [], []
        for column, length in enumerate(lengths):
            state = [part[:, column] for part in parts(hx)]
            output = x.new_zeros(0, 2 * (module.proj_size or HIDDEN))
            if length:
                output, state = module(x[:length, column], state if len(state) > 1 else state[0])
            outputs.append(output)
            finals.append([state] if torch.is_tensor(state) else state)
        stacked = tuple(torch.stack(each, 1) for each in zip(*finals, strict=True))
        return torch_rnn.pad_sequence(outputs), stacked

    expected = results(one_by_one, theirs, x, lengths, hx)
    assert_same(results(by_lengths, ours, x, lengths, hx), expected)


@each_kind
@pytest.mark.parametrize("shape", [(2, 4), (2, 0), (0, 4)])
def test_a_batch_with_no_real_step_still_has_a_backward_pass(kind, shape):
    ours, _ = twins(kind, batch_first=True)
    hx = state_for(ours, shape[0])
    output, final = ours(torch.full((*shape, FEATURES), math.nan), hx, lengths=[0] * shape[0])
    assert torch.equal(output, torch.zeros(*shape, ours.proj_size or HIDDEN))
    torch.testing.assert_close(final, hx, rtol=0, atol=0)
    output.sum().backward()
    assert not any(weight.grad.any() for weight in ours.parameters())


@each_kind
@each_call
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("lengths", [[2, 3], RAGGED, LONG], ids=["few", "ragged", "long"])
def test_autocast_gives_torchs_dtypes_and_values(kind, call, dtype, lengths):
    ours, theirs = twins(kind, num_layers=2)
    x = padded_for(ours, lengths).to(dtype)
    with torch.autocast("cpu"):
        got, expected = results(call, ours, x, lengths), results(by_torch, theirs, x, lengths)
    assert [each.dtype for each in got] == [each.dtype for each in expected]
    exact = results(by_torch, theirs, x.detach().float(), lengths)
    assert_same([each.float() for each in got], exact, 0.03)


@each_kind
def test_autocast_gives_one_dtype_whatever_the_lengths(kind):
    ours, _ = twins(kind)
    with torch.autocast("cpu"):
        outputs = [ours(padded_for(ours, n), lengths=n)[0] for n in ([3], [9, 9], [0, 0], RAGGED)]
    assert len({output.dtype for output in outputs}) == 1


@each_kind
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_weights_work_on_the_cpu(kind, dtype):
    ours, theirs = twins(kind, dtype=dtype)
    x = padded_for(ours, RAGGED)
    got = results(by_lengths, ours, x, RAGGED)
    assert {each.dtype for each in got} == {dtype}
    exact = results(by_torch, theirs.float(), x.detach().float(), RAGGED)
    assert_same([each.float() for each in got], exact, 0.03)


@each_kind
@pytest.mark.parametrize("lengths", [RAGGED, LONG], ids=["ragged", "long"])
def test_a_gradient_penalty_has_torchs_gradients(kind, lengths):
    def penalized(module, x, lengths, hx):
        call = by_lengths if module is ours else by_torch
        # The weight also makes the input, as a tied one does.
        output, final = call(module, x * module.weight_ih_l0.sum(), lengths, hx)
        slopes = torch.autograd.grad(output.sum(), [x, module.weight_ih_l0], create_graph=True)
        return slopes[0] ** 2, (slopes[1], *parts(final))

    ours, theirs = twins(kind)
    x = padded_for(ours, lengths)
    assert_same(results(penalized, ours, x, lengths), results(penalized, theirs, x, lengths), 1e-4)


@each_kind
def test_function_transforms_and_forward_mode_agree_with_torchs_jacobian(kind):
    ours, theirs = twins(kind, dtype=torch.float64)
    x = padded_for(ours, RAGGED)
    tangent = torch.randn_like(x)

    def last(x):
        return ours(x, lengths=RAGGED)[0].sum((0, 1))

    jacobian = torch.autograd.functional.jacobian
    expected = jacobian(lambda x: by_torch(theirs, x, RAGGED)[0].sum((0, 1)), x)
    torch.testing.assert_close(jacobian(last, x, vectorize=True), expected)
    torch.testing.assert_close(torch.func.jacrev(last)(x), expected)
    slope = torch.func.grad(lambda x: by_packing(ours, x, RAGGED)[0].sum())(x)
    torch.testing.assert_close(slope, expected.sum(0))
    with forward_ad.dual_level():
        slope = forward_ad.unpack_dual(last(forward_ad.make_dual(x, tangent))).tangent
    torch.testing.assert_close(slope, (expected * tangent).sum((1, 2, 3)))


@each_kind
@pytest.mark.parametrize("lengths", [RAGGED, LONG, [8, 8]], ids=["ragged", "long", "equal"])
def test_backward_twice_checkpointed_and_after_a_change_in_place(kind, lengths):
    def awkward(module, x, lengths, hx):
        packed = rnn.pack_padded_sequence(x, lengths)  # torch 2.10 fails on it as an argument.
        output, final = checkpoint(lambda: module(packed), use_reentrant=False)
        torch.autograd.grad(output.data.sum(), x, retain_graph=True)
        again = module(rnn.pack_padded_sequence(x, lengths))[0].data
        torch.autograd.grad(again.sum(), x, retain_graph=True)
        return output.data + (again.mul_(2) if module is ours else again * 2), final

    ours, theirs = twins(kind)
    x = padded_for(ours, lengths)
    assert_same(results(awkward, ours, x, lengths), results(awkward, theirs, x, lengths))


@each_kind
def test_frozen_replaced_and_reparametrized_weights_are_honoured(kind):
    gradients = []
    for module, call in zip(twins(kind), (by_lengths, by_torch), strict=True):
        nn.utils.parametrizations.weight_norm(module, "weight_hh_l0")
        module.weight_ih_l0.requires_grad_(False)
        module.bias_ih_l0 = nn.Parameter(torch.ones_like(module.bias_ih_l0))
        x = torch.linspace(-1, 1, 15 * 5 * FEATURES).view(15, 5, FEATURES)
        for lengths in (RAGGED, [2, 1, 1, 1, 1], [15] * 5):
            call(module, x, lengths)[0].sum().backward()
        assert module.weight_ih_l0.grad is None
        gradients.append([each.grad for each in module.parameters() if each.requires_grad])
    assert_same(*gradients)


@each_kind
def test_inference_mode_leaves_nothing_that_training_trips_over(kind):
    ours, theirs = twins(kind, bidirectional=True)
    x = padded_for(ours, RAGGED)
    with torch.inference_mode():
        inferred = by_packing(ours, x, RAGGED)[0]
    expected = results(by_torch, theirs, x, RAGGED)
    assert_same([inferred, *results(by_packing, ours, x, RAGGED)], [expected[0], *expected])


@each_kind
def test_it_is_torchs_module_in_state_and_without_lengths(kind):
    ours, theirs = twins(kind, num_layers=2, bidirectional=True)
    assert isinstance(ours, type(theirs))
    assert repr(ours) == repr(theirs)
    ours.reset_parameters()
    theirs.load_state_dict(ours.state_dict())
    torch.save(ours, file := io.BytesIO())
    file.seek(0)
    for module in (ours, copy.deepcopy(ours), torch.load(file, weights_only=False)):
        for x in (torch.randn(4, 2, FEATURES), torch.randn(4, FEATURES)):
            torch.testing.assert_close(module(input=x, hx=None), theirs(x), rtol=0, atol=0)


@each_kind
@pytest.mark.parametrize("lengths", [[15, 9, 6], [6, 15, 9], [7, 7]])
def test_packed_values_mix_with_torchs_functions(kind, lengths):
    ours, theirs = twins(kind)
    x, hx = padded_for(ours, lengths), state_for(ours, len(lengths))
    is_sorted = lengths == sorted(lengths, reverse=True)
    expected = by_torch(theirs, x, lengths, hx)
    for pack, module, pad in [(torch_rnn, ours, rnn), (rnn, theirs, rnn), (rnn, ours, torch_rnn)]:
        output, final = module(pack.pack_padded_sequence(x, lengths, enforce_sorted=is_sorted), hx)
        torch.testing.assert_close((pad.pad_packed_sequence(output)[0], final), expected)


class Work(TorchDispatchMode):
    """Counts the elements that operations write."""

    elements = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if not func.is_view:
            self.elements += sum(t.numel() for t in tree_leaves(result) if torch.is_tensor(t))
        return result


@pytest.mark.parametrize("kind", ["LSTM", "GRU"])
def test_the_work_is_linear_in_the_length_where_torchs_is_quadratic(kind):
    def growth(call, module):
        counts = []
        for steps in (60, 240):
            lengths = [steps * share // 4 for share in (1, 4, 3, 2)]
            with Work() as work:
                results(call, module, padded_for(module, lengths), lengths)
            counts.append(work.elements)
        return counts[1] / counts[0]

    ours, theirs = twins(kind)
    assert growth(by_packing, ours) < 4.5
    assert growth(by_torch, theirs) > 8


@each_kind
def test_another_device_gets_torchs_own_path(kind):
    ours, _ = twins(kind, device="meta", batch_first=True)
    kernel = getattr(torch, ours.mode.lower())
    with mock.patch.object(torch, kernel.__name__, wraps=kernel) as called:
        output, _ = ours(padded_for(ours, [*RAGGED, 0]), lengths=[*RAGGED, 0])
    assert called.call_count == 1
    assert called.call_args.args[1].tolist() == [5, 4, 4, 4, 4, 4, 3, 3, 3, 2, 2, 2, 2, 2, 2]
    assert output.is_meta
    assert output.shape == (6, 15, ours.proj_size or HIDDEN)


X = torch.zeros(4, 2, FEATURES)
H = torch.zeros(1, 2, HIDDEN)
PACKED = rnn.pack_padded_sequence(X, [4, 2])


@pytest.mark.parametrize(
    ("kind", "args", "lengths", "message"),
    [
        ("LSTM", (X, [4, 2]), None, "pass them by keyword: lengths="),
        ("GRU", (X, torch.tensor([4, 2])), None, "pass them by keyword: lengths="),
        ("GRU", (PACKED,), [4, 2], "packed, so it knows its lengths"),
        ("GRU", ([X[:, 0], X[:2, 1]],), None, "use pack_sequence"),
        ("GRU", (X.transpose(0, 1),), [4, 2], "did you mean batch_first=True"),
        ("GRU", (X,), [4, 5], r"lengths\[1\] is 5, .* only 4 steps"),
        ("GRU", (X,), [4, -1], r"lengths\[1\] is -1"),
        ("GRU", (X[..., 0].long(),), [4, 2], r"\(time, batch, 3\).*Embedding"),
        ("GRU", (X[..., :2],), [4, 2], r"shape \(4, 2, 2\), but this GRU takes \(time, batch, 3\)"),
        ("GRU", (PACKED._replace(data=X[0]),), None, "batch_sizes add up to 6 rows"),
        ("GRU", (X.double(),), [4, 2], "input is torch.float64, but the weights are torch.float32"),
        ("GRU", (X.to("meta"),), [4, 2], "input is on meta, but the weights are on cpu"),
        ("GRU", (X, H.double()), [4, 2], "hx is torch.float64"),
        ("GRU", (X, (H, H)), [4, 2], "takes one tensor"),
        ("LSTM", (X, H), [4, 2], r"a pair of tensors \(h_0, c_0\)"),
        ("LSTM", (PACKED, (H, H.transpose(0, 1))), None, r"c_0 has shape \(2, 1, 5\), not \(1, 2"),
        ("GRU", (PACKED, torch.zeros(1, 3, HIDDEN)), None, r"h_0 has shape \(1, 3, 5\)"),
    ],
)
def test_a_slip_is_explained(kind, args, lengths, message):
    with pytest.raises((TypeError, ValueError), match=message):
        twins(kind)[0](*args, lengths=lengths)


@pytest.mark.gpu
@each_kind
@each_call
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-3), (torch.float16, 1e-2)])
def test_on_a_gpu_with_lengths_there_too(kind, call, dtype, tolerance):
    ours, theirs = twins(kind, num_layers=2, bidirectional=True, device="cuda", dtype=dtype)
    x, hx = padded_for(ours, RAGGED, spare=1), state_for(ours, len(RAGGED))
    got = results(call, ours, x, torch.tensor(RAGGED, device="cuda"), hx)
    assert_same(got, results(by_torch, theirs, x, RAGGED, hx), tolerance)


@pytest.mark.gpu
@each_kind
def test_on_a_gpu_the_layer_is_cudnns_also_under_autocast(kind):
    ours, theirs = twins(kind, device="cuda")
    x = padded_for(ours, RAGGED)
    assert "Cudnn" in ours(rnn.pack_padded_sequence(x, RAGGED))[0].data.grad_fn.name()
    with torch.autocast("cuda"):
        got, expected = results(by_lengths, ours, x, RAGGED), results(by_torch, theirs, x, RAGGED)
    assert_same(got, expected, 1e-2)


@each_call
@pytest.mark.parametrize("kind", ["LSTM", "GRU"])
def test_dropout_masks_are_torchs_in_a_large_batch_with_equal_lengths(kind, call):
    ours, theirs = twins(kind, num_layers=2, dropout=0.4)
    lengths = [3, 7, 5, 7] * 10
    x = padded_for(ours, lengths)
    assert_same(results(call, ours, x, lengths), results(by_torch, theirs, x, lengths))


@each_kind
def test_equal_lengths_that_torchs_sort_reorders_keep_their_states(kind):
    ours, theirs = twins(kind)
    lengths = [6] * 20
    x, hx = padded_for(ours, lengths), state_for(ours, 20)
    assert_same(
        results(by_packing, ours, x, lengths, hx), results(by_torch, theirs, x, lengths, hx)
    )
