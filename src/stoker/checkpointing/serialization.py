"""Turns a state into data that loads with `weights_only=True`, and back."""

import copy
import io
import json
import pickle
import warnings
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterator
from itertools import chain
from typing import Any

import numpy as np
import torch
from numpy.lib.format import descr_to_dtype, dtype_to_descr
from torch import Tensor
from torch.serialization import get_safe_globals

from stoker.checkpointing import mapped
from stoker.distributed.fsdp import is_sharded
from stoker.engine import Unstarted
from stoker.rng import has_device
from stoker.storage.tables import Rows
from stoker.torch_internals import layer_versions, with_layer_versions

_ATOMS = frozenset([int, float, bool, str, type(None), complex, torch.dtype, torch.device])
MAPPINGS = (dict, OrderedDict, Counter)
_SEQUENCES = (list, tuple, torch.Size)
_ARRAY, _SCALAR, _BYTES, _ON_DEVICE, _ROWS = _TAGS = tuple(
    f"stoker:{kind}" for kind in ("array", "scalar", "bytes", "device", "rows")
)
SHARDED, TABLE = "stoker:sharded", "stoker:table"
_IN_JSON = frozenset([int, float, bool, str, type(None)])
_MANY_ROWS = 100


class NotPlain(TypeError):
    """Raised for a value that only unpickling could bring back."""

    def __init__(self, value: object) -> None:
        self.found = f"an object of type {type(value).__name__}"
        self.path = ""

    def __str__(self) -> str:
        return f"{self.found} at {self.path}" if self.path else self.found


def encode(state: Any, *, devices: bool = True) -> Any:
    """Copies containers, not tensors. With `devices`, each tensor is tagged with its device."""
    return _rebuild(state, lambda value: _encoded(value, devices), _is_long_table)


def encode_named(name: str, state: Any, *, devices: bool = True) -> Any:
    try:
        return encode(state, devices=devices)
    except NotPlain as error:
        raise TypeError(
            f"the state of {name} holds {error}, which a checkpoint could not load without "
            "running code. Have its state_dict() give only tensors, NumPy values, numbers, "
            "strings, lists and dicts."
        ) from None


def decode(state: Any, *, devices: bool = True) -> Any:
    """Undoes `encode`. Without `devices`, or if theirs is missing, tensors stay on the CPU."""
    return _rebuild(state, lambda value: _decoded(value, devices), _is_tagged)


def restored(state: Any) -> Any:
    """Decoded, in tensors of its own. A checkpoint's may be mapped from a file, or loaded twice."""
    return decode(copied(state))


def map_tensors(state: Any, function: Callable[[Tensor], Any]) -> Any:
    return map_instances(state, Tensor, function)


def map_instances(state: Any, kind: type, function: Callable[[Any], Any]) -> Any:
    return _rebuild(state, lambda v: function(v) if isinstance(v, kind) else v, lambda v: False)


def map_tagged(state: Any, tag: str, function: Callable[..., Any]) -> Any:
    """Replace each tuple that begins with the tag by what the function makes of the rest."""

    def has_tag(value: Any) -> bool:
        return type(value) is tuple and bool(value) and is_same(value[0], tag)

    return _rebuild(state, lambda v: function(*v[1:]) if has_tag(v) else v, has_tag)


def copied(state: Any) -> Any:
    return map_tensors(state, lambda tensor: like(tensor, mapped.clone(tensor)))


def like(original: Tensor, values: Tensor) -> Tensor:
    """`values` with the original's `requires_grad`, and as a `Parameter` if that is one."""
    if type(original) is torch.nn.Parameter:
        return torch.nn.Parameter(values.detach(), original.requires_grad)
    return values.detach().requires_grad_(original.requires_grad)


def leaves(state: Any) -> Iterator[Any]:
    if type(state) in MAPPINGS or type(state) in _SEQUENCES:
        for item in state.values() if isinstance(state, dict) else state:
            yield from leaves(item)
    else:
        yield state


def is_same(one: Any, other: Any) -> bool:
    """Whether two states are equal."""
    if one is other:  # Its own `==` may not give a truth value.
        return True
    if isinstance(one, Tensor) and isinstance(other, Tensor):
        dense = one.layout == other.layout == torch.strided and not is_sharded(one)
        return dense and one.dtype == other.dtype and torch.equal(one.cpu(), other.cpu())
    if isinstance(one, np.ndarray) and isinstance(other, np.ndarray):
        return np.array_equal(one, other)
    if isinstance(one, dict) and isinstance(other, dict):
        return one.keys() == other.keys() and all(is_same(one[key], other[key]) for key in one)
    if isinstance(one, list | tuple) and isinstance(other, list | tuple):
        return len(one) == len(other) and all(map(is_same, one, other))
    return type(one) is type(other) and bool(one == other or (one != one and other != other))


