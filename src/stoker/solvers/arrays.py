"""Carries numbers between tensors and a solver's arrays. No memory is shared either way."""

import contextlib
import math
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from stoker.messages import describe

Array = NDArray[np.float64]
Indices = NDArray[np.int64]
Mask = NDArray[np.bool_]
Shape = tuple[int, ...]


def to_array(tensor: Tensor) -> NDArray[Any]:
    """A contiguous copy: in float64, unless the tensor holds integers or booleans."""
    tensor = tensor.float() if tensor.dtype is torch.bfloat16 else tensor  # NumPy has no such type.
    dtype = np.float64 if tensor.is_floating_point() else None
    return np.array(tensor.numpy(force=True), dtype, order="C")


def read_numbers(given: Any, name: str) -> Tensor:
    """A point or a bound of the user's. Anything but a tensor is read in float64."""
    tensor = given
    with contextlib.suppress(TypeError, ValueError, RuntimeError):
        if not isinstance(given, Tensor | None) and not np.iscomplexobj(given):
            device = float64_device(torch.get_default_device())
            tensor = torch.as_tensor(np.array(given, np.float64), device=device)
    if not isinstance(tensor, Tensor) or tensor.is_complex():
        raise TypeError(
            f"{name} is {describe(given)}, not a tensor, array or list of real numbers. Join "
            "several tensors with torch.cat, and split complex ones with torch.view_as_real."
        )
    return tensor


def to_tensor(array: Array, dtype: torch.dtype, device: torch.device) -> Tensor:
    """A tensor that takes over the array."""
    tensor = torch.from_numpy(array)
    return tensor if dtype is torch.float64 and device.type == "cpu" else tensor.to(device, dtype)


def float64_device(device: torch.device) -> torch.device:
    """The device itself, or the CPU if it has no float64."""
    return torch.device("cpu") if device.type == "mps" else device


def owned(result: Any, source: object) -> Array:
    """A copy of what `source` returned, which is then free to reuse its buffer."""
    if isinstance(result, Tensor):
        result = to_array(result)
    elif hasattr(result, "toarray"):  # SciPy's sparse matrices
        result = result.toarray()
    try:
        array = np.asarray(result)
    except ValueError:  # Parts of unequal shapes
        array = np.asarray(None)
    if array.dtype.kind not in "fiub":
        hint = " Does it lack a return statement?" if result is None else ""
        raise TypeError(
            f"{source} returned {describe(result)}, not a real number or an array of them.{hint}"
        )
    return np.array(array, np.float64, order="C")


def fits(found: Shape, *parts: Shape) -> bool:
    """Whether an array can be read as the shapes in `parts`, joined, without guessing.

    Axes of length 1 do not matter, and each part may be flat. A transposed array does not fit.
    """
    found = _squeezed(found)
    if not parts:
        return not found
    forms = _squeezed(parts[0]), _squeezed((math.prod(parts[0]),))
    return any(found[: len(f)] == f and fits(found[len(f) :], *parts[1:]) for f in forms)


def shaped(result: Any, source: object, *parts: Shape) -> Array:
    """`owned`, in the shape that the parts make together."""
    array, shape = owned(result, source), sum(parts, ())
    if array.shape != shape and not fits(array.shape, *parts):
        hint = " Transpose it." if array.shape[::-1] == shape else ""
        raise ValueError(f"{source} returned shape {array.shape}, but {shape} is expected.{hint}")
    return array if array.shape == shape else array.reshape(shape)


def length(values: Array) -> float:
    """The Euclidean norm, with no overflow in the squares."""
    largest = float(np.abs(values).max())
    return largest * float(np.linalg.norm(values / largest)) if 0 < largest < math.inf else largest


def _squeezed(shape: Shape) -> Shape:
    return tuple(length for length in shape if length != 1)
