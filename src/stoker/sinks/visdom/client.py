"""An HTTP client for the routes that Visdom 0.2 and 0.3 share."""

import http.client
import json
import threading
import time
from contextlib import closing
from typing import Any
from urllib.parse import urlsplit

from stoker.log.formatting import utf8
from stoker.messages import describe

_DEFAULT_PORT = 8097
_TIMEOUT_SECONDS = 10.0

_locks: dict[str, threading.Lock] = {}


class _HTTPError(ConnectionError):
    """The server answered with another status than 200."""


class Client:
    def __init__(self, server: str, port: int | None, env: str) -> None:
        try:
            parts = urlsplit(server if "://" in server else f"http://{server}")
            own_port, is_valid = parts.port, parts.scheme in ("http", "https")
        except (TypeError, ValueError):
            is_valid = False
        if not is_valid or not parts.hostname:
            advice = 'Write server="http://localhost", port=8097.'
            raise ValueError(f"server= is {describe(server)}, not a web address. {advice}")
        if port is not None and not (str(port).isdecimal() and 0 < (port := int(port)) < 65536):
            raise ValueError(f"port= is {describe(port)}, not a number from 1 to 65535.")
        if own_port and port and own_port != port:
            raise ValueError(f"server= has port {own_port}, but port= is {port}. Give only one.")
        self._host, self._port = parts.hostname, port or own_port or _DEFAULT_PORT
        self._is_secure, self._base = parts.scheme == "https", parts.path.rstrip("/")
        self.address, self.env = f"{self._host}:{self._port}{self._base}", env
        self.answered_at, self._slash = 0.0, "/"

    @property
    def lock(self) -> threading.Lock:
        """Held from reading a window to writing it, since other sinks may draw in it too."""
        return _locks.setdefault(self.address, threading.Lock())

    def has(self, window: str) -> bool:
        try:
            answer = self._post("win_exists", win=window)
        except _HTTPError:
            # With its default base_url, `start_server` puts a second slash before each route.
            self._slash = "//" if self._slash == "/" else "/"
            answer = self._post("win_exists", win=window)
        if answer not in ("true", "false"):
            raise ConnectionError("what answers there is no Visdom server")
        return answer == "true"

    def traces(self, window: str) -> list[dict[str, Any]]:
        """The lines in a window: none if there is no such window, or it shows something else."""
        pane = json.loads(self._post("win_data", win=window)) if self.has(window) else {}
        traces = pane["content"]["data"] if pane.get("type") == "plot" else []
        return [trace for trace in traces if trace.get("type") in ("scatter", "scattergl")]

    def replace(self, window: str, title: str, data: list[Any], layout: object = None) -> None:
        self._post("events", win=window, data=data, layout=layout or {}, opts={"title": title})

    def put_trace(self, window: str, trace: dict[str, Any]) -> None:
        self._post("update", win=window, name=trace["name"], data=[trace], append=False)

    def delete_trace(self, window: str, name: str) -> None:
        self._post("update", win=window, name=name, data=[], delete=True)

    def _post(self, route: str, win: str, **fields: object) -> str:
        # The server echoes the window's name, and fails on one that UTF-8 cannot hold.
        fields |= {"eid": self.env, "win": utf8(win).decode()}
        body = json.dumps(fields, allow_nan=False).encode()
        kind = http.client.HTTPSConnection if self._is_secure else http.client.HTTPConnection
        with closing(kind(self._host, self._port, timeout=_TIMEOUT_SECONDS)) as connection:
            connection.request("POST", self._base + self._slash + route, body)
            response = connection.getresponse()
            answer = response.read().decode(errors="replace")
        if response.status != 200:
            hint = ", as one that wants a login does" if response.status in (400, 401) else ""
            raise _HTTPError(f"it answered {response.status} {response.reason}{hint}")
        self.answered_at = time.monotonic()
        return answer
