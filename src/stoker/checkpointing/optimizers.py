"""Optimizers and schedulers, which are restored whole, settings included."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import Module
from torch.optim import Optimizer

from stoker.checkpointing.adapters import Adapter, FindParameters, Parameters
from stoker.checkpointing.serialization import decode, encode_named
from stoker.checkpointing.sharded import shard_like
from stoker.distributed.fsdp import is_sharded
from stoker.torch_internals import SCHEDULER_COUNTERS, has_stepped, mark_stepped

Members = list[list[str | None]]
"""For each group, the names of its parameters among the saved objects."""


class OptimizerAdapter(Adapter):
    is_large = True

    def state(self) -> Any:
        """torch moves the moments to their parameters' devices, but not a rate that is a tensor."""
        state = self.holder.state_dict()
        groups = {key: value for key, value in state.items() if key == "param_groups"}
        return encode_named(self.label, state, devices=not groups) | encode_named(
            self.label, groups
        )

    def extras(self, named: Parameters, first: Mapping[str, Any]) -> dict[str, Any]:
        layout = {"type": type(self.holder).__name__, "members": _members_of(self.holder, named)}
        return {"layout": layout | {"has_stepped": has_stepped(self.holder)}}

    def load(self, state: Any, extras: Mapping[str, Any], find_named: FindParameters) -> None:
        if "layout" not in extras:  # The name stood for something else then.
            super().load(state, extras, find_named)
            return
        optimizer, state, layout, named = self.holder, decode(state), extras["layout"], find_named()
        if layout["type"] != (kind := type(optimizer).__name__):
            raise ValueError(f"it was saved as {layout['type']}, and is now {kind}.")
        # Groups that the run added as it went, as when layers are thawed one by one.
        for names in layout["members"][len(optimizer.param_groups) :]:
            if all(name in named for name in names):
                has_names = "param_names" in optimizer.param_groups[0]
                added = [(n, named[n]) if has_names else named[n] for n in names]
                optimizer.add_param_group({"params": added})
        _check_members(layout["members"], optimizer, named)

        rates = [group.get("lr") for group in optimizer.param_groups]
        optimizer.load_state_dict(state)
        if layout["has_stepped"]:  # Or a scheduler's first step warns that it comes too early.
            mark_stepped(optimizer)
        groups = zip(optimizer.param_groups, state["param_groups"], rates, strict=False)
        for group, saved, rate in groups:
            if isinstance(rate, Tensor) and isinstance(group["lr"], Tensor):
                rate.detach().copy_(group["lr"])  # The script or a compiled step may hold it.
                group["lr"] = rate
            for parameter, index in zip(group["params"], saved["params"], strict=False):
                loaded = optimizer.state.get(parameter, {})
                _undo_casts(loaded, state["state"].get(index, {}))
                if is_sharded(parameter):
                    loaded.update(
                        {key: shard_like(value, parameter) for key, value in loaded.items()}
                    )


def schedulers_in(holder: object) -> Iterator[Any]:
    """The object if it is a scheduler, torch's or Ignite's, and those that it holds."""
    if isinstance(holder, Module):
        return
    for candidate in (holder, *getattr(holder, "__dict__", {}).values()):
        if any("Scheduler" in kind.__name__ for kind in type(candidate).__mro__) and all(
            hasattr(candidate, name) for name in ("optimizer", "state_dict")
        ):
            yield candidate


def settings_of(holder: object) -> dict[str, Any]:
    """What the script starts an optimizer or scheduler with. Nothing, if it has been used."""
    if isinstance(holder, Optimizer):
        if any(state.get("step", 1) for state in holder.state.values()):
            return {}
        groups = holder.param_groups
        return {
            f"{key} of group {number}" if len(groups) > 1 else key: _setting(value)
            for number, group in enumerate(groups)
            for key, value in group.items()
            if key not in ("params", "param_names")
        }
    scheduler = next(schedulers_in(holder), None)
    if scheduler is None or getattr(scheduler, "last_epoch", 0) > 0:
        return {}
    return _setting(scheduler.state_dict())  # type: ignore[no-any-return]


def _setting(value: Any) -> Any:
    if isinstance(value, Tensor | np.ndarray | np.generic):
        return value.tolist()
    if isinstance(value, Mapping):
        return {str(key): _setting(v) for key, v in value.items() if key not in SCHEDULER_COUNTERS}
    if isinstance(value, list | tuple):
        return [_setting(item) for item in value]
    return value if type(value) in (int, float, bool, str, type(None)) else type(value).__name__


def _members_of(optimizer: Optimizer, parameters: Mapping[str, Tensor]) -> Members:
    names = {id(parameter): name for name, parameter in parameters.items()}
    return [[names.get(id(p)) for p in group["params"]] for group in optimizer.param_groups]


def _check_members(saved: Members, optimizer: Optimizer, parameters: Mapping[str, Tensor]) -> None:
    """Refuse parameters in another order, since torch matches their states by position alone."""
    now = _members_of(optimizer, parameters)
    sizes, saved_sizes = list(map(len, now)), list(map(len, saved))
    if sizes != saved_sizes:
        raise ValueError(f"its groups had {saved_sizes} parameters, and now have {sizes}.")
    for group, saved_group in zip(now, saved, strict=True):
        for name, saved_name in zip(group, saved_group, strict=True):
            if name and saved_name in parameters and name != saved_name:
                raise ValueError(
                    f"it had {saved_name} where it now has {name}. Give it the parameters in the "
                    "same order: that of a set changes from process to process."
                )


def _undo_casts(loaded: Any, saved: Any) -> None:
    """Restore the saved dtypes: torch would round the float32 moments of bfloat16 weights."""
    for key, value in saved.items() if isinstance(saved, dict) else ():
        now = loaded.get(key)
        if torch.is_tensor(value) and torch.is_tensor(now) and now.dtype != value.dtype:
            loaded[key] = value.to(now.device)
