"""How each kind of object is saved and loaded. To support another kind, add an adapter."""

from collections.abc import Container, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module
from torch.optim import Optimizer

from stoker.checkpointing import modules
from stoker.checkpointing.data_state import DataState
from stoker.checkpointing.discovery import is_stateful
from stoker.checkpointing.optimizers import layout_of, load_optimizer
from stoker.checkpointing.serialization import copied, decode, encode, encode_named, is_same
from stoker.distributed.fsdp import held_gradients, set_held_gradients, sharded_modules
from stoker.engine import Extension
from stoker.rng import Generator, generator_state, set_generator_state


class Context(NamedTuple):
    """What an adapter needs to know of the rest of the run."""

    parameters: Mapping[str, Tensor]
    """Those of all named objects."""
    spent: Container[int] = ()
    """The ids of the parameters whose gradients need no saving."""


class Adapter:
    """For anything with `state_dict` and `load_state_dict`. The other kinds override its methods.

    An object is saved as a `state`, which `load_checkpoint` returns, and as `extras` of each rank.
    """

    is_large = False
    """Too large to compare with its saved state. If it may have changed, it is loaded again."""
    copies_on_load = False
    """Loading keeps no reference to the saved tensors."""

    def __init__(self, holder: Any, label: str = "") -> None:
        self.holder, self.label = holder, label

    def parameters(self) -> dict[str, Tensor]:
        return {}

    def attributes(self) -> dict[str, Any]:
        """Values outside its state. `extras` is given them as the `first` run began with them."""
        return {}

    def state(self) -> Any:
        return encode_named(self.label, self.holder.state_dict())

    def extras(self, context: Context, first: Mapping[str, Any]) -> dict[str, Any]:
        return {}

    def load(self, state: Any, extras: Mapping[str, Any], context: Context) -> None:
        self.holder.load_state_dict(decode(state))


class _TensorAdapter(Adapter):
    is_large = copies_on_load = True

    def parameters(self) -> dict[str, Tensor]:
        return {"": self.holder}

    def state(self) -> Any:
        return encode_named(self.label, self.holder.detach(), devices=False)

    def extras(self, context: Context, first: Mapping[str, Any]) -> dict[str, Any]:
        return _gradients(self, context)

    def load(self, state: Any, extras: Mapping[str, Any], context: Context) -> None:
        if (shape := self.holder.shape) != state.shape:
            raise ValueError(f"its shape was {tuple(state.shape)}, not {tuple(shape)}.")
        with torch.no_grad():
            self.holder.copy_(state)
        modules.load_gradients(self.parameters(), extras.get("gradients", {}))


class _ModuleAdapter(Adapter):
    is_large = copies_on_load = True

    def parameters(self) -> dict[str, Tensor]:
        return modules.bare_parameters(self.holder)

    def attributes(self) -> dict[str, Any]:
        return modules.plain_attributes(self.holder)

    def state(self) -> Any:
        return encode_named(self.label, modules.bare_state(self.holder), devices=False)

    def extras(self, context: Context, first: Mapping[str, Any]) -> dict[str, Any]:
        changed = {
            name: value
            for name, value in self.attributes().items()
            if isinstance(value, Tensor | list) or not is_same(value, first.get(name))
        }
        return {
            "modes": modules.save_modes(self.holder),
            "held": encode(held_gradients(sharded_modules([self.holder])), devices=False),
            "loose": encode(changed),
            **_gradients(self, context),
        }

    def load(self, state: Any, extras: Mapping[str, Any], context: Context) -> None:
        # Before the weights, since some layers fold weights together in eval mode.
        modules.load_modes(self.holder, extras.get("modes", {}))
        modules.load_plain_attributes(self.holder, decode(copied(extras.get("loose", {}))))
        modules.load_bare_state(self.holder, decode(state), self.label)
        set_held_gradients(sharded_modules([self.holder]), extras.get("held", {}))
        modules.load_gradients(self.parameters(), extras.get("gradients", {}))


class _OptimizerAdapter(Adapter):
    is_large = True

    def state(self) -> Any:
        """torch moves the moments to their parameters' devices, but not a rate that is a tensor."""
        state = self.holder.state_dict()
        if "param_groups" not in state:
            return encode_named(self.label, state)
        groups = encode_named(self.label, {"param_groups": state["param_groups"]})
        return encode_named(self.label, state, devices=False) | groups

    def extras(self, context: Context, first: Mapping[str, Any]) -> dict[str, Any]:
        return {"layout": layout_of(self.holder, context.parameters)}

    def load(self, state: Any, extras: Mapping[str, Any], context: Context) -> None:
        if "layout" in extras:
            load_optimizer(self.holder, decode(state), extras["layout"], context.parameters)
        else:
            super().load(state, extras, context)


class _GeneratorAdapter(Adapter):
    def state(self) -> Any:
        return encode(generator_state(self.holder))

    def load(self, state: Any, extras: Mapping[str, Any], context: Context) -> None:
        set_generator_state(self.holder, decode(state))


class _LoaderAdapter(Adapter):
    """For a loader that the script reads by itself. Only its generators are saved."""

    def state(self) -> Any:
        return DataState([self.holder], {}).generator_states()

    def load(self, state: Any, extras: Mapping[str, Any], context: Context) -> None:
        DataState([self.holder], {}).set_generator_states(state)


class _ExtensionAdapter(Adapter):
    def extras(self, context: Context, first: Mapping[str, Any]) -> dict[str, Any]:
        data = self.holder.owned_data
        return {} if data is None else {"data": DataState(data, {}).generator_states()}

    def load(self, state: Any, extras: Mapping[str, Any], context: Context) -> None:
        super().load(state, extras, context)
        DataState(self.holder.owned_data, {}).set_generator_states(extras.get("data", {}))


_BY_TYPE: dict[Any, type[Adapter]] = {
    Module: _ModuleAdapter,
    Tensor: _TensorAdapter,
    Optimizer: _OptimizerAdapter,
    Generator: _GeneratorAdapter,
    Extension: _ExtensionAdapter,
}


def adapter_for(holder: Any, label: str = "") -> Adapter:
    fitting = (adapter for kind, adapter in _BY_TYPE.items() if isinstance(holder, kind))
    return next(fitting, Adapter if is_stateful(holder) else _LoaderAdapter)(holder, label)


def _gradients(adapter: Adapter, context: Context) -> dict[str, Any]:
    gradients = modules.save_gradients(adapter.parameters(), context.spent)
    return {"gradients": encode(gradients, devices=False)}
