"""Exported, traced and compiled models give the eager results, on batches unlike the example."""

import io
import math
import pickle

import onnx
import onnxruntime
import pytest
import torch
from onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument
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
from torch.ao.quantization import quantize_dynamic
from torch.export import Dim
from torch.nn.utils.rnn import PackedSequence
from torch.utils._pytree import tree_leaves

from stoker import rnn

pytestmark = [
    pytest.mark.filterwarnings("ignore:LSTM with projections is not supported"),
    pytest.mark.filterwarnings("ignore:.*LeafSpec.*:FutureWarning"),  # Inside torch's exporter.
]

each_kind = pytest.mark.parametrize("kind", KINDS)
each_exporter = pytest.mark.parametrize("dynamo", [True, False], ids=["default", "legacy"])
EXAMPLE = [4, 6, 2]
OTHERS = [[1], [9, 2, 14, 9, 1], [3, 3]]


def kinds_and_exporters(*by_default):
    """The exporters share all but the node itself, and the default one takes seconds."""
    cases = [pytest.param(kind, False, id=f"{kind}-legacy") for kind in KINDS]
    cases += [pytest.param(kind, True, id=f"{kind}-default") for kind in by_default]
    return pytest.mark.parametrize(("kind", "dynamo"), cases)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


class Call(nn.Module):
    """A model that is a function of some modules and its inputs."""

    def __init__(self, function, *modules):
        super().__init__()
        self.function, self.parts = function, nn.ModuleList(modules)

    def forward(self, *inputs):
        return tuple(tree_leaves(self.function(*self.parts, *inputs)))


class Exported:
    """The model in onnxruntime, with the given axes of each input free."""

    def __init__(self, model, inputs, axes, dynamo, keywords=()):
        self.names = list(keywords) or [f"input{index}" for index in range(len(inputs))]
        if dynamo:
            shapes = tuple(dict.fromkeys(each, Dim.DYNAMIC) for each in axes)
            free = {"dynamic_shapes": shapes if keywords else (shapes,), "verbose": False}
        else:
            named = zip(self.names, axes, strict=True)
            free = {"dynamic_axes": {n: {a: f"{n}_{a}" for a in each} for n, each in named}}
        args, kwargs = ((), dict(zip(keywords, inputs, strict=True))) if keywords else (inputs, {})
        file = None if dynamo else io.BytesIO()
        program = torch.onnx.export(
            model.eval(), args, file, kwargs=kwargs, input_names=self.names, dynamo=dynamo, **free
        )
        proto = program.model_proto if dynamo else onnx.load_from_string(file.getvalue())
        onnx.checker.check_model(proto, full_check=True)
        self.operators = [node.op_type for node in proto.graph.node]
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = 1, 4
        self.session = onnxruntime.InferenceSession(proto.SerializeToString(), options)

    def __call__(self, *inputs):
        feed = {name: each.numpy() for name, each in zip(self.names, inputs, strict=True)}
        return [torch.from_numpy(each) for each in self.session.run(None, feed)]


def dirty_batch(module, lengths):
    x = padded_for(module, lengths, spare=1)
    for column, length in enumerate(lengths):
        (x[column] if module.batch_first else x[:, column])[length:] = math.nan
    return x, torch.tensor(lengths)


def with_state(call):
    return lambda layer, x, n, *hx: call(layer, x, n, hx if len(hx) > 1 else hx[0])


@kinds_and_exporters("projected", "GRU")
def test_two_bidirectional_layers_with_a_state_become_two_of_onnxs_nodes(kind, dynamo):
    ours, theirs = twins(kind, num_layers=2, bidirectional=True, dropout=0.5)

    def inputs(lengths):
        return *dirty_batch(ours, lengths), *parts(state_for(ours, len(lengths)))

    model, example = Call(with_state(by_lengths), ours), inputs(EXAMPLE)
    exported = Exported(model, example, [(0, 1), (0,), (1,), (1,)][: len(example)], dynamo)
    assert exported.operators.count(type(ours).__name__) == 2
    assert not {"Loop", "Scan"} & set(exported.operators)
    for batch in map(inputs, OTHERS):
        assert_same(exported(*batch), Call(with_state(by_torch), theirs).eval()(*batch))
    for batch in map(inputs, ([0, 3, 0], [0])):
        assert_same(exported(*batch), model(*batch))


def tagger(embedding, layer, head, tokens, lengths):
    """Packs by keyword, computes on the packed data, and pools what it has padded."""
    packed = rnn.pack_padded_sequence(
        input=tokens, lengths=lengths, batch_first=True, enforce_sorted=False
    )
    output, final = layer(input=packed._replace(data=embedding(packed.data)), hx=None)
    scores = PackedSequence(head(output.data), *output[1:])
    padded, found = rnn.pad_packed_sequence(sequence=scores, batch_first=True, padding_value=-9.0)
    real = torch.arange(padded.shape[1]) < found.unsqueeze(1)
    pooled = (padded.softmax(1) * real.unsqueeze(2)).sum(1)
    whole, _ = rnn.pad_packed_sequence(sequence=scores, total_length=tokens.shape[1])
    return padded, found, pooled, whole, final, scores


