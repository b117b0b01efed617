"""How each kind of object is saved and loaded. Modules and optimizers have files of their own."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from torch import Tensor

from stoker.checkpointing.mapped import copy_into
from stoker.checkpointing.serialization import NotPlain, encode, encode_named, restored
from stoker.rng import generator_state, set_generator_state

Parameters = Mapping[str, Tensor]


class Loading(NamedTuple):
    """What an adapter may need to know as it loads."""

    find_parameters: Callable[[], Parameters]  # Those of all saved objects. It walks every module.
    may_regroup: bool  # The script may have given an optimizer other parameters.
    stage: int | None  # Set if the checkpoint is from a later call of `run` than this one.


class Adapter:
    """For anything with `state_dict` and `load_state_dict`. The other kinds override its methods.

    An object is saved as a `state`, which `load_checkpoint` returns, and as `extras` of each rank.
    `named` are the parameters of all saved objects. `load` keeps no reference to saved tensors.
    """

    is_large = False  # Too large to compare. If it may have changed, it is loaded again.

    def __init__(self, holder: Any, label: str = "") -> None:
        self.holder, self.label = holder, label

    def parameters(self) -> dict[str, Tensor]:
        return {}

    def shapes(self) -> dict[str, Any]:
        """What must be the same for its state to load. `extras` gets the script's as `first`."""
        return {}

    def state(self) -> Any:
        return encode_named(self.label, self.holder.state_dict())

    def extras(self, named: Parameters, first: Mapping[str, Any]) -> dict[str, Any]:
        return {}

    def load(self, state: Any, extras: Mapping[str, Any], loading: Loading) -> None:
        self.holder.load_state_dict(restored(state))


class ExtensionAdapter(Adapter):
    def state(self) -> Any:
        return encode_named(self.label, self.holder.checkpoint_state())


class UnnamedAdapter(Adapter):
    """For another library's object that is saved unasked, and whose state may hold its settings.

    Entries that no checkpoint can hold, such as a function, stay as the script has them.
    """

    def state(self) -> Any:
        state = self.holder.state_dict()
        if not isinstance(state, dict):
            return super().state()
        return encode(type(state)(item for item in state.items() if _is_plain(item)))

    def load(self, state: Any, extras: Mapping[str, Any], loading: Loading) -> None:
        saved = restored(state)
        if extras.get("is_partial"):
            saved = self.holder.state_dict() | saved
        if not isinstance(saved, dict) or saved:  # Such as that of a scaler that was not enabled.
            self.holder.load_state_dict(saved)

    def extras(self, named: Parameters, first: Mapping[str, Any]) -> dict[str, Any]:
        state = self.holder.state_dict()
        return {"is_partial": isinstance(state, dict) and not all(map(_is_plain, state.items()))}


class TensorAdapter(Adapter):
    is_large = True

    def parameters(self) -> dict[str, Tensor]:
        return {"": self.holder}

    def state(self) -> Any:
        return encode_named(self.label, self.holder.detach(), devices=False)

    def load(self, state: Any, extras: Mapping[str, Any], loading: Loading) -> None:
        if (shape := self.holder.shape) != state.shape:
            raise ValueError(f"its shape was {tuple(state.shape)}, and is now {tuple(shape)}.")
        copy_into(self.holder, state)


class GeneratorAdapter(Adapter):
    def state(self) -> Any:
        return encode(generator_state(self.holder))

    def load(self, state: Any, extras: Mapping[str, Any], loading: Loading) -> None:
        set_generator_state(self.holder, restored(state))


class PlainAdapter(Adapter):
    """For a list, a dict, a loader or a plain object. All of it is in the inventory's records."""

    def state(self) -> Any:
        return {}

    def load(self, state: Any, extras: Mapping[str, Any], loading: Loading) -> None:
        pass


def _is_plain(value: object) -> bool:
    try:
        encode(value)
    except NotPlain:
        return False
    return True
