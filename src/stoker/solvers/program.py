"""Calls the user's objective and constraints, for every member of a batch.

A single problem is a batch of one. Tensors have the user's shapes, and arrays a flat row for each
member.
"""

import contextlib
import numbers
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from stoker.messages import describe, name_of
from stoker.solvers.arrays import Array, Indices, Shape
from stoker.solvers.check import check_gradient
from stoker.solvers.internals import function_of, tree_unflatten
from stoker.solvers.nodes import Node, graph_of
from stoker.torch_internals import tensor_version

TorchFunction = Callable[..., Any]


@dataclass
class Evaluation:
    """The functions at one point, with their graph."""

    x: Tensor
    value: Tensor
    constraints: Tensor
    members: int

    def rows(self, tensor: Tensor) -> Array:
        return tensor.numpy(force=True).reshape(self.members, -1).copy()

    def lagrangian_gradient(self, multipliers: Array, factors: Array | None = None) -> Tensor:
        """With a graph of its own. `factors` multiply the objectives."""
        weights = np.ones(self.members) if factors is None else factors, multipliers
        return backward([self.value, self.constraints], weights, [self.x], create_graph=True)[0]


def backward(
    outputs: Sequence[Tensor], weights: Sequence[Array], inputs: Sequence[Tensor], **options: bool
) -> Sequence[Tensor]:
    """The gradients of a weighted sum of the outputs. The graph is kept."""
    pairs = [
        (output, output.new_tensor(weight.reshape(output.shape)))
        for output, weight in zip(outputs, weights, strict=True)
        if output.requires_grad
    ]
    if not pairs:
        return [torch.zeros_like(each) for each in inputs]
    outputs, upstream = zip(*pairs, strict=True)
    return torch.autograd.grad(outputs, inputs, upstream, True, materialize_grads=True, **options)


@dataclass
class Program:
    """The user's functions with their params. Used with gradients enabled."""

    objective: TorchFunction
    constraints: TorchFunction | None
    shape: Shape
    """Of one member's x."""
    device: torch.device
    params: list[Any]
    """The leaves of the params, which `tree` puts back together."""
    tree: Any
    is_batched: bool
    can_vmap: bool = True

    def __post_init__(self) -> None:
        self._constant: Tensor | None = None
        self._first_versions = self._versions()

    def _versions(self) -> list[int]:
        return [tensor_version(each) for each in self.params if isinstance(each, Tensor)]

    def detach(self) -> "Program":
        params = [each.detach() if isinstance(each, Tensor) else each for each in self.params]
        return replace(self, params=params)

    def select(self, members: Indices) -> "Program":
        return replace(self, params=self._params_of(members.tolist()))

    def _params_of(self, members: int | list[int]) -> list[Any]:
        return [each[members] if has_batch(each) else each for each in self.params]

    def at(self, point: Array) -> Evaluation:
        x = self._leaf(point)
        return self._checked(x, *self._call_all(x))

    def try_at(self, point: Array) -> Evaluation | None:
        """None if a function raises: for points that the solver itself would not have tried."""
        x = self._leaf(point)
        try:
            results = self._call_all(x)
        except Exception:
            return None
        return self._checked(x, *results)

    def _leaf(self, point: Array) -> Tensor:
        shape = (len(point), *self.shape) if self.is_batched else self.shape
        return torch.tensor(point.reshape(shape), device=self.device, requires_grad=True)

    def _checked(self, x: Tensor, value: Tensor, constraints: Tensor) -> Evaluation:
        if self._versions() != self._first_versions:
            raise ValueError(
                f"the objective ({name_of(self.objective)}) changes a param in place, or the "
                "constraints do, so each call would be of another problem. Write p = p - 1 for "
                "p -= 1, or clone it first."
            )
        if self.constraints is not None and not constraints.requires_grad:
            raise _no_gradient("constraints", self.constraints)
        if not value.requires_grad:  # Only a constant may lack a graph, to solve the constraints.
            self._constant = value.clone() if self._constant is None else self._constant
            if self.constraints is None or not torch.equal(value, self._constant):
                raise _no_gradient("objective", self.objective)
        return Evaluation(x, value, constraints, len(x) if self.is_batched else 1)

    def _call_all(self, x: Tensor) -> tuple[Tensor, Tensor]:
        if not self.is_batched:
            return self._call_one(x, *self.params)
        if self.can_vmap and len(x) > 1:
            dims = [0 if has_batch(each) else None for each in (x, *self.params)]
            # It fails for a branch on a value, say. Any other fault will show again in the loop.
            with contextlib.suppress(Exception):
                value, constraints = torch.vmap(self._call_one, tuple(dims))(x, *self.params)
                return value, constraints
        pairs = [self._call_one(row, *self._params_of(index)) for index, row in enumerate(x)]
        self.can_vmap = False
        values, constraints = zip(*pairs, strict=True)
        return torch.stack(values), torch.stack(constraints)

    def _call_one(self, x: Tensor, *leaves: Any) -> tuple[Tensor, Tensor]:
        params = tree_unflatten(leaves, self.tree)
        value = _call("objective", self.objective, x, params)
        if self.constraints is not None and isinstance(value, numbers.Real):
            value = torch.tensor(float(value), dtype=x.dtype, device=x.device)
        value = _as_float64("objective", self.objective, value)
        if value.numel() != 1:
            raise ValueError(
                f"the objective ({name_of(self.objective)}) returned {describe(value)}, not one "
                "number. Add .sum(), or for a batch of separate problems pass batched=True."
            )
        if self.constraints is None:
            return value, x.new_zeros(0)
        result = _call("constraints", self.constraints, x, params)
        is_sequence = isinstance(result, list | tuple) and result
        if is_sequence and all(isinstance(each, Tensor) for each in result):
            result = torch.cat([each.reshape(-1) for each in result])
        return value, _as_float64("constraints", self.constraints, result)

    def why_no_hessian(
        self, here: Evaluation, gradient: Tensor, multipliers: Array, bounds: Sequence[Array]
    ) -> str | None:
        """Why there are no second derivatives in x and the params that need a gradient, if so."""
        try:
            backward([gradient], [np.ones(gradient.shape)], [here.x])
        except RuntimeError as error:
            signs = ("not implemented", "once_differentiable", "double backward")
            if isinstance(error, NotImplementedError) or any(s in str(error) for s in signs):
                return str(error)
            raise
        names = self.walk_graph(here)[1]
        if names and not self._has_true_hessian(here, multipliers, bounds):
            return (
                f"the backward of {', '.join(sorted(names))} cannot itself be differentiated. "
                "Write it in torch, or use differentiable(..., hessian=...)."
            )
        return None

    def _has_true_hessian(
        self, here: Evaluation, multipliers: Array, bounds: Sequence[Array]
    ) -> bool:
        """A hand-written Function often gives zeros for second derivatives, without a word."""
        tensors = [here.x, *filter(_needs_gradient, self.params)]

        def gradient(joint: Tensor) -> Tensor:
            parts = joint.requires_grad_().split([each.numel() for each in tensors])
            x, *rest = (
                a.reshape(b.shape).to(b.device) for a, b in zip(parts, tensors, strict=True)
            )
            params = [rest.pop(0) if _needs_gradient(each) else each for each in self.params]
            outputs = replace(self, params=params)._call_all(x)
            return Evaluation(x, *outputs, here.members).lagrangian_gradient(multipliers)

        joint = torch.cat([each.detach().ravel().to(self.device) for each in tensors])
        limits = np.full((2, len(joint)), [[-np.inf], [np.inf]])
        limits[:, : here.x.numel()] = np.tile(bounds, here.members)
        return check_gradient(torch.enable_grad()(gradient), joint, bounds=tuple(limits)).ok

    def walk_graph(self, here: Evaluation) -> tuple[list[Tensor], set[str]]:
        """The params and captured tensors that get a gradient, and the hand-written Functions."""
        params = {each.grad_fn: each for each in self.params if _needs_gradient(each)}
        inputs, names = [], set()
        for node in graph_of([here.value, here.constraints], params):
            if node in params:
                inputs.append(params[node])
            elif not issubclass(function := function_of(node) or Node, Node):
                names.add(function.__name__)
            elif function is Node and hasattr(node, "variable") and node.variable is not here.x:
                inputs.append(node.variable)
        return inputs, names