def tagger_with(kind):
    layer, _ = twins(kind, bias=False)
    return Call(tagger, nn.Embedding(9, FEATURES), layer, nn.Linear(layer.proj_size or 5, 2))


def tokens_of(lengths):
    return torch.randint(9, (len(lengths), max(lengths) + 1)), torch.tensor(lengths)


@kinds_and_exporters("LSTM")
def test_a_model_that_packs_by_keyword_and_computes_on_packed_data_exports(kind, dynamo):
    model = tagger_with(kind)
    exported = Exported(model, tokens_of(EXAMPLE), [(0, 1), (0,)], dynamo)
    assert exported.operators.count(KINDS[kind][0]) == 1
    for batch in map(tokens_of, OTHERS):
        assert_same(exported(*batch), model(*batch))
    with pytest.raises(InvalidArgument, match="out of data bounds"):
        exported(torch.zeros(1, 3, dtype=torch.int64), torch.tensor([4]))


@each_exporter
def test_a_layer_exports_on_its_own_with_keywords(dynamo):
    ours, theirs = twins("LSTM", batch_first=True)
    example = dirty_batch(ours, EXAMPLE)
    exported = Exported(ours, example, [(0, 1), (0,)], dynamo, keywords=("input", "lengths"))
    for batch in (dirty_batch(ours, lengths) for lengths in OTHERS):
        assert_same(exported(*batch), tree_leaves(by_torch(theirs, *batch)))


@kinds_and_exporters("relu")
def test_a_layer_without_lengths_exports_too(kind, dynamo):
    shape = (4,) if kind in ("LSTM", "tanh") else (4, 2)  # With and without a batch.
    ours, theirs = twins(kind, bidirectional=True)
    axes = [range(len(shape))]
    exported = Exported(ours, [torch.randn(*shape, FEATURES)], axes, dynamo, keywords=["input"])
    assert exported.operators.count(type(ours).__name__) == 1
    x = torch.randn(*(size + 3 for size in shape), FEATURES)
    assert_same(exported(x), tree_leaves(theirs(x)))


@each_exporter
def test_pack_sequence_exports_with_free_lengths(dynamo):
    def pair(layer, *sequences):
        output, final = layer(rnn.pack_sequence(sequences=sequences))
        return rnn.pad_packed_sequence(output), final

    model = Call(pair, twins("GRU")[0])
    exported = Exported(model, tuple(torch.randn(n, FEATURES) for n in (3, 5)), [[0], [0]], dynamo)
    batch = [torch.randn(n, FEATURES) for n in (8, 1)]
    assert_same(exported(*batch), model(*batch))


@each_exporter
def test_lengths_in_a_list_are_fixed_by_an_export_with_a_warning(dynamo):
    model = Call(lambda layer, x: layer(x, lengths=EXAMPLE), twins("GRU")[0])
    with pytest.warns(UserWarning, match="will use these lengths for every batch"):
        exported = Exported(model, (torch.randn(6, 3, FEATURES),), [()], dynamo)
    x = torch.randn(6, 3, FEATURES)
    assert_same(exported(x), model(x))


@each_exporter
def test_an_export_names_a_wrong_batch_first(dynamo):
    x, lengths = torch.randn(3, 6, FEATURES), torch.tensor(EXAMPLE)
    with pytest.raises(Exception, match="batch_first=(True\\?|False right)"):
        Exported(Call(by_packing, twins("GRU")[0]), (x, lengths), [(), ()], dynamo)


@each_kind
@pytest.mark.parametrize("call", [by_packing, by_lengths], ids=["packed", "lengths"])
@pytest.mark.torchscript
def test_a_traced_model_fits_other_batches_and_trains(kind, call):
    ours, theirs = twins(kind, num_layers=2, bidirectional=True)
    traced = torch.jit.trace(Call(call, ours), dirty_batch(ours, EXAMPLE))

    def by_trace(module, x, lengths, hx):
        output, *final = module(x, lengths)
        return output, tuple(final)

    with torch.jit.optimized_execution(False):
        for x, lengths in (dirty_batch(ours, each) for each in OTHERS):
            assert_same(
                results(by_trace, traced, x, lengths), results(by_torch, theirs, x, lengths)
            )


@pytest.mark.torchscript
def test_a_model_that_packs_by_keyword_traces_and_saves():
    model = tagger_with("LSTM")
    torch.jit.save(torch.jit.trace(model, tokens_of(EXAMPLE)), file := io.BytesIO())
    traced = torch.jit.load(io.BytesIO(file.getvalue()))
    for batch in map(tokens_of, OTHERS):
        assert_same(traced(*batch), model(*batch))


def test_torch_export_fits_other_batch_sizes_and_lengths():
    model = tagger_with("LSTM")
    free = ({0: Dim.DYNAMIC}, {0: Dim.DYNAMIC})
    exported = torch.export.export(model, tokens_of(EXAMPLE), dynamic_shapes=(free,)).module()
    batch = torch.randint(9, (4, 7)), torch.tensor([2, 1, 5, 2])
    assert_same(exported(*batch), model(*batch))


