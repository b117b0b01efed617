"""The states of the named objects, and of the extensions and handlers."""

from collections.abc import Container, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module
from torch.optim import Optimizer

from stoker.checkpointing import modules
from stoker.checkpointing.optimizers import layout_of, load_optimizer, settings_of
from stoker.checkpointing.plain import copied, decode, encode, encode_named, is_same
from stoker.checkpointing.roster import attendees, is_built_in, is_stateful, pair
from stoker.checkpointing.sources import Sources
from stoker.distributed.sharding import held_gradients, reshard, set_held_gradients, sharded_modules
from stoker.engine.engine import Engine
from stoker.messages import warn
from stoker.rng import Generator, generator_state, set_generator_state


class Saved(NamedTuple):
    """An object of the script's, and what a checkpoint has for it."""

    label: str
    holder: Any
    state: Any
    extras: dict[str, Any]


class Objects:
    def __init__(self, named: Mapping[str, Any]) -> None:
        self._named = named
        self._loose: dict[int, dict[str, Any]] = {}  # Of modules, by id, before the first run.
        self._settings: dict[int, dict[str, Any]] = {}  # By id, as the run began with them.

    def named(self, engine: Engine) -> dict[str, Any]:
        """Habit lists the trainer and its loader too. Their places are saved in any case."""
        data = engine.state.dataloader
        return {name: it for name, it in self._named.items() if it is not engine and it is not data}

    def holders(self, engine: Engine) -> list[Any]:
        named = self.named(engine)
        return [*named.values(), *(attendee.holder for attendee in attendees(engine, named))]

    def modules(self) -> list[Module]:
        return [holder for holder in self._named.values() if isinstance(holder, Module)]

    def generators(self) -> dict[str, Generator]:
        return {name: each for name, each in self._named.items() if isinstance(each, Generator)}

    def parameters(self) -> dict[str, Tensor]:
        """Those of the named objects, each once."""
        reshard(self.modules())
        found: dict[int, tuple[str, Tensor]] = {}
        for name, holder in sorted(self._named.items()):
            for path, parameter in _parameters(holder).items():
                found.setdefault(id(parameter), (f"{name}.{path}" if path else name, parameter))
        return dict(found.values())

    def note_settings(self, engine: Engine) -> None:
        for holder in self.holders(engine):
            if id(holder) not in self._settings:
                self._settings[id(holder)] = settings_of(holder)
                if isinstance(holder, Module):
                    self._loose[id(holder)] = modules.loose_values(holder)

    def save(self, engine: Engine, spent: Container[int]) -> tuple[dict[str, Any], dict[str, Any]]:
        """The named objects' states, which ranks share, and all the rest."""
        named = self.named(engine)
        names = {id(parameter): name for name, parameter in self.parameters().items()}
        handlers = [
            {
                "label": label,
                "files": files,
                "state": _state_of(holder, label),
                "extras": self._extras(holder, names, spent),
            }
            for label, files, holder in attendees(engine, named)
        ]
        states = {name: _state_of(holder, repr(name)) for name, holder in named.items()}
        extras = {name: self._extras(holder, names, spent) for name, holder in named.items()}
        return states, {"extras": extras, "handlers": handlers}

    def match(self, engine: Engine, states: dict[str, Any], rest: dict[str, Any]) -> list[Saved]:
        """Pair what was saved with what the script has, and say where they differ."""
        named = self.named(engine)
        new, gone = sorted(named.keys() - states.keys()), sorted(states.keys() - named.keys())
        if gone and any(isinstance(named[name], Module | Optimizer) for name in new):
            raise ValueError(
                f"the checkpoint holds {gone}, where the script now has {new}. Going on would drop "
                "what they have learnt. Give Checkpoint the earlier names, or choose another out=."
            )
        pairs, joined, left = pair(attendees(engine, named), rest["handlers"])
        kept = {name for a, record in pairs for name in a.files if name in record["files"]}
        claims = [a.files for a in joined] + [record["files"] for record in left]
        engine.files._take_up(rest["files"], kept, {name for each in claims for name in each})
        if gained := [*map(repr, new), *(attendee.label for attendee in joined)]:
            warn(
                f"the script has gained {', '.join(gained)}, which the checkpoint lacks. The run "
                "goes on, with no earlier progress there."
            )
        if lost := [*map(repr, gone), *(record["label"] for record in left)]:
            warn(
                f"the script has lost {', '.join(lost)}, which the checkpoint holds. The run "
                "goes on without."
            )
        saved = [
            Saved(repr(n), named[n], states[n], rest["extras"][n]) for n in states if n in named
        ]
        saved += [
            Saved(a.label, a.holder, record["state"], record["extras"]) for a, record in pairs
        ]
        for item in saved:
            self._compare_settings(item)
        # Modules first: a lazy one has no parameters for an optimizer until it is loaded.
        return sorted(saved, key=lambda item: not isinstance(item.holder, Module))

    def load(self, saved: list[Saved], path: Path, will_mend: bool) -> None:
        """`will_mend` keeps `saved` clear of whatever is done to the objects until `mend`."""
        for item in saved:
            is_copied_anyway = isinstance(item.holder, Module | Tensor)
            is_left_alone = isinstance(item.holder, Optimizer) and not will_mend
            state = item.state if is_copied_anyway or is_left_alone else copied(item.state)
            try:
                self._load(item, decode(state))
            except Exception as error:
                raise ValueError(
                    f"{item.label} does not fit the checkpoint {path}: {error}\nNothing has been "
                    "changed there. Undo the change to the script, or choose another out=."
                ) from error

    def mend(self, saved: list[Saved], with_weights: bool) -> None:
        """Undo what handlers of STARTED, or finding the place in the data, have done to them."""
        for item in saved:
            holder = item.holder
            if isinstance(holder, Module | Tensor | Optimizer):
                if with_weights:
                    self._load(item, decode(item.state))
            elif not _minds_itself(holder) and not _still_holds(item):
                self._load(item, decode(item.state))

    def _load(self, item: Saved, state: Any) -> None:
        holder, extras = item.holder, item.extras
        if isinstance(holder, Module):
            # Before the weights, since some layers fold weights together in eval mode.
            modules.load_modes(holder, extras.get("modes", {}))
            modules.load_loose_values(holder, decode(copied(extras.get("loose", {}))))
            modules.load_bare_state(holder, state, item.label)
            set_held_gradients(sharded_modules([holder]), extras.get("held", {}))
        elif isinstance(holder, Optimizer) and "layout" in extras:
            load_optimizer(holder, state, extras["layout"], self.parameters())
        elif isinstance(holder, Tensor):
            if holder.shape != state.shape:
                raise ValueError(f"its shape was {tuple(state.shape)}, not {tuple(holder.shape)}.")
            with torch.no_grad():
                holder.copy_(state)
        elif isinstance(holder, Generator):
            set_generator_state(holder, state)
        elif not is_stateful(holder):
            Sources([holder], {}).set_own_streams(item.state)
        else:
            holder.load_state_dict(state)
        if "data" in extras:
            Sources(holder._data, {}).set_own_streams(extras["data"])
        modules.load_gradients(_parameters(holder), extras.get("gradients", {}))

    def _extras(self, holder: Any, names: Mapping[int, str], spent: Container[int]) -> Any:
        extras: dict[str, Any] = {}
        if isinstance(holder, Module):
            extras["modes"] = modules.save_modes(holder)
            extras["held"] = held_gradients(sharded_modules([holder]))
        if isinstance(holder, Optimizer):
            extras["layout"] = layout_of(holder, names)
        if parameters := _parameters(holder):
            extras["gradients"] = modules.save_gradients(parameters, spent)
        if settings := self._settings.get(id(holder)):
            extras["settings"] = settings
        extras = encode(extras, devices=False)
        if isinstance(holder, Module):
            first = self._loose.get(id(holder), {})
            changed = {
                name: value
                for name, value in modules.loose_values(holder).items()
                if isinstance(value, Tensor | list) or not is_same(value, first.get(name))
            }
            extras["loose"] = encode(changed)
        elif is_built_in(holder) and hasattr(holder, "evaluator"):
            extras["data"] = Sources(holder._data, {}).own_streams()
        return extras

    def _compare_settings(self, item: Saved) -> None:
        then, now = item.extras.get("settings", {}), self._settings.get(id(item.holder), {})
        changed = [key for key in now if key in then and not is_same(now[key], then[key])]
        if changed:
            warn(
                f"the script starts {item.label} with "
                f"{', '.join(f'{key}={now[key]!r}' for key in changed)}, but this run began with "
                f"{', '.join(f'{key}={then[key]!r}' for key in changed)}. It goes on as it was "
                "saved. To change a setting from here on, set it in a handler of EPOCH_STARTED."
            )
        self._settings[id(item.holder)] = then


