"""Saves and loads the named objects, the extensions, and the handlers that have state."""

import itertools
from collections.abc import Container, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor
from torch.nn import Module
from torch.optim import Optimizer

from stoker.checkpointing import adapters
from stoker.checkpointing.discovery import find_stateful, is_stateful, pair
from stoker.checkpointing.modules import ModuleAdapter, load_gradients, save_gradients
from stoker.checkpointing.optimizers import OptimizerAdapter, settings_of
from stoker.checkpointing.serialization import copied, encode, is_same
from stoker.distributed.fsdp import reshard
from stoker.engine import Engine, Extension
from stoker.messages import warn
from stoker.rng import Generator

_ADAPTERS: dict[Any, type[adapters.Adapter]] = {
    Module: ModuleAdapter,
    Optimizer: OptimizerAdapter,
    Tensor: adapters.TensorAdapter,
    Generator: adapters.GeneratorAdapter,
    Extension: adapters.ExtensionAdapter,
}


def adapter_for(holder: Any, label: str = "") -> adapters.Adapter:
    fitting = (adapter for kind, adapter in _ADAPTERS.items() if isinstance(holder, kind))
    other = adapters.Adapter if is_stateful(holder) else adapters.LoaderAdapter
    return next(fitting, other)(holder, label)


class Match(NamedTuple):
    """An object of the script's, and what a checkpoint has for it."""

    adapter: adapters.Adapter
    state: Any
    extras: dict[str, Any]


