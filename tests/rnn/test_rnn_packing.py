"""Packing and padding give what torch's functions give, and refuse lengths that do not fit."""

import math
import subprocess
import sys

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.utils import rnn as torch_rnn

from stoker import rnn

X = torch.arange(30.0).view(3, 5, 2)  # Batch first.


def assert_identical(got, expected):
    torch.testing.assert_close(tuple(got), tuple(expected), rtol=0, atol=0)


@given(
    lengths=st.lists(st.integers(1, 6), min_size=1, max_size=20),
    features=st.sampled_from([(), (2,), (2, 3)]),
    spare=st.integers(0, 2),
    switches=st.tuples(*[st.booleans()] * 4),
)
def test_values_and_gradients_are_torchs(lengths, features, spare, switches):
    batch_first, padded_first, enforce_sorted, transposed = switches
    lengths = sorted(lengths, reverse=True) if enforce_sorted else lengths
    shape = (max(lengths) + spare, len(lengths), *features)
    x = torch.arange(float(math.prod(shape))).view(shape)
    x = x.transpose(0, 1).contiguous().transpose(0, 1) if transposed else x
    x = (x.transpose(0, 1) if batch_first else x).requires_grad_()
    found = []
    for functions in (rnn, torch_rnn):
        packed = functions.pack_padded_sequence(x, lengths, batch_first, enforce_sorted)
        padded = functions.pad_packed_sequence(packed, padded_first, -1, spare * 6 or None)
        found.append([*packed, *padded, *torch.autograd.grad((padded[0] ** 2).sum(), x)])
        assert type(packed) is torch_rnn.PackedSequence
    assert_identical(*found)


@given(lengths=st.lists(st.integers(1, 6), min_size=1, max_size=8))
def test_pack_sequence_is_torchs(lengths):
    sequences = [torch.arange(2 * n).view(n, 2) + 100 * i for i, n in enumerate(lengths)]
    expected = torch_rnn.pack_sequence(sequences, enforce_sorted=False)
    assert_identical(rnn.pack_sequence(sequences=iter(sequences)), expected)
    assert_identical(rnn.pad_packed_sequence(expected), torch_rnn.pad_packed_sequence(expected))


@pytest.mark.parametrize("traces", [False, pytest.param(True, marks=pytest.mark.torchscript)])
@pytest.mark.parametrize("options", [{}, {"enforce_sorted": True}, {"enforce_sorted": False}])
@pytest.mark.parametrize("lengths", [[3] * 40, [3] * 20 + [2] * 20, [1, 3, 2, 3] * 10])
def test_equal_lengths_in_a_large_batch_come_in_torchs_order(lengths, options, traces):
    x = torch.arange(120.0).view(3, 40)
    sequences = [x[:n, column] for column, n in enumerate(lengths)]
    is_sorted = lengths == sorted(lengths, reverse=True)
    if not is_sorted and options.get("enforce_sorted"):
        options = {}
    theirs = options if is_sorted else {"enforce_sorted": False}
    expected = torch_rnn.pack_padded_sequence(x, lengths, **theirs)
    for packed in (
        rnn.pack_padded_sequence(x, lengths, **options),
        rnn.pack_sequence(sequences, **options),
    ):
        assert torch.equal(packed.data, expected.data)
        assert_identical(torch_rnn.pad_packed_sequence(packed), rnn.pad_packed_sequence(expected))
    if traces:
        inputs = x, torch.tensor(lengths)
        pack = torch.jit.trace(lambda x, n: rnn.pack_padded_sequence(x, n, **options).data, inputs)
        assert torch.equal(pack(*inputs), expected.data)


def test_equal_lengths_in_an_order_of_the_users_own_are_put_back():
    packed = torch_rnn.PackedSequence(X[0, :4], torch.tensor([2, 2]), torch.tensor([1, 0]))
    assert_identical(rnn.pad_packed_sequence(packed), torch_rnn.pad_packed_sequence(packed))


@pytest.mark.parametrize("lengths", [[5], [5, 5, 5], [2, 5, 3]])
def test_results_share_no_memory_with_what_they_came_from(lengths):
    x = X[: len(lengths)].clone()
    packed = rnn.pack_padded_sequence(x, lengths, batch_first=True)
    rnn.pad_packed_sequence(packed)[0].fill_(-1)
    assert packed.data.min() == 0
    packed.data.fill_(-1)
    assert x.min() == 0


