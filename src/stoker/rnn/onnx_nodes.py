"""Writes a layer as one of ONNX's own `LSTM`, `GRU` and `RNN` nodes, for both exporters."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import RNNBase

from stoker.rnn.torch_ops import Result, State, Weights
from stoker.rnn.tracing import is_jit_tracing

# Which of torch's gates comes first, second, ... in ONNX: i, o, f, c of an LSTM; z, r, h of a GRU.
_GATE_ORDER = {"LSTM": (0, 3, 1, 2), "GRU": (1, 0, 2), "RNN_TANH": (0,), "RNN_RELU": (0,)}


def run_layer(
    module: RNNBase, lengths: Tensor | None, input: Tensor, state: State, weights: list[Weights]
) -> Result:
    """One layer in all its directions. The input is time-major, and no length is zero."""
    projections = [own.projection for own in weights if own.projection is not None]
    if projections:
        input, state, weights = _without_projection(input, lengths, state, weights)
    output, *final = _node(module, input, lengths, state, weights)
    if projections:
        transposed = torch.stack(projections).transpose(1, 2)
        output, final[0] = output @ transposed, final[0] @ transposed
    return output.transpose(1, 2).flatten(2), tuple(final)


def _without_projection(
    input: Tensor, lengths: Tensor | None, state: State, weights: list[Weights]
) -> tuple[Tensor, State, list[Weights]]:
    """The same LSTM on unprojected states, since ONNX has no projection.

    The projection is folded into the hidden weights. `h_0` is already projected, so it comes in as
    more input features, which are zero except on its direction's first step.
    """
    h, c = state
    time = torch.arange(input.shape[0], device=input.device).unsqueeze(1)
    last = (time.max() if lengths is None else lengths - 1) == time
    columns, folded = [input], []
    for index, own in enumerate(weights):
        assert own.projection is not None
        columns.append((last if index else time == 0).unsqueeze(2).to(h.dtype) * h[index])
        entries = [own.hidden * float(other == index) for other in range(len(weights))]
        widened = torch.cat([own.input, *entries], 1)
        folded.append(own._replace(input=widened, hidden=own.hidden @ own.projection))
    return torch.cat(columns, 2), (torch.zeros_like(c), c), folded


def _node(
    module: RNNBase, input: Tensor, lengths: Tensor | None, state: State, weights: list[Weights]
) -> list[Tensor]:
    """The node's outputs: (time, direction, batch, hidden), and the final state."""
    order, hidden_size = _GATE_ORDER[module.mode], module.hidden_size

    def reordered(field: str) -> Tensor:
        whole = torch.stack([getattr(own, field) for own in weights])
        return torch.cat([whole[:, i * hidden_size : (i + 1) * hidden_size] for i in order], 1)

    bias = None
    if weights[0].input_bias is not None:
        bias = torch.cat([reordered("input_bias"), reordered("hidden_bias")], 1)
    sequence_lens = None if lengths is None else lengths.to(torch.int32)
    inputs = [input, reordered("input"), reordered("hidden"), bias, sequence_lens, *state]

    operator, _, activation = module.mode.partition("_")
    attributes: dict[str, Any] = {"hidden_size": hidden_size}
    attributes["direction"] = "bidirectional" if len(weights) == 2 else "forward"
    if activation:
        attributes["activations"] = [activation.capitalize()] * len(weights)
    if operator == "GRU":
        attributes["linear_before_reset"] = 1

    if is_jit_tracing():
        return list(_LegacyNode.apply(operator, attributes, *inputs))  # type: ignore[no-untyped-call]
    shapes = _output_shapes(input, state)
    node, dtypes = torch.onnx.ops.symbolic_multi_out, [input.dtype] * len(shapes)
    return list(node(operator, inputs, attributes, dtypes=dtypes, shapes=shapes))


def _output_shapes(input: Tensor, state: State) -> list[tuple[int, ...]]:
    return [(input.shape[0], *state[0].shape), *(tuple(part.shape) for part in state)]


class _LegacyNode(torch.autograd.Function):
    """The node for `dynamo=False`. As in the default exporter, only its outputs' shapes count."""

    @staticmethod
    def forward(ctx: Any, operator: str, attributes: Any, *inputs: Tensor) -> tuple[Tensor, ...]:
        return tuple(inputs[0].new_zeros(shape) for shape in _output_shapes(inputs[0], inputs[5:]))

    @staticmethod
    def symbolic(graph: Any, operator: str, attributes: dict[str, Any], *inputs: Any) -> Any:
        def absent() -> Any:
            value = graph.op("prim::Constant")
            value.setType(torch.OptionalType.ofTensor())
            return value

        return graph.op(
            operator,
            *(absent() if value is None else value for value in inputs),
            outputs=1 + len(inputs[5:]),
            **{f"{k}_{'i' if isinstance(v, int) else 's'}": v for k, v in attributes.items()},
        )
