"""Checks of the arguments that several extensions take."""

import math
from numbers import Real
from typing import Any

import torch

from stoker.engine.triggers import Trigger, invalid_trigger
from stoker.messages import describe


def whole_number(name: str, value: Any, least: int) -> int:
    if not isinstance(value, Real) or not float(value).is_integer() or value < least:
        raise ValueError(f"{name}= is {describe(value)}, not a whole number from {least} up.")
    return int(float(value))


def amount(name: str, value: Any) -> float:
    if not isinstance(value, Real) or not 0 <= float(value) < math.inf:
        raise ValueError(f"{name}= is {describe(value)}, not a number from 0 up.")
    return float(value)


def required_trigger(trigger: Trigger) -> Trigger:
    """To the engine, a trigger of None means never."""
    if trigger is None:
        raise ValueError(invalid_trigger(trigger))
    return trigger


def check_optimizer(owner: object, optimizer: object) -> None:
    # By attribute, since wrappers of optimizers do not all subclass torch's.
    groups = getattr(optimizer, "param_groups", None)
    if not isinstance(groups, list) or not all("lr" in group for group in groups):
        raise TypeError(
            f"{type(owner).__name__} takes an optimizer with a learning rate, not "
            f"{describe(optimizer)}. Pass what torch.optim.SGD(...) or its like returned."
        )


def check_model(owner: object, model: object) -> None:
    if not isinstance(model, torch.nn.Module):
        raise TypeError(
            f"{type(owner).__name__} takes the model, a torch.nn.Module, not {describe(model)}. "
            "Put several in a torch.nn.ModuleDict."
        )
