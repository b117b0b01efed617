"""The NumPy side of one use of a solver: calls it, and checks what it returns."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from stoker.messages import describe
from stoker.solvers.arrays import Array, Shape, fits, owned, shaped, to_array, to_tensor
from stoker.solvers.solver import Role, Solver

Derivatives = tuple[Tensor | None, ...]
"""One for each tensor of a call, or None where there is none."""
Slot = int | str
"""An argument's position or keyword."""
Arguments = dict[Slot, Any]
"""All those of a call, in order, with None for each tensor."""

_serials = itertools.count()


class Call:
    """One use of a solver: its arguments, and the `slots` among them that the tensors go into.

    A solver's derivative is often that of its latest objective call. So the gradient is taken at
    once if it is `wanted`, and before any later derivative the solver is brought back to the point.
    """

    wanted = False
    is_batched = False
    """Under vmap one call stands for many points, which are told apart by their bytes."""
    shape: Shape = ()

    def __init__(self, solver: Solver, arguments: Arguments, slots: Sequence[Slot]) -> None:
        self.solver, self.arguments, self.slots = solver, arguments, slots
        self._serial = next(_serials)
        self._jacobians: dict[object, Derivatives] = {}
        self._hessians: dict[object, Tensor] = {}
        self._arrays: Arguments = {}

    def variables(self, tensors: Sequence[Tensor]) -> list[int]:
        """Which of the tensors a derivative may be given for."""
        pairs = enumerate(self.slots)
        return [i for i, slot in pairs if isinstance(slot, int) and tensors[i].is_floating_point()]

    def value(self, tensors: Sequence[Tensor]) -> Tensor:
        value = self._evaluate(tensors, self.wanted)
        if self.wanted and (self.solver.vjp or self.solver.hessian):
            # These run later, when the caller may have refilled an array for another use.
            pairs = self.arguments.items()
            self._arrays = {slot: a.copy("K") for slot, a in pairs if isinstance(a, np.ndarray)}
        return to_tensor(value, *result_type(tensors))

    def jacobians(self, tensors: Sequence[Tensor]) -> Derivatives:
        """Each has the value's shape followed by its tensor's."""
        point = self._point(tensors)
        if point not in self._jacobians:
            if self.solver.vjp is None:
                self._evaluate(tensors, with_jacobians=True)
            else:
                self._jacobians[point] = self._row_by_row(tensors)
        return self._jacobians[point]

    def vjp(self, tensors: Sequence[Tensor], upstream: Tensor) -> Derivatives:
        assert self.solver.vjp is not None
        if self.solver.latest.point != self._point(tensors):
            self._evaluate(tensors, with_jacobians=False)
        result = self._run(self.solver.vjp, tensors, to_array(upstream))
        return self._split(result, self.solver.vjp, tensors, ())

    def hessian(self, tensors: Sequence[Tensor]) -> Tensor:
        """One matrix for the variables, flattened and joined. It may leave out the last ones."""
        role = self.solver.hessian
        if role is None:
            raise self.solver.missing_derivative()
        point = self._point(tensors)
        if point not in self._hessians:
            if self.solver.latest.point != point:
                self._evaluate(tensors, with_jacobians=True)
            shapes = [tuple(tensors[index].shape) for index in self.variables(tensors)]
            matrix = _square(self._run(role, tensors), role, shapes)
            dtype, device = result_type(tensors)
            self._hessians[point] = to_tensor(matrix, at_least_single(dtype), device)
        return self._hessians[point]

    def pick(self, parts: Derivatives, wanted: Sequence[bool], upstream: Tensor | None) -> Any:
        """The wanted derivatives, times `upstream` if there is one, and None for the others."""
        picked: list[Tensor | None] = [None] * len(parts)
        for index in itertools.compress(range(len(parts)), wanted):
            if (part := parts[index]) is None:
                raise self.no_derivative(index)
            picked[index] = part if upstream is None else pull_back(upstream, part)
        return picked

    def no_derivative(self, index: int) -> ValueError:
        slot = self.slots[index]
        if isinstance(slot, str):
            return ValueError(
                f"the tensor given as {slot}= needs a gradient, but only positional arguments of "
                f"{self.solver.objective} get one. Pass it by position, or detach it."
            )
        role = self.solver.jacobian or self.solver.vjp or self.solver.objective
        return ValueError(
            f"argument {slot} (counting from 0) needs a gradient, but {role} returned none for "
            "it. Return a tuple with an array for each floating-point tensor, or detach that one."
        )

    def _point(self, tensors: Sequence[Tensor]) -> object:
        if self.is_batched:
            return self._serial, *(to_array(tensor).tobytes() for tensor in tensors)
        return self._serial

    def _run(self, role: Role, tensors: Sequence[Tensor], *more: Array) -> Any:
        # Fresh copies each time, since a callable may change its arguments.
        kwargs: dict[Any, Any] = self.arguments.copy()
        for index, slot in enumerate(self.slots):
            kwargs[slot] = to_array(tensors[index])
        for slot, kept in self._arrays.items():
            if kwargs[slot].tobytes() != kept.tobytes():
                kwargs[slot] = kept
        args = [kwargs.pop(slot) for slot in self.arguments if isinstance(slot, int)]
        try:
            return role.function(*args, *more, **kwargs)
        except Exception as error:
            self.solver.latest.point = None
            given = ", ".join(describe(each) for each in (*args, *more))
            error.add_note(f"Raised by {role}, which differentiable() called with {given}.")
            raise

    def _evaluate(self, tensors: Sequence[Tensor], with_jacobians: bool) -> Array:
        solver, point = self.solver, self._point(tensors)
        result = self._run(solver.objective, tensors)
        solver.latest.point = point
        if solver.returns_pair:
            if not isinstance(result, tuple | list) or len(result) != 2:
                raise TypeError(
                    f"{solver.objective} returned {describe(result)}, not a pair (value, "
                    "gradient). Return both, or pass the derivative too: differentiable(objective, "
                    "gradient), or jacobian= or vjp= if the value is an array."
                )
            result, derivative = result
        elif isinstance(result, tuple) and solver.is_scalar and len(result) == 2:
            raise TypeError(
                f"{solver.objective} returned a pair, not a number. If that is (value, gradient), "
                "pass the function alone: differentiable(function)."
            )
        value = owned(result, solver.objective)
        if solver.is_scalar and value.ndim:
            if value.size != 1:
                raise ValueError(
                    f"{solver.objective} returned a value of shape {value.shape}, not one number. "
                    "For an array-valued function, give jacobian= or vjp= instead of a gradient."
                )
            value = value.reshape(())
        self.shape = value.shape
        if with_jacobians and solver.vjp is None:
            source: object = solver.jacobian
            if solver.jacobian is None:
                source = f"{solver.objective}, as its gradient,"
            else:
                derivative = self._run(solver.jacobian, tensors)
            self._jacobians[point] = self._split(derivative, source, tensors, value.shape)
        return value

    def _split(
        self, result: Any, source: object, tensors: Sequence[Tensor], rows: Shape
    ) -> Derivatives:
        """Share a derivative out among the tensors. A lone array is for the first variable."""
        variables, parts = self.variables(tensors), [result]
        if isinstance(result, tuple | list) and 1 in self.arguments:  # Several by position
            if len(variables) > 1 or any(each is None for each in result):
                parts = list(result)
            if len(parts) == sum(isinstance(slot, int) for slot in self.arguments):
                parts = [parts[int(self.slots[index])] for index in variables]
            if len(parts) > len(variables):
                raise ValueError(
                    f"{source} returned {len(parts)} arrays for {len(variables)} floating-point "
                    "tensors. Return one for each."
                )
        derivatives: list[Tensor | None] = [None] * len(tensors)
        for index, part in zip(variables, parts, strict=False):
            if part is not None or result is None:
                tensor, slot = tensors[index], self.slots[index]
                label = source if len(variables) == 1 else f"{source}, for argument {slot},"
                array = shaped(part, label, rows, tuple(tensor.shape))
                derivatives[index] = to_tensor(array, at_least_single(tensor.dtype), tensor.device)
        return tuple(derivatives)

    def _row_by_row(self, tensors: Sequence[Tensor]) -> Derivatives:
        unit = torch.zeros(self.shape, dtype=torch.float64)
        rows = []
        for index in np.ndindex(self.shape):
            unit[index] = 1
            rows.append(self.vjp(tensors, unit))
            unit[index] = 0
        return tuple(
            None if column[0] is None else torch.stack(column).reshape(self.shape + tensor.shape)
            for tensor, column in zip(tensors, zip(*rows, strict=True), strict=True)
        )


