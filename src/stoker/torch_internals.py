"""The private names of torch and other libraries that Stoker needs, each behind a function.

DDP's and FSDP2's are in `distributed`, and those of a loader's workers in `data.workers`.
"""

import random
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.nn import DataParallel, Module
from torch.nn.modules.lazy import LazyModuleMixin
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader
from torch.utils.data.dataloader import _SingleProcessDataLoaderIter

COMPILED_CHILD = "_orig_mod"
"""The name under which the result of `torch.compile` holds the module."""

SCHEDULER_COUNTERS = ("last_epoch", "_step_count", "_last_lr", "event_index", "T_cur", "T_i")
"""The keys of a scheduler's state that are progress, and not settings."""

_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
_OF_EVERY_MODULE = frozenset(vars(Module()))


def uncompiled(module: torch.nn.Module) -> Any:
    return dict(module._modules.items()).get(COMPILED_CHILD, module)


def layer_versions(state: object) -> Any:
    """What a module's `state_dict` tells `load_state_dict` of its layers. None for other dicts."""
    return getattr(state, "_metadata", None)


def with_layer_versions(state: Any, versions: Any) -> Any:
    state._metadata = versions
    return state


def wrapped_module(module: Module) -> Module | None:
    """The module inside, if this one only compiles or distributes it."""
    if isinstance(module, DataParallel | DistributedDataParallel):
        return module._modules["module"]
    return dict(module._modules.items()).get(COMPILED_CHILD)


class ModuleParts(NamedTuple):
    layers: dict[str, Any]
    weights: dict[str, torch.Tensor]  # Its own parameters and buffers in the `state_dict`.
    other_buffers: dict[str, Any]
    hooks: dict[str, list[Any]]
    attributes: dict[str, Any]


def module_parts(module: Module) -> ModuleParts:
    """What makes a lazy layer's weights is left out, since its first call removes that.

    So is what `fully_shard` keeps, under names that differ in each process.
    """
    unsaved = module._non_persistent_buffers_set
    tensors = [*module._parameters.items(), *module._buffers.items()]
    hooks = {
        name: [hook for hook in vars(module)[name].values() if not _initializes(hook)]
        for name in _HOOKS
    }
    return ModuleParts(
        {name: layer for name, layer in module._modules.items() if layer is not None},
        {name: value for name, value in tensors if name not in unsaved and value is not None},
        {name: value for name, value in module._buffers.items() if name in unsaved},
        {name: each for name, each in hooks.items() if each},
        {
            name: value
            for name, value in vars(module).items()
            if name not in _OF_EVERY_MODULE and not name.startswith("__")
        },
    )


def layer_class(cls: type) -> type:
    """As the script has made it: `fully_shard` and a lazy layer's first call change the class."""
    if hasattr(cls, "_get_fsdp_state"):
        return cls.__bases__[-1]
    return vars(cls).get("cls_to_become") or cls


def buffers_of(module: Module) -> dict[str, Any]:
    return module._buffers


def is_registered(module: Module, name: str) -> bool:
    return name in module._parameters or name in module._buffers or name in module._modules


def set_unsaved_buffer(module: Module, name: str, value: Any) -> None:
    module._buffers[name] = value
    module._non_persistent_buffers_set.add(name)


def gradient_hooks(tensor: torch.Tensor) -> list[Any]:
    return list((tensor._backward_hooks or {}).values())


def _initializes(hook: object) -> bool:
    return getattr(hook, "__func__", None) is LazyModuleMixin._infer_parameters


def tensor_version(tensor: torch.Tensor) -> int:
    """It rises with each change in place."""
    return tensor._version


def has_stepped(optimizer: object) -> bool:
    """As far as its scheduler knows, which warns if it is stepped first."""
    return getattr(optimizer, "_opt_called", False)


def mark_stepped(optimizer: Any) -> None:
    optimizer._opt_called = True


def has_scheduler(optimizer: Any) -> bool:
    """`ReduceLROnPlateau` leaves no such mark."""
    return hasattr(optimizer.step, "_wrapped_by_lr_sched")


def scheduler_rates(scheduler: Any) -> list[Any]:
    """Those that it last set."""
    return scheduler._last_lr  # type: ignore[no-any-return]


def schedulers_within(scheduler: Any) -> list[Any]:
    """Itself, and those of a sequence or chain."""
    inner = getattr(scheduler, "_schedulers", ())
    return [scheduler, *(each for member in inner for each in schedulers_within(member))]


def takes_step_hooks(optimizer: object) -> bool:
    """A wrapper that never called `Optimizer.__init__` has the method for them, but fails in it."""
    return hasattr(optimizer, "_optimizer_step_pre_hooks")


def hookable_optimizer(optimizer: object) -> Any:
    """The optimizer or the one that it wraps, whichever takes step hooks, or None."""
    return next(filter(takes_step_hooks, (optimizer, getattr(optimizer, "optimizer", None))), None)


def step_hooks(optimizer: object) -> list[Any]:
    """Those that run after its step, or after that of the optimizer which it wraps."""
    return list(getattr(hookable_optimizer(optimizer), "_optimizer_step_post_hooks", {}).values())


def global_generators() -> tuple[object, ...]:
    return torch.default_generator, np.random.mtrand._rand, random._inst


def has_live_workers(data: object) -> bool:
    """Whether persistent workers are up, so that `iter` will draw no seed for them."""
    return isinstance(data, DataLoader) and data.persistent_workers and data._iterator is not None


def drop_workers(loader: DataLoader[Any]) -> None:
    loader._iterator = None


def is_plain_iterator(batches: object) -> bool:
    """Whether it is torch's own iterator of a loader without workers, and no subclass."""
    return type(batches) is _SingleProcessDataLoaderIter


def index_iterator(batches: Any) -> Iterator[Any]:
    """The indices of a loader's coming batches. Taking one skips that batch."""
    return batches._sampler_iter  # type: ignore[no-any-return]


def dataset_fetcher(batches: object) -> Any:
    """What loads the batches of an iterator without workers, with `fetch(indices)`. Or None."""
    return getattr(batches, "_dataset_fetcher", None)
