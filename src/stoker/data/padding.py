"""Collates samples that hold sequences of different lengths."""

from collections.abc import Mapping, Sequence
from functools import reduce
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import default_collate

from stoker.messages import describe, suggestion


def pad_collate(samples: Sequence[Any], *, batch_first: bool = True, padding_value: Any = 0) -> Any:
    """A `collate_fn` that turns each sequence in the samples into a pair `(padded, lengths)`.

    It keeps the form of a sample:

    - A tensor, an array or a list of numbers is a sequence, with time as its first dimension. It
      becomes such a pair even if all lengths are equal.
    - Single numbers become a 1-D tensor.
    - A tuple, a named tuple or a mapping is collated field by field. A mapping becomes a `dict`.
    - Text, lists of words and any other objects are put in a list.

    The engine weights a batch's means by its number of sequences. For a mean over tokens, write
    `report({"loss": loss}, weight=lengths.sum())`.

    >>> (tokens, lengths), labels = pad_collate([([7, 8, 9], 0), ([5], 1)])
    >>> tokens.tolist(), lengths.tolist(), labels.tolist()
    ([[7, 8, 9], [5, 0, 0]], [3, 1], [0, 1])

    Args:
        samples: Those of one batch. To give a loader the options too, use `functools.partial`.
        batch_first: Whether the batch is dimension 0. Recurrent layers have the opposite default,
            so make those with `batch_first=True`.
        padding_value: One number, or one for each field, as in `(0, -100)` or `{"labels": -100}`.
    """
    if not len(samples):
        raise ValueError("pad_collate was given no samples, and needs at least one.")
    return _collate(list(samples), "", batch_first, padding_value)


def _collate(values: list[Any], path: str, batch_first: bool, padding: Any) -> Any:
    """The same field of every sample. `path` leads to it from a sample."""
    first = values[0]
    form = _form(first)
    for index, value in enumerate(values):
        if _form(value) != form:
            fix = "All samples must have the same fields."
            if isinstance(value, tuple) and isinstance(first, tuple):
                fix = "A tuple holds a sample's fields; make a sequence a list or a tensor."
            raise ValueError(
                f"samples[{index}]{path} is {describe(value)}, but samples[0]{path} is "
                f"{describe(first)}. {fix}"
            )
    if isinstance(first, Mapping | tuple):
        keys = list(first) if isinstance(first, Mapping) else list(range(len(first)))
        paddings = _paddings(padding, keys, path)
        fields = {
            key: _collate([each[key] for each in values], f"{path}[{key!r}]", batch_first, own)
            for key, own in zip(keys, paddings, strict=True)
        }
        if isinstance(first, Mapping):
            return fields
        return getattr(first, "_make", tuple)(fields.values())
    if form == "number":
        return default_collate(values)
    if form == "other" or any(_holds_text(value) for value in values):
        return values
    return _pad(values, path, batch_first, padding)


def _form(value: Any) -> object:
    """What must be alike in all samples."""
    if isinstance(value, Mapping):
        return set(value)
    if isinstance(value, tuple):
        return len(value)
    if isinstance(value, Tensor | np.ndarray):
        return "sequence" if value.ndim else "number"
    if isinstance(value, list):
        return "sequence"
    return "number" if isinstance(value, int | float | np.number | np.bool_) else "other"


def _holds_text(sequence: Any) -> bool:
    if isinstance(sequence, Tensor) or not len(sequence):
        return False
    return isinstance(sequence[0], str | bytes)


def _paddings(padding: Any, keys: list[Any], path: str) -> list[Any]:
    if isinstance(padding, Mapping):
        for key in padding.keys() - set(keys):
            raise ValueError(
                f"padding_value names {key!r}, but the fields of a sample{path} are {keys}."
                + suggestion(str(key), map(str, keys))
            )
        return [padding.get(key, 0) for key in keys]
    if not isinstance(padding, tuple | list):
        return [padding] * len(keys)
    if len(padding) != len(keys):
        raise ValueError(
            f"padding_value has {len(padding)} values, but a sample{path} has {len(keys)} fields. "
            "Give one for each, or one number for all."
        )
    return list(padding)


def _pad(values: list[Any], path: str, batch_first: bool, padding: Any) -> tuple[Tensor, Tensor]:
    tensors = [_tensor(value, f"samples[{index}]{path}") for index, value in enumerate(values)]
    # An empty list has no dtype or features of its own.
    typed = {i: each for i, each in enumerate(tensors) if len(each) or each is values[i]}
    filled = {i: each for i, each in typed.items() if len(each)} or typed or {0: tensors[0]}
    model = next(iter(filled))
    features = filled[model].shape[1:]
    for index, each in filled.items():
        if each.shape[1:] != features:
            raise ValueError(
                f"samples[{index}]{path} has shape {tuple(each.shape)}, and samples[{model}]{path} "
                f"{tuple(filled[model].shape)}. Only dimension 0 may differ: put time first."
            )
    dtype = reduce(torch.promote_types, {each.dtype for each in filled.values()})
    _check_padding(padding, dtype, path)
    empty = filled[model][:0].to(dtype)
    tensors = [each.to(dtype) if len(each) else empty for each in tensors]
    return pad_sequence(tensors, batch_first, padding), torch.tensor([len(t) for t in tensors])


def _tensor(sequence: Any, name: str) -> Tensor:
    if isinstance(sequence, Tensor):
        return sequence
    try:
        if isinstance(sequence, np.ndarray):  # A copy: it may be read-only, or run backwards.
            return torch.from_numpy(sequence.copy())
        if sequence and isinstance(sequence[0], Tensor | np.ndarray):
            return torch.stack([_tensor(step, name) for step in sequence])
        return torch.tensor(sequence, dtype=None if sequence else torch.int64)
    except (TypeError, ValueError, RuntimeError) as error:
        raise TypeError(
            f"{name} is {describe(sequence)}, not a sequence of numbers or of equal vectors. If "
            "these are a sample's fields, make them a tuple."
        ) from error


def _check_padding(padding: Any, dtype: torch.dtype, path: str) -> None:
    fits = _form(padding) == "number"
    if fits and not (dtype.is_floating_point or dtype.is_complex):
        low, high = (
            (0, 1) if dtype == torch.bool else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)
        )
        fits = float(padding).is_integer() and low <= padding <= high
    if not fits:
        raise ValueError(
            f"padding_value is {describe(padding)}, which a sample{path}, of {dtype}, cannot hold. "
            "Give a number that fits, or a tuple or dict with one for each field."
        )