def pull_back(upstream: Tensor, jacobian: Tensor) -> Tensor:
    if not upstream.dim():
        return (upstream if upstream.is_cpu else upstream.to(jacobian.device)) * jacobian
    product = upstream.to(jacobian).reshape(-1) @ jacobian.reshape(upstream.numel(), -1)
    return product.reshape(jacobian.shape[upstream.dim() :])


def result_type(tensors: Sequence[Tensor]) -> tuple[torch.dtype, torch.device]:
    """The widest floating type among the tensors, and the device of the first that has one."""
    first, *others = [tensor for tensor in tensors if tensor.is_floating_point()]
    dtypes = [each.dtype for each in others] if others else ()
    return functools.reduce(torch.promote_types, dtypes, first.dtype), first.device


def at_least_single(dtype: torch.dtype) -> torch.dtype:
    """A derivative may leave half precision's range, and come back when it is multiplied."""
    return dtype if dtype is torch.float64 else torch.float32


def _square(result: Any, role: Role, shapes: list[Shape]) -> Array:
    sizes = [int(np.prod(shape)) for shape in shapes]
    if len(shapes) > 1 and isinstance(result, tuple | list):
        if any(not isinstance(row, tuple | list) or len(row) != len(result) for row in result):
            expected = "Return a list of rows, as in [[xx, xy], [yx, yy]]."
            raise ValueError(f"{role} returned blocks that do not make a square. {expected}")
        span = range(min(len(result), len(shapes)))
        blocks = [[shaped(result[i][j], role, shapes[i], shapes[j]) for j in span] for i in span]
        result = np.block([[each.reshape(sizes[i], -1) for each in blocks[i]] for i in span])
    matrix = owned(result, role)
    forms = [shapes[0], *((size,) for size in itertools.accumulate(sizes))]
    form = next((form for form in forms if fits(matrix.shape, form, form)), None)
    if form is None:
        expected = f"the whole matrix, {(sum(sizes), sum(sizes))}, is expected"
        raise ValueError(f"{role} returned shape {matrix.shape}, but {expected}.")
    matrix = matrix.reshape(int(np.prod(form)), -1)
    largest = sorted(np.abs(half).max() for half in (np.tril(matrix, -1), np.triu(matrix, 1)))
    if largest[0] == 0 and largest[1] > 1e-8 * np.abs(matrix).max():
        raise ValueError(f"{role} returned one triangle. Return the whole symmetric matrix.")
    return matrix
