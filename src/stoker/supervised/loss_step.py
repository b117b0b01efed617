"""Checks the user's `loss_step` and what it returns, and explains the usual slips."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor

from stoker.arguments import check_functions
from stoker.engine import accepts, signature_of
from stoker.messages import describe, name_of
from stoker.reporting.values import one_element


def does_trainers_work(method: str) -> str:
    return (
        f"loss_step seems to call {method}() itself. Only return the loss: the trainer calls "
        "zero_grad, backward and step. To do those yourself, write Engine(step)."
    )


def check_takes_batch(name: str, function: Callable[..., Any], example: str) -> None:
    check_functions(**{name: function})
    if (signature := signature_of(function)) and not accepts(signature, (None,), {}):
        raise TypeError(
            f"{name} is {name_of(function)}{signature}, but must take the batch alone: {example}."
        )


def check_leaves_gradients(
    forward: Callable[[Any], Any], parameters: list[Tensor], batch: Any
) -> Any:
    """Returns `forward(batch)`, which must neither make gradients nor clear them."""
    before = sum(parameter.grad is not None for parameter in parameters)
    output = forward(batch)
    after = sum(parameter.grad is not None for parameter in parameters)
    if after != before:
        raise RuntimeError(does_trainers_work("backward" if after > before else "zero_grad"))
    return output


def weight_of(given: object) -> float:
    number = one_element(given)
    if number is None or not 0 <= (weight := float(number)) < math.inf:
        raise (TypeError if number is None else ValueError)(
            f"weight(batch) returned {describe(given if number is None else float(number))}, not "
            'one number from 0 up. Count what the loss is a mean over: batch["mask"].sum().'
        )
    return weight


def loss_of(output: Any) -> Tensor:
    loss = output.get("loss") if isinstance(output, Mapping) else output
    if loss is None and isinstance(output, Mapping):
        raise ValueError(
            f"loss_step returned no 'loss', only {describe(list(output))}. Add that key. A Hugging "
            "Face model gives a loss only if the batch has 'labels'."
        )
    fix = 'Return the loss, without .item(), or a mapping such as {"loss": loss, "accuracy": acc}.'
    if not (checked := checked_loss(loss, "loss_step", fix)).requires_grad:
        raise ValueError(
            "loss_step returned a loss without a graph, so nothing can learn from it. Return it "
            "without .detach(), torch.tensor() and torch.no_grad(), and check that the model has "
            "parameters with requires_grad."
        )
    return checked


def checked_loss(loss: object, source: str, fix: str) -> Tensor:
    """Without dimensions. `fix` is for what is no tensor."""
    if not isinstance(loss, Tensor):
        raise TypeError(f"{source} returned {describe(loss)} as the loss, not a tensor. {fix}")
    if loss.ndim and loss.numel() != 1:
        raise ValueError(
            f"{source} returned {describe(loss)}, not one number. Reduce it with .mean()."
        )
    return loss.reshape(()) if loss.ndim else loss


@contextmanager
def zero_gradients(loss: Tensor, parameters: Iterable[Tensor]) -> Iterator[None]:
    """Within the block, a backward pass adds zeros. NaN times a factor of 0 would be NaN.

    The graph is searched too, since FSDP2 puts other tensors in the parameters' place.
    """
    leaves = {parameter for parameter in parameters if parameter.requires_grad}
    nodes: list[Any] = [loss.grad_fn]
    seen = {None, loss.grad_fn}
    for node in filter(None, nodes):
        if hasattr(node, "variable"):
            leaves.add(node.variable)
        earlier = {each for each, _ in node.next_functions} - seen
        seen |= earlier
        nodes += earlier
    with ExitStack() as hooks:
        for leaf in leaves:
            hooks.enter_context(leaf.register_hook(torch.zeros_like))  # type: ignore[no-untyped-call]
        yield
