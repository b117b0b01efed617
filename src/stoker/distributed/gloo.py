"""Creates gloo groups, and explains why ranks on several machines cannot connect one."""

import ipaddress
import os
import socket
from datetime import timedelta
from typing import Any

from torch import distributed
from torch.distributed.constants import default_pg_nccl_timeout, default_pg_timeout

from stoker.distributed.barrier import count_call, default_store, default_timeout

_FIX = (
    "On each machine, set GLOO_SOCKET_IFNAME to the interface that leads to the others, as in "
    "GLOO_SOCKET_IFNAME=eth0. `ip address` lists them."
)


def new_group() -> Any:
    """A gloo group of all ranks, whatever the back end of the model's group."""
    prefix = f"stoker/gloo/{count_call('a gloo group')}"
    check_hosts(distributed.PrefixStore(prefix, default_store()), distributed.get_world_size())
    try:
        return distributed.new_group(backend="gloo", timeout=timeout())
    except RuntimeError as error:
        raise RuntimeError(
            f"rank {distributed.get_rank()} could not connect to the others with gloo, which "
            f"Stoker uses beside the model's back end. {_FIX}"
        ) from error


def timeout() -> timedelta:
    """The one given to `init_process_group`. NCCL's default is too short for a slow handler."""
    given = default_timeout()
    is_default = given == default_pg_nccl_timeout and "nccl" in distributed.get_backend()
    return default_pg_timeout if given is None or is_default else given


def check_hosts(store: Any, size: int) -> None:
    """Raise on all ranks if one would listen on loopback, where other machines cannot reach it.

    gloo itself fails only on the rank that connects, and leaves the listening one waiting.
    """
    host = socket.gethostname()
    store.append("hosts", f"{host}\n")
    store.append("unreachable", f"{host}\n" if _listens_on_loopback(host) else "\n")
    if store.add("count", 1) == size:
        hosts, unreachable = (set(store.get(key).split()) for key in ("hosts", "unreachable"))
        store.set("verdict", min(unreachable, default=b"").decode() if len(hosts) > 1 else "")
    if host := store.get("verdict").decode():
        raise RuntimeError(
            f"the name {host!r} leads to no address but loopback on that machine, so gloo would "
            f"listen where the ranks of other machines cannot reach it. {_FIX}"
        )


def _listens_on_loopback(host: str) -> bool:
    if os.environ.get("GLOO_SOCKET_IFNAME"):
        return False
    try:
        address = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)[0][4][0]
    except OSError:  # gloo then falls back on loopback.
        return True
    return ipaddress.ip_address(address).is_loopback
