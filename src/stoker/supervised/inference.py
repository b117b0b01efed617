"""`evaluate` and `predict`: one pass over data, outside a run."""

import copy
from array import array
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from numbers import Integral
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import Module
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

from stoker import data as stoker_data
from stoker.data.parts import length_of, parts_of
from stoker.engine import Engine
from stoker.events import Events
from stoker.extensions import evaluation
from stoker.extensions.evaluation import EvaluatedModel, ModelLike, run_evaluator
from stoker.messages import describe, warn
from stoker.reporting.values import one_element
from stoker.torch_internals import drop_workers

_SHARDING = (stoker_data.ShardSampler, stoker_data.BucketBatchSampler, DistributedSampler)


def evaluate(
    model: ModelLike, evaluator: Engine | Callable[..., Any], data: Iterable[Any]
) -> dict[str, Any]:
    """Makes one pass over the data, as `Evaluate` does inside a run, and returns the results.

    It runs without gradients and in eval mode, and leaves the modes and the RNG state as they
    were. With several ranks, all of them make the call.

    >>> evaluate(None, lambda batch: {"loss": batch}, [1.0, 2.0])
    {'loss': 1.5}

    Args:
        model: A module, an `EMA`, a list of them, or None, as for `Evaluate`.
        evaluator: A step function, or an engine.
        data: The batches.

    Returns:
        The evaluator's means, over all ranks, and its metrics. The keys have no prefix.
    """
    evaluated = EvaluatedModel(model, "The order is evaluate(model, val_step, loader).")
    evaluation.check_has_batches(data)
    evaluation.warn_of_padding(data)
    inner = evaluation.as_engine(evaluator)
    # An engine around it joins the ranks, as the trainer does for `Evaluate`.
    Engine(lambda engine, _: run_evaluator(engine, "evaluation", evaluated, inner, data)).run([0])
    if not inner.state.metrics and inner.state.output is not None:
        warn(
            f"evaluate has no results: the step returns {describe(inner.state.output)}. Return "
            'numbers by name, such as {"loss": loss}. For the outputs themselves, use predict.'
        )
    numbers = {key: one_element(value) for key, value in inner.state.metrics.items()}
    return inner.state.metrics | {key: float(it) for key, it in numbers.items() if it is not None}


def predict(model: ModelLike, step: Callable[..., Any], data: Iterable[Any]) -> Any:
    """Makes one pass over the data, as `evaluate` does, and joins the step's outputs on the CPU.

    With a `DataLoader` the rows are in the dataset's order, even if it shuffles. With a
    `ShardSampler`, each rank gets the rows of all ranks.

    >>> predict(None, lambda x: {"twice": 2 * x}, DataLoader(range(5), batch_size=2, shuffle=True))
    {'twice': tensor([0, 2, 4, 6, 8])}

    Args:
        model: A module, an `EMA`, a list of them, or None, as for `Evaluate`.
        step: Returns a row for each sample of its batch: as a tensor, or as tuples and dicts of
            tensors, arrays and lists of strings. It may be the model itself.
        data: The batches.

    Returns:
        The same structure as the step's output, with each part joined along dimension 0.
    """
    evaluated = EvaluatedModel(model, "The order is predict(model, step, loader).")
    evaluation.check_has_batches(data)
    if getattr(data, "drop_last", False):
        warn("predict's loader has drop_last=True, so the last samples may get no prediction.")
    is_shared = any(isinstance(part, _SHARDING) for part in parts_of(data))
    data, sampler = _with_recording(data)
    # The signature of a wrapper, such as DDP, would take the engine as well.
    inner = Engine((lambda batch: step(batch)) if isinstance(step, Module) else step)
    outputs, results = Outputs(length_of(data)), list[Any]()
    inner.loop.may_be_shortened = False
    inner.add_event_handler(Events.ITERATION_COMPLETED, lambda it: outputs.add(it.state.output))

    def run(engine: Engine, _: object) -> None:
        run_evaluator(engine, "prediction", evaluated, inner, data)
        own = (outputs.result(), None if sampler is None else sampler.indices(outputs.sizes))
        results.extend(engine.ranks.coordinator.gather("predict", own) if is_shared else [own])

    Engine(run).run([0])
    return _in_order(results)


class _RecordingSampler:
    """Notes the indices that a sampler gives in its latest pass."""

    def __init__(self, sampler: Any, is_batched: bool) -> None:
        self.sampler, self._is_batched = sampler, is_batched
        self._indices: array[int] | None = array("q")

    def __len__(self) -> int:
        return len(self.sampler)

    def __iter__(self) -> Iterator[Any]:
        self._indices = array("q")
        for key in self.sampler:
            self._is_batched |= not isinstance(key, Integral) and np.ndim(key) > 0
            try:
                if self._indices is not None:
                    self._indices.extend(key if self._is_batched else [key])
            except TypeError:  # Keys such as strings have no order in the dataset.
                self._indices = None
            yield key

    def indices(self, sizes: list[int]) -> Any:
        """One for each row. `sizes` are those of the batches."""
        if self._indices is None:
            return None
        indices = np.asarray(self._indices)
        return indices if self._is_batched else indices[: len(sizes)].repeat(sizes)


