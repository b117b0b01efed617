"""A module's weights, modes and gradients, under names that no wrapper changes."""

from collections import OrderedDict
from collections.abc import Callable, Container, Mapping
from typing import Any

from torch import Tensor
from torch.nn import DataParallel, Module
from torch.nn.parallel import DistributedDataParallel
from torch.nn.parameter import is_lazy

from stoker.checkpointing.attributes import scalars_of
from stoker.checkpointing.sharded import fitted
from stoker.messages import warn
from stoker.torch_internals import (
    COMPILED_CHILD,
    layer_versions,
    metric_state,
    uncompiled,
    with_layer_versions,
)


def _wrapped_child(module: Module) -> str | None:
    """The name of the module inside, if this one is only a wrapper."""
    if isinstance(module, DataParallel | DistributedDataParallel):
        return "module"
    return None if uncompiled(module) is module else COMPILED_CHILD


def bare_namer(model: Module) -> Callable[[str], str]:
    """Gives the name that something in the model would have if no part of it were wrapped."""
    inner_paths = set()
    for path, module in model.named_modules(remove_duplicate=False):
        if child := _wrapped_child(module):
            inner_paths.add((*filter(None, path.split(".")), child))

    def bare(name: str) -> str:
        parts = tuple(name.split("."))
        return ".".join(part for i, part in enumerate(parts) if parts[: i + 1] not in inner_paths)

    return bare if inner_paths else str


def bare_state(model: Module) -> dict[str, Any]:
    bare, state = bare_namer(model), model.state_dict()
    renamed = OrderedDict((bare(name), value) for name, value in state.items())
    versions = {bare(name): v for name, v in (layer_versions(state) or {}).items()}
    return with_layer_versions(renamed, versions)  # type: ignore[no-any-return]


def bare_parameters(model: Module) -> dict[str, Tensor]:
    bare = bare_namer(model)
    return {bare(name): parameter for name, parameter in model.named_parameters()}


def load_bare_state(model: Module, state: Mapping[str, Any], label: str) -> None:
    bare, present = bare_namer(model), model.state_dict(keep_vars=True)
    wrapped = {bare(name): name for name in present}
    renamed: Any = OrderedDict((wrapped.get(name, name), value) for name, value in state.items())
    versions = layer_versions(state) or {}
    paths = (path for path, _ in model.named_modules(remove_duplicate=False))
    with_layer_versions(renamed, {p: versions[bare(p)] for p in paths if bare(p) in versions})
    renamed.update({name: fitted(value, present.get(name)) for name, value in renamed.items()})
    model.load_state_dict(renamed)
    for name, value in renamed.items():
        now = present.get(name)
        if isinstance(value, Tensor) and isinstance(now, Tensor) and now.dtype != value.dtype:
            warn(f"{bare(name)} of {label} was saved as {value.dtype}, and is now {now.dtype}.")
            return


def set_modes(modes: Mapping[Module, bool]) -> None:
    # Parents first, and through train(), which layers override to undo what eval() did.
    for module, training in modes.items():
        if module.training != training:
            module.train(training)
    for module, training in modes.items():
        module.training = training


def save_modes(model: Module) -> dict[str, bool]:
    bare = bare_namer(model)
    return {bare(path): module.training for path, module in model.named_modules()}


def load_modes(model: Module, saved: Mapping[str, bool]) -> None:
    bare = bare_namer(model)
    set_modes({m: saved.get(bare(path), m.training) for path, m in model.named_modules()})


def plain_attributes(model: Module) -> dict[str, Any]:
    """What no `state_dict` has: plain attributes, and the sums of torchmetrics objects."""
    bare, values = bare_namer(model), {}
    for path, module in model.named_modules():
        if not _wrapped_child(module):
            own = scalars_of(module) | metric_state(module)
            own.pop("training", None)
            values.update({f"{bare(path)}:{key}": value for key, value in own.items()})
    return values


def load_plain_attributes(model: Module, saved: Mapping[str, Any]) -> None:
    bare = bare_namer(model)
    by_path = {bare(path): module for path, module in model.named_modules()}  # The inner one wins.
    for name, value in saved.items():
        path, _, key = name.rpartition(":")
        if path in by_path:
            setattr(by_path[path], key, value)


def save_gradients(parameters: Mapping[str, Tensor], spent: Container[int]) -> dict[str, Any]:
    """Each parameter's `requires_grad`, and its gradient unless its id is in `spent`."""
    return {
        name: (p.requires_grad, None if id(p) in spent else p.grad)
        for name, p in parameters.items()
        if p.is_leaf
    }


def load_gradients(parameters: Mapping[str, Tensor], saved: Mapping[str, Any]) -> None:
    for name, parameter in parameters.items():
        if name in saved and not is_lazy(parameter):
            parameter.requires_grad, gradient = saved[name]
            if gradient is not None:
                dtype = parameter.grad_dtype or gradient.dtype
                gradient = fitted(gradient, parameter).to(parameter.device, dtype, copy=True)
            parameter.grad = gradient
