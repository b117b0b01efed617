"""Runs layers over a padded batch in tensor operations alone, so that they can be recorded."""

from functools import partial

import torch
from torch import Tensor
from torch.nn import RNNBase

from stoker.rnn import onnx_nodes, torch_ops
from stoker.rnn.graph_packing import checked_lengths, step_mask
from stoker.rnn.torch_ops import Result, State, Weights, run_layers, with_padding_feature


def run(module: RNNBase, input: Tensor, lengths: Tensor | None, state: State) -> Result:
    """Runs all the module's layers over a time-major batch. Only ONNX can do without lengths."""
    if lengths is None:
        return run_layers(module, input, state, partial(onnx_nodes.run_layer, module, None))
    lengths = checked_lengths(lengths, input.shape[0])
    padding = ~step_mask(lengths, input.shape[0]).unsqueeze(2)
    # ONNX does not say what becomes of an empty sequence, so it takes a step that is then dropped.
    run_layer = onnx_nodes.run_layer if torch.onnx.is_in_onnx_export() else _run_dense_layer
    layer = partial(run_layer, module, lengths.clamp(min=1))
    output, final = run_layers(module, input.masked_fill(padding, 0), state, layer)
    empty = (lengths == 0).unsqueeze(1)
    final = tuple(torch.where(empty, *pair) for pair in zip(state, final, strict=True))
    return output.masked_fill(padding, 0), final


def _run_dense_layer(
    module: RNNBase, lengths: Tensor, input: Tensor, state: State, weights: list[Weights]
) -> Result:
    time = torch.arange(input.shape[0], device=input.device).unsqueeze(1)
    columns = torch.arange(input.shape[1], device=input.device)
    reverse = torch.where(time < lengths, lengths - 1 - time, time), columns
    padding = (time >= lengths).unsqueeze(2)
    input = torch.cat([input.masked_fill(padding, 0), padding.to(input.dtype)], 2)
    outputs, finals = [], []
    for is_reverse, own in enumerate(weights):
        output, final = torch_ops.run_layer(
            module.mode,
            input[reverse] if is_reverse else input,
            tuple(part[is_reverse : is_reverse + 1] for part in state),
            with_padding_feature(module.mode, own),
        )
        finals.append((output[lengths - 1, columns].unsqueeze(0), *final[1:]))
        outputs.append(output[reverse] if is_reverse else output)
    return torch.cat(outputs, 2), tuple(map(torch.cat, zip(*finals, strict=True)))
