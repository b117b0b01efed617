"""torch's recurrent modules, with `lengths=`, a fast packed path on the CPU, and export."""

from typing import Any, overload

import torch
from torch import Tensor, nn
from torch.nn.functional import pad
from torch.nn.utils.rnn import PackedSequence

from stoker.rnn import checks, cpu, graph, internals, packing
from stoker.rnn.layout import Layout, on_device_of
from stoker.rnn.packing import Lengths
from stoker.rnn.torch_ops import Result, State, run_operator
from stoker.rnn.tracing import fx_tracer, is_recording


class _Recurrent(nn.RNNBase):
    """The `forward` of all three layers. Each lists it before torch's class among its bases."""

    @internals.disable_compile
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if tracer := fx_tracer(args, kwargs):  # Be a leaf of `torch.fx`, as torch's layers are.
            return tracer.create_proxy("call_module", tracer.path_of_module(self), args, kwargs)
        return super().__call__(*args, **kwargs)

    @overload
    def forward(
        self, input: Tensor, hx: Any = None, *, lengths: Lengths | None = None
    ) -> tuple[Tensor, Any]: ...

    @overload
    def forward(self, input: PackedSequence, hx: Any = None) -> tuple[PackedSequence, Any]: ...

    @internals.disable_compile
    def forward(
        self, input: Tensor | PackedSequence, hx: Any = None, *, lengths: Lengths | None = None
    ) -> tuple[Tensor | PackedSequence, Any]:
        """The output, packed or padded as the input is, and each sequence's own final state.

        With `lengths`, the output has the input's number of steps, and is zero on padding.
        """
        if hx is not None:
            checks.refuse_lengths_as_state(hx)
        output: Tensor | PackedSequence
        if isinstance(input, PackedSequence):
            if lengths is not None:
                raise TypeError("the input is packed, so it knows its lengths. Leave lengths= out.")
            output, final = self._forward_packed(input, hx)
        else:
            checks.check_padded(input)
            if lengths is not None:
                output, final = self._forward_padded(input, hx, lengths)
            elif is_recording() and torch.onnx.is_in_onnx_export():
                output, final = self._forward_onnx(input, hx)
            else:
                dense: tuple[Tensor, Any] = super().forward(input, hx)
                return dense
        return output, final if self.mode == "LSTM" else final[0]

    def _slow_forward(self, *args: Any, **kwargs: Any) -> Any:
        """`torch.jit.trace` calls this, and passes even keyword-only arguments by position."""
        if len(args) == 3 and type(self).forward is _Recurrent.forward:
            kwargs.setdefault("lengths", args[2])
            args = args[:2]
        return super()._slow_forward(*args, **kwargs)  # type: ignore[no-untyped-call]

    def _forward_packed(self, input: PackedSequence, hx: Any) -> tuple[PackedSequence, State]:
        data, batch_sizes, order, ranks = input
        checks.check_features(self, data, 2)
        if is_recording() or internals.is_in_func_transform():
            padded, lengths = graph.pad(input, getattr(batch_sizes, "padded_steps", None), 0)
            state = checks.initial_state(self, padded, hx, padded.shape[1])
            padded, final = graph.run(self, padded, lengths, state)
            data = graph.packed_data(padded, lengths, order)
        else:
            layout = packing.layout_of(input)
            state = checks.initial_state(self, data, hx, layout.batch)
            if layout.batch == 1:
                order = ranks = None
            data, final = self._run(data, layout, state if hx is None else _reordered(state, order))
            final = _reordered(final, ranks)
        return input._replace(data=data), final

    def _forward_padded(self, input: Tensor, hx: Any, lengths: Lengths) -> Result:
        checks.check_features(self, input, 3)
        if is_recording():
            lengths = checks.recorded_lengths(input, lengths, self.batch_first)
            return self._forward_graph(input, hx, lengths)
        values = checks.fitting_lengths(input, lengths, self.batch_first)
        if any(values) and internals.is_in_func_transform():
            return self._forward_graph(input, hx, input.new_tensor(values, dtype=torch.int64))
        initial = checks.initial_state(self, input, hx, len(values))
        if not any(values):  # A sequence of one step is added and dropped, for the backward pass.
            state = [pad(part, (0, 0, 0, 1)) for part in initial]
            input, hx = pad(input, (0, 0, 0, 1, 0, 1)), state if self.mode == "LSTM" else state[0]
            output, final = self._forward_padded(input, hx, [*values, 1])
            return output[:-1, :-1].contiguous(), tuple(part[:, :-1].contiguous() for part in final)

        time_major = input.transpose(0, 1) if self.batch_first else input
        if done := cpu.run_padded(self, time_major, values, initial):
            return done[0].transpose(0, 1).contiguous() if self.batch_first else done[0], done[1]

        layout, order = Layout.from_lengths(values), packing.longest_first(values)
        data = packing.to_packed(input, layout, order, self.batch_first)
        if layout.has_equal_lengths and layout.batch == len(values):
            data, final = self._run(data, layout, initial)
        else:
            alive = on_device_of(input, order[: layout.batch])
            data, final = self._run(data, layout, _reordered(initial, alive))
            pairs = zip(initial, final, strict=True)
            final = tuple(old.to(new.dtype).index_copy(1, alive, new) for old, new in pairs)
        return packing.to_padded(data, layout, order, len(time_major), self.batch_first), final

    def _forward_onnx(self, input: Tensor, hx: Any) -> Result:
        """For the export to ONNX of an input without lengths, which may be unbatched."""
        if input.dim() != 2:
            return self._forward_graph(input, hx, None)
        if hx is not None:
            hx = hx.unsqueeze(1) if isinstance(hx, Tensor) else [part.unsqueeze(1) for part in hx]
        batch = 0 if self.batch_first else 1
        output, final = self._forward_graph(input.unsqueeze(batch), hx, None)
        return output.squeeze(batch), tuple(part.squeeze(1) for part in final)

    def _forward_graph(self, input: Tensor, hx: Any, lengths: Tensor | None) -> Result:
        input = input.transpose(0, 1) if self.batch_first else input
        state = checks.initial_state(self, input, hx, input.shape[1])
        output, final = graph.run(self, input, lengths, state)
        return output.transpose(0, 1).contiguous() if self.batch_first else output, final

    def _run(self, data: Tensor, layout: Layout, state: State) -> Result:
        """Runs over packed data. The states are in its order."""
        is_float32 = data.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
        is_dense = layout.has_equal_lengths and is_float32 and cpu.has_fused_lstm(self, data)
        if not is_dense and cpu.can_run(data) and cpu.is_faster(layout):
            return cpu.run_packed(self, data, layout, state)
        settings = (self.bias, self.num_layers, self.dropout, self.training, self.bidirectional)
        arguments = internals.flat_weights(self), *settings
        if not is_dense:
            batch_sizes = torch.from_numpy(layout.batch_sizes)
            return run_operator(self.mode, data, state, batch_sizes, *arguments)
        dense = data.view(layout.steps, layout.batch, -1)
        output, final = run_operator(self.mode, dense, state, None, *arguments)
        # oneDNN keeps its output for the backward pass, and the caller may change ours.
        return (output.clone() if output.requires_grad else output).flatten(0, 1), final


