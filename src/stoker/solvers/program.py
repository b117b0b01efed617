"""Calls the user's objective and constraints, for every member of a batch.

A single problem is a batch of one. Tensors have the user's shapes. Arrays have a row per member.
"""

import contextlib
import numbers
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from stoker.messages import describe
from stoker.solvers.arrays import Array, Indices, float64_device
from stoker.solvers.bounds import Bounds
from stoker.solvers.check import check_gradient
from stoker.solvers.internals import function_of, tree_unflatten
from stoker.solvers.nodes import Node, graph_of
from stoker.solvers.solver import Role
from stoker.torch_internals import tensor_version


class NoGradient(ValueError):
    """A function's result is cut off from x."""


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
    pairs = [(y, w) for y, w in zip(outputs, weights, strict=True) if y.requires_grad]
    if not pairs:
        return [torch.zeros_like(each) for each in inputs]
    outputs, upstream = [y for y, _ in pairs], [y.new_tensor(w.reshape(y.shape)) for y, w in pairs]
    return torch.autograd.grad(outputs, inputs, upstream, True, materialize_grads=True, **options)


@dataclass
class Program:
    """The user's functions with their params. Used with gradients enabled."""

    objective: Role
    constraints: Role | None
    like: Tensor
    """x0, for its shape and device."""
    params: list[Any]
    """The leaves of the params, which `tree` puts back together."""
    tree: Any
    is_batched: bool
    can_vmap: bool = True

    def __post_init__(self) -> None:
        self._first: Tensor | None = None
        self._versions = [(p, tensor_version(p)) for p in self.params if isinstance(p, Tensor)]
        self.shape = tuple(self.like.shape[self.is_batched :])

    def detach(self) -> "Program":
        params = [each.detach() if isinstance(each, Tensor) else each for each in self.params]
        return replace(self, params=params)

    def select(self, members: Indices) -> "Program":
        return replace(self, params=self._params_of(members.tolist()))

    def _params_of(self, members: int | list[int]) -> list[Any]:
        return [each[members] if has_batch(each) else each for each in self.params]

    def at(self, point: Array) -> Evaluation:
        shape = (len(point), *self.shape) if self.is_batched else self.shape
        x = torch.tensor(point.reshape(shape), device=float64_device(self.like.device))
        value, constraints = self.call_all(x.requires_grad_())
        if any(tensor_version(each) != version for each, version in self._versions):
            raise ValueError(
                f"{self.objective} changes a param in place, or the constraints do, so each call "
                "would be of another problem. Write p = p - 1 for p -= 1, or clone it first."
            )
        # Only a constant objective may lack a graph, for solving the constraints alone.
        self._first = value.detach().clone() if self._first is None else self._first
        has_constraints = self.constraints is not None
        is_cut = not (value.requires_grad or (has_constraints and value.equal(self._first)))
        if is_cut or (has_constraints and not constraints.requires_grad):
            raise NoGradient(
                f"no gradient leads from {self.objective if is_cut else self.constraints} to x. "
                "Look for detach(), item() or torch.tensor(...) in it: join values with "
                "torch.stack, and wrap NumPy code in differentiable()."
            )
        return Evaluation(x, value, constraints, len(point))

    def call_all(self, x: Tensor) -> tuple[Tensor, Tensor]:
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
        return torch.stack([each[0] for each in pairs]), torch.stack([each[1] for each in pairs])

    def _call_one(self, x: Tensor, *leaves: Any) -> tuple[Tensor, Tensor]:
        params = tree_unflatten(leaves, self.tree)
        value = _call(self.objective, x, params)
        if self.constraints is not None and isinstance(value, numbers.Real):
            value = torch.tensor(float(value), dtype=x.dtype, device=x.device)
        value = _as_float64(self.objective, value)
        if value.numel() != 1:
            raise ValueError(
                f"{self.objective} returned {describe(value)}, not one number. Add .sum(), or for "
                "a batch of separate problems pass batched=True."
            )
        if self.constraints is None:
            return value, x.new_zeros(0)
        result = _call(self.constraints, x, params)
        if isinstance(result, list | tuple) and result and all(map(torch.is_tensor, result)):
            result = torch.cat([each.reshape(-1) for each in result])
        return value, _as_float64(self.constraints, result)

    def why_no_hessian(
        self, here: Evaluation, gradient: Tensor, multipliers: Array, bounds: Bounds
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

    def _has_true_hessian(self, here: Evaluation, multipliers: Array, bounds: Bounds) -> bool:
        """A hand-written Function often gives zeros for second derivatives, without a word."""
        tensors = [here.x, *filter(_needs_gradient, self.params)]

        def gradient(joint: Tensor) -> Tensor:
            parts = torch.split(joint.requires_grad_(), [each.numel() for each in tensors])
            x, *rest = (a.view_as(b).to(b.device) for a, b in zip(parts, tensors, strict=True))
            params = [rest.pop(0) if _needs_gradient(each) else each for each in self.params]
            outputs = replace(self, params=params).call_all(x)
            return Evaluation(x, *outputs, here.members).lagrangian_gradient(multipliers)

        joint = torch.cat([each.detach().ravel().to(here.x.device) for each in tensors])
        lower, upper = limits = np.full((2, len(joint)), [[-np.inf], [np.inf]])
        limits[:, : here.x.numel()] = np.tile(bounds, here.members)
        return check_gradient(torch.enable_grad()(gradient), joint, bounds=(lower, upper)).ok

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


def _call(role: Role, x: Tensor, params: Sequence[Any]) -> Any:
    try:
        return role.function(x.clone(), *params)
    except Exception as error:
        text = str(error).lower()
        note = f"Raised by {role}, which minimize() calls as {role.name}(x, *params)."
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


def _as_float64(role: Role, result: object) -> Tensor:
    if isinstance(result, Tensor) and result.is_floating_point():
        return result.double()
    hint = "Compute it with torch, or wrap NumPy code in differentiable()."
    if isinstance(result, Tensor) and result.dtype is torch.bool:
        hint = "Return the quantities, and give their limits as constraint_bounds=."
    raise TypeError(f"{role} returned {describe(result)}, not a floating-point tensor. {hint}")
