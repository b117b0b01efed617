"""Checks that lengths, inputs and states belong together."""

import warnings
from typing import Any, cast

import torch
from torch import Tensor
from torch.nn import RNNBase

from stoker.lengths import read_lengths
from stoker.messages import describe, warn
from stoker.rnn.torch_ops import State
from stoker.rnn.tracing import is_jit_tracing


def check_padded(input: object) -> None:
    if not isinstance(input, Tensor) or input.dim() < 2:
        fix = " For a list of sequences, use pack_sequence." if isinstance(input, list) else ""
        raise TypeError(
            f"input is {describe(input)}, not a padded tensor with a dimension for time and one "
            f"for the batch.{fix}"
        )


def fitting_lengths(input: Tensor, lengths: Any, batch_first: bool) -> list[int]:
    """Reads the lengths of a padded batch, and raises unless they fit it."""
    values = read_lengths(lengths)
    shape = input.shape
    batch, steps = (shape[0], shape[1]) if batch_first else (shape[1], shape[0])
    longest = max(values, default=0)
    if len(values) == batch and longest <= steps:
        return values
    given = f"the input of shape {tuple(map(int, shape))}, with batch_first={batch_first},"
    if len(values) != batch:
        problem = f"lengths has {len(values)} values, but {given} holds {batch} sequences."
        fix = "Give one length for each."
    else:
        index = next(index for index, value in enumerate(values) if value > steps)
        problem = f"lengths[{index}] is {values[index]}, but {given} has only {steps} steps."
        fix = "If you cut or downsample the input, do the same to its lengths."
    if len(values) == steps and longest <= batch:
        fix = f"They fit the other way round: did you mean batch_first={not batch_first}?"
    raise ValueError(f"{problem} {fix}")


def recorded_lengths(input: Tensor, lengths: Any, batch_first: bool) -> Tensor:
    """The lengths as a tensor of the graph that is being recorded, checked as far as they can be.

    `torch.jit.trace` has the example's values. `torch.export` has only its shapes.
    """
    # The tracer warns when values are read, but these are only checked, and not recorded.
    with warnings.catch_warnings(action="ignore"):
        parts = lengths if isinstance(lengths, list | tuple) else [lengths]
        is_constant = not any(isinstance(each, Tensor | torch.SymInt) for each in parts)
        if is_constant or is_jit_tracing():
            fitting_lengths(input, lengths, batch_first)
        if not isinstance(tensor := lengths, Tensor):
            tensor = torch.stack(lengths) if torch.is_tensor(parts[0]) else torch.tensor(lengths)
    if is_constant:
        warn(
            f"lengths is {describe(lengths)}, so the exported or traced model will use these "
            "lengths for every batch. Pass a tensor that is an input of the model."
        )
    if not is_jit_tracing() and tensor.shape != (input.shape[0 if batch_first else 1],):
        raise ValueError(
            f"lengths has shape {tuple(tensor.shape)}, not one value for each sequence of the "
            f"input of shape {tuple(input.shape)}. Is batch_first={batch_first} right?"
        )
    return tensor.to(input.device, torch.int64)


def check_features(module: RNNBase, data: Tensor, dimensions: int) -> None:
    """Raises unless padded input (3 dimensions) or packed data (2) fits the first layer."""
    if not is_jit_tracing() and (data.dim() != dimensions or data.shape[-1] != module.input_size):
        sizes = "batch, time" if module.batch_first else "time, batch"
        what, sizes = ("input", sizes) if dimensions == 3 else ("packed data", "steps")
        fix = "" if data.is_floating_point() else " Pass token ids through an Embedding first."
        raise ValueError(
            f"the {what} has shape {tuple(data.shape)}, but this {type(module).__name__} takes "
            f"({sizes}, {module.input_size}).{fix}"
        )


def _check_like(given: Tensor, weight: Tensor, name: str) -> None:
    """Raises unless a tensor is on the weights' device, and of a dtype that works with them."""
    if given.device != weight.device:
        raise ValueError(
            f"{name} is on {given.device}, but the weights are on {weight.device}. Move it with "
            f".to({str(weight.device)!r})."
        )
    if given.dtype != weight.dtype and not (
        {given.dtype, weight.dtype} <= {torch.float32, torch.float16, torch.bfloat16}
        and torch.is_autocast_enabled(given.device.type)
    ):
        raise ValueError(
            f"{name} is {given.dtype}, but the weights are {weight.dtype}. Convert it with "
            f".to({weight.dtype})."
        )


def refuse_lengths_as_state(hx: object) -> None:
    first = hx[0] if isinstance(hx, list | tuple) and hx else hx
    if isinstance(first, int) or getattr(first, "ndim", 2) < 2:
        raise TypeError(
            f"hx, the initial state, is {describe(hx)}. If these are the lengths, pass them by "
            "keyword: lengths=..."
        )


def initial_state(module: RNNBase, input: Tensor, hx: Any, batch: int) -> State:
    """`hx` as a tuple, or zeros. Raises unless it and the input suit the module's weights."""
    weight, rows = cast(Tensor, module.weight_ih_l0), module.num_layers * (1 + module.bidirectional)
    _check_like(input, weight, "the input")
    shapes = [(rows, batch, module.proj_size or module.hidden_size)]
    if module.mode == "LSTM":
        shapes.append((rows, batch, module.hidden_size))
    if hx is None:
        return tuple(map(input.new_zeros, shapes))
    state = tuple(hx) if len(shapes) == 2 and isinstance(hx, list | tuple) else (hx,)
    if len(state) != len(shapes) or not all(isinstance(part, Tensor) for part in state):
        expected = "a pair of tensors (h_0, c_0)" if len(shapes) == 2 else "one tensor, h_0"
        raise TypeError(f"hx is {describe(hx)}, but {type(module).__name__} takes {expected}.")
    for name, part, shape in zip(("h_0", "c_0"), state, shapes, strict=False):
        if not is_jit_tracing() and part.shape != shape:
            raise ValueError(
                f"{name} has shape {tuple(part.shape)}, not {shape}: (layers * directions, "
                "batch, features), whatever batch_first is."
            )
        _check_like(part, weight, "hx")
    return state