@pytest.mark.parametrize(
    "lengths",
    [
        [2, 5, 3],
        (2, 5, 3),
        np.array([2, 5, 3], np.uint8),
        np.array([3, 5, 2])[::-1],
        torch.tensor([2, 5, 3], dtype=torch.int32),
        torch.tensor([2, 5, 3], dtype=torch.bfloat16, requires_grad=True),
        list(torch.tensor([2, 5, 3])),
        list(np.array([2, 5, 3])),
    ],
)
def test_unsorted_lengths_work_in_any_form_and_by_keyword(lengths):
    expected = torch_rnn.pack_padded_sequence(X, [2, 5, 3], True, False)
    assert_identical(rnn.pack_padded_sequence(input=X, lengths=lengths, batch_first=True), expected)


@pytest.mark.parametrize(
    ("lengths", "message"),
    [
        ([2, 6, 7], r"lengths\[1\] is 6, but the input of shape \(3, 5, 2\).* only 5 steps"),
        ([2, 5], "lengths has 2 values, .* holds 3 sequences. Give one"),
        ([2, 5, 3, 1], "lengths has 4 values"),
        ([], "lengths has 0 values"),
        ([3, 1, 1, 2, 3], "did you mean batch_first=False"),
        ([2, 5, -3], r"lengths\[2\] is -3"),
        (torch.tensor([2, 2.5, 3]), r"lengths\[1\] is 2.5, not a whole number"),
        ([math.nan, 1, 1], r"lengths\[0\] is nan"),
        ([1, 1, math.inf], r"lengths\[2\] is inf"),
        ([2, 0, 3], r"lengths\[1\] is 0, and an empty sequence cannot be packed.*lengths="),
        (torch.ones(3, 5), r"shape \(3, 5\), not a list.*sum a mask over time"),
        (torch.ones(3, dtype=torch.bool), "torch.bool"),
        (5, "lengths is 5, not a list"),
        (None, "lengths is None"),
        ("253", "lengths is '253'"),
        ({2, 5, 3}, "type set"),
    ],
)
def test_lengths_that_do_not_fit_are_refused_by_index_and_value(lengths, message):
    with pytest.raises((TypeError, ValueError), match=message):
        rnn.pack_padded_sequence(X, lengths, batch_first=True)


PACKED = rnn.pack_padded_sequence(X, [2, 5, 3], batch_first=True)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: rnn.pack_padded_sequence(X, [2, 5, 3]), "did you mean batch_first=True"),
        (lambda: rnn.pack_padded_sequence(X, [5, 2, 3], True, True), r"lengths\[2\] is 3, after 2"),
        (lambda: rnn.pack_padded_sequence(list(X), [2, 5, 3]), "use pack_sequence"),
        (lambda: rnn.pack_sequence([]), "holds no sequence"),
        (lambda: rnn.pack_sequence([X[0], torch.tensor([])]), r"sequences\[1\] has length 0"),
        (lambda: rnn.pack_sequence([X[0], X[0].T]), r"sequences\[1\] has shape \(2, 5\)"),
        (lambda: rnn.pack_sequence([[1, 2]]), r"sequences\[0\] is \[1, 2\], not a tensor"),
        (lambda: rnn.pad_packed_sequence(PACKED, total_length=4), "is 4, but .* has 5 steps"),
        (lambda: rnn.pad_packed_sequence((PACKED, None)), "pass the output alone"),
        (lambda: rnn.pad_packed_sequence(X), "returns a padded output"),
        (lambda: rnn.pad_packed_sequence(PACKED._replace(data=X)), "add up to 10 rows"),
    ],
)
def test_other_slips_are_explained(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


def test_the_package_imports_nothing_from_the_loop_and_no_exporter():
    code = """
import sys, types
package = sys.modules["stoker"] = types.ModuleType("stoker")
package.__path__ = [sys.argv[1]]
import stoker.rnn
print(*sorted({name.split(".")[1] for name in sys.modules if name.startswith("stoker.")}))
print(*{"onnx", "onnxscript", "onnxruntime", "torch._dynamo"} & set(sys.modules))
"""
    folder = rnn.__path__[0] + "/.."
    result = subprocess.run([sys.executable, "-c", code, folder], capture_output=True, text=True)
    assert result.stdout == "lengths messages rnn\n\n", result.stderr


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_lengths_on_a_gpu_work_with_data_on_either_device(device):
    x = X.to(device, torch.float16)
    packed = rnn.pack_padded_sequence(x, torch.tensor([2, 5, 3], device="cuda"), batch_first=True)
    assert_identical(packed, torch_rnn.pack_padded_sequence(x, [2, 5, 3], True, False))
    assert_identical(rnn.pad_packed_sequence(packed), torch_rnn.pad_packed_sequence(packed))
