"""A run's settings as JSON data, and how two sets of them differ."""

import dataclasses
import enum
import functools
import json
import math
import os
import re
import sys
from argparse import Namespace
from collections.abc import Iterator, Mapping, Sequence, Set
from types import SimpleNamespace
from typing import Any

import xxhash

from stoker.messages import describe

Config = dict[str, Any]

ABSENT: Any = object()

# `Path` drops a slash.
_PASSWORD = re.compile(r"(?<=:/)(/?[^/:@\s]*):(?!\d+/)(?:[^/\s]*@|[^@\s]*@)")
_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+")
_DEEPEST, _MOST_NUMBERS = 32, 1000


def plain_config(config: object) -> Config | None:
    """A copy that JSON keeps as it is, and that is the same in every process."""
    if config is None:
        return None
    if _members(config) is None:
        raise TypeError(
            f"config= is {describe(config)}, not a mapping, a dataclass, an argparse.Namespace or "
            'an OmegaConf node. Write config={"lr": 0.1}.'
        )
    return _plain(config, "config", 0)  # type: ignore[no-any-return]


def without_passwords(text: str) -> str:
    return _PASSWORD.sub(r"\1:***@", text)


def differences(then: Config, now: Config, prefix: str = "") -> Iterator[tuple[str, Any, Any]]:
    """Each dotted key whose value differs, with both values. Either may be `ABSENT`."""
    for key in then | now:
        old, new = then.get(key, ABSENT), now.get(key, ABSENT)
        if isinstance(old, dict) and isinstance(new, dict):
            yield from differences(old, new, f"{prefix}{key}.")
        elif old != new:
            yield f"{prefix}{key}", old, new


def with_added(config: Config, other: Config) -> Config:
    """The config, and the keys that only the other has."""
    nested = (key for key in config if all(isinstance(c.get(key), dict) for c in (config, other)))
    return other | config | {key: with_added(config[key], other[key]) for key in nested}


def _members(value: Any) -> Mapping[Any, Any] | None:
    omegaconf = sys.modules.get("omegaconf")
    if omegaconf is not None and isinstance(value, omegaconf.DictConfig):
        raw = omegaconf.OmegaConf.to_container(value)
        # An environment variable may be a secret, so it stays as it is written.
        is_raw = {k: isinstance(v, str) and (v == "???" or "oc.env" in v) for k, v in raw.items()}
        return {key: raw[key] if is_raw[key] else _resolved(value, key, raw[key]) for key in raw}
    if isinstance(value, Mapping):
        return value
    if isinstance(value, Namespace | SimpleNamespace):
        return vars(value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
    return None


def _resolved(node: Any, key: str, raw: Any) -> Any:
    try:
        return node[key]
    except sys.modules["omegaconf"].errors.OmegaConfBaseException:  # Only Hydra can resolve it.
        return raw


def _plain(value: Any, path: str, depth: int) -> Any:
    if depth > _DEEPEST:
        raise ValueError(
            f"{path[:60]}... holds itself, or is nested more than {_DEEPEST} deep. Leave it out."
        )

    def inner(item: Any, step: str = "") -> Any:
        return _plain(item, path + step, depth + 1)

    if isinstance(value, enum.Enum):
        return inner(value.value) if isinstance(value.value, str) else value.name
    if value is None or isinstance(value, bool | int):
        return value
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else json.dumps(value)
    if isinstance(value, str | os.PathLike):
        return without_passwords(os.fsdecode(value))
    if (members := _members(value)) is not None:
        return {str(inner(key)): inner(item, f".{key}") for key, item in members.items()}
    if isinstance(value, functools.partial):
        return {"function": inner(value.func), "args": inner(value.args), **inner(value.keywords)}
    if hasattr(value, "__qualname__"):  # A class or a function.
        return value.__qualname__
    if hasattr(value, "tolist") and hasattr(value, "shape"):
        if math.prod(value.shape) <= _MOST_NUMBERS:
            return inner(value.tolist())
        return f"{describe(value)}, {xxhash.xxh3_64_hexdigest(repr(value.tolist()).encode())}"
    if isinstance(value, Set):
        return sorted(map(inner, value), key=repr)
    if isinstance(value, Sequence) and not isinstance(value, bytes | range):
        return [inner(item, f"[{index}]") for index, item in enumerate(value)]
    if not _ADDRESS.search(text := str(value)):
        return without_passwords(text)
    if hasattr(value, "__dict__"):
        public = {key: item for key, item in vars(value).items() if not key.startswith("_")}
        return {"class": type(value).__qualname__, **inner(public)}
    raise TypeError(
        f"{path} is {describe(value)}, which would look different in each process. Give a name or "
        "a number in its place, or leave it out."
    )