def _parameters(holder: object) -> dict[str, Tensor]:
    if isinstance(holder, Module):
        return modules.bare_parameters(holder)
    return {"": holder} if isinstance(holder, Tensor) else {}


def _state_of(holder: Any, label: str) -> Any:
    """Modules and optimizers move what they load to their own devices. Others may not."""
    if isinstance(holder, Module):
        return encode_named(label, modules.bare_state(holder), devices=False)
    if isinstance(holder, Tensor):
        return encode_named(label, holder.detach(), devices=False)
    if isinstance(holder, Generator):
        return encode(generator_state(holder))
    if not is_stateful(holder):  # A loader that the script reads by itself.
        return Sources([holder], {}).own_streams()
    state = holder.state_dict()
    if isinstance(holder, Optimizer) and "param_groups" in state:
        groups = encode_named(label, {"param_groups": state["param_groups"]})
        return encode_named(label, state, devices=False) | groups
    return encode_named(label, state)


def _minds_itself(holder: object) -> bool:
    """Stoker's own extensions keep what was loaded, and bring their files in line with it."""
    return is_built_in(holder) and type(holder).load_state_dict.__module__.startswith("stoker.")  # type: ignore[attr-defined]


def _still_holds(item: Saved) -> bool:
    try:
        return is_same(_state_of(item.holder, item.label), item.state)
    except TypeError:
        return False
