"""The private names of torch and cyipopt that the solvers need."""

from collections.abc import Callable
from typing import Any

import torch
from torch.autograd import forward_ad
from torch.utils._pytree import tree_flatten, tree_unflatten

__all__ = ["tree_flatten", "tree_unflatten"]

is_transforming: Callable[[], bool] = torch._C._are_functorch_transforms_active
set_forward_mode = forward_ad._set_fwd_grad_enabled


def is_forward_mode() -> bool:
    return forward_ad._current_level >= 0


def function_of(node: object) -> type | None:
    """The `autograd.Function` that made a node of a graph. None for torch's own operations."""
    return getattr(node, "_forward_cls", None)


def run_while_tracing(function: Any) -> Any:
    """torch.compiler.assume_constant_result, which would import the compiler along with Stoker."""
    function._dynamo_marked_constant = True
    return function


def cyipopt_size(problem: object) -> object:
    """The number of variables of a `cyipopt.Problem`."""
    return getattr(problem, "_Problem__n", None)
