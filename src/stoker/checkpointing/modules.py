"""Saves a module's weights and modes, under names that no wrapper changes."""

import functools
from collections import OrderedDict
from collections.abc import Callable, Container, Mapping
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.nn.parameter import is_lazy

from stoker import torch_internals as internals
from stoker.checkpointing import mapped
from stoker.checkpointing.adapters import Adapter, Loading, Parameters
from stoker.checkpointing.serialization import copied, decode, encode, encode_named
from stoker.checkpointing.sharded import shard_like
from stoker.distributed.fsdp import held_gradients, set_held_gradients, sharded_modules
from stoker.messages import warn


class ModuleAdapter(Adapter):
    is_large = True

    def __init__(self, holder: Module, label: str = "") -> None:
        super().__init__(holder, label)
        self._bare = bare_namer(holder)
        self._modules = [(self._bare(path), module) for path, module in holder.named_modules()]

    def parameters(self) -> dict[str, Tensor]:
        return {self._bare(name): parameter for name, parameter in self.holder.named_parameters()}

    def shapes(self) -> dict[str, Any]:
        """None for the weights of a lazy layer, which take any."""
        return {
            f"{path}.{name}".lstrip("."): None if is_lazy(weight) else tuple(weight.shape)
            for path, module in self._modules
            for name, weight in internals.module_parts(module).weights.items()
        }

    def compare(self, first: Mapping[str, Any]) -> tuple[list[str], list[str]]:
        """Against the `first` shapes: the buffers of another size, and the layers that differ."""
        now, buffers = self.shapes(), self._buffers()
        names = {**first, **now} if first else {}
        changed = [name for name in names if first.get(name, 0) not in (None, now.get(name, 0))]
        others = [name for name in changed if name not in buffers or name not in first]
        has_other_parameter = any(name not in buffers for name in others)
        return [name for name in changed if name in buffers], others if has_other_parameter else []

    def state(self) -> Any:
        return encode_named(self.label, bare_state(self.holder), devices=False)

    def extras(self, named: Parameters, first: Mapping[str, Any]) -> dict[str, Any]:
        held = encode(held_gradients(sharded_modules([self.holder])), devices=False)
        modes = {path: module.training for path, module in self._modules}
        resized, others = self.compare(first)
        return {"modes": modes, "held": held, "resized": resized, "other_layers": others}

    def load(self, state: Any, extras: Mapping[str, Any], loading: Loading) -> None:
        # Before the weights, since some layers fold weights together in eval mode.
        set_modes({m: extras.get("modes", {}).get(path, m.training) for path, m in self._modules})
        modules = dict(self._modules)  # A wrapper has the path of the module inside, which wins.
        for name in extras.get("resized", ()):  # Buffers, such as a queue that the run has grown.
            path, _, key = name.rpartition(".")
            if path in modules and not extras["other_layers"]:
                _resize_buffer(modules[path], key, state.get(name))
        self.load_weights(decode(state))
        set_held_gradients(sharded_modules([self.holder]), extras.get("held", {}))

    def _buffers(self) -> set[str]:
        """Those that are None too."""
        return {
            f"{path}.{name}".lstrip(".")
            for path, module in self._modules
            for name, _ in internals.buffers_of(module).items()
        }

    def load_weights(self, state: Mapping[str, Any]) -> None:
        bare, present = self._bare, self.holder.state_dict(keep_vars=True)
        wrapped = {bare(name): name for name in present}
        layers = dict(self.holder.named_modules(remove_duplicate=False))
        saved = internals.layer_versions(state) or {}
        versions = {path: saved[bare(path)] for path in layers if bare(path) in saved}
        renamed = OrderedDict((wrapped.get(name, name), value) for name, value in state.items())
        weights: set[str] = set()
        with ExitStack() as hooks:
            for path, layer in layers.items():
                names = internals.module_parts(layer).weights
                own = [f"{path}.{name}".lstrip(".") for name in names]
                weights.update(own)
                if own and not isinstance(layer, torch.jit.ScriptModule):
                    release = functools.partial(_release, [renamed.get(name) for name in own])
                    hooks.enter_context(layer.register_load_state_dict_post_hook(release))
            for name, value in renamed.items():
                value = shard_like(value, present.get(name))
                # What is no weight, such as a layer's extra state, may be kept as it is given.
                renamed[name] = value if name in weights else copied(value)
            self.holder.load_state_dict(internals.with_layer_versions(renamed, versions))
        for name, value in renamed.items():
            now = present.get(name)
            if isinstance(value, Tensor) and isinstance(now, Tensor) and now.dtype != value.dtype:
                saved_as = f"{bare(name)} of {self.label} was saved as {value.dtype}"
                warn(f"{saved_as}, and is now {now.dtype}. The saved values are cast to that.")
                return


def bare_namer(model: Module) -> Callable[[str], str]:
    """Gives the name that something in the model would have if no part of it were wrapped."""
    inner_paths = set()
    for path, module in model.named_modules(remove_duplicate=False):
        if (inner := internals.wrapped_module(module)) is not None:
            child = next(name for name, each in module.named_children() if each is inner)
            inner_paths.add((*filter(None, path.split(".")), child))

    def bare(name: str) -> str:
        parts = tuple(name.split("."))
        return ".".join(part for i, part in enumerate(parts) if parts[: i + 1] not in inner_paths)

    return bare if inner_paths else str


def bare_state(model: Module) -> dict[str, Any]:
    bare, state = bare_namer(model), model.state_dict()
    renamed = OrderedDict((bare(name), value) for name, value in state.items())
    versions = {bare(name): v for name, v in (internals.layer_versions(state) or {}).items()}
    return internals.with_layer_versions(renamed, versions)  # type: ignore[no-any-return]


def set_modes(modes: Mapping[Module, bool]) -> None:
    # Parents first, and through train(), which layers override to undo what eval() did.
    for module, training in modes.items():
        if module.training != training:
            module.train(training)
    for module, training in modes.items():
        module.training = training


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
            if gradient is None:
                parameter.grad = None
                continue
            gradient, present = shard_like(gradient, parameter), parameter.grad
            if present is not None and present.layout == gradient.layout == torch.strided:
                mapped.copy_into(present, gradient)  # A captured CUDA graph holds its address.
            else:
                dtype = parameter.grad_dtype or gradient.dtype
                parameter.grad = mapped.clone(gradient).to(parameter.device, dtype)


def _release(tensors: list[Any], layer: Module, problems: Any) -> None:
    for tensor in tensors:
        mapped.release(tensor)


def _resize_buffer(module: Module, name: str, saved: Any) -> None:
    buffers = internals.buffers_of(module)
    present = buffers.get(name)
    if saved is None or present is None or present.shape != saved.shape:
        like = present if present is not None else next(module.parameters(), saved)
        buffers[name] = None if saved is None else torch.empty_like(saved, device=like.device)