def has_batch(param: object) -> bool:
    """Whether `batched=True` splits this param among the members."""
    return isinstance(param, Tensor | np.ndarray)


def _needs_gradient(param: object) -> bool:
    return isinstance(param, Tensor) and param.requires_grad


def _call(role: str, function: TorchFunction, x: Tensor, params: Sequence[Any]) -> Any:
    try:
        return function(x.clone(), *params)
    except Exception as error:
        note = (
            f"Raised by the {role} ({name_of(function)}), which minimize() calls as "
            f"{role}(x, *params)."
        )
        text = str(error).lower()
        if "float" in text and "double" in text:
            note += (
                " It works in float64: call .double() on the tensors and modules that the "
                "function uses, or pass the tensors as params."
            )
        elif "mps" in text.replace(":", " ").split():
            note += " MPS has no float64, so x is on the CPU: pass the other tensors as params."
        elif "numpy" in text:
            note += " x is a tensor: wrap NumPy code in differentiable()."
        error.add_note(note)
        raise


def _as_float64(role: str, function: TorchFunction, result: object) -> Tensor:
    if isinstance(result, Tensor) and result.is_floating_point():
        return result.double()
    hint = "Compute it with torch, or wrap NumPy code in differentiable()."
    if isinstance(result, Tensor) and result.dtype is torch.bool:
        hint = "Return the quantities, and give their limits as constraint_bounds=."
    raise TypeError(
        f"the {role} ({name_of(function)}) returned {describe(result)}, not a floating-point "
        f"tensor. {hint}"
    )


def _no_gradient(role: str, function: TorchFunction) -> ValueError:
    return ValueError(
        f"no gradient leads from the {role} ({name_of(function)}) to x. Look for detach(), item() "
        "or torch.tensor(...) in it: join values with torch.stack, and wrap NumPy code in "
        "differentiable()."
    )
