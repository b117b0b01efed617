"""An exponential moving average of a model's weights."""

import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer
from torch.optim.swa_utils import get_ema_multi_avg_fn

from stoker.arguments import check_flags, check_model, check_optimizer, non_negative
from stoker.checkpointing.modules import bare_namer
from stoker.checkpointing.sharded import shard_like
from stoker.distributed.fsdp import reshard, to_local
from stoker.engine import Engine, Extension
from stoker.events import Events
from stoker.messages import describe
from stoker.torch_internals import hookable_optimizer, module_parts

_SWAP_ELEMENTS = 2**20
_are_paused: ContextVar[bool] = ContextVar("are_paused", default=False)


class EMA(Extension):
    """Keeps an exponential moving average of a model's weights.

    After each step of the optimizer, in any engine or loop, it computes
    `average = decay * average + (1 - decay) * weights`. It starts from the weights before the
    first step. Buffers, such as batch norm's, are not averaged: they are the model's own.

    Give it to `Evaluate`, `KeepBest`, `evaluate` or `predict` in place of the model. They swap the
    average into the model, so your step goes on calling `model`. Elsewhere, write
    `with ema.applied():`. `Checkpoint` saves it unasked.

    The average is in float32 or better, and takes one more copy of the weights, also while it is
    applied. Weights in half precision are set aside meanwhile, so the average is never rounded.

    >>> model = torch.nn.Linear(1, 1, bias=False)
    >>> _ = torch.nn.init.ones_(model.weight)
    >>> optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
    >>> ema = EMA(model, optimizer, decay=0.75)
    >>> model.weight.sum().backward()
    >>> optimizer.step()
    >>> with ema.applied():
    ...     model.weight.item()
    0.75
    >>> model.weight.item()
    0.0

    Args:
        model: The model that is trained, and no copy of it.
        optimizer: The optimizer that trains it. A step that a `GradScaler` skips does not count.
        decay: The share of the average that each update keeps, from 0 to below 1.
        warmup: If True, update `n` uses `min(decay, (1 + n) / (10 + n))`.
    """

    trigger = None
    state_is_shared = True
    modifies_objects = reports_any_key = False

    def __init__(
        self, model: Module, optimizer: Optimizer, *, decay: float = 0.999, warmup: bool = False
    ) -> None:
        order = "The order is EMA(model, optimizer, decay=0.999)."
        check_model(model, order)
        check_optimizer(optimizer, order, needs_lr=False)
        if non_negative("decay", decay) >= 1:
            raise ValueError(
                f"decay= is {decay}, but is the share of the average that each update keeps, so it "
                "must be below 1. For a mean over about 1,000 updates, write decay=0.999."
            )
        check_flags(warmup=warmup)
        if (inner := hookable_optimizer(optimizer)) is None:
            raise TypeError(
                f"the optimizer is {describe(optimizer)}, which takes no step hooks. Give EMA the "
                "torch.optim optimizer inside it."
            )
        trained = {id(p) for group in optimizer.param_groups for p in group["params"]}
        if not any(id(parameter) in trained for parameter in model.parameters()):
            raise ValueError(
                "the optimizer trains none of this model's parameters. Give EMA the model that is "
                "trained, and no copy: it keeps its own."
            )
        self.model, self._decay, self._warmup = model, float(decay), warmup
        self.updates = 0
        self._average: dict[str, Tensor] = {}
        self._parameters: dict[str, Tensor] = {}
        self._swapped: set[str] | None = None  # Whose average is in the model, while applied.
        self._is_due = False
        for register, method in (
            (inner.register_step_pre_hook, self._before_step),
            (inner.register_step_post_hook, self._after_step),
        ):
            hook = register(_StepHook(method))
            weakref.finalize(self, hook.remove)

    def attach(self, engine: Engine) -> None:
        self.save_with(engine)

    def save_with(self, engine: Engine) -> None:
        """Have the engine's checkpoints hold it, as they do the owner of any handler."""
        engine.add_event_handler(Events.STARTED, self._check_not_applied)

    @contextmanager
    def applied(self) -> Iterator[Module]:
        """Within the block, the model has the average in place of its weights.

        Afterwards its weights and buffers are back, also after an error. Blocks may nest. A step
        of the optimizer inside one raises a `RuntimeError`.
        """
        if self._swapped is not None:
            yield self.model
            return
        reshard([self.model])
        with ExitStack() as undo:
            undo.callback(torch.clear_autocast_cache)
            undo.callback(setattr, self, "_swapped", None)
            self._swapped = set()
            for name, parameter in self._match().items() if self._average else ():
                weights, average = to_local(parameter), to_local(self._average[name])
                if weights.dtype == average.dtype:
                    _swap(weights, average)
                    undo.callback(_swap, weights, average)
                    self._swapped.add(name)
                else:  # A swap would round the average.
                    undo.callback(weights.copy_, weights.clone())
                    weights.copy_(average)
            for layer in self.model.modules():
                saved = module_parts(layer).weights
                for name, buffer in layer.named_buffers(recurse=False):
                    if name in saved and not is_lazy(buffer):
                        undo.callback(setattr, layer, name, buffer)
                        undo.callback(to_local(buffer).copy_, to_local(buffer).clone())
            undo.callback(reshard, [self.model])
            torch.clear_autocast_cache()
            yield self.model

    def reset(self) -> None:
        """Make the average equal to the model's weights as they are now."""
        self._check_not_applied()
        self._average.clear()
        self._match()

    def state_dict(self) -> dict[str, Any]:
        swapped = {name: self._parameters[name].detach() for name in self._swapped or ()}
        return {"updates": self.updates, "average": self._average | swapped}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._check_not_applied()
        parameters = self._find_parameters()
        for name, average in state["average"].items():
            if (parameter := parameters.get(name)) is None or parameter.shape != average.shape:
                found = "no such parameter" if parameter is None else describe(parameter)
                raise ValueError(
                    f"the saved average of {name} is {describe(average)}, but the model has "
                    f"{found}. Give EMA a model with the same layers as then."
                )
        self.updates, self._average = state["updates"], {}
        for name, average in state["average"].items():
            self._average[name] = _copy_for(parameters[name], shard_like(average, parameters[name]))

    def _check_not_applied(self) -> None:
        if self._swapped is not None:
            raise RuntimeError(
                "the model has the average in place of its weights, and cannot be trained or "
                "loaded. Leave the block `with ema.applied():` first."
            )

    def _before_step(self, optimizer: Optimizer) -> None:
        self._check_not_applied()
        self._is_due = True
        if not self._average:
            self._match()

    def _after_step(self, optimizer: Optimizer) -> None:
        # A subclass that calls its base's `step` fires the hooks twice.
        is_due, self._is_due = self._is_due, False
        # A scaler calls a fused optimizer's step even if it skips, and tells it so in `found_inf`.
        if not is_due or getattr(optimizer, "found_inf", None):
            return
        self.updates += 1
        decay = self._decay
        if self._warmup:
            decay = min(decay, (1 + self.updates) / (10 + self.updates))
        groups: dict[Any, tuple[list[Tensor], list[Tensor]]] = {}
        with torch.no_grad():
            for name, parameter in self._match().items():
                weights, average = parameter, self._average[name]
                if type(average) is not Tensor:
                    weights, average = to_local(weights), to_local(average)
                if weights.dtype != average.dtype:  # One at a time, to need little memory.
                    average.lerp_(weights.to(average.dtype), 1 - decay)
                else:
                    averages, latest = groups.setdefault((average.device, average.dtype), ([], []))
                    averages.append(average)
                    latest.append(weights)
        for averages, latest in groups.values():
            get_ema_multi_avg_fn(decay)(averages, latest, None)  # type: ignore[no-untyped-call]

    def _find_parameters(self) -> dict[str, Tensor]:
        reshard([self.model])
        bare = bare_namer(self.model)
        self._parameters = {
            bare(name): parameter
            for name, parameter in self.model.named_parameters()
            if (parameter.is_floating_point() or parameter.is_complex()) and not is_lazy(parameter)
        }
        return self._parameters

    def _match(self) -> dict[str, Tensor]:
        """The model's parameters, each with an average. Layers may have been added or moved."""
        now = [id(parameter) for parameter in self.model.parameters()]
        if now != list(map(id, self._parameters.values())):
            names = self._find_parameters()
            self._average = {name: it for name, it in self._average.items() if name in names}
        for name, parameter in self._parameters.items():
            average = self._average.get(name)
            if average is None or average.shape != parameter.shape:
                self._average[name] = _copy_for(parameter, parameter)
            elif average.device != parameter.device:
                self._average[name] = _copy_for(parameter, average)
        return self._parameters


