"""The files under a URL, through fsspec. Requests are tried again, and errors name the fix."""

import errno
import os
import posixpath
import random
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path
from typing import Any, NamedTuple

from stoker.storage import disk
from stoker.storage.config import without_passwords
from stoker.storage.manifest import is_inside
from stoker.storage.retries import ON_DISK, ON_NETWORK, Result, patience, retry

_PACKAGES = {"s3": '"stoker[s3]"', "s3a": '"stoker[s3]"', "gs": "gcsfs", "gcs": "gcsfs"}
_PACKAGES |= dict.fromkeys(("az", "abfs", "abfss"), "adlfs")
_CREDENTIALS = (
    "Give this process credentials that may list, read, write and delete there, as the store's "
    "own tools take them: for S3, AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE."
)
_TIMES = ("LastModified", "mtime", "last_modified", "created")
_VERSIONS = ("ETag", "etag", "generation", *_TIMES)


class Listed(NamedTuple):
    size: int
    version: str  # Differs after each change.
    modified: float | None


def check_back_end(url: str) -> None:
    """Without any request."""
    import fsspec

    for protocol in (each.partition("://")[0] for each in url.split("::")):
        try:
            fsspec.get_filesystem_class(protocol)
        except ImportError as error:
            fix = f"pip install {_PACKAGES[protocol]}" if protocol in _PACKAGES else error
            raise ModuleNotFoundError(
                f"{without_passwords(url)} needs fsspec's back end for {protocol}: {fix}"
            ) from error
        except ValueError:
            raise ValueError(
                f"{without_passwords(url)} begins with {protocol}, which fsspec has no back end "
                "for. The usual ones are s3://, gs:// and az://."
            ) from None


@dataclass
class _Connection:
    url: str
    system: Any = None
    root: str = ""
    pid: int = 0
    has_answered: bool = False  # Until it has, a fault is more likely a mistake than an outage.
    abandoned: threading.Event = field(default_factory=threading.Event)


