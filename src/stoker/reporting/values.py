"""Converts reported numbers, tensors and arrays to the one form that listeners get."""

import math
from numbers import Real

import numpy as np
import torch
from torch import Tensor

from stoker.messages import describe

Number = float | Tensor
"""A float, or a 0-dimensional float64 tensor that is left on its accelerator."""


def scalar(value: object) -> Number | None:
    """A copy of a real value without dimensions, free of any graph. None for anything else."""
    if isinstance(value, Tensor):
        if value.ndim:
            return None
        # MPS has no float64 to sum in, and an exact mean matters more than the wait.
        if value.is_cpu or value.is_mps:
            number = value.item()
            return None if type(number) is complex else float(number)
        return None if value.is_complex() else value.detach().to(torch.float64, copy=True)
    if isinstance(value, float | int):
        return float(value)
    if isinstance(value, np.ndarray | np.generic):
        return float(value) if value.ndim == 0 and value.dtype.kind in "biuf" else None
    return float(value) if isinstance(value, Real) else None


def one_element(value: object) -> Number | None:
    """Like `scalar`, but a tensor or array of one element may have any shape."""
    if isinstance(value, Tensor | np.ndarray) and value.ndim and math.prod(value.shape) == 1:
        value = value.reshape(())
    return scalar(value)


def checked_weight(weight: object) -> Number:
    number = one_element(weight)
    if number is None:
        raise TypeError(
            f"weight= is {describe(weight)}, not one number. Give the count of samples or tokens "
            "that the values are means of, such as mask.sum()."
        )
    if isinstance(number, float) and not 0 <= number < math.inf:
        raise ValueError(f"weight= is {number}, but must be finite and not negative.")
    return number
