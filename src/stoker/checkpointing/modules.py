"""Saves a module's weights, modes and plain attributes, under names that no wrapper changes."""

from collections import OrderedDict
from collections.abc import Callable, Container, Mapping
from typing import Any

from torch import Tensor
from torch.nn import DataParallel, Module
from torch.nn.parallel import DistributedDataParallel
from torch.nn.parameter import is_lazy

from stoker import torch_internals as internals
from stoker.checkpointing.adapters import Adapter, FindParameters, Parameters
from stoker.checkpointing.attributes import scalars_of
from stoker.checkpointing.serialization import copied, decode, encode, encode_named, is_same
from stoker.checkpointing.sharded import shard_like
from stoker.distributed.fsdp import held_gradients, set_held_gradients, sharded_modules
from stoker.messages import warn


class ModuleAdapter(Adapter):
    is_large = copies_on_load = True

    def __init__(self, holder: Module, label: str = "") -> None:
        super().__init__(holder, label)
        self._bare = bare_namer(holder)
        self._modules = [(self._bare(path), module) for path, module in holder.named_modules()]

    def parameters(self) -> dict[str, Tensor]:
        return {self._bare(name): parameter for name, parameter in self.holder.named_parameters()}

    def attributes(self) -> dict[str, Any]:
        """Numbers and strings, and the sums of torchmetrics objects."""
        return {
            f"{path}:{key}": value
            for path, module in self._modules
            if not _wrapped_child(module)
            for key, value in (scalars_of(module) | internals.metric_state(module)).items()
            if key != "training"
        }

    def state(self) -> Any:
        return encode_named(self.label, bare_state(self.holder), devices=False)

    def extras(self, named: Parameters, first: Mapping[str, Any]) -> dict[str, Any]:
        changed = {
            name: value
            for name, value in self.attributes().items()
            if isinstance(value, Tensor | list) or not is_same(value, first.get(name))
        }
        held = encode(held_gradients(sharded_modules([self.holder])), devices=False)
        modes = {path: module.training for path, module in self._modules}
        return {"modes": modes, "held": held, "loose": encode(changed)}

    def load(self, state: Any, extras: Mapping[str, Any], find_named: FindParameters) -> None:
        # Before the weights, since some layers fold weights together in eval mode.
        set_modes({m: extras.get("modes", {}).get(path, m.training) for path, m in self._modules})
        by_path = dict(self._modules)  # A wrapper has the path of the module inside, which wins.
        for name, value in decode(copied(extras.get("loose", {}))).items():
            path, _, key = name.rpartition(":")
            if path in by_path:
                setattr(by_path[path], key, value)
        self._load_weights(decode(state))
        set_held_gradients(sharded_modules([self.holder]), extras.get("held", {}))

    def _load_weights(self, state: Mapping[str, Any]) -> None:
        bare, present = self._bare, self.holder.state_dict(keep_vars=True)
        wrapped = {bare(name): name for name in present}
        renamed = OrderedDict((wrapped.get(name, name), value) for name, value in state.items())
        renamed.update(
            {name: shard_like(value, present.get(name)) for name, value in renamed.items()}
        )
        saved = internals.layer_versions(state) or {}
        paths = (path for path, _ in self.holder.named_modules(remove_duplicate=False))
        versions = {path: saved[bare(path)] for path in paths if bare(path) in saved}
        self.holder.load_state_dict(internals.with_layer_versions(renamed, versions))
        for name, value in renamed.items():
            now = present.get(name)
            if isinstance(value, Tensor) and isinstance(now, Tensor) and now.dtype != value.dtype:
                saved_as = f"{bare(name)} of {self.label} was saved as {value.dtype}"
                warn(f"{saved_as}, and is now {now.dtype}.")
                return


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
            if gradient is not None:
                dtype = parameter.grad_dtype or gradient.dtype
                gradient = shard_like(gradient, parameter).to(parameter.device, dtype, copy=True)
            parameter.grad = gradient


def _wrapped_child(module: Module) -> str | None:
    """The name of the module inside, if this one is only a wrapper."""
    if isinstance(module, DataParallel | DistributedDataParallel):
        return "module"
    return None if internals.uncompiled(module) is module else internals.COMPILED_CHILD
