"""Optimizers and schedulers, which are restored whole, settings included."""

from collections.abc import Iterator, Mapping
from contextlib import nullcontext
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import Module
from torch.optim import Optimizer

from stoker.checkpointing.adapters import Adapter, Loading, Parameters
from stoker.checkpointing.mapped import copy_into
from stoker.checkpointing.serialization import MAPPINGS, copied, decode, encode_named, like
from stoker.checkpointing.sharded import shard_like
from stoker.distributed.fsdp import is_sharded
from stoker.torch_internals import SCHEDULER_COUNTERS, has_stepped, mark_stepped

Members = list[list[str | None]]
"""For each group, the names of its parameters among the saved objects."""

ONE_CYCLE_RATES = ("initial_lr", "max_lr", "min_lr")
"""The options of a group from which `OneCycleLR` works out each rate."""


class OptimizerAdapter(Adapter):
    is_large = True

    def state(self) -> Any:
        """torch moves the moments to their parameters' devices, but not a rate that is a tensor."""
        state = self.holder.state_dict()
        groups = {key: value for key, value in state.items() if key == "param_groups"}
        whole = encode_named(self.label, state, devices=not groups)
        return whole | encode_named(self.label, groups)

    def extras(self, named: Parameters, first: Mapping[str, Any]) -> dict[str, Any]:
        layout = {"type": type(self.holder).__name__, "members": _members_of(self.holder, named)}
        return {"layout": layout | {"has_stepped": has_stepped(self.holder)}}

    def load(self, state: Any, extras: Mapping[str, Any], loading: Loading) -> None:
        if "layout" not in extras:  # The name stood for something else then.
            super().load(state, extras, loading)
            return
        optimizer, layout, named = self.holder, extras["layout"], loading.find_parameters()
        state, members = decode(state), layout["members"]
        if layout["type"] != (kind := type(optimizer).__name__):
            raise ValueError(f"it was saved as {layout['type']}, and is now {kind}.")
        # Groups that the run added as it went, as when layers are thawed one by one.
        # Those that the script adds between two calls of `run`, it will add again.
        count = len(members) if loading.stage is None else extras["stages"][loading.stage]
        for names in members[len(optimizer.param_groups) : count]:
            if all(name in named for name in names):
                has_names = "param_names" in optimizer.param_groups[0]
                added = [(n, named[n]) if has_names else named[n] for n in names]
                optimizer.add_param_group({"params": added})
        now = _members_of(optimizer, named)
        if loading.may_regroup and now != members and all(map(all, now + members)):
            state = _regrouped(state, members, now, optimizer)
        else:
            _check_members(members, now, named)
        state = _in_own_tensors(state, optimizer)

        rates = [group.get("lr") for group in optimizer.param_groups]
        own_groups = optimizer.param_groups
        # A newer torch warns of its cast to the parameters' dtype, which `_fit_moments` undoes.
        with getattr(torch.optim, "preserve_state_dtype_on_load", nullcontext)(False):
            optimizer.load_state_dict(state)
        if optimizer.param_groups is not own_groups:  # The script may have a name for one.
            for own, new in zip(own_groups, optimizer.param_groups, strict=True):
                options = dict(new)
                own.clear()
                own.update(options)
            optimizer.param_groups = own_groups
        if layout["has_stepped"]:  # Or a scheduler's first step warns that it comes too early.
            mark_stepped(optimizer)
        groups = zip(optimizer.param_groups, state["param_groups"], rates, strict=False)
        for group, saved, rate in groups:
            if isinstance(rate, Tensor) and isinstance(group["lr"], Tensor):
                rate.detach().copy_(group["lr"])  # The script or a compiled step may hold it.
                group["lr"] = rate
            for parameter, index in zip(group["params"], saved["params"], strict=False):
                moments = optimizer.state.get(parameter, {})
                _fit_moments(parameter, moments, state["state"].get(index))


def schedulers_in(holder: object) -> Iterator[Any]:
    """The object if it is a scheduler, torch's or Ignite's, and those that it holds."""
    if isinstance(holder, Module):
        return
    for candidate in (holder, *getattr(holder, "__dict__", {}).values()):
        if any("Scheduler" in kind.__name__ for kind in type(candidate).__mro__) and all(
            hasattr(candidate, name) for name in ("optimizer", "state_dict")
        ):
            yield candidate