@contextmanager
def averages_paused() -> Iterator[None]:
    """Within the block, no `EMA` sees an update."""
    token = _are_paused.set(True)
    try:
        yield
    finally:
        _are_paused.reset(token)


class _StepHook:
    """Like a bound method, but does not keep its `EMA` alive."""

    def __init__(self, method: Callable[[Optimizer], None]) -> None:
        self._method = weakref.WeakMethod(method)

    @property
    def __self__(self) -> EMA | None:
        return getattr(self._method(), "__self__", None)

    def __call__(self, optimizer: Optimizer, *step: Any) -> None:
        if torch.compiler.is_compiling():  # Traced, the count of updates would become a guard.
            torch.compiler.disable(self._call)(optimizer)  # type: ignore[no-untyped-call]
        else:
            self._call(optimizer)

    def _call(self, optimizer: Optimizer) -> None:
        if (method := self._method()) is not None and not _are_paused.get():
            method(optimizer)


def _copy_for(parameter: Tensor, values: Tensor) -> Tensor:
    dtype = parameter.dtype if parameter.dtype.itemsize >= 4 else torch.float32
    with torch.inference_mode(False):
        return values.detach().to(parameter.device, dtype, copy=True)


def _swap(one: Tensor, other: Tensor) -> None:
    """In place and piece by piece, so that addresses stay and no second copy is needed."""
    one, other = (one, other) if one.ndim else (one[None], other[None])
    rows = max(1, _SWAP_ELEMENTS * len(one) // max(1, one.numel()))
    for start in range(0, len(one), rows):
        mine, theirs = one[start : start + rows], other[start : start + rows]
        held = mine.clone()
        mine.copy_(theirs)
        theirs.copy_(held)
