"""Checks of the arguments that constructors take. `fix` is a sentence to add to the error."""

import math
import os
from numbers import Real
from pathlib import PurePath
from typing import Any

from torch.nn import Module

from stoker.messages import describe


def whole_number(name: str, value: Any, least: int, fix: str = "", bools: bool = True) -> int:
    is_whole = hasattr(value, "__index__") or (isinstance(value, Real) and value % 1 == 0)
    if not is_whole or value < least or (isinstance(value, bool) and not bools):
        problem = f"{name}= is {describe(value)}, but must be a whole number from {least} up."
        raise ValueError(f"{problem} {fix}".strip())
    return int(value)


def non_negative(name: str, value: Any) -> float:
    if not isinstance(value, Real) or not 0 <= float(value) < math.inf:
        raise ValueError(f"{name}= is {describe(value)}, not a number from 0 up.")
    return float(value)


def positive_or_none(name: str, value: Any) -> float | None:
    is_positive = isinstance(value, Real) and not isinstance(value, bool) and float(value) > 0
    if value is not None and not is_positive:
        problem = f"{name}= is {describe(value)}, not a positive number such as 1.0."
        raise ValueError(f"{problem} To turn it off, pass None.")
    return None if value is None else float(value)


def check_flags(**flags: object) -> None:
    for name, flag in flags.items():
        if not isinstance(flag, bool):
            raise TypeError(f"{name}= is {describe(flag)}, not True or False.")


def check_model(model: object, fix: str = "Put several in a torch.nn.ModuleDict.") -> None:
    if not isinstance(model, Module):
        raise TypeError(f"the model is {describe(model)}, not a torch.nn.Module. {fix}")


def check_optimizer(optimizer: object, fix: str = "", *, needs_lr: bool = True) -> None:
    # By attribute, since wrappers of optimizers do not all subclass torch's.
    groups = None if isinstance(optimizer, type) else getattr(optimizer, "param_groups", None)
    if groups is None or (needs_lr and not all("lr" in group for group in groups)):
        raise TypeError(
            f"the optimizer is {describe(optimizer)}, not an optimizer with a learning rate, such "
            f"as torch.optim.SGD(model.parameters()). {fix}".strip()
        )


def check_functions(**functions: object) -> None:
    for name, function in functions.items():
        is_module_class = isinstance(function, type) and issubclass(function, Module)
        if is_module_class or not callable(function):
            fix = "Create one, with parentheses." if is_module_class else "Pass it uncalled."
            raise TypeError(f"{name} is {describe(function)}, not a function. {fix}")


def check_texts(**texts: object) -> None:
    for name, text in texts.items():
        if not isinstance(text, str | None):
            raise TypeError(f"{name}= is {describe(text)}, not a string.")


def file_name(sink: object, argument: str, name: Any, formats: tuple[str, ...] = ()) -> str:
    """With `formats`, the name must end in one of them."""
    is_name = isinstance(name, str | os.PathLike)
    if is_name and (not formats or PurePath(name).suffix[1:].lower() in formats):
        return PurePath(name).as_posix()
    ending = f" It must end in .{' or .'.join(formats)}." if formats else ""
    raise (ValueError if is_name or formats else TypeError)(
        f"{argument}= is {describe(name)}, not a name inside the run's folder.{ending} To pick "
        f'what is written, write {type(sink).__name__}(keys=["loss"]).'
    )