def _reordered(state: State, order: Tensor | None) -> State:
    return state if order is None else tuple(part.index_select(1, order) for part in state)


class LSTM(_Recurrent, nn.LSTM):
    """`torch.nn.LSTM`, which also takes a padded input with its `lengths=`.

    The constructor and the `state_dict` are torch's. The call is
    `lstm(input, hx=None, *, lengths=None)`, and returns the output and the final state:

    - For a padded input with `lengths`, the output has the input's number of steps, and is zero on
      the padding. The final state is that of each sequence's own last step.
    - For a `PackedSequence`, the output is packed, and the final state is the same.
    - For a tensor alone, it is torch's own call.

    `lengths` is a list, an array or a tensor, in any order. Lengths on a GPU are read back once per
    call, so leave them on the CPU. A sequence of length zero gives zeros, and keeps its initial
    state. What the padding holds, NaN included, has no effect on outputs or gradients.

    Results and gradients equal those of torch's packed path up to rounding, with the same dropout
    masks for the same seed. Second derivatives, `torch.func` and activation checkpointing work.

    Under autocast or with half-precision weights, the dtypes of the results are those of torch's
    packed path. A CPU with bfloat16 instructions (AVX-512 BF16 or AMX) uses them where they are
    faster. A fused LSTM call then keeps its cell state in bfloat16, as torch's dense call does. All
    other half-precision work on a CPU is done in float32.

    >>> lstm = LSTM(8, 16, batch_first=True)
    >>> output, (h, c) = lstm(torch.randn(2, 5, 8), lengths=[3, 5])
    >>> torch.equal(h[0, 0], output[0, 2])
    True
    """


class GRU(_Recurrent, nn.GRU):
    """`torch.nn.GRU`, which also takes a padded input with its `lengths=`.

    All that is said of `stoker.rnn.LSTM` holds, but the state is one tensor.

    >>> output, h = GRU(8, 16)(torch.randn(5, 2, 8), lengths=[3, 5])
    >>> output[3:, 0].any()
    tensor(False)
    """


class RNN(_Recurrent, nn.RNN):
    """`torch.nn.RNN`, which also takes a padded input with its `lengths=`.

    All that is said of `stoker.rnn.LSTM` holds, but the state is one tensor.

    >>> output, h = RNN(8, 16, nonlinearity="relu")(torch.randn(5, 2, 8), lengths=[0, 5])
    >>> h[0, 0].any()
    tensor(False)
    """
