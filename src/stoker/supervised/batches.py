"""Splits a batch into `(x, y)`, moves it to the device, and hands it to the model."""

import copy
import dataclasses
import inspect
from collections import UserDict
from collections.abc import Callable, Mapping, Sized
from typing import Any

import torch
from torch import Tensor

from stoker.arguments import check_functions
from stoker.engine import accepts, signature_of
from stoker.messages import describe, name_of

Device = torch.device | str | int | None

MODEL_FIX = "Pass the module, and say how to call it with model_fn=lambda model, x: ..."
_EXAMPLE = 'prepare_batch=lambda batch: (batch["image"], batch["label"])'


def unchanged(output: Any) -> Any:
    return output


def call_model(model: Any, x: Any) -> Any:
    return model(x)


def preparer(
    prepare_batch: Callable[..., Any] | None, device: Device, non_blocking: bool
) -> Callable[[Any], Any]:
    """A function from a batch to `(x, y)`. A `prepare_batch` that takes the device moves them."""
    options = {"device": device, "non_blocking": non_blocking}
    if prepare_batch is None:
        return lambda batch: moved(_pair(batch, "the batch is"), device, non_blocking)
    check_functions(prepare_batch=prepare_batch)
    gave = "prepare_batch returned"
    # Builtins such as itemgetter have no signature, and take the batch.
    signature = signature_of(prepare_batch) or inspect.signature(unchanged)
    if accepts(signature, (None,), options):
        return lambda batch: _pair(prepare_batch(batch, **options), gave)
    if accepts(signature, (None,), {}):
        return lambda batch: moved(_pair(prepare_batch(batch), gave), device, non_blocking)
    if accepts(signature, (None, device, non_blocking), {}):
        return lambda batch: _pair(prepare_batch(batch, device, non_blocking), gave)
    raise TypeError(
        f"prepare_batch is {name_of(prepare_batch)}{signature}, but must "
        f"take (batch, device, non_blocking), or the batch alone: {_EXAMPLE}."
    )


def moved(batch: Any, device: Device, non_blocking: bool | None) -> Any:
    """The batch with its tensors on the device. The containers given are left as they were.

    With `non_blocking=None`, a tensor does not block on its way to CUDA, where that is safe.
    """
    if device is None:
        return batch
    if isinstance(batch, Tensor):
        is_safe = non_blocking is None and torch.device(device).type == "cuda"
        return batch.to(device, non_blocking=non_blocking or is_safe)
    if isinstance(batch, Mapping):
        mapping = copy.copy(batch) if isinstance(batch, dict | UserDict) else {}
        for key, part in batch.items():
            mapping[key] = moved(part, device, non_blocking)
        return mapping
    if callable(getattr(type(batch), "to", None)):  # A PackedSequence keeps its sizes on the CPU.
        return batch.to(device, non_blocking=True) if non_blocking else batch.to(device)
    if isinstance(batch, list | tuple):
        parts = [moved(part, device, non_blocking) for part in batch]
        return getattr(batch, "_make", type(batch))(parts)
    if dataclasses.is_dataclass(batch) and not isinstance(batch, type):
        record = copy.copy(batch)
        for name in (f.name for f in dataclasses.fields(batch) if hasattr(batch, f.name)):
            object.__setattr__(record, name, moved(getattr(batch, name), device, non_blocking))
        return record
    return batch


def _pair(batch: Any, subject: str) -> Any:
    if isinstance(batch, Mapping):  # One with two keys would unpack into those.
        found = f"a mapping with the keys {describe(list(batch))}"
    elif isinstance(batch, list | tuple) and len(batch) != 2:
        found = f"a {type(batch).__name__} of length {len(batch)}"
    elif isinstance(batch, str) or not isinstance(batch, Sized) or len(batch) != 2:
        found = describe(batch)
    else:
        return batch
    raise TypeError(f"{subject} {found}, not a pair (x, y). Pick them out, as in {_EXAMPLE}.")
