"""Tells a URL from the path of a local folder."""

import os
import re
from pathlib import Path

_PROTOCOL = r"[A-Za-z][A-Za-z0-9+._-]+"
_URL = re.compile(rf"(?:{_PROTOCOL}::)*{_PROTOCOL}://")
_WITHOUT_SLASH = re.compile(rf"(?:{_PROTOCOL}::)*({_PROTOCOL}):[/\\]")


def path_or_url(name: str | os.PathLike[str]) -> Path | str:
    """A string is a URL, without a slash at its end. In a path, `~` is expanded."""
    text = os.fspath(name)
    if text.startswith("file://"):
        return Path(text.removeprefix("file://")).expanduser()
    if match := _URL.match(text):
        if not text[match.end() :].strip("/"):
            raise ValueError(f"{text!r} names no bucket. Write {match[0]}bucket/run.")
        return text.rstrip("/")
    if (match := _WITHOUT_SLASH.match(text)) and _is_protocol(match[1]):
        url = f"{text[: match.end() - 1]}//{text[match.end() :]}".replace("\\", "/")
        raise ValueError(
            f"{text!r} looks like a URL that has lost a slash, as it does in a Path. Give it as a "
            f"string: {url!r}. For a local folder of that name, put ./ in front."
        )
    return Path(text).expanduser()


def _is_protocol(word: str) -> bool:
    import fsspec

    return word in fsspec.available_protocols()
