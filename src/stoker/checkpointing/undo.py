"""Puts back, from memory, all that a trial run of an engine has changed."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from torch import Tensor

from stoker.checkpointing import objects
from stoker.checkpointing.adapters import Loading
from stoker.checkpointing.data_state import DataState
from stoker.checkpointing.inventory.baseline import Baseline
from stoker.checkpointing.inventory.roots import STATE
from stoker.checkpointing.inventory.run_inventory import RunInventory
from stoker.checkpointing.serialization import like, map_tensors
from stoker.distributed.fsdp import is_sharded, reshard
from stoker.engine import Engine
from stoker.rng import fork_rng
from stoker.torch_internals import drop_workers, has_live_workers


@contextmanager
def undoing(engine: Engine, named: Mapping[str, Any], others: Iterable[Any]) -> Iterator[list[str]]:
    """Restores what a checkpoint would, and anything else with a state that the step can reach.

    `others` are further objects with a `state_dict`. At the end, the list has the paths of values
    that have changed and are not restored.
    """
    data: Any = engine.state.dataloader
    saved, inventory = objects.SavedObjects(named), RunInventory(named, (), ())
    reshard(saved.modules())
    had_workers, changed = has_live_workers(data), list[str]()
    with fork_rng():
        walks = inventory.walk(engine, ())
        found = (entry.value for entry in walks.run.entries.values() if entry.has_state)
        holders = {id(holder): holder for holder in (*named.values(), *found, *others)}
        matches = [_copy_of(holder, saved) for holder in holders.values()]
        records = map_tensors(inventory.run.save(walks.run), _off_device)
        before = Baseline(walks.run, only_notes=True)
        data_state = DataState(engine, inventory)
        of_data = data_state.snapshot()
        try:
            yield changed
        finally:
            reshard(saved.modules())
            for match in matches:
                if match.adapter.is_large or objects.has_changed(match):
                    objects.load(match, Loading(saved.parameters, False, None), "in memory")
            walker = inventory.walk(engine, ()).run
            for scope in ("named|", STATE):
                inventory.run.restore(walker, records, deletes=True, only=scope)
            data_state.restore(of_data, between_passes=True)
            if has_live_workers(data) and not had_workers:
                drop_workers(data)  # They draw their seed as they start.
            after = before.changed(inventory.walk(engine, ()).run)
            changed += (e.path for e in after if not e.rules.is_saved and e.key in before.notes)


def _copy_of(holder: Any, saved: objects.SavedObjects) -> objects.Match:
    adapter = objects.adapter_for(holder, type(holder).__name__, is_named=False)
    state, extras = map_tensors(saved.save_one(adapter, saved.parameters()), _off_device)
    return objects.Match(adapter, state, extras)


def _off_device(tensor: Tensor) -> Tensor:
    values = tensor.detach()
    return like(tensor, values.clone() if is_sharded(values) else values.to("cpu", copy=True))
