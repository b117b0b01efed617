"""Runs a module's layers on a CPU, each in the way that its shapes and dtypes favour.

No choice depends on a timing, so a run gives the same results every time.
"""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.nn import RNNBase
from torch.nn.functional import dropout

from stoker.rnn import fused, internals, stepping
from stoker.rnn.layout import Layout, gather
from stoker.rnn.torch_ops import State, Weights

# Up to so many steps, torch's own loop has finished before our set-up has paid for itself.
_FEW_STEPS_TRAINING, _FEW_STEPS_INFERENCE = 4, 6
# A step with fewer multiplications loses more by converting to bfloat16 than it gains.
_LEAST_WORK_FOR_BFLOAT16 = 3e6
_HAS_ONEDNN = torch.backends.mkldnn.is_available()  # type: ignore[no-untyped-call]

Result = tuple[Tensor, State]


def is_faster(data: Tensor, steps: int) -> bool:
    """Whether this module can do the work, and sooner than torch's own packed path."""
    if not data.is_cpu or not data.is_floating_point() or not internals.can_run_cpu_path():
        return False
    few = _FEW_STEPS_TRAINING if torch.is_grad_enabled() else _FEW_STEPS_INFERENCE
    # Under autocast, torch's path fails for equal lengths on a CPU that lacks bfloat16.
    return steps > few or torch.is_autocast_enabled("cpu")


def has_fused_lstm(module: RNNBase, data: Tensor) -> bool:
    """Whether oneDNN has a fused kernel for this module."""
    is_plain_lstm = module.mode == "LSTM" and not module.proj_size
    return is_plain_lstm and data.is_cpu and data.dtype != torch.float64 and _uses_onednn()


def _uses_onednn() -> bool:
    return bool(_HAS_ONEDNN and torch.backends.mkldnn.enabled)


def run_padded(module: RNNBase, input: Tensor, lengths: list[int], state: State) -> Result | None:
    """Runs a single LSTM layer on a time-major batch, or returns None if packing would pay."""
    steps, batch, _ = input.shape
    is_single = module.num_layers == 1 and not module.bidirectional
    if not (
        is_single and has_fused_lstm(module, input) and is_faster(input, steps) and all(lengths)
    ):
        return None
    weights, rows = Weights.from_flat(module.all_weights[0]), sum(lengths)
    row, call, _ = _costs(weights, _matmul_dtype(input))
    if row * (steps * batch - 1.15 * rows) > 2 * call:
        return None
    run = partial(fused.run_padded, input, np.array(lengths), weights=weights)
    return _in_precision(module, input, state, run)


def run_packed(module: RNNBase, data: Tensor, layout: Layout, state: State) -> Result:
    """The packed output and the final state. The states are in the order of the packed data."""
    return _in_precision(module, data, state, partial(_run_layers, module, data, layout))


def _matmul_dtype(data: Tensor) -> torch.dtype:
    """Half precision is used only where it is faster than float32."""
    if data.dtype == torch.float64:
        return torch.float64
    asked = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else data.dtype
    is_fast = asked == torch.bfloat16 and internals.HAS_FAST_BFLOAT16 and _uses_onednn()
    return torch.bfloat16 if is_fast else torch.float32


def _in_precision(
    module: RNNBase, data: Tensor, state: State, run: Callable[..., Result]
) -> Result:
    """Calls `run` with a state in at least float32, and returns what dtypes torch's path would."""
    dtype, results = _matmul_dtype(data), [data.dtype] * len(state)
    if data.dtype != torch.float64 and torch.is_autocast_enabled("cpu"):
        low = torch.get_autocast_dtype("cpu")
        carried = torch.promote_types(low, state[-1].dtype)
        results = [low if module.proj_size or "RNN" in module.mode else carried, carried]
    elif data.dtype.itemsize > 2:
        return run(state=state, dtype=dtype)
    with torch.autocast("cpu", enabled=False):
        output, final = run(state=tuple(part.float() for part in state), dtype=dtype)
    return output.to(results[0]), tuple(map(Tensor.to, final, results))


def _run_layers(
    module: RNNBase, data: Tensor, layout: Layout, state: State, dtype: torch.dtype
) -> Result:
    weights = list(map(Weights.from_flat, module.all_weights))
    if len(weights) == 1:
        return _run_layer(module, data, layout, state, weights[0], dtype)
    parts = zip(zip(*(part.split(1) for part in state), strict=True), weights, strict=True)
    finals = []
    for layer in range(module.num_layers):
        if layer and module.training:
            data = dropout(data, module.dropout)  # On packed rows, so the mask is torch's too.
        output, final = _run_layer(module, data, layout, *next(parts), dtype)
        finals.append(final)
        if module.bidirectional:
            reverse = gather(data, layout.reversed)
            reverse, final = _run_layer(module, reverse, layout, *next(parts), dtype)
            finals.append(final)
            output = torch.cat([output, gather(reverse, layout.reversed)], 1)
        data = output
    return data, tuple(map(torch.cat, zip(*finals, strict=True)))


def _run_layer(
    module: RNNBase,
    data: Tensor,
    layout: Layout,
    state: State,
    weights: Weights,
    dtype: torch.dtype,
) -> Result:
    if has_fused_lstm(module, data) and (ends := plan_segments(layout, weights, dtype)):
        return fused.run_packed(data, layout, state, weights, dtype, ends)
    is_small = layout.rows * weights.hidden.numel() < _LEAST_WORK_FOR_BFLOAT16 * layout.steps
    if is_small or module.proj_size:
        dtype = state[0].dtype
    return stepping.run(module.mode, data, layout, state, weights, dtype)


def _costs(weights: Weights, dtype: torch.dtype) -> tuple[float, float, float]:
    """Rough microseconds on one core: of a fused row, a fused call, and a row when stepping."""
    count = weights.input.numel() + weights.hidden.numel()
    row, call = 2e-5 * count + 1e-3 * weights.hidden.shape[0], 400 + 1.5e-3 * count
    return (0.55 * row, 1.3 * call, row) if dtype == torch.bfloat16 else (row, call, 1.15 * row)


def plan_segments(layout: Layout, weights: Weights, dtype: torch.dtype) -> list[int] | None:
    """The steps at which the fused calls end, or None if stepping would be faster.

    A call ends where its padding has come to cost more than another call. That is at a multiple of
    8 steps, because oneDNN compiles code for each new shape.
    """
    row, call, stepped_row = _costs(weights, dtype)
    ends, batch, padding, total = [], layout.batch, 0.0, call / 3
    for start in range(0, layout.steps, 8):
        left, idle = layout.steps - start, row * (batch - layout.sizes[start])
        padding += idle * min(8, left)
        if min(padding, idle * left) > call:
            ends.append(start)
            batch, padding, total = layout.sizes[start], 0, total + call
        total += row * batch * min(8, left)
    is_faster = total < stepped_row * layout.rows + call / 25 * layout.steps
    return [*ends, layout.steps] if is_faster else None
