"""Runs a module's layers on a CPU, each in the way that its shapes and dtypes favour.

No choice depends on a timing, so a run gives the same results every time.
"""

from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.backends import mkldnn
from torch.nn import RNNBase

from stoker.rnn import fused, internals, stepping
from stoker.rnn.layout import Layout, gather
from stoker.rnn.torch_ops import Layer, Result, State, Weights, run_directions, run_layers

# A step with fewer multiplications loses more by converting to bfloat16 than it gains.
_LEAST_WORK_FOR_BFLOAT16 = 2e6
_HAS_ONEDNN: bool = mkldnn.is_available()  # type: ignore[no-untyped-call]


def can_run(data: Tensor) -> bool:
    return data.is_cpu and data.is_floating_point() and internals.can_run_cpu_path()


def is_faster(layout: Layout) -> bool:
    """Whether `run_packed` beats torch's packed path, which has less to set up."""
    few_steps = 4 if torch.is_grad_enabled() or layout.rows > 256 else 12
    # Under autocast, torch's path fails for equal lengths on a CPU that lacks bfloat16.
    return layout.steps > few_steps or torch.is_autocast_enabled("cpu")


def has_fused_lstm(module: RNNBase, data: Tensor) -> bool:
    """Whether oneDNN has a fused kernel for this module."""
    is_plain_lstm = module.mode == "LSTM" and not module.proj_size and data.dtype != torch.float64
    return is_plain_lstm and data.is_cpu and _HAS_ONEDNN and bool(mkldnn.enabled)


def run_padded(module: RNNBase, input: Tensor, lengths: list[int], state: State) -> Result | None:
    """Runs a single LSTM layer on a time-major batch, or returns None if packing would pay."""
    steps, batch, _ = input.shape
    rows, is_single = sum(lengths), module.num_layers == 1 and not module.bidirectional
    if steps < 5 or not (is_single and has_fused_lstm(module, input) and can_run(input)):
        return None
    weights, dtype = Weights.from_flat(module.all_weights[0]), _matmul_dtype(input)
    row, call, *_ = _costs(weights, dtype)
    is_dense = rows == steps * batch and dtype == torch.float32
    cost_of_packing = 2 * call + (0.1 + 0.15 * row) * rows
    if 0 in lengths or is_dense or row * (steps * batch - rows) > cost_of_packing:
        return None
    run = partial(fused.run_padded, input, np.array(lengths), weights=weights.to(dtype))
    return _with_casts(module, input, state, run)


def run_packed(module: RNNBase, data: Tensor, layout: Layout, state: State) -> Result:
    """The packed output and the final state. The states are in the order of the packed data."""
    dtype = _matmul_dtype(data)

    def run_direction(data: Tensor, state: State, weights: Weights) -> Result:
        if has_fused_lstm(module, data) and (ends := plan_segments(layout, weights, dtype)):
            return fused.run_packed(data, layout, state, weights.to(dtype), ends)
        is_small = layout.rows * weights.hidden.numel() < _LEAST_WORK_FOR_BFLOAT16 * layout.steps
        matmul_dtype = state[0].dtype if is_small or module.proj_size else dtype
        return stepping.run(module.mode, data, layout, state, weights.to(matmul_dtype))

    run_layer = partial(run_directions, run_direction, lambda rows: gather(rows, layout.reversed))
    return _with_casts(module, data, state, partial(run_layers, module, data, layer=run_layer))


def _matmul_dtype(data: Tensor) -> torch.dtype:
    """The dtype for matrix products. Half precision is used only where it beats float32."""
    asked = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else data.dtype
    is_fast = asked == torch.bfloat16 and internals.HAS_FAST_BFLOAT16 and mkldnn.enabled
    return data.dtype if data.dtype.itemsize > 4 else torch.bfloat16 if is_fast else torch.float32


def _with_casts(module: RNNBase, data: Tensor, state: State, run: Layer) -> Result:
    """Calls `run` without autocast on a full-precision state. Casts its results as torch would."""
    dtypes = [data.dtype] * len(state)
    if data.dtype != torch.float64 and torch.is_autocast_enabled("cpu"):
        low = torch.get_autocast_dtype("cpu")
        carried = torch.promote_types(low, state[-1].dtype)  # Of a sum with the previous state.
        dtypes = [low if module.proj_size or "RNN" in module.mode else carried, carried]
    elif data.dtype.itemsize > 2:
        return run(state=state)
    with torch.autocast("cpu", enabled=False):
        output, final = run(state=tuple(part.float() for part in state))
    return output.to(dtypes[0]), tuple(map(Tensor.to, final, dtypes))


def _costs(weights: Weights, dtype: torch.dtype) -> tuple[float, float, float, float]:
    """Rough microseconds of a forward pass: a fused row and call, and a stepped row and step."""
    count = weights.input.numel() + weights.hidden.numel()
    row, step = 2e-5 * count + 1e-3 * weights.hidden.shape[0], 15 + 5e-5 * count
    call = (250 + 7e-4 * count) * (1 if torch.is_grad_enabled() else 2)
    if dtype == torch.bfloat16:
        return 0.55 * row, 2.5 * call, 1.1 * row, step
    return row, call, 1.15 * row, step


def plan_segments(layout: Layout, weights: Weights, dtype: torch.dtype) -> list[int] | None:
    """The steps at which the fused calls end, or None if stepping would be faster.

    A call ends once its padding has cost as much as another call, or half its sequences have
    ended. It ends at a multiple of 8 steps, because oneDNN compiles code for each new shape.
    """
    row, call, stepped_row, step = _costs(weights, dtype)
    ends, batch, padding, total = [], layout.batch, 0.0, 8 * step
    for start, alive in zip(range(0, layout.steps, 8), layout.sizes[::8], strict=True):
        left, idle = layout.steps - start, row * (batch - alive)
        padding += idle * min(8, left)
        if idle * left > call and (padding > call or 2 * alive <= batch):
            ends.append(start)
            batch, padding, total = alive, 0, total + call
        total += row * batch * min(8, left)
    is_faster = total < stepped_row * layout.rows + step * layout.steps
    return [*ends, layout.steps] if is_faster else None
