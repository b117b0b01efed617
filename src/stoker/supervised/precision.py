"""Mixed precision: autocast and the gradient scaler, for the model's kind of device."""

import itertools
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch.amp.grad_scaler import GradScaler
from torch.nn import Module

from stoker.messages import describe
from stoker.supervised.batches import Device

AmpMode = str | torch.dtype | None


def device_of(model: Module, device: Device) -> torch.device:
    """The one given, or else where the model is now."""
    if device is not None:
        return torch.device(device)
    first = next(itertools.chain(model.parameters(), model.buffers()), None)
    return torch.device("cpu") if first is None else first.device


def autocaster(
    amp_mode: AmpMode, model: Module, device: Device
) -> Callable[[], AbstractContextManager[Any]]:
    if not amp_mode:
        return nullcontext
    if amp_mode not in ("amp", torch.float16, torch.bfloat16):
        given = amp_mode if isinstance(amp_mode, torch.dtype) else describe(amp_mode)
        raise ValueError(
            f'amp_mode= is {given}, not None, torch.float16, torch.bfloat16 or "amp", which is '
            "torch.autocast with the device's usual type."
        )
    dtype = amp_mode if isinstance(amp_mode, torch.dtype) else None
    return lambda: torch.autocast(device_of(model, device).type, dtype)


def scaler_for(amp_mode: AmpMode, device: torch.device) -> GradScaler | None:
    """One if autocast will compute in float16."""
    dtype = torch.get_autocast_dtype(device.type) if amp_mode == "amp" else amp_mode
    return GradScaler(device.type) if dtype == torch.float16 else None


def checked_scaler(scaler: object, amp_mode: AmpMode, device: torch.device) -> GradScaler | None:
    if scaler is None or scaler is False:
        return None
    if scaler is not True and not isinstance(scaler, GradScaler):
        raise TypeError(f"scaler= is {describe(scaler)}, not True or a torch.amp.GradScaler().")
    if not amp_mode and (scaler is True or scaler.is_enabled()):
        raise ValueError(
            "scaler= is given, but amp_mode is None, so there is no half precision to scale for. "
            'Add amp_mode="amp", or drop scaler=.'
        )
    return GradScaler(device.type) if scaler is True else scaler