def _rebuild(value: Any, convert: Callable[[Any], Any], is_leaf: Callable[[Any], bool]) -> Any:
    """Convert whatever is neither an atom nor a container, and the sequences that are leaves."""
    kind = type(value)
    if kind in _ATOMS:
        return value
    is_mapping = kind in MAPPINGS
    if not is_mapping and (kind not in _SEQUENCES or is_leaf(value)):
        return convert(value)
    if _ATOMS.issuperset(map(type, value.values() if is_mapping else value)):
        items = value  # A row of the log, or the words of a generator.
    else:
        items = {} if is_mapping else [None] * len(value)
        for key, item in value.items() if is_mapping else enumerate(value):
            try:
                items[key] = _rebuild(item, convert, is_leaf)
            except NotPlain as error:
                error.path = f"[{key!r}]{error.path}"
                raise
    if is_mapping and not _ATOMS.issuperset(map(type, items)):
        items = {_key(key): item for key, item in items.items()}
    result = kind(items)
    if (versions := layer_versions(value)) is not None:
        with_layer_versions(result, _rebuild(versions, convert, is_leaf))
    return result


def _key(key: Any) -> Any:
    if isinstance(key, np.generic):
        key = key.item()
    if type(key) is tuple:
        return tuple(map(_key, key))
    return key if type(key) in _ATOMS else _loadable(key)


def _is_tagged(value: Any) -> bool:
    return type(value) is tuple and len(value) > 1 and type(value[0]) is str and value[0] in _TAGS


def _is_long_table(value: Any) -> bool:
    """Whether it is a long list of flat dicts, such as a log. JSON saves those much faster."""
    return (
        type(value) is list
        and len(value) >= _MANY_ROWS
        and set(map(type, value)) == {dict}
        and set(map(type, chain.from_iterable(value))) == {str}
        and _IN_JSON.issuperset(map(type, chain.from_iterable(map(dict.values, value))))
    )


def _encoded(value: Any, devices: bool) -> Any:
    if type(value) is list:
        return (_ROWS, json.dumps(value))
    if isinstance(value, Tensor):
        if is_sharded(value):
            return value
        if type(value) in (Tensor, torch.nn.Parameter):
            value = like(value, value)  # Without any graph or attributes.
        elif not _loads(value):
            raise NotPlain(value)
        is_tagged = devices and not value.is_cpu
        return (_ON_DEVICE, _device_name(value.device), value) if is_tagged else value
    if type(value) is Rows:
        return value
    if (type(value) is np.ndarray or isinstance(value, np.generic)) and not value.dtype.hasobject:
        # As bytes, since torch lacks some of NumPy's types, and float32 arithmetic must stay so.
        flat = np.require(np.asarray(value), requirements=["C", "W"]).reshape(-1).view(np.uint8)
        tag = _ARRAY if isinstance(value, np.ndarray) else _SCALAR
        return (tag, dtype_to_descr(value.dtype), value.shape, torch.from_numpy(flat))
    if type(value) is bytes:  # An empty one would be pickled as a call.
        return (_BYTES, value.decode("latin-1"))
    if type(value) is set:
        return set(map(_key, value))
    return 0 if isinstance(value, Unstarted) else _loadable(value)


def _device_name(device: torch.device) -> str:
    """Without its index if it is this process's own, since each rank loads rank 0's objects."""
    is_own = has_device(device) and device.index == torch.accelerator.current_device_index()
    return device.type if is_own else str(device)


def _decoded(value: Any, devices: bool) -> Any:
    if type(value) is Rows:
        return value.tolist()
    if not _is_tagged(value):
        return copy.copy(value) if type(value) in (set, bytearray) else value
    tag, *fields = value
    if tag == _ROWS:
        return json.loads(fields[0])
    if tag == _BYTES:
        return fields[0].encode("latin-1")
    if tag == _ON_DEVICE:
        device, tensor = torch.device(fields[0]), fields[1]
        can_move = devices and has_device(device)
        return like(tensor, tensor.detach().to(device)) if can_move else tensor
    layout, shape, flat = fields
    array = np.ndarray(shape, descr_to_dtype(layout), buffer=flat.numpy()).copy()
    return array if tag == _ARRAY else array[()]


def _loadable(value: Any) -> Any:
    if not _loads(value):
        raise NotPlain(value)
    return copy.deepcopy(value)


def _loads(value: object) -> bool:
    """Whether torch loads it with `weights_only=True`, as after `add_safe_globals`."""
    trusted = (each[0] if isinstance(each, tuple) else each for each in get_safe_globals())
    if type(value) is not bytearray and not any(type(value) is each for each in trusted):
        return False  # Without pickling it, which could take long or fail in any way.
    file = io.BytesIO()
    try:
        with warnings.catch_warnings(action="ignore"):
            torch.save(value, file)
            file.seek(0)
            torch.load(file, weights_only=True, map_location="cpu")
    except (pickle.PickleError, AttributeError, TypeError, RuntimeError):
        return False
    return True
