"""What it takes to evaluate and save a model in FSDP2. All of FSDP2's private names are here.

While gradient sync is off, FSDP2 holds gradients outside `.grad`, and has no public way to them.
"""

import sys
from collections.abc import Iterable, Mapping
from typing import Any

from torch import Tensor
from torch.nn import Module


def is_sharded(tensor: object) -> bool:
    """Whether it is a `DTensor`. Does not import that module, which is slow to load."""
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(tensor, module.DTensor)


def to_local(tensor: Any) -> Any:
    """What this rank has of a tensor, without a graph."""
    return tensor.detach().to_local() if is_sharded(tensor) else tensor.detach()


def sharded_modules(models: Iterable[Module]) -> list[Any]:
    """The parts that `fully_shard` was applied to, outermost first."""
    return [m for model in models for m in model.modules() if hasattr(type(m), "_get_fsdp_state")]


def reshard(models: Iterable[Module]) -> None:
    """Shard the parameters that a forward pass without a backward pass has left gathered."""
    for module in sharded_modules(models):
        module.reshard()


def held_gradients(modules: list[Any]) -> dict[int, Tensor]:
    """This rank's unreduced gradients, at full size, by the parameter's number."""
    held = {}
    for number, parameter in enumerate(_parameters(modules)):
        gradient = parameter.unsharded_accumulated_grad
        if gradient is None and hasattr(parameter, "_unsharded_param"):
            gradient = parameter._unsharded_param.grad
        if gradient is not None:
            held[number] = gradient
    return held


def set_held_gradients(modules: list[Any], held: Mapping[int, Tensor]) -> None:
    """All ranks call it together."""
    for number, parameter in enumerate(_parameters(modules)):
        gradient = held[number].to(parameter.device, copy=True) if number in held else None
        # Newer versions of torch keep it in the gathered parameter alone, and have a property.
        if not hasattr(type(parameter), "unsharded_accumulated_grad"):
            parameter.unsharded_accumulated_grad, gradient = gradient, None
        elif held and not number:
            _gather_once(modules)
        if hasattr(parameter, "_unsharded_param"):
            parameter._unsharded_param.grad = gradient


def reduce_held_gradients(modules: list[Any]) -> None:
    """Reduce the held gradients, as the end of a backward pass does when the sync is on."""
    _gather_once(modules)
    for state in (module._get_fsdp_state() for module in modules):
        if state._is_root:
            state._state_ctx.manual_backward_finalization_active = False  # As a backward pass does.
            state._root_post_backward_final_callback()


def _gather_once(modules: list[Any]) -> None:
    """Straight after a resume no forward pass has made the parameters that hold the gradients."""
    for module in modules:
        module._get_fsdp_state()._lazy_init()
    for module in modules:
        if not all(hasattr(p, "_unsharded_param") for p in _parameters([module])):
            module.unshard()
            module.reshard()


def _parameters(modules: list[Any]) -> list[Any]:
    groups: dict[Any, None] = {}  # Modules that were sharded as a list share theirs.
    for state in (module._get_fsdp_state() for module in modules):
        several = getattr(state, "_fsdp_param_groups", None)  # Older versions of torch have one.
        groups |= dict.fromkeys([state._fsdp_param_group] if several is None else several)
    return [parameter for group in groups if group for parameter in group.fsdp_params]
