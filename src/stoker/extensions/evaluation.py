"""One pass of an evaluator over data, as `Evaluate`, `evaluate` and `predict` make it."""

import functools
import math
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch.nn import Module
from torch.optim import Optimizer
from torch.utils.data import DistributedSampler

from stoker.checkpointing.modules import set_modes
from stoker.data.parts import length_of, parts_of
from stoker.distributed import world_size
from stoker.distributed.ddp import sync_buffers
from stoker.distributed.fsdp import reshard, sharded_modules
from stoker.engine import Engine, Extension, check_data
from stoker.events import Events
from stoker.extensions.ema import EMA
from stoker.messages import describe, warn
from stoker.reporting.reports import reporting_to
from stoker.rng import fork_rng

ModelLike = Module | EMA | Iterable[Module | EMA | Optimizer] | None

READ_ONCE = (
    "that can be read only once. Pass a DataLoader, a list, or an object whose __iter__ "
    "starts again."
)


class EvaluatedModel:
    """Modules, with the averages and optimizers that hold other weights for evaluating them."""

    def __init__(self, given: Any, fix: str) -> None:
        members = list(given.values()) if isinstance(given, dict) else given
        if not isinstance(members, list | tuple | set | Iterator):
            members = [] if given is None else [given]
        self.modules: list[Module] = []
        self.averages: list[EMA] = []
        self.optimizers: list[Any] = []
        for member in members:
            if isinstance(member, EMA):
                self.averages.append(member)
                member = member.model
            if isinstance(member, Module):
                self.modules += [] if member in self.modules else [member]
            elif all(hasattr(member, name) for name in ("param_groups", "train", "eval")):
                self.optimizers.append(member)
            else:
                raise TypeError(
                    f"the model is or lists {describe(member)}, which is not a module or an EMA. "
                    f"An optimizer may be in the list if it has train() and eval(). {fix}"
                )

    def attach(self, engine: Engine) -> None:
        for average in self.averages:
            average.save_with(engine)

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Within the block, the modules have the weights to evaluate."""
        with ExitStack() as undo:
            for optimizer in self.optimizers:
                if optimizer.param_groups[0].get("train_mode", True):  # As schedulefree keeps it.
                    optimizer.eval()
                    undo.callback(optimizer.train)
            for average in self.averages:
                undo.enter_context(average.applied())
            yield


class ExtraForwardPasses(Extension):
    """FSDP2 gathers weights in each forward pass, so a rank with fewer batches must make up for it.

    That rank calls `forward` on its last batch. Without `forward` it calls the step on its first
    batch, on the trigger, so that handlers then reset what the step collects. Reports are dropped.
    """

    priority = math.inf

    def __init__(self, models: list[Module], forward: Callable[[Any], Any] | None = None) -> None:
        self._models, self._forward, self._missing = models, forward, 0

    def attach(self, engine: Engine) -> None:
        engine.add_event_handler(Events.ITERATION_COMPLETED, self._after_iteration)

    def __call__(self, engine: Engine) -> None:
        data: Any = engine.state.dataloader
        coordinator, loop = engine.ranks.coordinator, engine.loop
        length = 0 if length_of(data) == 0 else engine.state.epoch_length
        lengths = coordinator.gather("the lengths of an evaluation", length)
        self._missing = 0 if None in lengths else max(lengths) - lengths[coordinator.rank]
        if 0 in lengths and None not in lengths and max(lengths):
            raise ValueError(
                f"rank {lengths.index(0)} has no batch to evaluate, but a model in FSDP2 needs "
                "every rank in each forward pass. Give each rank at least one sample."
            )
        engine.control.vote_after(sys.maxsize)  # A rank in these passes would miss a vote.
        if self._forward is None:
            step = functools.partial(loop.step, *[engine] * loop.step_takes_engine)
            self._make_up(lambda: step(next(iter(data))))

    def close(self) -> None:
        reshard(self._models)

    def _after_iteration(self, engine: Engine) -> None:
        if self._forward and engine.loop.state.ends_epoch:
            self._make_up(functools.partial(self._forward, engine.state.batch))

    def _make_up(self, forward: Callable[[], object]) -> None:
        with reporting_to(None):
            for _ in range(self._missing):
                forward()


def as_engine(evaluator: Any) -> Engine:
    if not isinstance(evaluator, Engine) and hasattr(evaluator, "add_event_handler"):
        raise TypeError(
            "the evaluator is another library's engine. Build it with stoker.Engine, or pass "
            "its step function."
        )
    return evaluator if isinstance(evaluator, Engine) else Engine(evaluator)


def run_evaluator(
    engine: Engine, name: str, model: EvaluatedModel, evaluator: Engine, data: Iterable[Any]
) -> None:
    """Inside `engine`'s run. Each rank's evaluator goes at its own pace, and they share means."""
    state = evaluator.state
    state.max_epochs = state.max_iters = None  # Start afresh, however the last one ended.
    state.metrics.clear()
    parts = (*parts_of(data), *parts_of(engine.state.dataloader))
    generators = (getattr(part, "generator", None) for part in parts)
    modes = {layer: layer.training for module in model.modules for layer in module.modules()}
    with ExitStack() as undo:
        undo.enter_context(fork_rng(it for it in generators if isinstance(it, torch.Generator)))
        undo.callback(set_modes, modes)
        for module in model.modules:
            module.eval()
        undo.enter_context(torch.no_grad())
        undo.enter_context(evaluator.ranks.nested_in(engine.ranks, name))
        if engine.ranks.all_have(name):
            sync_buffers(model.modules)
            has_passes = any(isinstance(e, ExtraForwardPasses) for e in evaluator.extensions)
            if sharded_modules(model.modules) and not has_passes:
                # Before the handlers that reset whatever the step collects.
                passes = ExtraForwardPasses(model.modules)
                undo.enter_context(evaluator.add_event_handler(Events.STARTED, passes))
        with model.applied():
            evaluator.run(data)
    has_results = evaluator.state.iteration or evaluator.state.metrics
    if not has_results and not evaluator.should_terminate and not _is_a_share(data):
        raise ValueError(f"the {name!r} data gave no batch. It is empty, or data {READ_ONCE}")


def check_has_batches(data: Iterable[Any]) -> None:
    check_data(data)
    if data is None or (length_of(data) == 0 and not _is_a_share(data)):
        raise ValueError(
            "the evaluation data has no batches. Check the split, and drop_last= on its loader."
        )


def warn_of_padding(data: object) -> None:
    for sampler in parts_of(data):
        may_pad = isinstance(sampler, DistributedSampler)
        if may_pad and (size := length_of(sampler.dataset)) != sampler.total_size:
            warn(
                f"the evaluation's DistributedSampler makes {sampler.total_size} samples out "
                f"of {size}, so its means are off. Use stoker.data.ShardSampler(dataset)."
            )


def _is_a_share(data: object) -> bool:
    """Whether it may be empty because other ranks have all the samples."""
    return world_size() > 1 and length_of(getattr(data, "dataset", None)) != 0