class SavedObjects:
    def __init__(self, named: Mapping[str, Any]) -> None:
        self._named = named
        # Both by an object's id, as the run began with them.
        self._attributes: dict[int, dict[str, Any]] = {}
        self._settings: dict[int, dict[str, Any]] = {}

    def named(self, engine: Engine) -> dict[str, Any]:
        """Without the engine and its data, which users name by habit. They are saved anyway."""
        data = engine.state.dataloader
        return {name: it for name, it in self._named.items() if it is not engine and it is not data}

    def holders(self, engine: Engine) -> list[Any]:
        named = self.named(engine)
        return [*named.values(), *(entry.holder for entry in find_stateful(engine, named))]

    def of_type(self, kind: Any) -> dict[str, Any]:
        return {name: holder for name, holder in self._named.items() if isinstance(holder, kind)}

    def parameters(self) -> dict[str, Tensor]:
        """Those of the named objects, each once."""
        reshard(self.of_type(Module).values())
        found: dict[int, tuple[str, Tensor]] = {}
        for name, holder in sorted(self._named.items()):
            for path, parameter in adapter_for(holder).parameters().items():
                found.setdefault(id(parameter), (f"{name}.{path}" if path else name, parameter))
        return dict(found.values())

    def note_settings(self, engine: Engine) -> None:
        for holder in self.holders(engine):
            if id(holder) not in self._settings:
                self._settings[id(holder)] = settings_of(holder)
                self._attributes[id(holder)] = adapter_for(holder).attributes()

    def save(
        self, engine: Engine, parameters: adapters.Parameters, spent: Container[int]
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        """The part for the file that all ranks share, and the part for this rank's file."""
        named, handlers = self.named(engine), []

        def save_one(holder: Any, label: str) -> tuple[Any, dict[str, Any]]:
            adapter, first = adapter_for(holder, label), self._attributes.get(id(holder), {})
            extras = adapter.extras(parameters, first)
            extras["gradients"] = encode(save_gradients(adapter.parameters(), spent), devices=False)
            return adapter.state(), extras | {"settings": self._settings.get(id(holder), {})}

        shared: dict[str, list[Any]] = {}
        for label, files, holder in find_stateful(engine, named):
            state, extras = save_one(holder, label)
            record = {"label": label, "files": files, "state": state, "extras": extras}
            if isinstance(holder, Extension) and holder.state_is_shared:
                shared.setdefault(label, []).append(record.pop("state"))
                record["shared"] = len(shared[label]) - 1
            handlers.append(record)
        saved = {name: save_one(holder, repr(name)) for name, holder in named.items()}
        for_all = {"objects": {name: state for name, (state, _) in saved.items()}, "shared": shared}
        own = {
            "extras": {name: extras for name, (_, extras) in saved.items()},
            "handlers": handlers,
        }
        return for_all, own

    def match(self, engine: Engine, for_all: dict[str, Any], own: dict[str, Any]) -> list[Match]:
        """Pair what was saved with what the script has, and say where they differ."""
        named, states = self.named(engine), for_all["objects"]
        new, gone = sorted(named.keys() - states.keys()), sorted(states.keys() - named.keys())
        if gone and any(isinstance(named[name], Module | Optimizer) for name in new):
            raise ValueError(
                f"the checkpoint holds {gone}, where the script now has {new}. Going on would drop "
                "what they have learnt. Give Checkpoint the earlier names, or choose another out=."
            )
        pairs, joined, left = pair(find_stateful(engine, named), own["handlers"])
        changed = [*(entry.files for entry in joined), *(record["files"] for record in left)]
        kept = {name: name in record["files"] for entry, record in pairs for name in entry.files}
        engine.files.restore(own["files"], kept | dict.fromkeys(itertools.chain(*changed), False))
        if gained := [*map(repr, new), *(entry.label for entry in joined)]:
            warn(
                f"the script has gained {', '.join(gained)}, which the checkpoint lacks. The run "
                "goes on, with no earlier progress there."
            )
        if lost := [*map(repr, gone), *(record["label"] for record in left)]:
            warn(
                f"the script has lost {', '.join(lost)}, which the checkpoint holds. The run "
                "goes on without."
            )
        matches = [
            Match(adapter_for(named[name], repr(name)), state, own["extras"][name])
            for name, state in states.items()
            if name in named
        ]
        for (label, _, holder), record in pairs:
            if "shared" in record:
                record["state"] = for_all["shared"][label][record["shared"]]
            matches.append(Match(adapter_for(holder, label), record["state"], record["extras"]))
        for match in matches:
            self._compare_settings(match)
        # Modules first: a lazy one has no parameters for an optimizer until it is loaded.
        return sorted(matches, key=lambda match: not isinstance(match.adapter.holder, Module))

    def load(self, matches: list[Match], path: Path, will_reload_large: bool) -> None:
        """What may be loaded again gets a copy, so that its saved state stays as it is."""
        for adapter, state, extras in matches:
            may_reload = will_reload_large or not adapter.is_large
            given = copied(state) if may_reload and not adapter.copies_on_load else state
            try:
                self._load(adapter, given, extras)
            except Exception as error:
                raise ValueError(
                    f"{adapter.label} does not fit the checkpoint {path}: {error}\nNothing has "
                    "been changed there. Undo the change to the script, or choose another out=."
                ) from error

    def reload(self, matches: list[Match], with_large: bool) -> None:
        """Undo what STARTED's handlers, or skipping through the data, have done to the objects."""
        for adapter, state, extras in matches:
            if with_large if adapter.is_large else _has_changed(adapter, state):
                self._load(adapter, state, extras)

    def _load(self, adapter: adapters.Adapter, state: Any, extras: dict[str, Any]) -> None:
        adapter.load(state, extras, self.parameters)
        load_gradients(adapter.parameters(), extras.get("gradients", {}))

    def _compare_settings(self, match: Match) -> None:
        holder = match.adapter.holder
        then, now = match.extras.get("settings", {}), self._settings.get(id(holder), {})
        changed = [key for key in now if key in then and not is_same(now[key], then[key])]
        if changed:
            warn(
                f"the script starts {match.adapter.label} with "
                f"{', '.join(f'{key}={now[key]!r}' for key in changed)}, but this run began with "
                f"{', '.join(f'{key}={then[key]!r}' for key in changed)}. It goes on as it was "
                "saved. To change a setting from here on, set it in a handler of EPOCH_STARTED."
            )
        self._settings[id(holder)] = then


def _has_changed(adapter: adapters.Adapter, state: Any) -> bool:
    try:
        return not is_same(adapter.state(), state)
    except TypeError:
        return True
