"""Saves and loads what has a `state_dict`: named objects, extensions, handlers and their parts."""

import functools
import itertools
from collections.abc import Container, Iterator, Mapping
from typing import Any, NamedTuple

from torch import Tensor
from torch.amp.grad_scaler import GradScaler
from torch.nn import Module
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from stoker.checkpointing import adapters
from stoker.checkpointing.checksum import is_dense
from stoker.checkpointing.discovery import StatefulEntry, find_stateful, is_stateful, pair
from stoker.checkpointing.inventory.entry import Entry
from stoker.checkpointing.inventory.findings import REDO
from stoker.checkpointing.modules import ModuleAdapter, load_gradients, save_gradients
from stoker.checkpointing.optimizers import (
    OptimizerAdapter,
    copy_of,
    options_of,
    schedulers_in,
    settings_of,
)
from stoker.checkpointing.serialization import encode, is_same, leaves
from stoker.distributed import world_size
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


def adapter_for(holder: Any, label: str = "", is_named: bool = True) -> adapters.Adapter:
    fitting = (adapter for kind, adapter in _ADAPTERS.items() if isinstance(holder, kind))
    stateful = adapters.Adapter if is_named else adapters.UnnamedAdapter
    return next(fitting, stateful if is_stateful(holder) else adapters.PlainAdapter)(holder, label)


class Match(NamedTuple):
    """An object of the script's, and what a checkpoint has for it."""

    adapter: adapters.Adapter
    state: Any
    extras: dict[str, Any]


class Matches(NamedTuple):
    found: list[Match]
    gained: list[adapters.Adapter]  # The script's, which the checkpoint lacks.
    lost: list[str]  # The labels of the reverse.
    pairs: list[tuple[StatefulEntry, dict[str, Any]]]  # Extensions and handlers, and their records.
    kept_files: dict[str, bool]  # Of each claimed file, whether the script had and has its owner.

    def file_names(self, engine: Engine) -> dict[str, str]:
        """The name that each extension's file has now. It may depend on what has been loaded."""
        names: dict[str, str] = {}
        for entry, record in self.pairs:
            names.update(zip(record["files"], entry.files, strict=False))
        for entry, record in self.pairs:
            if "owned" in record:
                names.update(zip(record["owned"], _owned_names(engine, entry.holder), strict=False))
        return names


class Start(NamedTuple):
    """An object as the script has made it."""

    holder: Any  # So that its id stays its own.
    settings: dict[str, Any]
    shapes: dict[str, Any]
    trainable: dict[str, bool]
    options: list[dict[str, Any]]  # Those of an optimizer's groups.
    stages: list[int]  # An optimizer's number of groups when each call of `run` ended.


