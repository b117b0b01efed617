"""How each kind of object is saved and loaded. Modules and optimizers have files of their own."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from stoker.checkpointing.data_state import DataState
from stoker.checkpointing.serialization import decode, encode, encode_named
from stoker.rng import generator_state, set_generator_state

Parameters = Mapping[str, Tensor]
FindParameters = Callable[[], Parameters]


class Adapter:
    """For anything with `state_dict` and `load_state_dict`. The other kinds override its methods.

    An object is saved as a `state`, which `load_checkpoint` returns, and as `extras` of each rank.
    `named` are the parameters of all named objects. `find_named` walks every module to get them.
    """

    is_large = False  # Too large to compare. If it may have changed, it is loaded again.
    copies_on_load = False  # Loading keeps no reference to the saved tensors.

    def __init__(self, holder: Any, label: str = "") -> None:
        self.holder, self.label = holder, label

    def parameters(self) -> dict[str, Tensor]:
        return {}

    def attributes(self) -> dict[str, Any]:
        """Values outside its `state_dict`. `extras` gets their initial values as `first`."""
        return {}

    def state(self) -> Any:
        return encode_named(self.label, self.holder.state_dict())

    def extras(self, named: Parameters, first: Mapping[str, Any]) -> dict[str, Any]:
        return {}

    def load(self, state: Any, extras: Mapping[str, Any], find_named: FindParameters) -> None:
        self.holder.load_state_dict(decode(state))


class TensorAdapter(Adapter):
    is_large = copies_on_load = True

    def parameters(self) -> dict[str, Tensor]:
        return {"": self.holder}

    def state(self) -> Any:
        return encode_named(self.label, self.holder.detach(), devices=False)

    def load(self, state: Any, extras: Mapping[str, Any], find_named: FindParameters) -> None:
        if (shape := self.holder.shape) != state.shape:
            raise ValueError(f"its shape was {tuple(state.shape)}, not {tuple(shape)}.")
        with torch.no_grad():
            self.holder.copy_(state)


class GeneratorAdapter(Adapter):
    def state(self) -> Any:
        return encode(generator_state(self.holder))

    def load(self, state: Any, extras: Mapping[str, Any], find_named: FindParameters) -> None:
        set_generator_state(self.holder, decode(state))


class LoaderAdapter(Adapter):
    """For a loader that the script reads by itself. Only its generators are saved."""

    def state(self) -> Any:
        return DataState([self.holder], {}).generator_states()

    def load(self, state: Any, extras: Mapping[str, Any], find_named: FindParameters) -> None:
        DataState([self.holder], {}).set_generator_states(state)


class ExtensionAdapter(Adapter):
    def extras(self, named: Parameters, first: Mapping[str, Any]) -> dict[str, Any]:
        return {"data": DataState(self.holder.owned_data, {}).generator_states()}

    def load(self, state: Any, extras: Mapping[str, Any], find_named: FindParameters) -> None:
        super().load(state, extras, find_named)
        DataState(self.holder.owned_data, {}).set_generator_states(extras.get("data", {}))