def _with_recording(data: Any) -> tuple[Any, _RecordingSampler | None]:
    """A loader like it, whose sampler is recorded."""
    if not isinstance(data, DataLoader) or isinstance(data.dataset, IterableDataset):
        return data, None
    name = "sampler" if data.batch_sampler is None else "batch_sampler"
    loader, sampler = copy.copy(data), _RecordingSampler(getattr(data, name), name != "sampler")
    drop_workers(loader)
    # Through `vars`, since a loader refuses these once it is built.
    vars(loader).update({name: sampler, "persistent_workers": False, "in_order": True})
    return loader, sampler


class Outputs:
    """Joins the outputs of many batches along their first dimension.

    Each tensor goes into one buffer. Many small ones would keep the heap from shrinking.
    """

    def __init__(self, batches: int | None) -> None:
        self._batches = batches or 1
        self._buffers: Any = None
        self.sizes: list[int] = []
        """The rows of each batch's first part."""

    def add(self, output: Any) -> None:
        if self._buffers is None:
            self._buffers = _map(lambda path, _: _Buffer(path, self._batches), [output])
        sizes: list[int] = []
        _map(lambda _, buffer, part: sizes.append(buffer.add(part)), [self._buffers, output])
        self.sizes += sizes[:1]

    def result(self) -> Any:
        """None if there was no batch."""
        buffers, self._buffers = self._buffers, None
        return None if buffers is None else _map(lambda _, buffer: buffer.result(), [buffers])


def _in_order(shares: Sequence[tuple[Any, Any]]) -> Any:
    """Joins the ranks' results, which come with their rows' indices. Each index is one rank's."""
    results, parts = zip(*(share for share in shares if share[0] is not None), strict=True)
    result, joined = results[0], Outputs(len(results))
    if len(results) > 1:
        for each in results:
            joined.add(each)
        result = joined.result()
    if any(part is None for part in parts):
        return result
    indices = np.concatenate(parts)
    if len(parts) == 1 and (np.diff(indices) >= 0).all():
        return result
    order = np.argsort(indices, kind="stable")
    # A sampler may repeat samples, to give each rank as many.
    owners = np.repeat(np.arange(len(parts)), [len(part) for part in parts])[order]
    order = order[owners == owners[np.searchsorted(indices[order], indices[order])]]

    def pick(path: str, rows: Any) -> Any:
        if len(rows) != len(indices):
            raise ValueError(
                f"{path} has {len(rows)} rows for {len(indices)} samples, so they cannot be put "
                "in the dataset's order. Return one row for each sample."
            )
        return rows[order] if isinstance(rows, Tensor) else [rows[index] for index in order]

    return _map(pick, [result])


class _Buffer:
    def __init__(self, path: str, batches: int) -> None:
        self._path, self._batches = path, batches
        self._rows: Any = None
        self._count = 0

    def add(self, part: Any) -> int:
        if _is_texts(part) and not isinstance(self._rows, Tensor):
            self._rows = self._rows or []
            self._rows += part
            return len(part)
        part = torch.as_tensor(part) if isinstance(part, np.ndarray) else part
        if not isinstance(part, Tensor) or not part.ndim:
            raise TypeError(
                f"{self._path} is {describe(part)}, not a tensor with a row for each sample. "
                "Return only such tensors, as in model(**batch).logits. For means, use evaluate."
            )
        form = (part.dtype, part.shape[1:])
        if self._rows is None:
            self._rows = _empty(len(part) * self._batches, part)
        elif not isinstance(self._rows, Tensor) or form != (self._rows.dtype, self._rows.shape[1:]):
            raise ValueError(
                f"{self._path} is {describe(part)}, which cannot be joined to the earlier batches, "
                f"{describe(self._rows[: self._count])}. Pad them to one size, or reduce them."
            )
        start, self._count = self._count, self._count + len(part)
        if self._count > len(self._rows):
            rows, self._rows = self._rows, _empty(2 * self._count, part)
            self._rows[:start] = rows[:start]
        self._rows[start : self._count] = part.detach()
        return len(part)

    def result(self) -> Any:
        rows, self._rows = self._rows, None
        if not isinstance(rows, Tensor):
            return rows
        if self._count < 0.9 * len(rows):
            return rows[: self._count].clone()
        rows[self._count :] = 0  # `torch.save` writes a view's whole storage.
        return rows[: self._count]


def _empty(count: int, like: Tensor) -> Tensor:
    return torch.empty((count, *like.shape[1:]), dtype=like.dtype, device="cpu")


def _is_texts(value: object) -> bool:
    return isinstance(value, list | tuple) and bool(value) and isinstance(value[0], str)


def _map(function: Callable[..., Any], trees: list[Any], path: str = "the step's output") -> Any:
    """`function(path, *leaves)` of each leaf of trees that have the same structure."""
    first = trees[0]
    if not isinstance(first, Mapping | list | tuple) or _is_texts(first):
        return function(path, *trees)
    keys = [
        tree.keys() if isinstance(tree, Mapping) else range(len(tree))
        for tree in trees
        if isinstance(tree, Mapping | list | tuple)
    ]
    if len(keys) < len(trees) or any(each != keys[0] for each in keys):
        raise ValueError(
            f"{path} has other parts than for the first batch, where their keys or indices were "
            f"{describe(list(keys[0]))}. Return the same parts for each batch, and stack a list of "
            "samples into one tensor."
        )
    parts = [_map(function, [tree[key] for tree in trees], f"{path}[{key!r}]") for key in keys[0]]
    if isinstance(first, Mapping):
        return dict(zip(keys[0], parts, strict=True))
    return getattr(first, "_make", list if isinstance(first, list) else tuple)(parts)
