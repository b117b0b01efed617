"""Short texts that describe values, and differ when the values do. A hash follows the `#`."""

import array
import ctypes
import gc
import io
import itertools
import marshal
import operator
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from types import GeneratorType
from typing import Any, NamedTuple

import numpy as np
import torch
import xxhash

from stoker.checkpointing.checksum import full_checksum, is_dense, sampled_checksum
from stoker.checkpointing.inventory import kinds
from stoker.checkpointing.inventory.kinds import is_a
from stoker.data.seeding import Seeding
from stoker.distributed.fsdp import is_sharded
from stoker.rng import generator_state
from stoker.torch_internals import tensor_version

Names = Callable[[dict[int, Any]], dict[int, str]]

SAMPLE_VALUES = 4096
_SAMPLE_BYTES, _MOST_CELLS = 2**24, 10**6

_LONGEST_TEXT, _SAMPLE_ITEMS, _MOST_IDENTITIES, _CHUNK = 60, 64, 200_000, 2**18
_MARSHALLED = (int, float, bool, str, bytes, type(None))
_POINTER = ctypes.sizeof(ctypes.c_void_p)


class Contents(NamedTuple):
    """What is in a long container."""

    digest: str
    size: int  # In bytes, roughly.
    inner: dict[int, Any]  # The mutable objects, by id.


class NotBulk(Exception):
    """A container holds something that needs an entry of its own, such as a module."""


def shown(digest: str) -> str:
    return digest.rpartition("#")[0] or digest


def atom_digest(value: Any) -> str:
    if is_a(value, np.generic) and not is_a(value, np.void):
        return f"{value!s}#{value.dtype}"
    text = hex(value) if is_a(value, int) and value.bit_length() > 999 else repr(value)
    if len(text) <= _LONGEST_TEXT and "#" not in text:
        return text
    return f"{text[:_LONGEST_TEXT]}#{_hash(text)}"


def bytes_in(value: Any) -> int:
    if is_a(value, np.ndarray):
        return value.nbytes
    return value.numel() * value.element_size() if is_dense(value) else 0


def tensor_digest(value: Any, is_sampled: bool) -> str:
    is_array, form = is_a(value, np.ndarray), tensor_form_of(value)
    name = f"{'an array' if is_array else 'a tensor'} of shape {tuple(value.shape)}"
    if not is_array and is_sharded(value):
        value = value.to_local()
    count = value.size if is_array else value.numel()
    stride = count // SAMPLE_VALUES | 1
    if is_array:
        value = np.asarray(value)
        part = value.flat[::stride] if is_sampled else value
        if value.dtype.hasobject:
            return f"{name}#{sampled_checksum(part.tolist()):x}"
        checksum = xxhash.xxh3_64_intdigest(np.ravel(part).view(np.uint8).data)
    elif is_sampled and is_dense(value):
        value, at = value.detach(), torch.arange(0, count, stride, device=value.device)
        checksum = full_checksum(value.view(-1)[at] if value.is_contiguous() else value.take(at))
    else:
        checksum = 0 if value.is_meta else full_checksum(value)
    if count == 1 and (is_array or is_dense(value)):
        name = f"{'array' if is_array else 'tensor'}({value.item()!r})"
    return f"{name}#{checksum:x} {form}"


def tensor_form(digest: str) -> str:
    """The part of a tensor's digest that gives its shape and type."""
    return digest.rpartition("#")[2].partition(" ")[2].removesuffix(" shared")


def tensor_form_of(value: Any) -> str:
    return f"{tuple(value.shape)} {value.dtype}"


def rng_state_of(value: Any) -> Any:
    if is_a(value, Seeding):
        return value.passes.state_dict() | {"epoch": value.epoch}
    return generator_state(value)


def generator_digest(value: Any) -> str:
    state = rng_state_of(value)
    is_tensor = is_a(state, torch.Tensor)
    return f"a random generator#{full_checksum(state) if is_tensor else state_checksum(state):x}"


def state_checksum(state: Any) -> int:
    """Of every entry in a `state_dict`, with large tensors sampled."""
    if is_a(state, dict):
        state = list(state.items())
    if is_a(state, list | tuple) and not set(map(type, state)).issubset(_MARSHALLED):
        state = list(map(state_checksum, state))
    elif is_a(state, torch.Tensor | np.ndarray):
        state = tensor_digest(state, is_sampled=True)
    elif not is_a(state, list | tuple) and kinds.kind_of(type(state)) != "atom":
        state = type(state).__name__
    return xxhash.xxh3_64_intdigest(ascii(state).encode())


def container_name(container: object) -> str:
    count = kinds.length_of(container)
    return f"a {type(container).__name__} of {count:,} item{'s' * (count != 1)}"