@pytest.mark.parametrize("kind", ["LSTM", "GRU"])
@pytest.mark.filterwarnings("ignore:The .grad attribute of a Tensor that is not a leaf")
def test_a_compiled_model_takes_keywords_and_is_not_compiled_again_for_each_batch(kind):
    def step(x, lengths):
        packed = rnn.pack_padded_sequence(input=x.sin(), lengths=lengths, batch_first=True)
        output, _ = ours(input=packed, hx=None)
        padded, _ = rnn.pad_packed_sequence(sequence=output, batch_first=True)
        return padded.cos() + ours(input=x, lengths=lengths)[0]

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    torch.compiler.reset()
    ours, _ = twins(kind, batch_first=True)
    graphs, counts = [], []
    compiled = torch.compile(step, backend=backend)
    # Dynamo compiles for static and for dynamic shapes, and for outputs that are views or not.
    first = [4, 6], [9, 2, 7], [3, 8, 2, 14], [2, 20], [5, 5, 5]
    for lengths in (*first, [7, 3, 11, 2, 6], [13, 4], [8] * 6, [3, 17, 9], [5, 5]):
        x, lengths = padded_for(ours, lengths).requires_grad_(), torch.tensor(lengths)
        outputs = [function(x, lengths) for function in (compiled, step)]
        assert_same(*([each, *torch.autograd.grad(each.sum(), x)] for each in outputs))
        counts.append(len(graphs))
    assert 0 < counts[len(first) - 1] == counts[-1]
    alone = torch.compile(ours, backend="aot_eager")
    torch.testing.assert_close(alone(input=x, lengths=lengths), ours(x, lengths=lengths))
    with pytest.raises(ValueError, match=r"lengths\[0\] is 6"):
        compiled(x, lengths + 1)


def test_normalization_layers_on_packed_data_export_by_default():
    def normalized(before, layer, after, x, lengths):
        packed = rnn.pack_padded_sequence(x, lengths)
        output, _ = layer(packed._replace(data=before(packed.data)))
        return rnn.pad_packed_sequence(output._replace(data=after(output.data)))

    layer, _ = twins("GRU")
    after = nn.Sequential(nn.BatchNorm1d(HIDDEN), nn.LayerNorm(HIDDEN))
    model = Call(normalized, nn.BatchNorm1d(FEATURES), layer, after)
    model(*dirty_batch(layer, EXAMPLE))  # Moves the running statistics.
    exported = Exported(model, dirty_batch(layer, EXAMPLE), [(0, 1), (0,)], dynamo=True)
    for batch in (dirty_batch(layer, lengths) for lengths in OTHERS):
        assert_same(exported(*batch), model(*batch))


class Encoder(nn.Module):
    """Calls its layer in every way, and each of the three functions."""

    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, x, lengths):
        output, state = self.layer(input=x, lengths=lengths)
        packed, _ = self.layer(rnn.pack_padded_sequence(x, lengths=lengths), state)
        listed, _ = self.layer(rnn.pack_sequence([x[:1, 0], x[:, 0]]))
        return output, self.layer(x)[0], rnn.pad_packed_sequence(packed)[0], listed.data


@each_kind
def test_torch_fx_keeps_each_layer_and_function_as_one_node(kind):
    model = Encoder(twins(kind)[0])
    model.layer.register_forward_hook(lambda module, args, output: calls.append(args))
    calls = []
    traced = torch.fx.symbolic_trace(model)
    assert not calls
    targets = [node.target for node in traced.graph.nodes]
    assert targets.count("layer") == 4
    assert {rnn.pack_padded_sequence, rnn.pack_sequence, rnn.pad_packed_sequence} < set(targets)
    for lengths in OTHERS:
        batch = padded_for(model.layer, lengths), torch.tensor(lengths)
        assert_same(traced(*batch), model(*batch), 0)
    assert len(calls) == 2 * 4 * len(OTHERS)


def test_a_model_traced_by_torch_fx_can_be_pickled():
    model = Encoder(twins("LSTM")[0])
    loaded = pickle.loads(pickle.dumps(torch.fx.symbolic_trace(model)))
    batch = padded_for(model.layer, EXAMPLE), torch.tensor(EXAMPLE)
    assert_same(loaded(*batch), model(*batch), 0)


@pytest.mark.parametrize("kind", ["LSTM", "GRU"])
@pytest.mark.filterwarnings("ignore:.*quantize_per_tensor.*deprecated:UserWarning")
def test_a_layer_given_torchs_class_is_quantized_as_torchs_is(kind):
    ours, theirs = twins(kind)
    ours.__class__ = type(theirs)
    models = Call(by_packing, ours), Call(by_torch, theirs)
    quantized, expected = (quantize_dynamic(model, inplace=True) for model in models)
    assert type(quantized.parts[0]) is getattr(torch.ao.nn.quantized.dynamic, kind)
    batch = dirty_batch(ours, EXAMPLE)
    assert_same(quantized(*batch), expected(*batch), 0)