class SavedObjects:
    def __init__(self, named: Mapping[str, Any]) -> None:
        self._named = named
        self._unnamed: dict[str, tuple[str, Any]] = {}
        """What the inventory has found, by its key there, with its path."""
        self.starts: dict[int, Start] = {}  # By the object's id, as the next three are.
        self.first_states: dict[int, dict[str, Any]] = {}  # Of schedulers, from before any load.
        self.settings: dict[int, dict[str, Any]] = {}
        """Those that the run goes by. They are a checkpoint's, if the script's did not apply."""
        self._shapes: dict[int, dict[str, Any]] = {}  # After STARTED, or the latest warning.
        self._unsaved: set[str] = set()  # The keys of the unnamed that could not be saved.

    def named(self, engine: Engine) -> dict[str, Any]:
        """Without the engine and its data, which users name by habit. They are saved anyway."""
        data = engine.state.dataloader
        return {name: it for name, it in self._named.items() if it is not engine and it is not data}

    def declared(self, engine: Engine) -> list[Any]:
        """The named objects, the extensions, and the handlers that have state."""
        named = self.named(engine)
        return [*named.values(), *(entry.holder for entry in find_stateful(engine, named))]

    def holders(self, engine: Engine) -> list[Any]:
        return [*self.declared(engine), *(holder for _, holder in self._unnamed.values())]

    def set_unnamed(self, entries: Mapping[str, Entry]) -> None:
        self._unnamed = {key: (entry.path, entry.value) for key, entry in entries.items()}

    def modules(self) -> list[Module]:
        holders = [*self._named.values(), *(holder for _, holder in self._unnamed.values())]
        return [holder for holder in holders if isinstance(holder, Module)]

    def parameters(self) -> dict[str, Tensor]:
        """Those of the named and the unnamed objects, each once."""
        holders = [*sorted(self._named.items()), *self._unnamed.values()]
        reshard(self.modules())
        found: dict[int, tuple[str, Tensor]] = {}
        for name, holder in holders:
            for path, parameter in adapter_for(holder).parameters().items():
                found.setdefault(id(parameter), (f"{name}.{path}" if path else name, parameter))
        return dict(found.values())

    def note_starts(self, engine: Engine) -> None:
        for holder in self.holders(engine):
            is_self = isinstance(holder, Extension) and holder.run_hook  # It would hold itself.
            if id(holder) not in self.starts and not is_self:
                adapter = adapter_for(holder)
                settings = self.settings[id(holder)] = settings_of(holder)
                trainable = {name: p.requires_grad for name, p in adapter.parameters().items()}
                options = options_of(holder) if isinstance(holder, Optimizer) else []
                start = Start(holder, settings, adapter.shapes(), trainable, options, [])
                self.starts[id(holder)] = start
            for scheduler in schedulers_in(holder):
                self.first_states.setdefault(id(scheduler), copy_of(scheduler.state_dict()))

    def note_shapes(self, engine: Engine) -> None:
        self._shapes = {id(each): adapter_for(each).shapes() for each in self.holders(engine)}

    def note_stage_end(self) -> None:
        for start in self.starts.values():
            if isinstance(start.holder, Optimizer):
                start.stages.append(len(start.holder.param_groups))

    def save_one(
        self, adapter: adapters.Adapter, parameters: adapters.Parameters, spent: Container[int] = ()
    ) -> tuple[Any, dict[str, Any]]:
        """Its state, and its extras. `spent` has the ids of parameters whose gradients may go."""
        start = self.starts.get(id(adapter.holder), Start(None, {}, {}, {}, [], []))
        extras = adapter.extras(parameters, start.shapes) | {
            "gradients": encode(save_gradients(adapter.parameters(), spent), devices=False),
            "settings": self.settings.get(id(adapter.holder), {}),
            "frozen_at_start": [name for name, is_on in start.trainable.items() if not is_on],
            "stages": list(start.stages),
        }
        self._check_shapes(adapter)
        return adapter.state(), extras

    def save(
        self, engine: Engine, parameters: adapters.Parameters, spent: Container[int]
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        """The part for the file that all ranks share, and the part for this rank's file."""
        save_one = functools.partial(self.save_one, parameters=parameters, spent=spent)
        named, handlers = self.named(engine), []
        shared: dict[str, list[Any]] = {}
        for label, files, holder in find_stateful(engine, named):
            state, extras = save_one(adapter_for(holder, label, is_named=False))
            record = {"label": label, "files": files, "state": state, "extras": extras}
            if isinstance(holder, Extension) and holder.owned_files:
                record["owned"] = _owned_names(engine, holder)
            if isinstance(holder, Extension) and holder.state_is_shared:
                shared.setdefault(label, []).append(record.pop("state"))
                record["shared"] = len(shared[label]) - 1
            handlers.append(record)
        for_all: dict[str, Any] = {"shared": shared, "objects": {}, "unnamed": {}, "plain": []}
        own: dict[str, Any] = {"handlers": handlers, "extras": {}, "unnamed_extras": {}}
        for name, holder in named.items():
            adapter = adapter_for(holder, repr(name))
            for_all["objects"][name], own["extras"][name] = save_one(adapter)
            if type(adapter) is adapters.PlainAdapter:
                for_all["plain"].append(name)
        for key, adapter in self._unnamed_adapters():
            try:
                for_all["unnamed"][key], own["unnamed_extras"][key] = save_one(adapter)
            except Exception as error:  # Nobody has asked for it, so it ends no run.
                is_unused = None in adapter.shapes().values()  # A lazy layer.
                if not is_unused and key not in self._unsaved:
                    self._unsaved.add(key)
                    warn(
                        f"{adapter.label} cannot be saved, so a resume may not be exact: {error} "
                        f"If it does not matter, write Checkpoint(..., ignore=[{adapter.label!r}])."
                    )
        in_handlers = TensorAddresses([shared, handlers])
        for key, state in for_all["unnamed"].items():  # An extension may save its module itself.
            if (addresses := TensorAddresses(state).all) and addresses <= in_handlers.all:
                for_all["unnamed"][key] = None
        return for_all, own

    def match(self, engine: Engine, for_all: dict[str, Any], own: dict[str, Any]) -> Matches:
        """Pair what was saved with what the script has."""
        named, states = self.named(engine), for_all["objects"]
        new, gone = sorted(named.keys() - states.keys()), sorted(states.keys() - named.keys())
        if gone and any(isinstance(named[name], Module | Optimizer) for name in new):
            raise ValueError(
                f"the checkpoint holds {gone}, where the script now has {new}. Going on would drop "
                "what they have learnt. Give Checkpoint the earlier names, or choose another out=."
            )
        pairs, joined, left = pair(find_stateful(engine, named), own["handlers"])
        found = [
            Match(adapter_for(named[name], repr(name)), state, own["extras"][name])
            for name, state in states.items()
            if name in named
        ]
        for (label, _, holder), record in pairs:
            if "shared" in record:
                record["state"] = for_all["shared"][label][record["shared"]]
            adapter = adapter_for(holder, label, is_named=False)
            found.append(Match(adapter, record["state"], record["extras"]))
        found += (
            Match(adapter, for_all["unnamed"][key], own["unnamed_extras"][key])
            for key, adapter in self._unnamed_adapters()
            if for_all.get("unnamed", {}).get(key) is not None
        )
        # Modules first: a lazy one has no parameters for an optimizer until it is loaded.
        found.sort(key=lambda match: not isinstance(match.adapter.holder, Module))
        gained = [adapter_for(named[name], repr(name)) for name in new]
        gained += (adapter_for(entry.holder, entry.label) for entry in joined)
        lost = [*map(repr, gone), *(record["label"] for record in left)]
        lost += (  # Those that the run made are named by the inventory's check.
            f"what was at {key.replace('|', '').removeprefix('held ')}"
            for key in for_all.get("unnamed", ())
            if key not in self._unnamed and not key.startswith("+") and not lost
        )
        changed = itertools.chain(*(e.files for e in joined), *(r["files"] for r in left))
        kept = {name: name in record["files"] for entry, record in pairs for name in entry.files}
        return Matches(found, gained, lost, pairs, kept | dict.fromkeys(changed, False))

    def _unnamed_adapters(self) -> Iterator[tuple[str, adapters.Adapter]]:
        for key, (path, holder) in self._unnamed.items():
            yield key, adapter_for(holder, path, is_named=False)

    def _check_shapes(self, adapter: adapters.Adapter) -> None:
        then = self._shapes.get(id(adapter.holder))
        if then and isinstance(adapter, ModuleAdapter) and (names := adapter.compare(then)[1]):
            self._shapes[id(adapter.holder)] = adapter.shapes()
            warn(
                f"the run has changed the layers of {adapter.label}, at {', '.join(names[:6])}, as "
                f"pruning or swapping one does. A rerun could not load this checkpoint. {REDO}"
            )


def load(match: Match, loading: adapters.Loading, path: str) -> None:
    adapter, state, extras = match
    try:
        adapter.load(state, extras, loading)
        load_gradients(adapter.parameters(), extras.get("gradients", {}))
    except Exception as error:
        fix = "Undo the change to the script, or choose another out=."
        if names := extras.get("other_layers"):
            fix = f"The run had changed its layers, at {', '.join(names[:6])}. {REDO}"
        raise ValueError(
            f"{adapter.label} does not fit the checkpoint {path}: {error}\nNo file has been "
            f"changed. {fix}"
        ) from error


def _owned_names(engine: Engine, extension: Extension) -> list[str]:
    paths = map(engine.files.path, extension.owned_files)
    return [path.relative_to(engine.files.root).as_posix() for path in paths]


def has_changed(match: Match) -> bool:
    try:
        return not is_same(match.adapter.state(), match.state)
    except TypeError:
        return True


class TensorAddresses:
    """Those of the tensors in some states. Most saves never ask."""

    def __init__(self, states: Any) -> None:
        self._states = states

    @functools.cached_property
    def all(self) -> set[int]:
        tensors = (leaf for leaf in leaves(self._states) if isinstance(leaf, Tensor))
        return {tensor.data_ptr() for tensor in tensors if is_dense(tensor)}

    def __contains__(self, address: object) -> bool:
        return address in self.all


def is_saved_within(holder: Any, states: Any) -> bool:
    """Whether its state is a part of one of these, as a scheduler's is of `Schedule`'s."""
    is_torchs = isinstance(holder, Module | Optimizer | LRScheduler | GradScaler | Generator)
    if world_size() > 1 and not is_torchs:  # Its `state_dict` may wait for the other ranks.
        return True
    try:
        state = adapter_for(holder).state()
    except Exception:
        return False

    def holds(part: Any) -> bool:
        members = part.values() if isinstance(part, dict) else part
        is_nested = isinstance(part, dict | list | tuple)
        return is_same(part, state) or (is_nested and any(map(holds, members)))

    return (isinstance(state, Tensor) or bool(state)) and holds(states)
