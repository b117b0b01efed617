"""Lets Ignite's metrics gather the samples of ranks that hold different numbers of them.

`ROC_AUC` and its like call `ignite.distributed.all_gather`, which takes the number to be the same.
If it is not, gloo aborts the process, and NCCL hangs or gives wrong values.
"""

import functools
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from stoker.distributed.coordinator import Coordinator


@contextmanager
def gathering_any_lengths(coordinator: Coordinator) -> Iterator[None]:
    """All ranks enter this together. It imports no Ignite, and changes nothing in one process."""
    module: Any = sys.modules.get("ignite.distributed")
    if module is None or coordinator.size == 1:
        yield
        return
    original = module.all_gather
    module.all_gather = functools.partial(_all_gather, original, coordinator)
    try:
        yield
    finally:
        module.all_gather = original


def _all_gather(
    original: Callable[..., Any], coordinator: Coordinator, tensor: Any, group: Any = None
) -> Any:
    if group is not None or not isinstance(tensor, torch.Tensor) or not tensor.ndim:
        return original(tensor, group)
    lengths = coordinator.gather("the samples of an Ignite metric", len(tensor))
    if len(set(lengths)) == 1:
        return original(tensor)
    padding = tensor.new_zeros(max(lengths) - len(tensor), *tensor.shape[1:])
    parts = original(torch.cat([tensor, padding])).split(max(lengths))
    return torch.cat([part[:length] for part, length in zip(parts, lengths, strict=True)])
