"""`evaluate` and `predict`: one pass over data, outside a run."""

import copy
from array import array
from collections.abc import Callable, Iterable, Iterator
from numbers import Integral
from typing import Any

import numpy as np
from torch.nn import Module
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

from stoker import data as stoker_data
from stoker.data.parts import length_of, parts_of
from stoker.engine import Engine
from stoker.events import Events
from stoker.extensions.evaluate import as_engine, check_has_batches, run_evaluator, warn_of_padding
from stoker.extensions.evaluated_model import EvaluatedModel, ModelLike
from stoker.messages import describe, warn
from stoker.reporting.values import one_element
from stoker.supervised.outputs import Outputs
from stoker.torch_internals import drop_workers

_SHARDING = (stoker_data.ShardSampler, stoker_data.BucketBatchSampler, DistributedSampler)


def evaluate(
    model: ModelLike, evaluator: Engine | Callable[..., Any], data: Iterable[Any]
) -> dict[str, Any]:
    """What `Evaluate` does, outside a run. Returns the means and metrics, over all ranks.

    >>> evaluate(None, lambda batch: {"loss": batch}, [1.0, 2.0])
    {'loss': 1.5}
    """
    evaluated = EvaluatedModel(model, "The order is evaluate(model, val_step, loader).")
    check_has_batches(data)
    warn_of_padding(data)
    inner = as_engine(evaluator)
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
    """Joins what the step returns for each batch: tensors, or tuples and dicts of them.

    It runs as `evaluate` does. The result is on the CPU, in the order of the loader's dataset.
    With a `ShardSampler`, each rank gets that of all ranks.

    >>> predict(None, lambda x: 2 * x, DataLoader(range(5), batch_size=2, shuffle=True))
    tensor([0, 2, 4, 6, 8])
    """
    evaluated = EvaluatedModel(model, "The order is predict(model, step, loader).")
    check_has_batches(data)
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
    return Outputs.in_order(results)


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
