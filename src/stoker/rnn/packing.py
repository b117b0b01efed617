"""Packs and pads with one gather each, so that the backward pass is linear in the length too."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from stoker.messages import describe
from stoker.rnn import graph
from stoker.rnn.checks import check_padded, fitting_lengths, recorded_lengths
from stoker.rnn.layout import Indices, Layout, gather, on_device_of
from stoker.rnn.tracing import is_recording, leaf_function

Lengths = Tensor | Sequence[int] | NDArray[Any]


@leaf_function
def pack_padded_sequence(
    input: Tensor, lengths: Lengths, batch_first: bool = False, enforce_sorted: bool | None = None
) -> PackedSequence:
    """Pack a padded batch into torch's own `PackedSequence`.

    A call that torch's function accepts gives the same rows of `.data`, so the two can be mixed. If
    you pack inputs with one and targets with the other, give both the same `enforce_sorted`.

    >>> x = torch.tensor([[1, 0, 0], [2, 3, 4]])
    >>> pack_padded_sequence(input=x, lengths=[1, 3], batch_first=True).data
    tensor([2, 1, 3, 4])

    Args:
        input: The padded batch.
        lengths: A list, an array or a tensor on any device, with one length for each sequence.
        batch_first: Whether the batch comes before time in `input`.
        enforce_sorted: None keeps a sorted batch as it is, and sorts any other. True refuses a
            batch that is not sorted, longest first. False always sorts, which reorders equal
            lengths even in a sorted batch, as in torch.

    Raises:
        ValueError: If the number of lengths is wrong, or one is negative, fractional, above the
            padded size, or zero. A layer that is given `lengths=` does take a zero.
    """
    check_padded(input)
    if is_recording():
        lengths = recorded_lengths(input, lengths, batch_first)
        padded = input.transpose(0, 1) if batch_first else input
        return graph.pack(padded, lengths, enforce_sorted)
    values = fitting_lengths(input, lengths, batch_first)
    order = _packing_order(values, enforce_sorted, "lengths[{}] is")
    layout = Layout.from_lengths(values)
    return _packed(to_packed(input, layout, order, batch_first), layout, order, enforce_sorted)


@leaf_function
def pack_sequence(
    sequences: Iterable[Tensor], enforce_sorted: bool | None = None
) -> PackedSequence:
    """Pack tensors that differ in their first dimension, without padding them on the way.

    >>> pack_sequence([torch.tensor([1]), torch.tensor([2, 3, 4])]).batch_sizes
    tensor([2, 1, 1])

    Args:
        sequences: Tensors with time as their first dimension. None of them may be empty.
        enforce_sorted: As for `pack_padded_sequence`.
    """
    tensors = list(sequences)
    if is_recording():
        return graph.pack_list(tensors, enforce_sorted)
    for index, each in enumerate(tensors):
        if not isinstance(each, Tensor) or not each.dim():
            raise TypeError(
                f"sequences[{index}] is {describe(each)}, not a tensor with time as its first "
                "dimension. Convert a list or an array with torch.as_tensor."
            )
        if each.shape[1:] != tensors[0].shape[1:] and len(each) and len(tensors[0]):
            raise ValueError(
                f"sequences[{index}] has shape {tuple(each.shape)}, and sequences[0] "
                f"{tuple(tensors[0].shape)}. Only the first dimension, time, may differ."
            )
    values = [each.shape[0] for each in tensors]
    order = _packing_order(values, enforce_sorted, "sequences[{}] has length")
    layout = Layout.from_lengths(values)
    rows = np.cumsum([0, *values])[order][layout.sequence] + layout.per_row(np.arange(layout.steps))
    return _packed(gather(torch.cat(tensors), rows), layout, order, enforce_sorted)


@leaf_function
def pad_packed_sequence(
    sequence: PackedSequence,
    batch_first: bool = False,
    padding_value: float = 0.0,
    total_length: int | None = None,
) -> tuple[Tensor, Tensor]:
    """Return the padded batch in its original order, and its lengths as a tensor on the CPU.

    >>> packed = pack_sequence([torch.tensor([1]), torch.tensor([2, 3])])
    >>> pad_packed_sequence(packed, batch_first=True, padding_value=-1)
    (tensor([[ 1, -1],
            [ 2,  3]]), tensor([1, 2]))

    Args:
        sequence: A packed batch, from Stoker's functions or torch's.
        batch_first: Whether the batch comes before time in the result.
        padding_value: What the padding holds.
        total_length: The number of steps to pad to. By default, and at least, the longest length.
    """
    if not isinstance(sequence, PackedSequence):
        fix = "A layer that is given a padded input returns a padded output."
        if isinstance(sequence, tuple):
            fix = "A layer returns (output, state): pass the output alone."
        raise TypeError(f"sequence is {describe(sequence)}, not a PackedSequence. {fix}")
    if is_recording():
        padded, lengths = graph.pad(sequence, total_length, padding_value)
        return padded.transpose(0, 1).contiguous() if batch_first else padded, lengths.cpu()
    layout = layout_of(sequence)
    steps = layout.steps if total_length is None else int(total_length)
    if steps < layout.steps:
        raise ValueError(
            f"total_length is {steps}, but the longest sequence has {layout.steps} steps. Raise "
            "it, or cut the sequences before packing them."
        )
    indices = sequence.sorted_indices
    order = np.arange(layout.batch) if indices is None else np.array(indices.tolist())
    values = np.empty(layout.batch, np.int64)
    values[order] = layout.steps if layout.has_equal_lengths else layout.lengths
    padded = to_padded(sequence.data, layout, order, steps, batch_first, padding_value)
    return padded, torch.from_numpy(values)


def layout_of(sequence: PackedSequence) -> Layout:
    layout = Layout.from_batch_sizes(tuple(sequence.batch_sizes.tolist()))
    if layout.rows != sequence.data.shape[0]:
        raise ValueError(
            f"the packed data has shape {tuple(sequence.data.shape)}, but its batch_sizes add up "
            f"to {layout.rows} rows. What you apply to .data must keep its first dimension."
        )
    return layout


def longest_first(lengths: list[int], enforce_sorted: bool | None = None) -> Indices:
    """The order in which torch packs these sequences, so that its rows and ours correspond.

    Its sort is not stable, and moves equal lengths about even in a batch that is sorted already.
    """
    may_skip_sort = enforce_sorted in (None, True) or len(lengths) == 1
    if may_skip_sort and lengths == sorted(lengths, reverse=True):
        return np.arange(len(lengths))
    order = torch.from_numpy(np.array(lengths, np.int64)).sort(descending=True).indices
    return np.array(order.tolist(), np.int64)  # Under torch.func, `.numpy()` fails.


def to_packed(padded: Tensor, layout: Layout, order: Indices, batch_first: bool) -> Tensor:
    """The packed data of a padded batch."""
    if _is_time_major(layout, order):
        steps = padded.transpose(0, 1) if batch_first else padded
        steps = steps if steps.shape[0] == layout.steps else steps[: layout.steps]
        return steps.clone(memory_format=torch.contiguous_format).flatten(0, 1)
    if not padded.is_contiguous():  # Most often a transposed batch, which need not be copied.
        padded, batch_first = padded.transpose(0, 1), not batch_first
    rows = layout.padded_rows(order, padded.shape[1 if batch_first else 0], batch_first)
    return gather(padded.flatten(0, 1), rows)


def to_padded(
    data: Tensor, layout: Layout, order: Indices, steps: int, batch_first: bool, padding: float = 0
) -> Tensor:
    """The padded batch of packed data."""
    batch, features = len(order), data.shape[1:]
    if steps == layout.steps and _is_time_major(layout, order):
        padded = data.view(steps, batch, *features)
        padded = padded.transpose(0, 1) if batch_first else padded
        return padded.clone(memory_format=torch.contiguous_format)
    rows = on_device_of(data, layout.padded_rows(order, steps, batch_first))
    # Unlike index_copy, index_put_ is left alone by autocast and has a rule for vmap.
    padded = data.new_full((steps * batch, *features), padding).index_put_((rows,), data)
    return padded.view(*((batch, steps) if batch_first else (steps, batch)), *features)


def _is_time_major(layout: Layout, order: Indices) -> bool:
    """Whether the packed data is just the time-major batch."""
    return layout.has_equal_lengths and order.tolist() == list(range(layout.batch))


def _packing_order(lengths: list[int], enforce_sorted: bool | None, subject: str) -> Indices:
    if not lengths:
        raise ValueError("the batch holds no sequence, and a PackedSequence needs at least one.")
    if 0 in lengths:
        raise ValueError(
            f"{subject.format(lengths.index(0))} 0, and an empty sequence cannot be packed. Leave "
            "it out, or give the padded batch to a layer of stoker.rnn with lengths=, which "
            "takes a length of zero."
        )
    if enforce_sorted and lengths != sorted(lengths, reverse=True):
        index = next(i for i in range(1, len(lengths)) if lengths[i] > lengths[i - 1])
        raise ValueError(
            f"{subject.format(index)} {lengths[index]}, after {lengths[index - 1]}, but "
            "enforce_sorted=True asks for the longest first. Leave that argument out."
        )
    return longest_first(lengths, enforce_sorted)


def _packed(data: Tensor, layout: Layout, order: Indices, is_sorted: bool | None) -> PackedSequence:
    batch_sizes = torch.from_numpy(layout.batch_sizes.copy())
    if is_sorted:
        return PackedSequence(data, batch_sizes)
    indices = on_device_of(data, order), on_device_of(data, order.argsort())
    return PackedSequence(data, batch_sizes, *indices)