def options_of(optimizer: Optimizer) -> list[dict[str, Any]]:
    """A copy of each group's, such as its rate."""
    return [copy_of(_options(group)) for group in optimizer.param_groups]


def copy_of(state: Any) -> Any:
    """Of containers and tensors. A function in a scheduler's state stays the same one."""
    if type(state) in MAPPINGS:
        return type(state)({key: copy_of(value) for key, value in state.items()})
    if type(state) is list:
        return list(map(copy_of, state))
    return like(state, state.detach().clone()) if isinstance(state, Tensor) else state


def trained_by(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def set_option(group: dict[str, Any], key: str, value: Any) -> None:
    if isinstance(group.get(key), Tensor):
        group[key].detach().fill_(float(value))  # Compiled steps hold on to the tensor.
    else:
        group[key] = copy_of(value)


def settings_of(holder: object) -> dict[str, Any]:
    """What the script starts an optimizer or scheduler with. Nothing, if it has been used."""
    if isinstance(holder, Optimizer):
        if any(state.get("step", 1) for state in holder.state.values()):
            return {}
        groups = holder.param_groups
        return {
            f"{key} of group {number}" if len(groups) > 1 else key: _setting(value)
            for number, group in enumerate(groups)
            for key, value in _options(group).items()
        }
    scheduler = next(schedulers_in(holder), None)
    if scheduler is None or getattr(scheduler, "last_epoch", 0) > 0:
        return {}
    return {"type": type(scheduler).__name__, **_setting(scheduler.state_dict())}


def _options(group: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in group.items() if key not in ("params", "param_names")}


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


def _check_members(saved: Members, now: Members, parameters: Mapping[str, Tensor]) -> None:
    """Refuse parameters in another order, since torch matches their states by position alone."""
    sizes, saved_sizes = list(map(len, now)), list(map(len, saved))
    if sizes != saved_sizes:
        raise ValueError(f"its groups had {saved_sizes} parameters, and now have {sizes}.")
    for name, saved_name in zip(chain(*now), chain(*saved), strict=True):
        if name and saved_name in parameters and name != saved_name:
            raise ValueError(
                f"it had {saved_name} where it now has {name}. Give it the parameters in the "
                "same order: that of a set changes from process to process."
            )


def _regrouped(state: Any, saved: Members, now: Members, optimizer: Optimizer) -> Any:
    """The state for the script's groups. A parameter keeps its moments, and a new one has none."""
    pairs = list(zip(saved, state["param_groups"], strict=True))
    indices = {n: i for names, group in pairs for n, i in zip(names, group["params"], strict=True)}
    result = optimizer.state_dict()
    result["state"] = {}
    for names, group in zip(now, result["param_groups"], strict=True):
        earlier = (options for old, options in pairs if set(old) & set(names))
        group.update(_options(next(earlier, {})))
        for name, index in zip(names, group["params"], strict=True):
            if indices.get(name) in state["state"]:
                result["state"][index] = state["state"][indices[name]]
    return state | result


def _in_own_tensors(state: Any, optimizer: Optimizer) -> Any:
    """A copy, in the tensors that the optimizer has already. A captured CUDA graph holds those."""
    if not isinstance(state.get("state"), dict):
        return copied(state)
    indices = [index for group in state["param_groups"] for index in group["params"]]
    moments = (optimizer.state.get(parameter, {}) for parameter in trained_by(optimizer))
    by_index = dict(zip(indices, moments, strict=False))

    def own(present: Any, saved: Any) -> Any:
        if isinstance(saved, dict) and isinstance(present, dict):
            return type(saved)({key: own(present.get(key), value) for key, value in saved.items()})
        pair = (present, saved)
        forms = [(t.shape, t.dtype, t.layout, type(t)) for t in pair if isinstance(t, Tensor)]
        return copy_into(*pair) if len(forms) == 2 and forms[0] == forms[1] else copied(saved)

    return own({"state": by_index}, state)


def _fit_moments(parameter: Tensor, loaded: Any, saved: Any) -> None:
    """Shard them, and restore their dtypes: torch would round those of bfloat16 weights."""
    for key, value in saved.items() if isinstance(saved, dict) else ():
        now = loaded.get(key)
        if torch.is_tensor(value) and torch.is_tensor(now) and now.dtype != value.dtype:
            loaded[key] = value.to(now.device)
    if is_sharded(parameter):
        loaded.update({key: shard_like(value, parameter) for key, value in loaded.items()})
