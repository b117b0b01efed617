"""The private names of torch and cyipopt that the solvers need, each behind a function."""

from typing import Any

import torch
from torch.autograd import forward_ad
from torch.utils._pytree import tree_flatten, tree_unflatten

__all__ = ["tree_flatten", "tree_unflatten"]


def is_transforming() -> bool:
    """Whether a transform of `torch.func` is running."""
    return torch._C._are_functorch_transforms_active()


def is_forward_mode() -> bool:
    return forward_ad._current_level >= 0


def enable_forward_mode() -> Any:
    return forward_ad._set_fwd_grad_enabled(True)


def function_of(node: object) -> type | None:
    """The `autograd.Function` that made a node of a graph. None for torch's own operations."""
    return getattr(node, "_forward_cls", None)


def run_while_tracing(function: Any) -> Any:
    """torch.compiler.assume_constant_result, which would import the compiler along with Stoker."""
    function._dynamo_marked_constant = True
    return function


def cyipopt_size(problem: object) -> int | None:
    """The number of variables of a `cyipopt.Problem`. None for any other object."""
    size = getattr(problem, "_Problem__n", None)
    return size if isinstance(size, int) else None