class Remote:
    """Names are relative to the URL. `FileNotFoundError` is an answer, and no fault."""

    def __init__(self, url: str, connection: _Connection | None = None, steps: str = "") -> None:
        check_back_end(url)
        self.url, self.shown = url, without_passwords(url)
        self._connection, self._steps = connection or _Connection(url), steps
        self.abandoned = self._connection.abandoned
        """Set it to have a request in another thread give up."""

    def child(self, name: str) -> "Remote":
        return Remote(f"{self.url}/{name}", self._connection, f"{self._steps}/{name}")

    def parent(self) -> "Remote":
        """A bucket is its own."""
        above = self.url.rpartition("/")[0]
        return Remote(above, self._connection, f"{self._steps}/..") if above[-1] != "/" else self

    def list(self, folder: str = "") -> dict[str, Listed]:
        """Every file below the folder, never from a cache."""

        def find(system: Any, path: str) -> dict[str, Any]:
            system.invalidate_cache()
            if system.async_impl:
                return dict(system.find(path, detail=True))
            try:  # The common `find` takes a folder that it could not read for an empty one.
                return dict(system.find(path, detail=True, on_error="raise"))
            except FileNotFoundError:
                return {}

        try:
            found = self._request("list", folder, find)
        except FileNotFoundError as error:
            raise FileNotFoundError(
                f"the bucket of {self.shown} does not exist. Check its name, or create it."
            ) from error
        prefix = f"{self._path(folder)}/".lstrip("/")
        paths = {path.lstrip("/"): info for path, info in found.items() if info["type"] == "file"}
        named = {p.removeprefix(prefix): info for p, info in paths.items() if p.startswith(prefix)}
        return {n: _listed(info) for n, info in named.items() if is_inside(n) and n[-1] != "/"}

    def read(self, name: str) -> bytes:
        return bytes(self._request("read", name, lambda system, path: system.cat_file(path)))

    def is_file(self, name: str) -> bool:
        def look(system: Any, path: str) -> bool:
            system.invalidate_cache()
            return bool(system.info(path)["type"] == "file")

        try:
            return self._request("read", name, look)
        except FileNotFoundError:
            return False

    def download(self, name: str, target: Path) -> None:
        partial = disk.partial_of(target)
        disk.make_folder(target.parent)
        try:
            self._request("read", name, lambda system, path: system.get_file(path, str(partial)))
            disk.move(partial, target)
        finally:
            disk.remove(partial)

    def upload(self, source: Path, name: str) -> None:
        """The file must not change meanwhile."""
        self._put(name, lambda system, path: system.put_file(str(source), path))

    def write(self, name: str, content: bytes) -> None:
        self._put(name, lambda system, path: system.pipe_file(path, content))

    def create(self, name: str, content: bytes) -> bool:
        """Write a file only if it is absent. Returns whether it now has this content."""

        def create(system: Any, path: str) -> bool:
            try:
                system.pipe_file(path, content, mode="create")
            except Exception:  # Stores refuse in many ways, and the file may be an earlier try's.
                system.invalidate_cache()
                if not system.exists(path):
                    raise
            return bool(system.cat_file(path) == content)

        return self._put(name, create)

    def delete(self, name: str) -> None:
        with suppress(FileNotFoundError):  # `rm` would take the name for a pattern.
            self._request("delete", name, lambda system, path: system.rm_file(path))

    def _put(self, name: str, action: Callable[[Any, str], Result]) -> Result:
        def put(system: Any, path: str) -> Result:
            if not system.async_impl:  # A store has no folders, and s3fs would make a bucket.
                system.makedirs(path.rpartition("/")[0], exist_ok=True)
            return action(system, path)

        try:
            return self._request("write", name, put)
        except FileNotFoundError as error:
            raise OSError(errno.EIO, f"could not write {self.shown}/{name}: {error}") from error

    def _path(self, name: str) -> str:
        return f"{posixpath.normpath(self._connection.root + self._steps)}/{name}".rstrip("/")

    def _request(self, verb: str, name: str, action: Callable[[Any, str], Result]) -> Result:
        link = self._connection

        def attempt() -> Result:
            if link.pid != os.getpid():  # A connection does not outlive a fork.
                link.system, link.root = _connect(link.url)
                link.pid = os.getpid()
            return action(link.system, self._path(name))

        def passes(error: Exception) -> bool:
            refusals.extend([error] if _is_refusal(error) else [])
            return not isinstance(error, FileNotFoundError) and len(refusals) < 3

        refusals: list[Exception] = []
        shown, seconds = f"{self.shown}/{name}".rstrip("/"), patience(ON_NETWORK)
        seconds = seconds if link.has_answered else min(seconds, patience(ON_DISK))
        try:
            result = retry(attempt, shown, seconds, passes, self.abandoned)
        except FileNotFoundError:
            raise
        except Exception as error:
            link.has_answered = False
            cause = getattr(error, "strerror", None) or error
            problem = without_passwords(f"could not {verb} {shown}: {str(cause).rstrip('.')}.")
            if _is_refusal(error):
                raise PermissionError(errno.EACCES, f"{problem} {_CREDENTIALS}") from error
            raise OSError(
                errno.EIO,
                f"{problem} Check the network and the store's address. To wait out longer "
                "outages, set STOKER_RETRY_SECONDS.",
            ) from error
        link.has_answered = True
        return result


def _connect(url: str) -> tuple[Any, str]:
    import fsspec

    options: dict[str, Any] = {"skip_instance_cache": True}
    if url.startswith(("s3://", "s3a://")):
        # botocore's own retries draw their pauses from `random`, which would change the run.
        given = fsspec.config.conf.get("s3", {}).get("config_kwargs", {})
        options["config_kwargs"] = given | {"retries": {"total_max_attempts": 1, "mode": "legacy"}}
    system, root = fsspec.core.url_to_fs(url, **options)
    if retries := sys.modules.get("gcsfs.retry"):  # So do these, which cannot be turned off.
        vars(retries)["random"] = random.Random()
    return system, root.rstrip("/")


def _is_refusal(error: Exception) -> bool:
    return isinstance(error, PermissionError) or "Credential" in type(error).__name__


def _listed(info: dict[str, Any]) -> Listed:
    time = next((info[key] for key in _TIMES if isinstance(info.get(key), datetime | float)), None)
    version = repr([info["size"], *(info.get(key) for key in _VERSIONS)])
    return Listed(info["size"], version, time.timestamp() if isinstance(time, datetime) else time)
