"""The private names of torch and other libraries that Stoker needs, each behind a function.

DDP's and FSDP2's are in `distributed`, and those of a loader's workers in `data.workers`.
"""

import random
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader
from torch.utils.data.dataloader import _SingleProcessDataLoaderIter

COMPILED_CHILD = "_orig_mod"
"""The name under which the result of `torch.compile` holds the module."""

SCHEDULER_COUNTERS = ("last_epoch", "_step_count", "_last_lr", "event_index", "T_cur", "T_i")
"""The keys of a scheduler's state that are progress, and not settings."""


def uncompiled(module: torch.nn.Module) -> Any:
    return module._modules.get(COMPILED_CHILD, module)


def layer_versions(state: object) -> Any:
    """What a module's `state_dict` tells `load_state_dict` of its layers. None for other dicts."""
    return getattr(state, "_metadata", None)


def with_layer_versions(state: Any, versions: Any) -> Any:
    state._metadata = versions
    return state


def metric_state(module: Any) -> dict[str, Any]:
    """The sums of one torchmetrics metric. Nothing for other modules, or for a collection."""
    if "_update_count" not in vars(module) or not hasattr(type(module), "metric_state"):
        return {}
    return {**module.metric_state, "_update_count": module._update_count}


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


def takes_step_hooks(optimizer: object) -> bool:
    """A wrapper that never called `Optimizer.__init__` has the method for them, but fails in it."""
    return hasattr(optimizer, "_optimizer_step_pre_hooks")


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