def contents_of(
    container: object, names: Names, is_plain: Callable[[type], bool], most_bytes: float
) -> Contents | None:
    """Reads all of it, one level of nesting at a time. None if it is larger than `most_bytes`.

    `names` picks the objects that have entries of their own, and are not read again here.
    `is_plain` says whether to read an object's attributes, and raises `NotBulk` if it must.
    """
    digest, size, inner = xxhash.xxh3_64(), 0, dict[int, Any]()
    level: list[Any] = [container]
    while level:
        size += 8 * len(level)
        below = list[Any]()
        for cls, mask, items in _grouped(level, type):
            kind = kinds.kind_of(cls)
            digest.update(cls.__name__.encode() + mask)
            if kind not in ("atom", "tuple"):
                fresh = dict(zip(map(id, items), items, strict=True))
                known = names(fresh) if inner else {}
                first = {k: item for k, item in fresh.items() if k not in inner and k not in known}
                inner |= first
                if len(first) < len(items):  # Which object stands where.
                    numbers: dict[int, Any] = dict(zip(inner, itertools.count())) | known
                    digest.update(ascii([numbers[id(item)] for item in items]).encode())
                items = list(first.values())
            if kind == "tensor":
                size += sum(map(operator.attrgetter("nbytes"), items))
            elif kind in ("tuple", "container", "bulk"):
                lengths = list(map(kinds.base_of(cls).__len__, items))
                if size + 8 * sum(lengths) > most_bytes:
                    return None
                digest.update(marshal.dumps(lengths, 2))
            if size > most_bytes:
                return None
            if items:
                below += _read(items, digest, is_plain)
        level = below
    return Contents(f"{container_name(container)}#{digest.hexdigest()}", size, inner)


def sampled_contents(container: object, names: Names, is_plain: Callable[[type], bool]) -> str:
    sample = _sample_of(container)
    for part in (sample, sample[-1:]):  # Each item may be large itself.
        with suppress(NotBulk):
            if contents := contents_of(part, names, is_plain, _SAMPLE_BYTES):
                return contents.digest.rpartition("#")[2]
    return ""


