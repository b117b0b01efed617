"""What it takes to evaluate and save a model in DDP. All of DDP's private names are here."""

import gc
import weakref
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.distributed.algorithms.join import Join, JoinHook
from torch.nn import Module
from torch.nn.parallel import DistributedDataParallel

from stoker.messages import warn

_orders: "weakref.WeakKeyDictionary[Any, list[int]]" = weakref.WeakKeyDictionary()
_uneven_joins: "weakref.WeakSet[Any]" = weakref.WeakSet()
_left_joins: "weakref.WeakSet[Any]" = weakref.WeakSet()


def wrappers_in(models: Iterable[Module]) -> list[Any]:
    return [
        m for model in models for m in model.modules() if isinstance(m, DistributedDataParallel)
    ]


def sync_buffers(models: Iterable[Module]) -> None:
    """Sync now: DDP would in its next forward pass, which a rank without a batch never makes."""
    for wrapper in wrappers_in(models):
        if wrapper.will_sync_module_buffers():
            wrapper._sync_buffers()
            wrapper.require_forward_param_sync = False


def must_sync(wrappers: list[Any]) -> bool:
    """DDP with a static graph fails if its very first backward pass does not sync."""
    return any(w.static_graph and not w._static_graph_delay_allreduce_enqueued for w in wrappers)


def wrappers_around(parameters: Mapping[str, Tensor]) -> dict[str, Any]:
    """The DDP wrappers around these, by a parameter's name. Scripts often name the bare model."""
    names = {id(parameter): name for name, parameter in parameters.items()}
    wrappers = (o for o in gc.get_objects() if issubclass(type(o), DistributedDataParallel))
    firsts = ((next(w.parameters(), None), w) for w in wrappers if hasattr(w, "reducer"))
    return dict(sorted({names[id(p)]: w for p, w in firsts if id(p) in names}.items()))


def open_joins() -> list[Any]:
    """The `with model.join():` blocks that this code may be in. torch keeps no record of them."""
    joins = (o for o in gc.get_referrers(Join) if type(o) is Join)
    return [join for join in joins if join._enable and join not in _left_joins]


def note_uneven_data(joins: list[Any]) -> None:
    """Make `is_in_uneven_join` true until these blocks end."""
    for join in joins:
        _uneven_joins.add(join)
        join._join_hooks.append(_AtExit(join))


def is_in_uneven_join() -> bool:
    return any(join not in _left_joins for join in _uneven_joins)


class _AtExit(JoinHook):
    """A script may keep its `Join` in a variable after the block."""

    def __init__(self, join: Any) -> None:
        self._join = weakref.ref(join)

    def post_hook(self, is_last_joiner: bool) -> None:
        _left_joins.add(self._join())


def state_dict(wrapper: Any) -> dict[str, Any]:
    """The order of DDP's gradient buckets, which it rebuilds after its first backward pass.

    With three ranks or more, that order decides how the sum of the gradients is rounded.
    """
    # It would do this in its next forward pass.
    wrapper._has_rebuilt_buckets |= not wrapper.static_graph and wrapper.reducer._rebuild_buckets()
    return {
        "order": _order(wrapper) if wrapper._has_rebuilt_buckets else None,
        "syncs_buffers": wrapper.require_forward_param_sync,
    }


def load_state_dict(wrapper: Any, saved: Mapping[str, Any], size: int) -> None:
    wrapper.require_forward_param_sync = saved["syncs_buffers"]
    if saved["order"] is None or size < 3:
        return
    if not (wrapper._has_rebuilt_buckets or wrapper.static_graph or wrapper._comm_hooks):
        _rebuild_buckets_in_order(wrapper, saved["order"])
    if not wrapper._has_rebuilt_buckets or _order(wrapper) != saved["order"]:
        warn(
            "this resume may not be exact: DDP's buckets could not be laid out as they were, so "
            "its first step may round differently. An exact resume needs DDP without "
            "static_graph=, communication hooks and sparse gradients."
        )


def _rebuild_buckets_in_order(wrapper: Any, order: list[int]) -> None:
    """Run a backward pass of zeros, in which the gradients arrive in this order."""
    parameters = list(wrapper.parameters())
    is_sparse = any(getattr(module, "sparse", False) is True for module in wrapper.modules())
    if is_sparse or sorted(order) != sorted(_read_order(wrapper)):
        return
    if not all(parameters[index].requires_grad for index in order):
        return
    gradients = [parameter.grad for parameter in parameters]
    wrapper.zero_grad()
    wrapper.reducer.prepare_for_forward()
    wrapper.reducer.prepare_for_backward([])
    for index in order:
        torch.autograd.backward(parameters[index], torch.zeros_like(parameters[index]))
    wrapper._has_rebuilt_buckets = wrapper.reducer._rebuild_buckets()
    for parameter, gradient in zip(parameters, gradients, strict=True):
        parameter.grad = gradient


def _order(wrapper: Any) -> list[int]:
    if wrapper not in _orders:  # It is final, and reading it allocates all the buckets again.
        _orders[wrapper] = _read_order(wrapper)
    return _orders[wrapper]


def _read_order(wrapper: Any) -> list[int]:
    indices = {id(parameter): index for index, parameter in enumerate(wrapper.parameters())}
    buckets = wrapper.reducer._get_zeros_like_grad_buckets()
    return [indices[id(parameter)] for bucket in buckets for parameter in bucket.parameters()]
