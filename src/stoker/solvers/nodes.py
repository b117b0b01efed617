"""A solver's value and derivatives as autograd nodes.

Each node's derivative is made of the next node and torch's own operations: value, Jacobians,
Hessian. So torch.func's transforms nest, and an order that the solver lacks is an error, not zeros.
"""

from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.autograd import Function, forward_ad

from stoker.solvers.call import Call, Derivatives, result_type
from stoker.solvers.internals import is_forward_mode, is_transforming, set_forward_mode


def evaluate(call: Call, *tensors: Tensor) -> Tensor:
    for each in tensors:
        call.wanted |= (each.requires_grad and torch.is_grad_enabled()) or is_forward_mode()
    return (SolverValue if is_transforming() else PlainSolverValue).apply(call, *tensors)


def last_derivative(gradient: Tensor, error: Exception, *sources: Tensor) -> Tensor:
    """The gradient, with `error` in store for whoever differentiates it by way of the sources."""
    return gradient + RaisingZero.apply(error, *sources) if torch.is_grad_enabled() else gradient


def graph_of(outputs: Iterable[Tensor], stops: Container[Any] = ()) -> Iterator[Any]:
    """Each node that leads to the outputs, as far back as the `stops`."""
    seen, waiting = {None}, list[Any](each.grad_fn for each in outputs)
    while waiting:
        if (node := waiting.pop()) not in seen:
            seen.add(node)
            yield node
            waiting += [] if node in stops else [each for each, _ in node.next_functions]


def has_hessian(output: Tensor) -> bool:
    """Whether a solver that was given `hessian=` had a part in this tensor."""
    calls = (getattr(node, "call", None) for node in graph_of([output]))
    return any(isinstance(call, Call) and call.solver.hessian for call in calls)


class Node(Function):
    """The nodes of this package, each of which gives a right derivative or an error."""

    apply: ClassVar[Callable[..., Tensor]]


class RaisingZero(Node):
    generate_vmap_rule = True

    @staticmethod
    def forward(error: Exception, *sources: Tensor) -> Tensor:
        return torch.zeros(())

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.error = inputs[0]

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> Any:
        raise ctx.error

    jvp = backward


class _SolverNode(Node):
    """Its inputs are a `Call` and its tensors. It has no derivative unless it defines one."""

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.call, *tensors = inputs
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*tensors)
        ctx.save_for_forward(*tensors)

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor | None) -> Any:
        raise ctx.call.solver.missing_derivative()

    jvp = backward

    @classmethod
    def vmap(cls, info: Any, dims: Any, call: Call, *tensors: Tensor) -> Any:
        """The solver takes one point at a time."""
        if not info.batch_size:
            raise ValueError(
                f"vmap was given an empty batch, but {call.solver.objective} must be called at "
                "least once to learn the shape of its value. Skip an empty batch."
            )
        call.is_batched, apply = True, evaluate if cls is SolverValue else cls.apply
        pairs, batch = list(zip(tensors, dims[1:], strict=True)), range(info.batch_size)
        points = ([t if dim is None else t.select(dim, i) for t, dim in pairs] for i in batch)
        results: list[Any] = [apply(call, *point) for point in points]
        if isinstance(results[0], Tensor):
            return torch.stack(results), 0
        stacks = [None if c[0] is None else torch.stack(c) for c in zip(*results, strict=True)]
        return tuple(stacks), tuple(None if each is None else 0 for each in stacks)


class SolverValue(_SolverNode):
    @staticmethod
    def forward(call: Call, *tensors: Tensor) -> Tensor:
        return call.value(tensors)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> Derivatives:
        call, tensors, (upstream,) = ctx.call, ctx.saved_tensors, grads
        if upstream is None:
            return (None,) * (1 + len(tensors))
        is_product = call.solver.vjp is not None
        if not torch.is_grad_enabled() and not is_transforming():
            parts = call.vjp(tensors, upstream) if is_product else call.jacobians(tensors)
        elif is_product:
            parts = SolverVjp.apply(call, *tensors, upstream)
        else:
            parts = SolverJacobians.apply(call, *tensors)
        return None, *call.pick(parts, ctx.needs_input_grad[1:], None if is_product else upstream)

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor | None) -> Tensor:
        # Torch turns forward mode off in here, which would make an outer jvp's result zero.
        with set_forward_mode(True):
            unpack: Any = forward_ad.unpack_dual
            tensors = [unpack(tensor).primal for tensor in ctx.saved_tensors]
            dtype, device = result_type(tensors)
            total = torch.zeros((), dtype=dtype, device=device)
            for index, jacobian in enumerate(SolverJacobians.apply(ctx.call, *tensors)):
                tangent = tangents[1 + index]
                if tangent is None or not tangent.is_floating_point():
                    continue
                if jacobian is None:
                    raise ctx.call.no_derivative(index)
                rows = jacobian.shape[: jacobian.dim() - tangent.dim()]
                total = total + (jacobian * tangent).reshape(*rows, -1).sum(-1).to(device, dtype)
            return total


class PlainSolverValue(Node):
    """`SolverValue` without `setup_context`, for which torch inspects a signature on every call."""

    backward, jvp = staticmethod(SolverValue.backward), staticmethod(SolverValue.jvp)

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Tensor:
        SolverValue.setup_context(ctx, inputs, None)
        return Call.value(inputs[0], inputs[1:])


class SolverJacobians(_SolverNode):
    @staticmethod
    def forward(call: Call, *tensors: Tensor) -> Derivatives:
        return tuple(None if each is None else each.detach() for each in call.jacobians(tensors))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        _SolverNode.setup_context(ctx, inputs, output)
        ctx.given = [each is not None for each in output]

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor | None) -> Derivatives:
        return None, *_hessian_product(ctx, upstream, ctx.needs_input_grad[1:])

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor | None) -> Derivatives:
        return _hessian_product(ctx, tangents[1:], ctx.given)


def _hessian_product(ctx: Any, vectors: Derivatives, needed: Sequence[bool]) -> Derivatives:
    call, tensors = ctx.call, ctx.saved_tensors
    products: list[Tensor | None] = [None] * len(tensors)
    if all(vector is None for vector in vectors):
        return tuple(products)
    hessian = SolverHessian.apply(call, *tensors)
    spans, end = {}, 0
    for index in call.variables(tensors):
        spans[index] = slice(end, end := end + tensors[index].numel())
        if end > len(hessian) and (needed[index] or vectors[index] is not None):
            raise NotImplementedError(
                f"{call.solver.hessian} leaves out argument {call.slots[index]} (counting from "
                "0), whose second derivatives are needed. Return blocks: [[xx, xy], [yx, yy]]."
            )
    given = [(spans[index], each) for index in spans if (each := vectors[index]) is not None]
    for index, rows in spans.items():
        if needed[index]:
            terms = [each.to(hessian).reshape(-1) @ hessian[span, rows] for span, each in given]
            products[index] = sum(terms[1:], terms[0]).reshape(tensors[index].shape)
    return tuple(products)


class SolverHessian(_SolverNode):
    @staticmethod
    def forward(call: Call, *tensors: Tensor) -> Tensor:
        return call.hessian(tensors).detach()


class SolverVjp(_SolverNode):
    @staticmethod
    def forward(call: Call, *tensors: Tensor) -> Derivatives:
        return call.vjp(tensors[:-1], tensors[-1])