def _sample_of(container: Any) -> list[Any]:
    """Some items from all over a list, and from both ends of any other container."""
    base, count = kinds.base_of(type(container)), kinds.length_of(container)
    if base in (list, tuple):
        spread = base.__getitem__(container, slice(None, None, count // _SAMPLE_ITEMS | 1))
        return [*spread, base.__getitem__(container, -1)]
    if base in (set, frozenset):  # Their order differs from process to process.
        return []
    items = base.values(container) if issubclass(base, dict) else container
    ends = (iter(items), reversed(items))
    return [item for end in ends for item in itertools.islice(end, _SAMPLE_ITEMS // 2)]


def identity_of(value: Any) -> int:
    """A number that changes with most changes that a sample misses. It is this process's own."""
    if is_a(value, torch.Tensor):
        return 0 if value.is_inference() else tensor_version(value)
    if is_a(value, list):
        # A list ends with a pointer to its items' addresses, and their number. Python would take
        # twenty times as long to read them.
        start = id(value) + list.__basicsize__ - 2 * _POINTER
        addresses: Any = ctypes.POINTER(ctypes.c_char).from_address(start)
        digest = xxhash.xxh3_64()
        for offset in range(0, list.__len__(value) * _POINTER, _CHUNK):
            digest.update(addresses[offset : min(offset + _CHUNK, list.__len__(value) * _POINTER)])
        return digest.intdigest()
    if is_a(value, np.ndarray) or kinds.length_of(value) > _MOST_IDENTITIES:
        return 0
    return hash(tuple(map(id, kinds.values_in(value))))


def stamp_of(container: Any, inner: Sequence[Any]) -> tuple[int, int] | None:
    """Changes with a list of immutable items and tensors, unless they are set through `.data`."""
    if type(container) is list and {torch.Tensor}.issuperset(map(type, inner)):
        with suppress(RuntimeError):  # A tensor from inference mode has no version.
            return identity_of(container), sum(map(tensor_version, inner))
    return None


def library_checksum(value: Any, is_on_saved: bool) -> str:
    """Of what another library's object shows of itself. It cannot be restored, but can be named.

    A config is read anywhere. Other objects only on what is saved, where users rely on them.
    """
    cls, omegaconf = type(value), sys.modules.get("omegaconf")
    shown: list[Any] = []
    if omegaconf is not None and is_a(value, omegaconf.Container):
        shown = [omegaconf.OmegaConf.to_container(value)]
    elif is_a(value, bytearray | array.array):
        shown = [bytes(value)]
    elif is_on_saved and kinds.defines(cls, "__array__", "size"):  # Such as a DataFrame.
        table = np.asarray(value) if value.size <= _MOST_CELLS else np.empty(0)
        shown = [table.ravel().tolist() if table.dtype.hasobject else table]
    elif is_on_saved:  # Not what the class has too, such as a property that is cached.
        public = (item for item in kinds.attributes_of(value).items() if item[0][0] != "_")
        shown = [item for item in public if not kinds.defines(cls, item[0])]
    checksums = []
    for part in shown:
        with suppress(NotBulk):  # It holds a function or a generator.
            contents = contents_of([part], lambda items: {}, lambda cls: False, _SAMPLE_BYTES)
            checksums.append(contents and contents.digest)
    return f" {_hash(repr(checksums))}" if checksums else ""


def position_of(iterator: Any, depth: int = 6) -> list[Any]:
    """Numbers that change as it advances."""
    cls, position = type(iterator), list[Any]()
    if issubclass(cls, io.IOBase):
        with suppress(OSError, ValueError):
            return [os.lseek(iterator.fileno(), 0, os.SEEK_CUR)]
        return []
    members = list(kinds.attributes_of(iterator).values())
    if cls is GeneratorType and (frame := iterator.gi_frame) is not None:
        position.append(frame.f_lasti)
        members += frame.f_locals.values()
    if cls is itertools.count:
        position.append(repr(iterator))
    elif not members and kinds.defines(cls, "__length_hint__"):
        position.append(operator.length_hint(iterator))
    position += [member for member in members if type(member) in (int, float)]
    for held in gc.get_referents(iterator):
        if type(held) is list and cls is itertools.cycle:
            position.append(len(held))
        for each in held[:8] if type(held) is tuple else [held]:
            if depth and kinds.defines(type(each), "__next__") and not is_a(each, type):
                position += position_of(each, depth - 1)
    return position


def _grouped(items: list[Any], key: Callable[[Any], Any]) -> Iterator[tuple[Any, bytes, list[Any]]]:
    """Each key, a mask of the items that have it, and those items. The loops are left to C."""
    keys = list(map(key, items))
    for each in dict.fromkeys(keys):
        mask = bytes(map(operator.is_, keys, itertools.repeat(each)))
        yield each, mask, list(itertools.compress(items, mask))


def _read(items: list[Any], digest: Any, is_plain: Callable[[type], bool]) -> Iterator[Any]:
    """Hash values of one type, and give what they hold."""
    cls = type(items[0])
    kind, base = kinds.kind_of(cls), kinds.base_of(cls)
    if cls in _MARSHALLED:
        digest.update(marshal.dumps(items, 2))  # Later versions depend on reference counts.
    elif issubclass(cls, np.number | np.bool_):
        digest.update(np.array(items, cls).tobytes())
    elif kind == "atom":
        digest.update(ascii(items).encode())
    elif kind == "tensor":
        _read_tensors(items, digest)
    elif kind == "bulk":
        texts = [sorted(map(_set_member, base.__iter__(item))) for item in items]
        digest.update(ascii(texts).encode())
    elif kind in ("tuple", "container"):
        yield from itertools.chain.from_iterable(map(base.__iter__, items))
        if issubclass(base, dict):
            yield from itertools.chain.from_iterable(map(base.values, items))
    elif kind in ("generator", "code"):
        raise NotBulk
    elif kind == "object" and is_plain(cls):
        for attributes in map(kinds.attributes_of, items):
            yield from (*attributes, *attributes.values())


def _read_tensors(items: list[Any], digest: Any) -> None:
    if is_a(items[0], np.ndarray):
        for item in items:
            digest.update(f"{item.shape}{item.dtype.num}".encode())
            digest.update(b"" if item.dtype.hasobject else item.tobytes())
        return
    if any(item.is_leaf for item in filter(operator.attrgetter("requires_grad"), items)):
        raise NotBulk  # An optimizer may hold it.
    # Joining tensors of different types would round some.
    for _, mask, tensors in _grouped(items, operator.attrgetter("dtype")):
        with torch.no_grad():
            parts = [_joined_checksums(tensors[i : i + 1024]) for i in range(0, len(tensors), 1024)]
        digest.update(mask + repr(parts).encode())


def _joined_checksums(tensors: list[Any]) -> Any:
    """One call for many tensors, and one wait for an accelerator."""
    with suppress(RuntimeError):
        return full_checksum(torch.stack(tensors))
    with suppress(RuntimeError):
        shapes = [tuple(tensor.shape) for tensor in tensors]
        return shapes, full_checksum(torch.cat([tensor.reshape(-1) for tensor in tensors]))
    return list(map(full_checksum, tensors))


def _set_member(member: object) -> str:
    return ascii(member) if kinds.is_immutable(member) else type(member).__name__


def _hash(text: str) -> str:
    return xxhash.xxh3_64_hexdigest(text.encode(errors="backslashreplace"))
