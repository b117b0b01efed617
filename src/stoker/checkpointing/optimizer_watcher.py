"""Watches optimizers step, to learn which gradients need no saving, and what was not named."""

import threading
import weakref
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.optim import Optimizer

from stoker.checkpointing.discovery import is_stateful
from stoker.checkpointing.objects import SavedObjects
from stoker.checkpointing.optimizers import schedulers_in, trained_by
from stoker.checkpointing.serialization import leaves
from stoker.engine import Engine, Extension
from stoker.messages import warn
from stoker.torch_internals import has_scheduler, tensor_version


@dataclass(slots=True)
class _LastStep:
    """How one optimizer's last step left the gradient of one of its parameters."""

    optimizer: "weakref.ref[Optimizer]"
    first_iteration: int
    is_checked: bool = False
    parameter: Tensor | None = None
    gradient: "weakref.ref[Tensor] | None" = None
    version: int = 0
    was_dropped: bool = False  # The gradient of the step before had been set to None.


class OptimizerWatcher:
    """Follows every optimizer of this thread, with `after_step` as torch's global step hook."""

    def __init__(self, engine: Engine, objects: SavedObjects) -> None:
        self._engine, self._objects = engine, objects
        self._thread = threading.get_ident()
        self._traces: dict[int, _LastStep] = {}
        self._warned_of: set[int] = set()  # The ids of optimizers and parameters.
        self._unscheduled: set[int] = set()  # Those of optimizers whose scheduler it has missed.

    def spent(self) -> set[int]:
        """The ids of the parameters whose gradients have been used, and will be dropped unread.

        If it cannot tell, gradients are saved: a larger file is better than another result.
        """
        spent: set[int] = set()
        for trace in self._traces.values():
            optimizer, gradient = trace.optimizer(), trace.gradient and trace.gradient()
            if optimizer is None or gradient is None or trace.parameter is None:
                continue
            is_same = trace.parameter.grad is gradient and tensor_version(gradient) == trace.version
            if is_same and trace.was_dropped:
                spent.update(map(id, trained_by(optimizer)))
        return spent

    def has_warned_of(self, holder: Any) -> bool:
        """Whether this optimizer, module or scheduler had its warning at the first step."""
        parts = holder.parameters() if isinstance(holder, Module) else [holder]
        optimizers = {id(scheduler.optimizer) for scheduler in schedulers_in(holder)}
        return bool(self._warned_of.intersection(map(id, parts)) or self._unscheduled & optimizers)

    def after_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        if torch.compiler.is_compiling() or threading.get_ident() != self._thread:
            return
        trace = self._traces.get(id(optimizer))
        if trace is None or trace.optimizer() is not optimizer:
            self._traces = {key: t for key, t in self._traces.items() if t.optimizer() is not None}
            trace = _LastStep(weakref.ref(optimizer), self._engine.state.iteration)
            self._traces[id(optimizer)] = trace
        if not trace.is_checked:
            self._check(optimizer, trace)
        gradient = None if trace.parameter is None else trace.parameter.grad
        if gradient is None:
            trace.gradient = None
            candidates = (p for p in trained_by(optimizer) if p.grad is not None)
            trace.parameter = next(candidates, None)
            if trace.parameter is None or (gradient := trace.parameter.grad) is None:
                return
        trace.was_dropped = trace.gradient is not None and trace.gradient() is not gradient
        trace.gradient, trace.version = weakref.ref(gradient), tensor_version(gradient)

    def _check(self, optimizer: Optimizer, trace: _LastStep) -> None:
        holders = self._objects.holders(self._engine)
        saved = {id(parameter) for parameter in self._objects.parameters().values()}
        unsaved = [p for p in trained_by(optimizer) if id(p) not in saved]
        is_held = any(_holds(holder, optimizer) for holder in holders)
        # One that a step makes for an inner problem, and throws away, has nothing to save.
        is_new = self._engine.state.iteration == trace.first_iteration
        if is_new and not is_held and len(unsaved) == len(trained_by(optimizer)):
            return
        trace.is_checked = True
        kind, consequence = type(optimizer).__name__, "so a resume would not be exact"
        if not is_held:
            self._warned_of.add(id(optimizer))
            warn(
                f"an optimizer ({kind}) steps but was not given to Checkpoint, {consequence}. Add "
                'it: Checkpoint({..., "optimizer": optimizer}).'
            )
        elif unsaved := _not_in_states(unsaved, holders):
            self._warned_of.update(map(id, unsaved))
            warn(
                f"the optimizer ({kind}) trains {len(unsaved)} parameters that belong to nothing "
                f"that Checkpoint was given, the first of shape {tuple(unsaved[0].shape)}, "
                f'{consequence}. Add their module or them: Checkpoint({{..., "model": model}}).'
            )
        schedulers = [scheduler for holder in holders for scheduler in schedulers_in(holder)]
        is_scheduled = any(_holds(scheduler.optimizer, optimizer) for scheduler in schedulers)
        if is_held and has_scheduler(optimizer) and not is_scheduled:
            self._unscheduled.add(id(optimizer))
            warn(
                f"the optimizer ({kind}) has a scheduler that was not given to Checkpoint, "
                f'{consequence}. Add it: Checkpoint({{..., "scheduler": scheduler}}).'
            )


def _holds(holder: Any, optimizer: Optimizer) -> bool:
    """Whether it is that optimizer, or a wrapper or bundle whose state includes its."""
    if holder is optimizer:
        return True
    if isinstance(holder, Module) or holder in [*schedulers_in(holder)]:
        return False
    attributes = list(getattr(holder, "__dict__", {}).values())
    if not any(value is optimizer for value in leaves(attributes)):
        return False
    moments = [v for v in leaves(list(optimizer.state.values())) if isinstance(v, Tensor)]
    if not moments and isinstance(holder, Extension):  # Many hold one only to read or set its rate.
        return _has_groups(holder.state_dict())
    return not _not_in_states(moments[:1], [holder])


def _has_groups(state: object) -> bool:
    if isinstance(state, dict):
        return "param_groups" in state or _has_groups(list(state.values()))
    return isinstance(state, list | tuple) and any(map(_has_groups, state))


def _not_in_states(tensors: list[Tensor], holders: list[Any]) -> list[Tensor]:
    """The tensors that are in no holder's `state_dict`. Any object may save parameters."""
    others = [h for h in holders if tensors and is_stateful(h)]
    values = leaves([holder.state_dict() for holder in others])
    pointers = {v.data_ptr() for v in values if isinstance(v, Tensor) and v.layout == torch.strided}
    return [tensor for tensor in tensors if tensor.data_ptr() not in pointers]
